"""Norms over any axes, and the other fp32 islands that CUDA can do without: each is exact, and near misses stay."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert import OpLists
from amp_convert.targets import TARGETS
from amp_convert.transforms.canonicalize import canonicalize
from amp_convert.transforms.finalize import finalize
from amp_convert.transforms.fuse import fuse
from graphs import ints, prepared
from helpers import (
    casts,
    convert,
    dry_run,
    in_fp32,
    on_every_card,
    op_counts,
    parse,
    relative_error,
    run_emulated,
    run_plain,
    standard_feed,
    worst_error,
)

CUDA, f32 = TARGETS["cuda"], np.float32
FIXED, OPEN = "2,20,6,6", "B,20,H,W"
NUMBERS = dict(one=1, two=2, minus_half=-0.5, eps=1e-5, tiny=1e-12, least=1e-15, large=0.5, steep=40, ratio=36 / 35)
WEIGHTS = {name: f32(number) for name, number in NUMBERS.items()} | dict(
    w=(20, 20, 1, 1),
    bw=(20,),
    v=(20, 20, 1, 1),
    g=np.linspace(0.5, 1.5, 20, dtype=f32).reshape(1, 20, 1, 1),
    b=np.linspace(-1, 1, 20, dtype=f32).reshape(20, 1, 1),
    gamma=np.linspace(0.5, 1.5, 20, dtype=f32),
    beta=(20,),
    ones=np.ones(20, f32),
    zeros=np.zeros(20, f32),
    first=ints(0),
    channels=ints(1),
    rows=ints(2),
    last=ints(-1),
    pixels=ints(2, 3),
    flat=ints(0, 0, -1),
    column=ints(0, 0, 1, 1),
    heads=ints(0, 2, 10, -1),
)


def between_layers(body, shape=FIXED, opset=17):
    """The body makes `t` of `h`."""
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ h = Conv(x, w, bw)  {body}  y = Conv(t, v) }}"
    return parse(text, opset, **WEIGHTS)


def feeds(model):
    return [standard_feed(model, size) for size in (3, 5)]


def exactly_folded(model):
    """The ops after CUDA's folds. Written out in fp32, they must equal the original."""
    graph = prepared(model)
    canonicalize(graph, CUDA)
    ops = [node.op_type for node in graph.graph]
    assert_equal(graph, model)
    return ops


def exactly_fused(model):
    """The kinds of fusion that are made in fp32, where the result must equal the original."""
    graph = prepared(model)
    canonicalize(graph, CUDA)
    kinds = {each.kind for each in fuse(graph, CUDA, ir.DataType.FLOAT).outcomes if each.op}
    assert_equal(graph, model)
    return kinds


def assert_equal(graph, model):
    finalize(graph, CUDA)
    onnx.checker.check_model(result := ir.to_proto(graph), full_check=True)
    for feed in feeds(model):
        assert relative_error(run_plain(result, feed)["y"], run_plain(model, feed)["y"]) < 1e-5


def assert_has_no_island(model):
    result = convert(model)
    assert not in_fp32(result)
    assert all(worst_error(model, result.model, feed) < 4e-3 for feed in feeds(model))
    return result


def assert_launches_no_more(model, result, tmp_path):
    onnx.save(model, tmp_path / "original.onnx")
    result.save(tmp_path / "converted.onnx")
    np.savez(tmp_path / "feed.npz", **standard_feed(model))
    original, converted = dry_run(
        tmp_path / "original.onnx", tmp_path / "converted.onnx", "--inputs", tmp_path / "feed.npz"
    )
    assert converted["run"]["launches"] <= original["run"]["launches"] + 2


def centred(axes, tail="t = Div(d, sd)"):
    return f"""mu = ReduceMean<axes={axes}>(h)  d = Sub(h, mu)  sq = Mul(d, d)  var = ReduceMean<axes={axes}>(sq)
        e = Add(var, eps)  sd = Sqrt(e)  {tail}"""


AFFINE = "u = Div(d, sd)  s = Mul(u, g)  t = Add(s, b)"
EARLY_SCALE = "s = Mul(g, d)  u = Div(s, sd)  t = Add(u, b)"
FLATTENED = """f = Reshape(h, flat)  m = ReduceMean<axes=[2]>(f)  c = Sub(f, m)  sq = Mul(c, c)
    var = ReduceMean<axes=[2], keepdims=0>(sq)  unbiased = Mul(var, ratio)  e = Add(unbiased, eps)  r = Sqrt(e)
    sd = Reshape(r, column)  mu = Reshape(m, column)  d = Sub(h, mu)  t = Div(d, sd)"""
