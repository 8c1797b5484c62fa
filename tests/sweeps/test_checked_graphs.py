"""Seeded random networks with dynamic axes: a passed result holds at other sizes, and `verify` fails a spoiled one."""

import random
import re
from copy import deepcopy
from functools import cache
from itertools import pairwise

import numpy as np
import onnx
import pytest

from amp_convert import verify_model
from helpers import all_nodes, convert, parse, relative_error, run_emulated, run_plain

pytestmark = pytest.mark.xdist_group("checked graphs")

KIND = "float[b,s,16]"
LAYERS = [
    "#h = MatMul($, #w)  #a = Add(#h, #b)  # = Relu(#a)",
    "#h = MatMul($, #w)  #g = Sigmoid(#h)  # = Mul(#h, #g)",
    "#h = MatMul($, #w)  #a = Add(#h, $)  # = LayerNormalization(#a, one)",
    "#h = MatMul($, #w)  #l = Mul(#h, large)  #k = MatMul(#l, #w)  #m = Mul(#k, large)  # = LayerNormalization(#m, one)",
    "#q = MatMul($, #w)  #k = Transpose<perm=[0,2,1]>($)  #s = MatMul(#q, #k)  #t = Mul(#s, quarter)  #p = Softmax(#t)"
    "  #o = MatMul(#p, $)  # = Add(#o, #q)",
    # Linear attention, whose sums grow with the length.
    "#h = MatMul($, #w)  #r = Abs(#h)  #e = Mul(#r, eight)  #k = Transpose<perm=[0,2,1]>(#e)  #g = MatMul(#k, #e)"
    "  #o = MatMul($, #g)  #n = LayerNormalization(#o, one)  # = Add(#n, #h)",
    "#h = MatMul($, #w)  #m = ReduceMean<axes=[1]>(#h)  # = Add(#h, #m)",
    f"# = If(flag) <then_branch = t () => ({KIND} #t) {{ #t = MatMul($, #w) }},"
    f" else_branch = e () => ({KIND} #e) {{ #h = MatMul($, #v)  #e = Tanh(#h) }}>",
    f'# = Loop(two, "", $) <body = l (int64 #i, bool #c, {KIND} #x) => (bool #d, {KIND} #l) {{ #d = Identity(#c)'
    "  #h = MatMul(#x, #w)  #l = Add(#h, #b) }>",
]


def draw(seed):
    rng, names = random.Random(seed), ["x", "l1_", "l2_", "l3_"]
    layers = [rng.choice(LAYERS).replace("#", name).replace("$", last) for last, name in pairwise(names)]
    head = "p = MatMul(l3_, boxes)  far = Mul(p, large)  c = MatMul(l3_, scores)  near = Sigmoid(c)  y = Concat<axis=2>(far, near)"
    text = f"g ({KIND} x, bool flag) => (float[b,s,12] y) {{ {'  '.join(layers)}  {head} }}"
    shapes = {
        name + part: shape for name in names[1:] for part, shape in (("w", (16, 16)), ("v", (16, 16)), ("b", (16,)))
    }
    numbers = dict(large=np.float32(300), quarter=np.float32(0.25), eight=np.float32(8), two=np.int64(2))
    weights = dict(rng.sample(sorted(shapes.items()), len(shapes)), boxes=(16, 4), scores=(16, 8))
    return parse(text, **weights, one=np.ones(16, np.float32), **numbers)


@cache
def checked(seed):
    return convert(draw(seed), check=True)


@pytest.mark.parametrize("seed", range(30))
def test_a_passed_result_holds_at_other_sizes(seed):
    model, result, rng = draw(seed), checked(seed), np.random.default_rng(seed)
    assert result.check.status == "passed" and result.summary()["heavy_ops"]["low"] >= 2
    for batch, length, flag in ((5, 1, True), (3, 7, False), (1, 2000, seed % 2 == 0)):
        feed = {"x": rng.standard_normal((batch, length, 16), np.float32), "flag": np.array(flag)}
        expected, actual = run_plain(model, feed)["y"], run_emulated(result.model, feed)["y"]
        assert max(relative_error(actual[..., part], expected[..., part]) for part in (slice(4), slice(4, None))) < 2e-2


@pytest.mark.parametrize("seed", range(30, 60))
def test_a_passed_result_holds_at_other_scales(seed):
    """The check's floats are standard normal. These have other spreads, means and tails, at sizes that it did not try."""
    result, rng = convert(model := draw(seed), check=True), np.random.default_rng(seed)
    stated = re.search(r"float inputs up to about (\S+)", str(result))
    for scale in (0.01, 0.2, 5, 30):
        shape = (rng.integers(3, 6), rng.integers(2, 300), 16)
        x = (scale * (rng.laplace(size=shape) + rng.uniform(-1, 1, 16))).astype(np.float32)
        if stated and np.abs(x).max() > float(stated[1]) / 2:
            continue
        feed = {"x": x, "flag": np.array(rng.random() < 0.5)}
        assert relative_error(run_emulated(result.model, feed)["y"], run_plain(model, feed)["y"]) < 1e-2, scale


def zero_channel(matrix, rng):
    return matrix * (np.arange(matrix.shape[1]) != rng.randrange(matrix.shape[1]))


@pytest.mark.parametrize("spoil", [zero_channel, lambda matrix, _: -matrix, lambda matrix, _: matrix * 1.5])
@pytest.mark.parametrize("seed", range(20))
def test_verify_fails_a_spoiled_result(seed, spoil):
    model, result, rng = draw(seed), deepcopy(checked(seed).model), random.Random(seed)
    # Before a norm, a weight may be scaled with no harm. That of a branch or a head may not.
    read = {name for node in all_nodes(result.graph) if node.op_type == "MatMul" for name in node.input}
    tensors = [each for each in result.graph.initializer if each.name in read and len(each.dims) == 2]
    tensor = rng.choice(
        [each for each in tensors if spoil is zero_channel or each.name.endswith(("v", "boxes", "scores"))]
    )
    contents = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(spoil(contents, rng).astype(contents.dtype), tensor.name))
    assert verify_model(model, result).status == "failed"
