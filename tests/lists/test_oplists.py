import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from amp_lists import Condition, ListError, OpLists, defaults, dtype_name, presets
from amp_lists.signatures import known_ops, versions

DEFAULT = OpLists.preset()
ALL = [OpLists.preset(name, dtype) for name in ("default", "mxnet", "pytorch") for dtype in ("fp16", "bf16")]


@pytest.mark.parametrize("lists", ALL, ids=lambda lists: f"{lists.base}-{lists.dtype}")
def test_every_float_op_is_in_exactly_one_list(lists):
    listed = [*lists.lower_precision, *lists.neutral, *lists.fp32, *lists.widest_type]
    listed += {each.op for each in lists.conditional_fp32}
    floats = {op for op in known_ops() if any(each.standard and each.float_params for each in versions(op))}
    assert len(listed) == len(set(listed))
    assert floats - set(listed) == set()
    # The lists also name the ops of newer onnx releases than the oldest that is supported.
    newer = {"DequantizePacked", "Expm1", "GeGLU", "GroupedMatMul", "Log1p", "LogCumSumExp"}
    assert set(listed) - known_ops() <= newer
    assert lists.loss_outputs <= lists.fp32 and not lists.chosen
    for op, names in lists.fp32_params.items():
        assert names <= {name for each in versions(op) for name in each.input_names}


def test_the_data_names_no_op_twice():
    tables = [defaults.LOWER_PRECISION, defaults.NEUTRAL, defaults.FP32, defaults.FP32_IN_FP16, defaults.WIDEST_TYPE]
    sources = [[group for table in tables for group in table.values()]]
    sources += [moves.values() for preset in presets.PRESETS.values() for moves in preset.values()]
    for groups in sources:
        names = " ".join(groups).split()
        assert len(names) == len(set(names))


@pytest.mark.parametrize(
    "preset, dtype, op, kind",
    [
        ("default", "fp16", "LSTM", "lower-precision"),
        ("default", "fp16", "com.microsoft.BiasGelu", "neutral"),
        ("default", "fp16", "Resize", "conditional-fp32"),
        ("default", "fp16", "Where", "widest-type"),
        ("default", "fp16", "Softplus", "fp32"),
        ("default", "bf16", "Softplus", "neutral"),
        ("default", "fp16", "my.Custom", None),
        ("mxnet", "fp16", "Elu", "fp32"),
        ("mxnet", "bf16", "LSTM", "fp32"),
        ("mxnet", "bf16", "Reshape", "fp32"),
        ("pytorch", "fp16", "PRelu", "lower-precision"),
        ("pytorch", "bf16", "ReduceMean", "neutral"),
    ],
)
def test_kind(preset, dtype, op, kind):
    assert OpLists.preset(preset, dtype).kind(op) == kind


