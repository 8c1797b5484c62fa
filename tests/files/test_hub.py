"""Converting from a Hub id."""

import json
import os
import sys
from pathlib import Path

import pytest

from amp_convert import InputError, convert_folder
from amp_convert.cli.main import main
from hub_server import COMMIT, hub

CONFIGS = ["1_Pooling/config.json", "LICENSE", "config.json", "spiece.model", "tokenizer.json"]
VARIANTS = [f"onnx/model_{each}.onnx" for each in ("fp16", "quantized", "q4", "q4f16", "uint8", "qint8_avx512", "O4")]
OTHERS = [".gitattributes", "model.safetensors", "model.safetensors.index.json", "onnx/model_q4.onnx_data", "logo.png"]


@pytest.fixture
def requests(store, tmp_path, monkeypatch):
    """The paths that the Hub is asked for. The working folder is empty."""
    model, whole = store("model.onnx", "any name"), store("whole.onnx").read_bytes()
    files = dict.fromkeys([*CONFIGS, *OTHERS], b"{}") | dict.fromkeys(VARIANTS, whole)
    files |= {"onnx/model.onnx": model.read_bytes(), "onnx/any name": model.with_name("any name").read_bytes()}
    files |= {"modules.json": b'[{"path": ""}, {"path": "2_Dense"}]', "2_Dense/model.safetensors": b"dense"}
    repositories = {
        "acme/embed-1.5": files,
        "acme/torch": {"config.json": b"{}", "model.safetensors": b""},
        "acme/small": {"model_int8.onnx": whole},
        "acme/mixed": {"encoder.onnx": whole, "decoder_int4.onnx": whole},
        "acme/voices": {f"{voice}/{name}": whole for voice in "ab" for name in ("voice.onnx", "voice.json")},
        "acme/gated": (403, "GatedRepo"),
        "acme/down": (400, "Other"),
    }
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with hub(tmp_path / "cache", repositories) as asked:
        yield asked


def fetched(requests):
    return sorted({each.partition(f"/resolve/{COMMIT}/")[2] for each in requests} - {""})


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_only_the_fp32_model_its_data_and_the_configs_are_fetched(requests, capsys):
    assert main(["acme/embed-1.5", "--json", "--report", "report.html"]) == 0
    out, err = capsys.readouterr()
    [summary] = json.loads(out)
    assert (summary["model"], summary["output"]) == ("acme/embed-1.5/onnx/model.onnx", "embed-1.5_fp16/onnx/model.onnx")
    assert summary["check"]["status"] == "passed" and "Note" not in err
    expected = [*CONFIGS, "modules.json", "2_Dense/model.safetensors", "onnx/model.onnx"]
    assert fetched(requests) == sorted([*expected, "onnx/any name"])
    assert listing("embed-1.5_fp16") == sorted([*expected, "onnx/model.onnx.data"])
    assert sorted(os.listdir()) == ["embed-1.5_fp16", "report.html"]


def test_a_named_variant_is_fetched_and_the_cache_adds_nothing_later(requests):
    assert main(["hf://acme/embed-1.5@main", "-o", "q4", "--only", "model_q4.onnx", "--no-check"]) == 0
    assert [each for each in fetched(requests) if ".onnx" in each] == ["onnx/model_q4.onnx"]
    convert_folder(f"acme/embed-1.5@{COMMIT}", "plain", check=False)
    assert "onnx/model_q4.onnx" in listing("q4") and "onnx/model_q4.onnx" not in listing("plain")


def test_the_configs_of_other_models_are_not_fetched(requests):
    convert_folder("acme/voices", only="b/*", check=False, dtype="bf16")
    assert fetched(requests) == listing("voices_bf16") == ["b/voice.json", "b/voice.onnx"]


def test_a_model_with_no_fp32_form_is_not_dropped_in_silence(requests):
    with pytest.warns(RuntimeWarning, match="'decoder_int4.onnx' has no fp32 form"):
        convert_folder("acme/mixed", check=False)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("acme/torch", "optimum-cli export onnx --model acme/torch torch_onnx`, and convert torch_onnx"),
        ("acme/small", "has no fp32 model; give --only those to convert, of 'model_int8.onnx'"),
        ("acme/other", "no file or folder here, and no model on the Hub"),
        ("acme/gated", "accept its terms"),
        ("acme/down", "fetching it from the Hub failed"),
        ("acme/small@v9", "has no revision 'v9'"),
        ("hf://acme/small/model.onnx", "write hf://OWNER/NAME"),
    ],
)
def test_what_cannot_be_converted_is_one_line_and_no_download(requests, capsys, source, words):
    assert main([source]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line and fetched(requests) == os.listdir() == []


@pytest.mark.parametrize(
    "path",
    [
        "bert",
        "acme/torch/",
        "./acme/torch",
        "acme/x.onnx",
        "acme/x.pt",
        "a/b/c",
        "mine/bert",
        "mines/bert",
        "models/bert",
        "modles/bert",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(requests, capsys, path):
    os.mkdir("mine")
    assert main([path]) == 2
    assert "no such file or folder; check the path" in capsys.readouterr().err and requests == []


def test_a_path_is_never_an_id(requests, store):
    with pytest.raises(InputError, match="is no folder"):
        convert_folder(Path("acme/voices"))
    store("here/acme/voices/mine.onnx")
    convert_folder("acme/voices", "out", check=False)
    assert listing("out") == ["mine.onnx"] and requests == []


def test_a_destination_that_is_taken_is_refused_before_any_request(requests, tmp_path):
    with pytest.raises(InputError, match="already exists"):
        convert_folder("acme/voices", tmp_path)
    assert requests == []


def test_a_missing_extra_is_named(requests, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"amp-convert\[hub\]"):
        convert_folder("acme/voices")
