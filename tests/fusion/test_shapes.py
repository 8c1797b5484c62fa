"""Shapes and constant folding, against the expected results of the onnx package's own node tests."""

import warnings
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from amp_convert.graph.normalise import normalise
from amp_convert.graph.shapes import Shapes, divide
from amp_convert.graph.shapes.dims import substitute, symbol, unknowns


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    plain = (case for case in found if len(case.model.graph.node) < 30)
    return [
        case
        for case in plain
        if all(isinstance(each, np.ndarray | np.generic) for part in case.data_sets[0] for each in part)
    ]


def results(case, proto):
    """The shapes, and each output with its expected array."""
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    model = ir.from_proto(proto)
    normalise(model)
    return Shapes(model), list(zip(model.graph.outputs, case.data_sets[0][1], strict=True))


def test_polynomials_divide_exactly_or_not_at_all():
    a, b = symbol(0), symbol(1)
    assert divide((a + b) * a * 12, (a + b) * 4) == a * 3
    assert divide(a * 6, 4) is divide(a + 1, a) is divide(a, b) is None


def test_constants_are_folded_to_the_expected_values():
    checked = 0
    for case in cases():
        proto = onnx.load_from_string(case.model.SerializeToString())
        for value, array in zip(proto.graph.input, case.data_sets[0][0], strict=True):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        del proto.graph.input[:]
        shapes, outputs = results(case, proto)
        for value, expected in outputs:
            if (contents := shapes.contents(value)) is not None and contents.dtype != object:
                checked += 1
                assert contents.dtype == expected.dtype and contents.shape == expected.shape, case.name
                np.testing.assert_allclose(contents, expected, rtol=2e-3, atol=1e-6, err_msg=case.name)
    assert checked > 150


def test_symbolic_sizes_give_the_expected_shapes():
    checked = 0
    for case in cases():
        proto, sizes = onnx.load_from_string(case.model.SerializeToString()), []
        for value, array in zip(list(proto.graph.input), case.data_sets[0][0], strict=True):
            if array.dtype == np.int64 and array.ndim < 2:
                proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
                proto.graph.input.remove(value)
                continue
            for dim in value.type.tensor_type.shape.dim:
                sizes.append(dim.dim_value)
                dim.ClearField("dim_value")
        shapes, outputs = results(case, proto)
        for value, expected in outputs:
            for dim, size in zip(shapes[value], expected.shape, strict=True) if shapes[value] is not None else ():
                if all(number < len(sizes) for number in unknowns(dim)):
                    checked += 1
                    assert substitute(dim, sizes.__getitem__) == size, case.name
    assert checked > 1500