def test_type_spellings():
    for spelling in ["fp16", "FP16", "float16", " Half", "torch.float16", np.float16, np.dtype("float16")]:
        assert dtype_name(spelling) == "fp16"
    for spelling in ["BF16", "bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), ir.DataType.BFLOAT16]:
        assert dtype_name(spelling) == "bf16"
    with pytest.raises(ListError, match="'float32' is not a 16-bit float type; use fp16 or bf16"):
        dtype_name(np.float32)


def test_torch_types():
    torch = pytest.importorskip("torch")
    assert [dtype_name(torch.half), dtype_name(torch.bfloat16)] == ["fp16", "bf16"]


def test_move_takes_the_op_out_of_its_old_list():
    lists = DEFAULT.move(fp32="sigmoid, biasgelu", lower_precision=["Resize", "ai.onnx::Softmax"])
    assert lists.fp32 == DEFAULT.fp32 - {"Softmax"} | {"Sigmoid", "com.microsoft.BiasGelu"}
    assert lists.neutral == DEFAULT.neutral - {"Sigmoid", "com.microsoft.BiasGelu"}
    assert lists.conditional_fp32 == ()
    assert lists.chosen == {"Sigmoid", "com.microsoft.BiasGelu", "Resize", "Softmax"}
    assert OpLists.preset() == DEFAULT


def test_naming_an_op_in_its_own_list_chooses_it():
    assert DEFAULT.move(fp32=["Softmax"]).chosen == {"Softmax"}


def test_a_lowered_loss_is_no_loss_output():
    assert DEFAULT.move(neutral=["SoftmaxCrossEntropyLoss"]).loss_outputs == {"NegativeLogLikelihoodLoss"}


def test_replace_wins_over_other_defaults_and_drops_to_widest():
    lists = DEFAULT.replace(lower_precision=["Conv", "Softmax"], fp32=None, conditional_fp32=[])
    assert lists.lower_precision == lists.chosen == {"Conv", "Softmax"}
    assert lists.fp32 == DEFAULT.fp32 - {"Softmax"}
    assert lists.kind("MatMul") == lists.kind("Resize") == "widest-type"


def test_conditions_use_schema_defaults():
    lists = DEFAULT.add_condition("resize", "Mode", "nearest")
    condition = Condition("Resize", "mode", ("cubic", "nearest"))
    assert lists.condition_met("Resize", {}, 18) == lists.condition_met("Resize", {"mode": b"cubic"}, 18) == condition
    assert lists.condition_met("Resize", {"mode": "linear"}, 18) is None
    assert DEFAULT.condition_met("Resize", {}, 18) is None
    by_axis = DEFAULT.add_condition("Softmax", "axis", [-1])
    assert by_axis.kind("Softmax") == "conditional-fp32"
    assert by_axis.condition_met("Softmax", {}, 13) and not by_axis.condition_met("Softmax", {}, 11)


@pytest.mark.parametrize(
    "condition, hit, miss",
    [
        (("LeakyRelu", "alpha", ["0.1"]), float(np.float32(0.1)), 0.2),
        (("MaxPool", "ceil_mode", ["True"]), 1, 0),
        (("MaxPool", "kernel_shape", ["(3, 3)"]), (3, 3), [3]),
        (("MaxPool", "kernel_shape", [[3, 3], [5, 5]]), [5, 5], [3, 5]),
        (("LSTM", "activations", ["[Relu, Tanh, Tanh]"]), ["Relu", "Tanh", "Tanh"], ["Tanh"]),
        (("Einsum", "equation", ["ij,jk->ik"]), "ij,jk->ik", "ij"),
    ],
)
def test_condition_values_may_be_text(condition, hit, miss):
    op, attribute, _ = condition
    lists = DEFAULT.replace(conditional_fp32=[condition])
    assert lists.condition_met(op, {attribute: hit}, 17) and not lists.condition_met(op, {attribute: miss}, 17)


@pytest.mark.parametrize(
    "lists, message",
    [
        ({"fp32": ["Sofmax"]}, r"unknown op 'Sofmax'; did you mean Softmax\?"),
        ({"fp32": ["LayerNorm"]}, "did you mean LayerNormalization"),
        ({"fp32": ["Convolution"]}, "did you mean Conv\\?"),
        ({"fp32": ["com.microsoft.BiasGlu"]}, "did you mean com.microsoft.BiasGelu"),
        ({"fp32": ["GroupNorm"]}, "did you mean GroupNormalization"),
        ({"fp32": [3]}, "expected names"),
        ({"fp23": ["Exp"]}, "unknown list 'fp23'; did you mean fp32"),
        ({"fp32": ["Add"], "neutral": ["add"]}, "Add is in two lists, neutral and fp32"),
        ({"fp32": ["Resize"], "conditional_fp32": ["Resize:mode=cubic"]}, "Resize is in two lists"),
        ({"conditional_fp32": ["Resize=cubic"]}, "malformed condition 'Resize=cubic'; write OP:ATTRIBUTE=VALUE"),
        ({"conditional_fp32": [("Resize", "mode")]}, "malformed condition"),
        ({"conditional_fp32": ["Resize:mod=cubic"]}, "did you mean mode"),
        ({"conditional_fp32": ["Resize:mode=cubc"]}, "did you mean cubic"),
        ({"conditional_fp32": ["Resize:mode="]}, "lacks a value"),
        ({"conditional_fp32": ["Softmax:axis=last"]}, "takes an integer"),
        ({"conditional_fp32": ["MaxPool:kernel_shape=3,3"]}, "in brackets"),
        ({"conditional_fp32": ["Erf:alpha=1"]}, "Erf has no attribute"),
        ({"fp32_params": {"Resize": ["scale"]}}, "did you mean scales"),
    ],
)
def test_mistakes_name_the_remedy(lists, message):
    for change in (DEFAULT.move, DEFAULT.replace):
        with pytest.raises(ListError, match=message):
            change(**lists)


def test_lists_are_plain_values():
    assert len({DEFAULT, pickle.loads(pickle.dumps(DEFAULT))}) == 1


def test_importing_is_light():
    code = "import sys, amp_lists, amp_convert.cli.options; print({'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
