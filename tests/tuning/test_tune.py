"""`amp-convert tune` on the CPU provider, under the dry run, and on a GPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from tuning.support import favour, layer

from amp_convert import CannotRunError, InputError, Session, convert_model, tune_model
from amp_convert.cli.main import main
from helpers import fetched, op_counts, parse, worst_error


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")


def test_the_command_on_the_real_clock(capsys):
    np.savez("data.npz", x=np.random.default_rng(0).standard_normal((2, 8, 32)).astype(np.float32))
    assert main(["tune", "model.onnx", "--provider=cpu", "--data=data.npz", "--budget=5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Wrote model_fp16.onnx" and lines[-1].startswith("fp32")
    assert any("2 given samples, run on CPUExecutionProvider" in line for line in lines)
    assert worst_error(layer(), "model_fp16.onnx") < 1e-2


@pytest.mark.parametrize(
    ("choice", "gone", "there"),
    [
        ("without residual and norm", "SkipLayerNormalization", "Attention"),
        ("another op for Attention", "Attention", "MultiHeadAttention"),
    ],
)
def test_a_winner_goes_into_the_model_and_its_plan(choice, gone, there, monkeypatch, capsys):
    favour(monkeypatch, choice)
    onnx.save(model := layer(sizes="2, 8"), "model.onnx")
    flags = ["--provider=cpu", "--target=cuda", "--save-plan=plan.json", "--json"]
    assert main(["tune", "model.onnx", "-o", "tuned.onnx", *flags]) == 0
    tuning = json.loads(printed := capsys.readouterr().out)["tuning"]
    assert "is for cuda, but was timed on CPUExecutionProvider" in printed
    kept = {row["choice"]: row["speed_up"] for row in tuning["choices"] if row["outcome"] == "kept"}
    assert kept == pytest.approx({choice: 2, "all that were kept": 2})
    assert (tuning["check"]["status"], tuning["fp32_is_fastest"]) == ("passed", False)
    ops = op_counts(onnx.load("tuned.onnx"))
    assert (ops[gone], ops[there]) == (0, 1) and worst_error(model, "tuned.onnx") < 1e-2
    repeated = convert_model("model.onnx", plan="plan.json", check=False)
    repeated.save("again.onnx")
    assert Path("again.onnx").read_bytes() == Path("tuned.onnx").read_bytes()
    assert repeated.check.status == "passed" and "as slower on CPUExecutionProvider" in str(repeated)


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_attention_for_fixed_shapes_may_win_and_then_says_what_it_is_for(is_masked, monkeypatch):
    favour(monkeypatch, "without attention at any size")
    result = tune_model(model := layer(is_masked=is_masked), provider="cpu", target="cuda")
    (attention,) = (node for node in result.model.graph.node if node.op_type == "Attention")
    assert attention.domain == "com.microsoft" and not any(attention.input[3:4])  # It has no offsets.
    assert (
        result.summary()["tuning"]["without"] == ["attention at any size"] and worst_error(model, result.model) < 1e-2
    )
    assert "for fixed shapes, or a server with buckets" in " ".join(str(result).split())


@pytest.mark.parametrize(("sizes", "is_tried"), [("B, S", True), ("2, 8", False)])
def test_only_a_model_of_dynamic_sizes_has_that_choice_and_a_loser_has_no_caveat(sizes, is_tried, monkeypatch):
    favour(monkeypatch, "without residual and norm")
    result = tune_model(layer(sizes=sizes), provider="cpu", target="cuda")
    assert ("without attention at any size" in str(result)) == is_tried and "buckets" not in str(result)


def test_with_no_winner_it_is_the_default_and_says_if_fp32_is_fastest(monkeypatch):
    favour(monkeypatch, "fp32")
    result = tune_model(layer(), provider="cpu")
    assert result.model.graph == convert_model(layer(), target="onnx").model.graph and "was timed on" not in str(result)
    assert str(result).splitlines()[-1].split()[:4] == ["fp32", "8.000", "4.000", "2.00x"]
    assert "fp32 is fastest" in str(result) and "default conversion is kept" in str(result)


def test_a_winner_that_is_wrong_on_the_device_is_refused(monkeypatch):
    favour(monkeypatch, "without attention")
    run = Session.run

    def spoiled(self, feed):
        is_wrong = op_counts(onnx.load(self._path))["Softmax"]
        return {name: each * (1 + is_wrong) for name, each in run(self, feed).items()}

    monkeypatch.setattr(Session, "run", spoiled)
    result = tune_model(layer(), provider="cpu", target="cuda")
    assert op_counts(result.model)["Attention"] == 1 and "refused: it is off by 1" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "above 0"),
        ({"budget": None}, "above 0"),
        ({"budget": "5"}, "above 0"),
        ({"check": False}, "leave out"),
        ({"provider": "x"}, "choose"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        tune_model(layer(), **arguments)


def test_what_cannot_be_tuned_or_written(capsys):
    with pytest.raises(InputError, match="tune its original"):
        tune_model(convert_model(layer(), check=False).model)
    with pytest.raises(CannotRunError, match="could not be verified"):
        tune_model(parse("g (float[1] x) => (float[1] y) { y = com.microsoft.Nothing(x) }"))
    before = Path("model.onnx").read_bytes()
    for flags in (["-o", "model.onnx"], ["--save-plan=model.onnx"], ["-o", "a.onnx", "--save-plan=a.onnx"]):
        assert main(["tune", "model.onnx", *flags]) == 2
    assert Path("model.onnx").read_bytes() == before and not Path("a.onnx").exists()


@pytest.mark.gpu
@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_on_a_gpu(name):
    result = tune_model(fetched(name), provider="cuda", data=fetched(name).with_suffix(".npz"), budget=120)
    print(result)
    assert result.on_device.status == "passed"
    assert [row for row in result.summary()["tuning"]["choices"] if row["outcome"] == "refused"] == []