AXIS_BY_AXIS = """m = ReduceMean<axes=[3]>(h)  mu = ReduceMean<axes=[2]>(m)  d = Sub(h, mu)  sq = Mul(d, d)
    n = ReduceMean<axes=[2]>(sq)  var = ReduceMean<axes=[3]>(n)  e = Add(var, eps)  sd = Sqrt(e)  t = Div(d, sd)"""
DEMODULATION = """sq = Pow(h, two)  s = ReduceSum<keepdims=0>(sq, pixels)  e = Add(s, eps)  r = Sqrt(e)  i = Div(one, r)
    k = Reshape(i, column)  t = Mul(h, k)"""
STYLE = "k = Conv(x, v)  style = GlobalMaxPool(k)"
INVERSE_ROOT = "i = Reciprocal(sd)  s = Mul(style, d)  u = Mul(s, i)  t = Add(u, style)"
STYLED_ROOT = "i = Reciprocal(sd)  s = Mul(style, i)  t = Mul(d, s)"
# As the exporters write torch.var over axes whose sizes are open.
UNBIASED = FLATTENED.replace(
    "unbiased = Mul(var, ratio)",
    """sizes = Shape(f)  along = Gather(sizes, rows)  count = ReduceProd<keepdims=0>(along)  n = Cast<to=1>(count)
    total = Mul(var, n)  less = Sub(n, one)  unbiased = Div(total, less)""",
)
LENGTH = "n = ReduceL2<axes=[1]>(h)"
NORMS = {
    "instance": ("LayerNormalization", centred([2, 3])),
    "instance, with parameters": ("LayerNormalization", centred([2, 3], AFFINE)),
    "instance, flattened and unbiased": ("LayerNormalization", FLATTENED),
    "instance, styled early": ("LayerNormalization", f"{STYLE}  {centred([2, 3], INVERSE_ROOT)}"),
    "instance, with a styled root": ("LayerNormalization", f"{STYLE}  {centred([2, 3], STYLED_ROOT)}"),
    "instance, axis by axis": ("LayerNormalization", AXIS_BY_AXIS),
    "channels first": ("LayerNormalization", centred([1], AFFINE)),
    "channels first, scaled early": ("LayerNormalization", centred([1], EARLY_SCALE)),
    "whole image": ("LayerNormalization", centred([1, 2, 3], AFFINE)),
    "whole image, scaled early": ("LayerNormalization", centred([1, 2, 3], EARLY_SCALE)),
    "axes apart": ("LayerNormalization", centred([1, 3])),
    "pixel norm": (
        "RMSNormalization",
        "sq = Mul(h, h)  m = ReduceMean<axes=[1]>(sq)  e = Add(m, eps)  r = Sqrt(e)  t = Div(h, r)",
    ),
    "pixel norm with no epsilon": (
        "RMSNormalization",
        "sq = Mul(h, h)  m = ReduceMean<axes=[1]>(sq)  r = Sqrt(m)  i = Reciprocal(r)  t = Mul(h, i)",
    ),
    "length with a floor": (
        "LpNormalization",
        f"{LENGTH}  c = Clip(n, tiny)  s = Shape(h)  e = Expand(c, s)  t = Div(h, e)",
    ),
    "length with an offset": ("LpNormalization", f"{LENGTH}  e = Add(n, eps)  t = Div(h, e)"),
    "length with a high floor": ("LpNormalization", f"{LENGTH}  e = Max(n, large)  t = Div(h, e)"),
    "floor under the root": (
        "LpNormalization",
        "sq = Mul(h, h)  s = ReduceSum(sq, channels)  e = Max(s, large)  r = Sqrt(e)  i = Reciprocal(r)  t = Mul(i, h)",
    ),
    "sum of magnitudes": (
        "LpNormalization",
        "m = Abs(h)  n = ReduceSum(m, channels)  c = Clip(n, tiny)  s = Shape(h)  e = Expand(c, s)  t = Div(h, e)",
    ),
    "length of an image": ("LpNormalization", "n = ReduceL2<axes=[2,3]>(h)  e = Max(n, tiny)  t = Div(h, e)"),
}
NEAR_MISSES = {
    "other axes for the variance": centred([2, 3]).replace("axes=[2, 3]", "axes=[1]", 1),
    "the variance is read elsewhere": centred([1], "u = Div(d, sd)  t = Add(u, var)"),
    "statistics on the wrong axes": DEMODULATION.replace("pixels", "rows").replace(
        "Reshape(i, column)", "Unsqueeze(i, last)"
    ),
    "the length of another tensor": "n = ReduceL2<axes=[1]>(x)  t = Div(h, n)",
    "a length with a ceiling": f"{LENGTH}  c = Clip(n, tiny, one)  t = Div(h, c)",
    "a sum with its signs": "m = Relu(h)  n = ReduceSum(m, channels)  e = Add(n, large)  t = Div(h, e)",
    "the root of an L1 length": "n = ReduceL1<axes=[1]>(h)  r = Sqrt(n)  t = Div(h, r)",
    "a squared length": f"{LENGTH}  q = Mul(n, n)  t = Div(h, q)",
}


