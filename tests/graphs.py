"""The fusions in fp32, where the fused model must equal the original."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from amp_convert.targets import TARGETS
from amp_convert.transforms.canonicalize import canonicalize
from amp_convert.transforms.finalize import finalize
from amp_convert.transforms.fuse import fuse
from amp_convert.transforms.normalise import normalise
from amp_convert.transforms.opset import raise_if_possible
from amp_convert.transforms.simplify import simplify
from helpers import relative_error

SIZES = [{"B": 3, "S": 5, "T": 7, "P": 4}, {"B": 1, "S": 1, "T": 2, "P": 6}, {"B": 2, "S": 9, "T": 3, "P": 0}]


def ints(*numbers):
    return np.array(numbers, np.int64)


def prepared(proto):
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    normalise(model)
    simplify(model)
    return model


def finished(model):
    finalize(model, TARGETS["onnx"])
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def simplified(proto):
    return finished(prepared(proto))


def fused(proto, to="cuda", may_raise=True):
    model, target = prepared(proto), TARGETS[to]
    if not may_raise:
        target = replace(target, attention=tuple(form for form in target.attention if not form.raises_opset_to))
    canonicalize(model, TARGETS["onnx"])
    fusions = fuse(model, target, ir.DataType.FLOAT).outcomes
    raise_if_possible(model, target.kernels, [23] * any(each.op == "Attention" for each in fusions))
    return finished(model), list(fusions)


def fixed(proto, sizes):
    """A copy whose named axes have these sizes."""
    proto = onnx.load_from_string(proto.SerializeToString())
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return proto


def reasons(fusions):
    return " ".join(fusion.why for fusion in fusions)


def attributes(model, op_type):
    node = next(node for node in model.graph.node if node.op_type == op_type)
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} | {"inputs": node.input}


def session(model):
    if model.opset_import[0].version > 22 and onnxruntime.__version__.startswith("1.22."):
        pytest.skip("ONNX Runtime 1.22 ends at opset 22")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def feed(model, sizes, side="right"):
    """An input named `mask` has its first row padded on one side. An axis named `total` is P + S."""
    rng, arrays = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or sizes.get(dim.dim_param, sizes["P"] + sizes["S"]) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        array = rng.integers(3, 60, shape) if dtype.kind == "i" else rng.standard_normal(shape)
        if value.name == "mask":
            array = np.ones(shape)
            if shape[-1] > 2:
                array[0, ..., slice(2) if side == "left" else slice(-2, None)] = 0
        arrays[value.name] = np.asarray(array, dtype)
    return arrays


def assert_same(changed, original, sizes=SIZES, causal=False):
    """Under a causal mask, tokens that are padding on the left see nothing. They need only stay finite."""
    ours, theirs = session(changed), session(original)
    for each in sizes:
        for side in ("left", "right"):
            arrays = feed(original, each, side)
            for actual, expected in zip(ours.run(None, arrays), theirs.run(None, arrays), strict=True):
                assert np.isfinite(actual).all()
                if causal and side == "left":
                    tokens = (0, slice(2)) if actual.ndim == 3 else (0, slice(None), slice(2))
                    actual[tokens] = expected[tokens] = 0
                assert relative_error(actual, expected) < 1e-5
