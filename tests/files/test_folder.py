"""What `convert_folder` converts, copies and leaves out."""

import json
import re

import numpy as np
import onnx
import pytest

from amp_convert import InputError, ToleranceError, convert_folder, convert_model
from amp_convert.folder import writer
from helpers import parse

COPIED = ["config.json", "merges.txt", "spiece.model", "1_Pooling/config.json"]
LEFT = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", ".git/config", ".gitattributes"]
SIGNATURE = "g (float[n,32] x) => (float[n,32] y)"
VARIANTS = {
    "half": parse(f"{SIGNATURE} {{ h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p) }}", w=np.eye(32, dtype="f2")),
    "int8": parse(f"{SIGNATURE} {{ d = DequantizeLinear(w, s) y = MatMul(x, d) }}", w=np.eye(32, dtype="i1"), s=np.float32(1)),
}  # fmt: skip


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def outputs(summaries, folder):
    return [each["output"].removeprefix(f"{folder}/") for each in summaries]


def is_converted(path):
    return onnx.TensorProto.FLOAT16 in {each.data_type for each in onnx.load(path).graph.initializer}


@pytest.fixture
def source(store, tmp_path):
    store("in/encoder.onnx")
    store("in/onnx/decoder.onnx", "decoder.model", scale=2)
    for name in COPIED + LEFT:
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    return tmp_path / "in"


@pytest.fixture
def before_each_model(monkeypatch):
    def install(action):
        def convert(model, **arguments):
            action(model)
            return convert_model(model, **arguments)

        monkeypatch.setattr(writer, "convert_model", convert)

    return install


@pytest.mark.parametrize("name", ["out", "in/fp16", "empty"])
def test_models_are_converted_and_their_companions_copied(source, tmp_path, name):
    (tmp_path / "empty").mkdir()
    out = tmp_path / name
    assert outputs(convert_folder(source, out, check=False), out) == ["encoder.onnx", "onnx/decoder.onnx"]
    assert listing(out) == sorted([*COPIED, "encoder.onnx", "onnx/decoder.onnx", "onnx/decoder.onnx.data"])
    assert [(out / each).read_text() for each in COPIED] == COPIED
    assert is_converted(out / "encoder.onnx") and is_converted(out / "onnx/decoder.onnx")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hugging_face_snapshot_becomes_plain_files(source, tmp_path, is_shared):
    """Since huggingface_hub 2, a repository's blob may be a link into a store for the whole cache."""
    for name in ("repository/blobs", "repository/snapshots"):
        (tmp_path / name).mkdir(parents=True)
    snapshot = source.rename(tmp_path / "repository/snapshots/abc")
    for index, name in enumerate(listing(snapshot)):
        (snapshot / name).symlink_to(blob := (snapshot / name).rename(tmp_path / f"repository/blobs/{index}"))
        if is_shared:
            (tmp_path / f"blobs/{index}").mkdir(parents=True)
            blob.symlink_to(blob.rename(tmp_path / f"blobs/{index}/hash"))
    convert_folder(snapshot, tmp_path / "out", check=False)
    assert len(listing(tmp_path / "out")) == 7
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_a_layer_after_the_model_keeps_its_weights(source, tmp_path):
    (source / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]))
    (source / "2_Dense").mkdir()
    (source / "2_Dense/model.safetensors").write_text("dense")
    convert_folder(source, tmp_path / "out", check=False)
    assert [each for each in listing(tmp_path / "out") if "safetensors" in each] == ["2_Dense/model.safetensors"]