@pytest.mark.parametrize("shape", [FIXED, OPEN])
@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_over_any_axes_is_one_node_in_16_bits(name, opset, shape):
    unit, body = NORMS[name]
    model = between_layers(body, shape, opset)
    ops = exactly_folded(model)
    assert ops.count(unit) == 1 and not any(op.startswith("Reduce") for op in ops)
    assert_has_no_island(model)


def test_a_sum_of_squares_under_a_root_is_an_rms_norm():
    model = between_layers(DEMODULATION)
    assert exactly_folded(model) == ["Conv", "RMSNormalization", "Conv"]
    assert_has_no_island(model)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_no_norm(name):
    ops = exactly_folded(between_layers(NEAR_MISSES[name]))
    assert any(op.startswith("Reduce") for op in ops) and {"LayerNormalization", "LpNormalization"}.isdisjoint(ops)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("epsilon", ["eps", "large"])
def test_an_unbiased_variance_over_open_axes_keeps_the_weight_of_its_epsilon(epsilon, opset):
    model = between_layers(UNBIASED.replace("eps", epsilon), OPEN, opset)
    ops = exactly_folded(model)
    assert ops.count("LayerNormalization") == 1 and "ReduceMean" not in ops
    result = convert(model, check=True)
    assert "t" not in in_fp32(result) and all(worst_error(model, result.model, feed) < 4e-3 for feed in feeds(model))


@pytest.mark.dry_run
def test_an_unbiased_variance_over_open_axes_launches_no_more_than_it_did(tmp_path):
    model = between_layers(UNBIASED, OPEN)
    assert_launches_no_more(model, convert(model), tmp_path)


@pytest.mark.parametrize("change", [("Gather(sizes, rows)", "Gather(sizes, first)"), ("Sub(n, one)", "Sub(n, two)")])
def test_another_ratio_of_sizes_is_no_unbiased_variance(change):
    assert "LayerNormalization" not in exactly_folded(between_layers(UNBIASED.replace(*change), OPEN))


@pytest.mark.parametrize(("scaled", "is_folded"), [("Mul(z, d)", True), ("Mul(g, d)", False)])
def test_a_variance_may_be_expanded_to_the_batch_that_the_style_brings_anyway(scaled, is_folded):
    tail = (
        f"sizes = Shape(z)  wide = Expand(var, sizes)  e = Add(wide, eps)  sd = Sqrt(e)  s = {scaled}  y = Div(s, sd)"
    )
    body = centred([2, 3]).partition("e = Add")[0]
    model = parse(f"g (float[{OPEN}] h, float[N,20,1,1] z) => (float[?,20,H,W] y) {{ {body} {tail} }}", **WEIGHTS)
    graph = prepared(model)
    canonicalize(graph, CUDA)
    assert ("LayerNormalization" in [node.op_type for node in graph.graph]) == is_folded
    finalize(graph, CUDA)
    feed = standard_feed(model)
    feed["h"] = feed["h"][:1]
    actual, expected = (run_plain(each, feed)["y"] for each in (ir.to_proto(graph), model))
    assert actual.shape == expected.shape and relative_error(actual, expected) < 1e-5


def test_no_such_fold_crosses_an_excluded_node_or_is_made_for_another_target():
    for options in ({"exclude": "sq"}, {"target": "onnx"}):
        assert "sq" in in_fp32(convert(between_layers(centred([1])), **options))


def test_a_vector_of_zeros_keeps_its_length_of_zero():
    model = between_layers("z = Mul(h, x)  n = ReduceL2<axes=[1]>(z)  e = Max(n, tiny)  t = Div(z, e)")
    assert worst_error(model, convert(model).model, {"x": np.zeros((2, 20, 6, 6), f32)}) == 0


