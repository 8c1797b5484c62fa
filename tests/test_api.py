import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import CheckerPass, CommonSubexpressionEliminationPass

import amp_convert
from amp_convert import InputError, OpLists, convert_model, passes
from helpers import ROOT, op_counts, relative_error, run_emulated

TINY = ROOT / "models" / "tiny.onnx"
FEED = dict(np.load(TINY.with_suffix(".npz")))


def emulated(model):
    return run_emulated(model, FEED)["logits"].tobytes()


def test_a_path_a_proto_and_an_ir_model_give_one_result_and_stay_as_they_were():
    proto, graph = onnx.load(TINY), ir.load(TINY)
    before = ir.to_proto(graph)
    results = [convert_model(each).model for each in (TINY, str(TINY), proto, graph)]
    assert len({emulated(each) for each in results}) == 1
    assert proto == onnx.load(TINY) and ir.to_proto(graph) == before


@pytest.mark.parametrize(
    ("given", "name"), [("float16", "fp16"), (np.float16, "fp16"), ("BF16", "bf16"), (ml_dtypes.bfloat16, "bf16")]
)
def test_types_may_be_spelled_as_in_mxnet_and_numpy(given, name):
    assert convert_model(TINY, target_dtype=given, check=False).plan.options.dtype == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fp32_ops": ["Softmaks"]}, "Softmax"),
        ({"target": "cudo"}, "cuda"),
        ({"dtype": "fp16", "target_dtype": "bf16"}, "both"),
        ({"dtype": "bf16", "lists": OpLists.preset()}, "both"),
        ({"tolerance": -1}, "tolerance"),
        ({"io_dtype": "half"}, "'low'"),
        ({"opset": 11}, "from 17"),
        ({"opset": 23, "target": "rocm"}, "22"),
        ({"check": False, "data": FEED}, "check is off"),
        ({"target_dtype_ops": ["Add"], "fp32_ops": ["Add"]}, "two lists"),
    ],
)
def test_a_bad_argument_is_one_error(arguments, message):
    with pytest.raises(InputError, match=message):
        convert_model(TINY, **arguments)


@pytest.mark.parametrize("target", ["cuda", "rocm", "migraphx", "onnx"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_target_and_type_passes_its_check(target, dtype):
    result = convert_model(TINY, target=target, dtype=dtype)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.check.status == "passed" and result.summary()["arithmetic_share"] == 1
    assert target != "onnx" or {node.domain for node in result.model.graph.node} == {""}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_straight_after_torch_onnx_export(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = (
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.BatchNorm2d(8),
        torch.nn.GELU(),
        torch.nn.Flatten(),
        torch.nn.Linear(288, 10),
    )
    module, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    program = torch.onnx.export(
        module, (x,), tmp_path / "model.onnx", input_names=["x"], output_names=["y"], dynamo=dynamo
    )
    result = convert_model(program.model if dynamo else tmp_path / "model.onnx", data=[{"x": x}])
    result.save(tmp_path / "half.onnx")
    assert result.summary()["heavy_ops"] == {"low": 2, "total": 2}
    assert relative_error(amp_convert.Session(tmp_path / "half.onnx").run({"x": x})["y"], module(x).detach()) < 5e-3


def test_the_stages_compose_with_other_passes_and_leave_a_valid_graph_after_each():
    stages = passes.PreparePass(exclude="/head/*"), passes.PrecisionPass(), passes.FusePass(), passes.FinishPass()
    between = CommonSubexpressionEliminationPass(), CheckerPass(full_check=True)
    model = ir.to_proto(
        ir.passes.Sequential(*(each for stage in stages for each in (stage, *between)))(ir.load(TINY)).model
    )
    whole = ir.to_proto(
        ir.passes.Sequential(passes.ConvertPass(exclude="/head/*", data=FEED), *between)(ir.load(TINY)).model
    )
    assert op_counts(model) == op_counts(whole) and op_counts(model)["Attention"] == 2
    assert emulated(whole) == emulated(model)


def test_a_stage_out_of_order_is_an_error():
    with pytest.raises(InputError, match="PreparePass first"):
        passes.FusePass().call(ir.load(TINY))


def test_help_imports_nothing_heavy():
    code = "import sys; from amp_convert.cli.main import main; main(['--help']); main(['convert', '--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--no-check" in modules and not {"onnx", "numpy", "onnx_ir", "onnxruntime"} & set(modules)


def test_a_tolerance_for_the_users_metric_is_not_carried_over_to_the_relative_error(tmp_path):
    convert_model(TINY, metric=lambda expected, actual: 0.4, tolerance=0.5).save_plan(plan := tmp_path / "plan.json")
    assert convert_model(TINY, plan=plan).check.errors == {"metric": 0.4}
    assert convert_model(TINY, plan=plan, data=FEED).check.tolerance == 1e-2