@pytest.mark.parametrize("kind", [*VARIANTS, "ours"])
def test_a_variant_is_told_by_its_content_and_left_alone(store, dense, tmp_path, kind):
    source, out = store("in/looks_like_int8.onnx").parent, tmp_path / "out"
    variant = onnx.ModelProto()
    variant.CopyFrom(VARIANTS.get(kind) or convert_model(dense(), check=False).model)
    onnx.save(variant, source / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=99)
    with pytest.warns(RuntimeWarning, match=r"left alone.*'model\.onnx'; .* give only="):
        assert outputs(convert_folder(source, out, check=False), out) == ["looks_like_int8.onnx"]
    for name in ("model.onnx", "model.onnx_data"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_a_variant_is_converted_if_it_is_named_or_there_is_nothing_else(store, tmp_path):
    original = store("in/onnx/model.onnx")
    onnx.save(VARIANTS["int8"], original.with_name("model_q8.onnx"))
    summaries = convert_folder(tmp_path / "in", tmp_path / "named", only="*_q8.onnx", check=False)
    assert outputs(summaries, tmp_path / "named") == ["onnx/model_q8.onnx"]
    assert (tmp_path / "named/onnx/model.onnx").read_bytes() == original.read_bytes()
    original.unlink()
    assert outputs(convert_folder(tmp_path / "in", check=False), tmp_path / "in_fp16") != []


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"architectures": ["BertModel"]}', "--model 'my model' 'my model_onnx' --task feature-extraction`"),
        ('{"architectures": ["GPT2LMHeadModel"]}', "--task text-generation-with-past`"),
        ("[", "--task TASK`"),
        (None, "torch.onnx.export"),
    ],
)
def test_a_folder_with_no_model_gets_the_export_command(tmp_path, monkeypatch, config, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model" / ("config.json" if config else "model.pt")).write_text(config or "")
    with pytest.raises(InputError, match="optimum-cli export onnx") as error:
        convert_folder("my model")
    assert words in str(error.value) and list(tmp_path.iterdir()) == [tmp_path / "my model"]


def test_each_model_gets_all_of_a_generator_and_its_own_names(source, tmp_path):
    onnx.save(parse(f"{SIGNATURE} {{ [lone] h = MatMul(x, w) y = MatMul(h, w) }}", w=(32, 32)), source / "encoder.onnx")
    buffer = np.empty((1, 32), np.float32)
    samples = ({"x": np.random.default_rng(seed).random(dtype="f", out=buffer)} for seed in range(3))
    encoder, decoder = convert_folder(source, tmp_path / "out", data=samples, exclude="lone", shapes=None)
    assert all(each["check"]["measured_on"].startswith("3 given") for each in (encoder, decoder))
    assert (encoder["heavy_ops"]["low"] < 2, decoder["heavy_ops"]["low"]) == (True, 2)


def test_one_model_takes_a_report_and_a_plan(source, tmp_path):
    report, plan = tmp_path / "report.json", tmp_path / "plan.json"
    convert_folder(source, tmp_path / "a", only="encoder.onnx", report=report, save_plan=plan, exclude="a")
    assert json.loads(report.read_text())["output"] == str(tmp_path / "a/encoder.onnx")
    convert_folder(source, tmp_path / "b", only="encoder.onnx", plan=plan)
    assert (tmp_path / "a/encoder.onnx").read_bytes() == (tmp_path / "b/encoder.onnx").read_bytes()


def test_a_model_that_is_refused_leaves_only_its_report(source, tmp_path):
    with pytest.raises(
        ToleranceError, match=re.escape(f"{source / 'encoder.onnx'}: a check is required") + ".*check=False"
    ):
        convert_folder(source, only="encoder.onnx", check=False, require_check=True, report=tmp_path / "report.html")
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "report.html"]


def test_an_interruption_leaves_nothing(source, tmp_path, before_each_model):
    def interrupt(model):
        assert not (tmp_path / "out").exists()
        if model.name == "decoder.onnx":
            raise KeyboardInterrupt

    before_each_model(interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_folder(source, tmp_path / "out", check=False)
    assert list(tmp_path.iterdir()) == [source]


def test_refusals_come_before_any_conversion(source, tmp_path, before_each_model):
    def refused(words, folder=source, destination=tmp_path / "out", **arguments):
        with pytest.raises(InputError, match=words):
            convert_folder(folder, destination, **arguments)

    before_each_model(lambda _: pytest.fail("converted"))
    refused("already exists", destination=source)
    refused("is no folder", source / "encoder.onnx")
    refused("matches 'other'; give only= one of 'encoder.onnx', 'onnx/decoder.onnx'", only="other")
    refused("for one model", report=tmp_path / "report.html")
    refused("is inside", report=tmp_path / "out/report.html")
    refused("would overwrite the input", only="encoder.onnx", save_plan=source / "config.json")
    with pytest.raises(TypeError, match="tolerence"):
        convert_folder(source, tolerence=1)
    (tmp_path / "private").write_text("")
    (source / "vocab.txt").symlink_to(tmp_path / "private")
    refused("links outside")
    (source / "onnx/decoder.model").unlink()
    refused("decoder.onnx: the data file")


def test_the_loser_of_a_race_is_told_that_the_folder_exists(source, tmp_path, before_each_model):
    before_each_model(lambda _: (tmp_path / "out" / "theirs").mkdir(parents=True, exist_ok=True))
    with pytest.raises(InputError, match="already exists; name a new"):
        convert_folder(source, tmp_path / "out", check=False)
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "out"]