@pytest.mark.dry_run
def test_each_norm_runs_on_cuda_with_no_cast_of_its_own_down_to_one_pixel(tmp_path):
    paths = []
    for index, (_, body) in enumerate(NORMS.values()):
        for opset in (13, 17):
            paths.append(tmp_path / f"{index}-{opset}.onnx")
            convert(between_layers(body, OPEN, opset)).save(paths[-1])
    sizes = {str(size): {"x": np.ones((size, 20, size, size), f32)} for size in (1, 3)}
    for found in on_every_card(paths, sizes, tmp_path, [90]):
        assert (found["casts"], found["memcpy"]) == (2, 0) and "ReduceMean" not in found["ops"], found["model"]


def test_an_l1_length_keeps_an_offset_that_tells():
    model = between_layers("n = ReduceL1<axes=[1]>(h)  e = Add(n, large)  t = Div(h, e)")
    assert exactly_folded(model) == ["Conv", "LpNormalization", "Conv"]
    assert_has_no_island(model)


@pytest.mark.parametrize(("axis", "read"), [(1, "Cast"), (2, "Abs")])
def test_a_length_over_what_may_be_one_entry_drops_its_sign_first(axis, read):
    model = between_layers(f"n = ReduceL1<axes=[{axis}]>(h)  e = Add(n, large)  t = Div(h, e)", OPEN)
    nodes = convert(model, target="rocm").model.graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    assert [makers[node.input[0]] for node in nodes if node.op_type == "ReduceL1"] == [read]


DEVIATION = "mu = ReduceMean<axes=[1]>(h)  d = Sub(h, mu)  sq = Mul(d, d)  {}  sd = Sqrt(var)  e = Add(sd, large)  t = Div(d, e)"


@pytest.mark.parametrize(
    ("variance", "is_folded"),
    [
        ("var = ReduceMean<axes=[1]>(sq)", True),
        ("m = ReduceMean<axes=[1]>(sq)  var = Mul(m, ratio)", True),
        ("var = ReduceSum(sq, channels)", True),
        ("var = ReduceMean<axes=[2]>(sq)", False),
        ("m = ReduceMean<axes=[1]>(sq)  var = Add(m, sq)", False),
    ],
)
def test_a_deviation_with_its_epsilon_outside_the_root_is_one_reduction(variance, is_folded):
    ops = exactly_folded(between_layers(DEVIATION.format(variance), OPEN))
    assert ("Sqrt" not in ops) == is_folded


@pytest.mark.parametrize(("axis", "is_mean"), [("rows", True), ("last", False)])
def test_a_sum_that_is_divided_by_its_own_count_is_a_mean(axis, is_mean):
    body = (
        f"s = ReduceSum(h, rows)  z = Shape(h)  n = Gather(z, {axis})  c = Cast<to=1>(n)  m = Div(s, c)  t = Add(h, m)"
    )
    assert ("ReduceMean" in exactly_folded(between_layers(body, OPEN))) == is_mean


SHORT_LENGTHS = {
    "a deviation with no centring": centred([1], "t = Div(h, sd)"),
    "its inverse root": centred([1], "i = Pow(e, minus_half)  t = Mul(i, h)"),
    "an epsilon outside the root": DEVIATION.format("var = ReduceMean<axes=[1]>(sq)").replace("large", "least"),
    "a demodulation behind its layer": f"""{STYLE}  m = Mul(h, style)  sq = Mul(m, m)  s = ReduceSum<keepdims=0>(sq, channels)
        e = Add(s, eps)  r = Sqrt(e)  i = Div(one, r)  u = Unsqueeze(i, channels)  t = Mul(k, u)""",
}


@pytest.mark.parametrize("name", SHORT_LENGTHS)
def test_a_division_by_a_short_length_is_16_bit_and_takes_a_blank_image(name):
    model = between_layers(SHORT_LENGTHS[name].replace("sd = Sqrt(e)  i =", "i ="), OPEN)
    model.graph.node[0].input.pop()
    assert "ReduceL2" in exactly_folded(model)
    blank = {"x": np.zeros((1, 20, 2, 2), f32)}
    assert not run_emulated(assert_has_no_island(model).model, blank)["y"].any()


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("n = ReduceL2<axes=[2,3]>(k)  t = Div(h, n)", OPEN),
        ("n = ReduceL2<axes=[1,2,3]>(k)  t = Div(h, n)", "1,20,32,32"),
        ("n = ReduceL2<axes=[1]>(k)  i = Div(one, n)  t = Add(h, i)", FIXED),
        ("n = ReduceL2<axes=[1]>(k)  t = Sub(h, n)", FIXED),
    ],
    ids=["open", "long", "inverted", "subtracted"],
)
def test_any_other_length_stays_fp32(body, shape):
    assert "n" in in_fp32(convert(between_layers(f"k = Relu(h)  {body}", shape)))


