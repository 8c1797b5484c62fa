import pytest

from amp_convert.errors import InputError
from amp_convert.files.folder import convert_folder
from amp_convert.files.load import load
from amp_convert.files.save import save

COPIED = ["config.json", "merges.txt", "spiece.model", "1_Pooling/config.json"]
LEFT = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", ".git/config", ".gitattributes"]


def copy(model, output):
    save(load(model), output)


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def source(store, tmp_path):
    store("in/encoder.onnx")
    store("in/onnx/decoder.onnx", "decoder.model", scale=2)
    for name in COPIED + LEFT:
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    return tmp_path / "in"


@pytest.mark.parametrize("name", ["out", "in/fp16", "empty"])
def test_models_are_converted_and_their_companions_copied(source, weights, tmp_path, name):
    (tmp_path / "empty").mkdir()
    out = tmp_path / name
    convert_folder(source, out, copy)
    assert listing(out) == sorted([*COPIED, "encoder.onnx", "onnx/decoder.onnx", "onnx/decoder.onnx.data"])
    assert [(out / each).read_text() for each in COPIED] == COPIED
    assert weights(out / "onnx/decoder.onnx") == weights(source / "onnx/decoder.onnx")


def test_a_hugging_face_snapshot_becomes_plain_files(source, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshots").mkdir()
    snapshot = source.rename(tmp_path / "snapshots" / "abc")
    for index, name in enumerate(listing(snapshot)):
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / "blobs" / str(index)))
    convert_folder(snapshot, tmp_path / "out", copy)
    assert len(listing(tmp_path / "out")) == 7
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_a_failure_leaves_nothing(source, tmp_path):
    def convert(model, output):
        copy(model, output)
        assert not (tmp_path / "out").exists()
        if model.name == "decoder.onnx":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_folder(source, tmp_path / "out", convert)
    assert list(tmp_path.iterdir()) == [source]


def test_refusals_come_before_any_conversion(source, tmp_path):
    def refused(folder, destination, words):
        with pytest.raises(InputError, match=words):
            convert_folder(folder, destination, lambda *_: pytest.fail("converted"))

    refused(source, source, "already exists")
    refused(source / "1_Pooling", tmp_path / "out", "holds no .onnx")
    (tmp_path / "private").write_text("")
    (source / "vocab.txt").symlink_to(tmp_path / "private")
    refused(source, tmp_path / "out", "links outside")
    (source / "onnx/decoder.model").unlink()
    refused(source, tmp_path / "out", "decoder.onnx: the data file")


def test_the_loser_of_a_race_is_told_that_the_folder_exists(source, tmp_path):
    def convert(model, output):
        copy(model, output)
        (tmp_path / "out" / "theirs").mkdir(parents=True, exist_ok=True)

    with pytest.raises(InputError, match="already exists; name a new"):
        convert_folder(source, tmp_path / "out", convert)
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "out"]
