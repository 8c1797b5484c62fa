"""The error, tensor by tensor."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from transforms.test_empty_rows import CONSTANTS, LEAST, PRODUCT, SOFTMAX, WEIGHTS, layer

from amp_convert.check.trace import error_by_tensor, first_bad
from amp_convert.files.load import load
from amp_convert.runtime.emulation import emulate
from amp_convert.transforms.normalise import normalised_copy
from helpers import convert, parse, run_plain

FIRST = layer(f"m = Add(s, bias)  {SOFTMAX}")
SECOND = re.sub(r"\b([qkvo]\d?|raw|[smpxy])\b", r"\1_b", FIRST)
BETWEEN = """rows = Reshape(y, by_row)  hidden = MatMul(rows, between)  bent = Tanh(hidden)
    size = Shape(y)  x_b = Reshape(bent, size)"""


@pytest.mark.parametrize("length", ["T", 6])
def test_it_finds_a_fault_in_layers_whose_tokens_are_padded(length):
    text = f"""g (float[2,{length},16] x, bool[2,1,1,{length}] keep) => (float[2,{length},16] y_b) {CONSTANTS}
        {{ {PRODUCT} {FIRST} {BETWEEN} {SECOND} }}"""
    weights = {"fill": LEAST, "by_row": np.array([-1, 16]), "between": (16, 16), **WEIGHTS}
    model = parse(text, **weights)
    result = convert(model).model
    feed = {"x": np.random.default_rng(0).standard_normal((2, 6, 16), np.float32), "keep": np.ones((2, 1, 1, 6), bool)}

    def steps():
        pair = normalised_copy(load(model)), emulate(load(result))
        return error_by_tensor(*pair, lambda each: run_plain(ir.to_proto(each), feed))

    assert "hidden_resized" in {node.output[0] for node in result.graph.node}
    assert 0 < {step.tensor: step.error for step in steps()}["hidden"] < 1e-2
    matrix = next(each for each in result.graph.initializer if each.name == "between")
    matrix.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(matrix), "between"))
    assert first_bad(steps(), 1e-2).tensor == "hidden"