def test_a_cosine_takes_two_lengths():
    body = """k = Conv(x, v)  a = Mul(h, h)  c = Mul(k, k)  sa = ReduceSum(a, channels)  sc = ReduceSum(c, channels)
        p = Mul(sa, sc)  r = Sqrt(p)  t = Div(h, r)"""
    assert exactly_folded(between_layers(body, OPEN)).count("ReduceL2") == 2


@pytest.mark.parametrize(("opset", "kernel"), [(13, "Softplus"), (18, "Mish")])
def test_mish_is_16_bit_however_large_its_input(opset, kernel):
    model = between_layers("s = Softplus(h)  k = Tanh(s)  t = Mul(k, h)", OPEN, opset)
    assert exactly_folded(model) == ["Conv", "Mish", "Conv"]
    result, loud = assert_has_no_island(model).model, {"x": standard_feed(model)["x"] * 100}
    assert op_counts(result)[kernel] == 1 and worst_error(model, result, loud) < 4e-3


INVERSE_IN_EINSUM = """r = Reshape(h, heads)  q = Relu(r)  kv = Einsum<equation="bhdn,bhen->bhde">(q, r)  s = ReduceSum<keepdims=0>(q, last)
    d = Einsum<equation="bhdn,bhd->{0}">(q, s)  e = Add(d, eps)  i = Reciprocal(e)
    o = Einsum<equation="bhdn,{0},bhde->bhen">(q, i, kv)  z = Shape(h)  t = Reshape(o, z)"""


@pytest.mark.parametrize(("axes", "is_folded"), [("bhn", True), ("bnh", False), ("bhd", False)])
def test_linear_attention_may_divide_inside_an_einsum(axes, is_folded):
    model = between_layers(INVERSE_IN_EINSUM.format(axes))
    assert ("Reciprocal" not in exactly_folded(model)) == is_folded
    assert not is_folded or assert_has_no_island(model)


@pytest.mark.parametrize(("exponent", "is_low"), [("minus_half", True), ("two", False)])
def test_the_root_of_a_size_widens_nothing(exponent, is_low):
    body = f"z = Shape(h)  n = Gather(z, rows)  c = Cast<to=1>(n)  p = Pow(c, {exponent})  t = Mul(h, p)"
    assert ("t" not in in_fp32(convert(between_layers(body, OPEN)))) == is_low


BATCH_NORM = "BatchNormalization({}, gamma, beta, bw, gamma)"
SIGNED = "BatchNormalization({}, beta, beta, bw, gamma)"


@pytest.mark.parametrize(
    ("body", "between"),
    [
        (f"r = Relu(h)  t = {SIGNED.format('r')}", ["Relu"]),
        (f"m = Add(h, x)  n = {BATCH_NORM.format('m')}  t = Relu(n)", ["Add", "Add", "Relu"]),
        (f"m = Add(h, x)  n = {BATCH_NORM.format('m')}  t = LeakyRelu<alpha=0.3>(n)", ["Add", "Add", "LeakyRelu"]),
        (f"m = Add(h, x)  n = {SIGNED.format('m')}  t = Relu(n)", ["Add", "BatchNormalization", "Relu"]),
        (f"m = Add(h, x)  n = {BATCH_NORM.format('m')}  t = Tanh(n)", ["Add", "BatchNormalization", "Tanh"]),
    ],
)
def test_a_batch_norm_goes_into_the_next_layer_where_that_is_exact(body, between):
    assert exactly_folded(between_layers(body, OPEN)) == ["Conv", *between, "Conv"]


@pytest.mark.parametrize(
    ("shape", "activation", "arithmetic"),
    [("B,20,6,6", "Tanh", 0), (OPEN, "Relu", 1), ("1,20,H,W", "Relu", 1), (OPEN, "Tanh", 2)],
)
def test_what_follows_the_kernel_of_an_instance_norm_with_a_scale_for_each_channel(shape, activation, arithmetic):
    model = between_layers(f"n = InstanceNormalization(h, gamma, beta)  t = {activation}(n)", shape)
    exactly_folded(model)
    ops = op_counts(assert_has_no_island(model).model)
    assert (ops["LayerNormalization"], ops["Mul"] + ops["Add"]) == (1, arithmetic)


INSTANCE_NORM = "t = InstanceNormalization(h, gamma, beta)"
STYLED = """n = InstanceNormalization(h, ones, zeros)  k = Conv(x, v)  style = GlobalMaxPool(k)  shift = Neg(style)
    s = Mul(style, n)  t = Add(s, shift)"""


def batches_of_instance_norms(model):
    """The size of the batch that each 16-bit InstanceNormalization gets. 0 if it is open."""
    graph = prepared(model).graph
    data = [node.inputs[0] for node in graph if node.op_type == "InstanceNormalization"]
    return [each.shape[0] if isinstance(each.shape[0], int) else 0 for each in data if each.dtype.bitwidth == 16]


@pytest.mark.parametrize(
    ("body", "shape", "opset", "batches"),
    [
        (INSTANCE_NORM, "1,20,H,W", 17, [1]),
        (INSTANCE_NORM, "1,20,6,6", 17, []),
        (INSTANCE_NORM, FIXED, 17, []),
        (INSTANCE_NORM, OPEN, 13, []),
        (INSTANCE_NORM, FIXED, 7, []),
        (STYLED, FIXED, 17, [1]),
        (STYLED, OPEN, 17, [1]),
    ],
)
def test_cudas_16_bit_instance_norm_never_gets_more_than_one_image(body, shape, opset, batches):
    result = assert_has_no_island(between_layers(body, shape, opset))
    assert batches_of_instance_norms(result.model) == batches


@pytest.mark.parametrize("shape", [FIXED, OPEN])
@pytest.mark.parametrize(
    ("kind", "body", "is_made"),
    [
        ("adaptive instance norm", STYLED, True),
        ("adaptive instance norm", STYLED.replace("ones", "gamma"), False),
        ("adaptive instance norm", STYLED.replace("GlobalMaxPool", "Relu"), False),
        ("bias before a norm", INSTANCE_NORM, True),
        ("bias before a norm", centred([2, 3]), True),
        ("bias before a norm", centred([1, 2, 3]), False),
        ("bias before a norm", "n = InstanceNormalization(h, gamma, beta)  t = Add(n, h)", False),
        ("BatchNorm as arithmetic", "r = Add(h, x)  t = BatchNormalization(r, gamma, beta, bw, gamma)", True),
        (
            "BatchNorm as arithmetic",
            "r = Add(h, x)  s = Mul(g, r)  t = BatchNormalization(s, gamma, beta, bw, gamma)",
            True,
        ),
        (
            "BatchNorm as arithmetic",
            "m = ReduceMax<axes=[0,2,3], keepdims=0>(x)  r = Relu(h)  t = BatchNormalization(r, gamma, beta, m, gamma)",
            False,
        ),
    ],
)
def test_a_fusion_around_a_norm_is_exact(kind, body, is_made, shape):
    assert (kind in exactly_fused(between_layers(body, shape))) == is_made


SNAKE = "a = Mul(g, h)  s = Sin(a)  p = Pow(s, two)  i = Reciprocal(g)  q = Mul(i, p)  t = Add(h, q)"


@pytest.mark.parametrize(
    "body",
    [
        SNAKE,
        "f = Exp(b)  a = Mul(h, f)  s = Sin(a)  p = Mul(s, s)  e = Add(f, least)  q = Div(p, e)  t = Add(q, h)",
        "f = Mul(two, g)  a = Mul(f, h)  c = Cos(a)  p = Sub(one, c)  q = Div(p, f)  t = Add(h, q)",
    ],
)
def test_snake_is_16_bit(body):
    model = between_layers(body)
    assert "Pow" not in exactly_folded(model)
    assert_has_no_island(model)


@pytest.mark.parametrize("body", [SNAKE.replace("Mul(g, h)", "Mul(steep, h)"), SNAKE.replace("Add(h, q)", "Add(x, q)")])
def test_the_angle_of_a_steep_snake_or_of_any_other_sine_stays_fp32(body):
    assert "a" in in_fp32(convert(between_layers(body)))


def linear_attention(division, kernel="Relu"):
    return between_layers(
        f"""f = Reshape(h, heads)  q = {kernel}(f)  kt = Transpose<perm=[0,1,3,2]>(q)  kv = MatMul(f, kt)  a = MatMul(kv, q)
        ks = ReduceSum(q, last)  kst = Transpose<perm=[0,1,3,2]>(ks)  total = MatMul(kst, q)  {division}
        s = Shape(h)  t = Reshape(o, s)"""
    )


@pytest.mark.parametrize(
    "division",
    [
        "e = Add(total, least)  o = Div(a, e)",
        "e = Add(eps, total)  i = Reciprocal(e)  o = Mul(i, a)",
        "e = Clip(total, eps)  o = Div(a, e)",
        "m = Mul(q, ks)  dot = ReduceSum(m, rows)  e = Add(dot, eps)  o = Div(a, e)",
        "n = Squeeze(total, rows)  e = Add(n, eps)  i = Div(one, e)  u = Unsqueeze(i, rows)  o = Mul(a, u)",
    ],
)
def test_linear_attention_divides_in_16_bits(division):
    model = linear_attention(division)
    assert "Add" not in exactly_folded(model)
    assert len(casts(assert_has_no_island(model).model)) == 2


def test_a_floor_under_the_divisor_stays_a_floor():
    model = linear_attention("e = Max(total, eps)  o = Div(a, e)")
    model.graph.node[0].input.pop()
    graph, quiet = prepared(model), {"x": standard_feed(model)["x"] * 2e-3}
    canonicalize(graph, CUDA)
    finalize(graph, CUDA)
    assert relative_error(run_plain(ir.to_proto(graph), quiet)["y"], run_plain(model, quiet)["y"]) < 1e-5


def test_a_query_that_matches_no_key_gives_zeros():
    model = linear_attention("e = Add(total, least)  o = Div(a, e)")
    model.graph.node[0].input.pop()
    assert worst_error(model, convert(model).model, {"x": np.zeros((2, 20, 6, 6), f32)}) == 0


def test_a_divisor_that_may_be_negative_keeps_its_epsilon_in_fp32():
    assert "e" in in_fp32(convert(linear_attention("e = Add(total, least)  o = Div(a, e)", "Tanh")))


@pytest.mark.parametrize(
    ("reduction", "shape", "options", "is_low"),
    [
        ("t = ReduceSum(h, rows)", FIXED, {}, True),
        ("t = ReduceSum(h, last)", OPEN, {}, True),
        ("t = ReduceMean<axes=[2]>(h)", FIXED, {}, True),
        ("t = ReduceMean<axes=[2]>(h)", OPEN, {}, False),
        ("t = ReduceMean<axes=[3]>(h)", FIXED, {}, False),
        ("t = ReduceSum(h, first)", FIXED, {}, False),
        ("s = ReduceSum(h, rows)  t = Div(s, steep)", FIXED, {}, False),
        ("t = ReduceSum(h, rows)", FIXED, {"target": "onnx"}, False),
        ("t = ReduceSum(h, rows)", FIXED, {"lists": OpLists.preset().move(fp32="ReduceSum")}, False),
    ],
)
def test_a_sum_that_the_next_layer_rounds_is_16_bit_where_its_kernel_adds_in_fp32(reduction, shape, options, is_low):
    text = f"g (float[{shape}] x) => (float[?,20,?,?] y) {{ h = Conv(x, w, bw)  {reduction}  y = Conv(t, v) }}"
    model = parse(text, **WEIGHTS)
    result = convert(model, **options)
    assert ("t" not in in_fp32(result)) == is_low and worst_error(model, result.model) < 2e-3


def test_a_scale_after_a_logarithm_goes_into_the_next_layer():
    assert "Mul" not in exactly_folded(between_layers("s = Sigmoid(h)  l = Log(s)  t = Mul(l, large)"))


def channels_last(body):
    """Three stages of convolutions and a pool, as a channels-last framework exports them. The body makes `z` of `c`."""
    lines = ["z0 = Transpose<perm=[0,2,3,1]>(x)"]
    for n in range(1, 10):
        lines += [f"f{n} = Transpose<perm=[0,3,1,2]>(z{n - 1})  h{n} = Conv(f{n}, w, bw)"]
        lines += [f"p{n} = MaxPool<kernel_shape=[1,1]>(h{n})" if n % 3 == 0 else f"p{n} = Identity(h{n})"]
        lines += [f"c{n} = Transpose<perm=[0,2,3,1]>(p{n})", body.replace("#", str(n))]
    return parse(f"g (float[{FIXED}] x) => (float[2,6,6,20] z9) {{ {'  '.join(lines)} }}", 17, **WEIGHTS)


@pytest.mark.dry_run
@pytest.mark.parametrize(
    "body",
    [
        "a#, b# = Split<axis=3>(c#)  r# = Relu(a#)  z# = Concat<axis=3>(b#, r#)",
        "n# = Mul(c#, large)  k# = Greater(c#, n#)  z# = Where(k#, c#, n#)",
        "m# = ReduceMean<axes=[1,2]>(c#)  s# = Sigmoid(m#)  z# = Mul(c#, s#)",
    ],
    ids=["split", "where", "squeeze and excite"],
)
def test_transposes_that_the_runtime_drops_lead_to_no_change_of_layout(body, tmp_path):
    model = channels_last(body)
    result = convert(model)
    assert not op_counts(result.model)["NhwcConv"] and worst_error(model, result.model) < 1e-2
    assert_launches_no_more(model, result, tmp_path)


@pytest.mark.dry_run
def test_work_on_weights_alone_is_done_when_the_model_loads_and_stores_nothing_more(tmp_path):
    text = """g (float[B,64] x) => (float[B,128] y) { n = LayerNormalization(table, gain)  p = MatMul(n, w)  r = Relu(p)
        pt = Transpose(r)  q = MatMul(x, w)  y = MatMul(q, pt) }"""
    model = parse(text, table=(128, 64), gain=(64,), w=(64, 64))
    result = convert(model)
    assert result.model.ByteSize() < 0.55 * model.ByteSize() and worst_error(model, result.model) < 2e-3
    result.save(tmp_path / "model.onnx")
    assert dry_run(tmp_path / "model.onnx")[0]["ops"] == {"Cast": 2, "MatMul": 2}


@pytest.mark.parametrize(("peak", "is_low"), [(1, True), (1e5, False)])
def test_an_input_that_was_seen_to_fit_does_not_widen_a_residual_stream_with_no_norm(peak, is_low):
    text = (
        f"g (float[{FIXED}] x) => (float[{FIXED}] y) {{ h = Conv(x, w)  r = Add(x, h)  k = Conv(r, v)  y = Add(r, k) }}"
    )
    model = parse(text, **WEIGHTS)
    feed = {"x": standard_feed(model)["x"] * f32(peak)}
    result = convert(model, check=True, data=feed)
    assert in_fp32(result).isdisjoint({"r", "y"}) == is_low and worst_error(model, result.model, feed) < 2e-3


PALE = {
    "instance norm": "h = Conv(x, w, bw)  t = InstanceNormalization(h, gamma, beta)",
    "reflected edges": 'p = Pad<mode="reflect">(x, edges)  h = Conv(p, w, bw)  t = InstanceNormalization(h, gamma, beta)',
    "a group for each channel": """h = Conv(x, w, bw)  s = Shape(h)  r = Reshape(h, flat)
        n = InstanceNormalization(r, ones, zeros)  t = Reshape(n, s)""",
    "spelled out": """h = Conv(x, w, bw)  m = ReduceMean<axes=[2,3]>(h)  d = Sub(h, m)  q = Mul(d, d)
        var = ReduceMean<axes=[2,3]>(q)  e = Add(var, eps)  root = Sqrt(e)  t = Div(d, root)""",
}


def stem(body):
    text = f"g (float[B,3,H,W] x) => (float[B,20,Y,X] y) {{ {body}  y = Conv(t, v) }}"
    weights = WEIGHTS | {"w": (20, 3, 1, 1), "ten": np.ones(10, f32)}
    return parse(text, edges=ints(0, 0, 1, 1, 0, 0, 1, 1), pairs=ints(0, 10, -1), **weights)


@pytest.mark.parametrize("form", PALE)
def test_an_instance_norm_does_not_magnify_the_rounding_of_a_pale_image(form):
    result = convert(model := stem(PALE[form]))
    pale = 0.9 + 0.01 * np.random.default_rng(0).random((2, 3, 12, 9), f32)
    assert result.plan.low_heavy_ops == 2 and worst_error(model, result.model, {"x": pale}) < 2e-3


@pytest.mark.parametrize(
    "body",
    [
        "h = Conv<pads=[1,1,1,1]>(x, w, bw)  t = InstanceNormalization(h, gamma, beta)",
        "h = Conv(x, w, bw)  n = InstanceNormalization(h, gamma, beta)  t = Add(n, h)",
        "h = Conv(x, w, bw)  s = Shape(h)  r = Reshape(h, pairs)  n = InstanceNormalization(r, ten, ten)  t = Reshape(n, s)",
    ],
    ids=["zeros around", "residual", "groups of two"],
)
def test_the_image_keeps_its_mean_where_the_norm_would_not_take_it_out(body):
    assert "Sub" not in exactly_folded(stem(body))
