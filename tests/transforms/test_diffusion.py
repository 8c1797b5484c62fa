"""GroupNorm, channels-last and the ops around them. They have no CPU kernel, so the emulation runs them."""

import numpy as np
import onnx
import pytest

from amp_convert import Session
from graphs import fused, ints, reasons
from helpers import convert, on_every_card, op_counts, parse, relative_error, run_emulated, run_plain, worst_error

f32 = np.float32
IMAGE = "float[B,8,H,W]"
AFFINE = "b = Reshape(n, s)  m = Mul(b, gamma)  a = Add(m, beta)"
NORM = f"s = Shape(h)  r = Reshape(h, groups)  n = InstanceNormalization(r, ones, zeros)  {AFFINE}"
SILU = "g = Sigmoid(a)  act = Mul(g, a)"
WEIGHTS = dict(
    w=(8, 8, 3, 3), v=(8, 8, 1, 1), u=(8, 8, 1, 1), bw=(8,), bv=(8,), bu=(8,), gamma=(8, 1, 1), beta=(8, 1, 1),
    g8=(8,), b8=(8,), g2=(2,), b2=(2,), dense=(8, 8), ones=np.ones(2, f32), zeros=np.zeros(2, f32), eps=f32(1e-5),
    groups=ints(0, 2, -1), split=ints(0, 2, 4, -1), last=ints(2, 3), flat=ints(0, 8, -1), twice=f32([1, 1, 2, 2]),
)  # fmt: skip


def network(body, inputs=f"{IMAGE} x", result="float[B,C,Y,X]", opset=17, **weights):
    text = f"g ({inputs}) => ({result} y) {{ h = Conv<pads=[1,1,1,1]>(x, w, bw)  {body} }}"
    return parse(text, opset, 10, **WEIGHTS | weights)


def inputs_of(model, **sizes):
    rng, sizes = np.random.default_rng(0), {"B": 2, "H": 5, "W": 6} | sizes
    shapes = {
        each.name: [dim.dim_value or sizes[dim.dim_param] for dim in each.type.tensor_type.shape.dim]
        for each in model.graph.input
    }
    return {name: rng.standard_normal(shape, f32) for name, shape in shapes.items()}


def exactly_fused(model):
    """The ops after the fusions in fp32, where the result must equal the original."""
    result, _ = fused(model)
    for feed in (inputs_of(model), inputs_of(model, B=1, H=4, W=1)):
        actual = run_emulated(result, feed)
        assert all(relative_error(actual[name], each) < 1e-5 for name, each in run_plain(model, feed).items())
    return op_counts(result)


def by_means(shape, axes):
    return f"""s = Shape(h)  r = Reshape(h, {shape})  mean = ReduceMean<axes={axes}>(r)  d = Sub(r, mean)  q = Mul(d, d)
        var = ReduceMean<axes={axes}>(q)  e = Add(var, eps)  root = Sqrt(e)  n = Div(d, root)  {AFFINE}"""


SPELLINGS = {
    "instance norm": (NORM, {}),
    "parameters for each group": (NORM.replace("ones, zeros", "g2, b2"), {}),
    "no affine": (NORM.replace(AFFINE, "a = Reshape(n, s)"), {}),
    "the standard op": ("a = GroupNormalization<num_groups=2>(h, g8, b8)", {"opset": 21}),
    "means": (by_means("groups", "[2]"), {}),
    "means over two axes": (by_means("split", "[2,3]"), {}),
    "means of a fixed size": (by_means("groups", "[-1]"), {"inputs": "float[B,8,4,6] x"}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_group_norm_takes_its_silu_and_the_bias_before_it(name):
    body, options = SPELLINGS[name]
    counts = exactly_fused(network(f"{body}  {SILU}  y = Conv(act, v)", **options))
    assert (counts["SkipGroupNorm"], counts["NhwcConv"], counts["Transpose"]) == (1, 2, 2)
    assert counts.keys().isdisjoint(("Add", "Mul", "QuickGelu", "Sigmoid", "InstanceNormalization"))


def test_a_silu_whose_input_is_read_elsewhere_stays_apart():
    assert exactly_fused(network(f"{NORM}  {SILU}  y = Add(act, a)"))["QuickGelu"] == 1


def test_a_norm_of_flattened_pixels_and_its_tokens_need_no_transpose():
    body = f"""whole = Shape(h)  f = Reshape(h, flat)  {NORM.replace("(h", "(f")}  t = Transpose<perm=[0,2,1]>(a)
        k = MatMul(t, dense)  back = Transpose<perm=[0,2,1]>(k)  i = Reshape(back, whole)  o = Add(i, h)  y = Conv(o, v)"""
    counts = exactly_fused(network(body, gamma=(8, 1), beta=(8, 1)))
    assert (counts["SkipGroupNorm"], counts["Transpose"]) == (1, 2)


def test_groups_that_the_kernel_refuses_are_a_near_miss():
    model = parse(
        f"g (float[B,6,H,W] h) => (float[B,6,H,W] a) {{ {NORM} }}", **WEIGHTS | dict(gamma=(6, 1, 1), beta=(6, 1, 1))
    )
    result, outcomes = fused(model)
    assert "its groups have 3 channels" in reasons(outcomes) and op_counts(result)["InstanceNormalization"] == 1


@pytest.mark.parametrize(("length", "is_fused"), [("T", False), (32003, False), (32000, True), (1021, True)])
def test_a_length_that_one_block_of_threads_may_get_whole_is_a_near_miss(length, is_fused):
    text = f"g (float[B,8,{length}] x) => (float[B,8,{length}] a) {{ h = Conv(x, w)  {NORM} }}"
    result, outcomes = fused(parse(text, **WEIGHTS | dict(w=(8, 8, 1), gamma=(8, 1), beta=(8, 1))))
    assert (op_counts(result)["GroupNorm"], "no divisor" in reasons(outcomes)) == (is_fused, not is_fused)


def test_a_bias_that_a_group_shares_costs_a_flat_image_no_digits():
    model = network(f"{NORM}  y = Conv(a, v)", bw=np.repeat(f32([20, -9]), 4))
    converted, feed = convert(model).model, {"x": np.zeros((1, 8, 5, 6), f32)}
    assert op_counts(converted)["SkipGroupNorm"] == 1 and worst_error(model, converted, feed) < 2e-3


@pytest.mark.parametrize("layer", ["h = Identity(x)", "h = Conv(x, alike)"])
def test_a_norm_that_a_flat_image_reaches_with_its_channels_alike_is_a_near_miss(layer):
    text = f"g ({IMAGE} x) => ({IMAGE} y) {{ {layer}  {NORM}  y = Conv(a, v) }}"
    model = parse(text, **WEIGHTS, alike=np.eye(8, dtype=f32)[..., None, None])
    assert "a flat image" in reasons(fused(model)[1])
    assert worst_error(model, convert(model).model, {"x": np.full((2, 8, 4, 4), 255, f32)}) < 2e-3


def test_the_check_sees_a_variance_that_the_kernel_would_lose():
    # Only the first plane is lit, which these filters copy. A flat image would set their channels apart.
    filters = np.stack([np.ones(8), np.arange(8)], 1).astype(f32)[..., None, None]
    model = parse(f"g (float[B,2,H,W] x) => ({IMAGE} a) {{ h = Conv(x, w)  {NORM} }}", **WEIGHTS | {"w": filters})
    noise = np.sign(inputs_of(model)["x"])
    for mean, count in ((4, 1), (1024, 0)):
        result = convert(model, check=True, data={"x": (mean + noise) * f32([1, 0])[:, None, None]}, io_dtype="low")
        assert (result.check.status, op_counts(result.model)["GroupNorm"]) == ("passed", count)


@pytest.mark.parametrize(
    ("skip", "is_taken"),
    [
        ("k = Conv(x, u, bu)", True),
        ("k = Relu(x)", True),
        ("time = ReduceMax<axes=[2,3], keepdims=0>(x)  j = Gemm(time, dense, bu)  k = Unsqueeze(j, last)", True),
        ("k = ReduceMax<axes=[2]>(x)", False),
    ],
)
def test_a_residual_or_a_time_embedding_goes_into_the_norm_whose_sum_others_read(skip, is_taken):
    body = f"{skip}  sum = Add(k, h)  {NORM.replace('(h', '(sum')}  y = Mul(a, sum)"
    counts = exactly_fused(network(body, f"{IMAGE} x"))
    assert (counts["SkipGroupNorm"], counts["Add"]) == (is_taken, not is_taken)


BETWEEN = {
    "resize": 'z = Resize<mode="nearest">(a, "", twice)',
    "resize to sizes": 'n2 = Shape<end=2>(a)  to = Concat<axis=0>(n2, last)  z = Resize(a, "", "", to)',
    "pad": "z = Pad(a, pads)",
    "split and concat": "p, q = Split<axis=1>(a)  e = Tanh(q)  z = Concat<axis=-3>(e, p)",
    "slice": "z = Slice(a, start, end, rows)",
    "per-channel and per-pixel factors": "e = Relu(a)  p = Mul(e, gamma)  q = ReduceMax<axes=[1]>(x)  z = Sub(p, q)",
}
BOUNDS = dict(pads=ints(0, 0, 0, 1, 0, 0, 2, 0), start=ints(1), end=ints(3), rows=ints(-2))


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_ends_of_a_region_have_a_transpose(name):
    counts = exactly_fused(network(f"{NORM}  {BETWEEN[name]}  y = Conv(z, v)", **BOUNDS))
    assert (counts["Conv"], counts["NhwcConv"], counts["Transpose"]) == (0, 2, 2)


def test_an_op_that_needs_its_channels_first_ends_the_region():
    counts = exactly_fused(network(f'{NORM}  z = Resize<mode="linear">(a, "", twice)  y = Conv(z, v)'))
    assert (counts["NhwcConv"], counts["Conv"], counts["Transpose"]) == (1, 1, 2)


def test_without_group_norm_only_a_model_that_saves_transposes_changes_over():
    def block(n):
        return f"""c{n} = Conv(h{n}, v, bv)  t{n} = Transpose<perm=[0,2,3,1]>(c{n})  m{n} = MatMul(t{n}, dense)
            z{n} = Transpose<perm=[0,3,1,2]>(m{n})  h{n + 1} = Add(h{n}, z{n})"""

    counts = exactly_fused(network(f"h0 = Relu(h)  {' '.join(map(block, range(4)))}  y = Relu(h4)"))
    assert (counts["NhwcConv"], counts["Transpose"]) == (5, 2)
    assert exactly_fused(network("r = Relu(h)  c = Conv(r, v)  y = Transpose<perm=[0,2,3,1]>(c)"))["Conv"] == 2


def feed_forward(width, cut):
    text = f"""g (float[B,H,320] x) => (float[B,H,320] y) {{ m = MatMul(x, up)  a = Add(b, m)  {cut}
        g = Gelu(right)  p = Mul(g, left)  o = MatMul(p, down)  c = Add(o, bias)  y = Add(x, c) }}"""
    half = width // 2
    bounds = dict(zero=ints(0), half=ints(half), end=ints(width), axis=ints(-1))
    return parse(text, 20, 10, up=(320, width), b=(width,), down=(half, 320), bias=(320,), **bounds)


SPLIT = "left, right = Split<axis=2, num_outputs=2>(a)"


@pytest.mark.parametrize(
    ("width", "cut", "count"),
    [
        (2560, SPLIT, 1),
        (2560, "left = Slice(a, zero, half, axis)  right = Slice(a, half, end, axis)", 1),
        (2560, SPLIT.replace("left, right", "right, left"), 0),
        (512, SPLIT, 0),
    ],
)
def test_the_gated_feed_forward_is_fused_at_the_widths_that_its_kernels_have(width, cut, count):
    counts = exactly_fused(feed_forward(width, cut))
    assert (counts["BiasSplitGelu"], counts["BiasAdd"]) == (count, count)


def test_many_layers_on_one_tensor_become_one():
    layers = " ".join(f"k{n} = Gemm<transB={n % 2}>(x, w{n})" for n in range(4))
    weights = {f"w{n}": (16, 8) if n % 2 else (8, 24) for n in range(4)}
    model = parse(f"g (float[B,8] x) => (float[B,80] y) {{ {layers}  y = Concat<axis=1>(k3, k0, k2, k1) }}", **weights)
    assert exactly_fused(model) == {"MatMul": 1, "Split": 1, "Concat": 1}


def test_a_residual_stream_that_overflows_is_rescaled_through_norms_and_resizing():
    second = "s2 = Shape(z)  r2 = Reshape(z, groups)  n2 = InstanceNormalization(r2, ones, zeros)  o = Reshape(n2, s2)"
    body = f"""{NORM}  {SILU}  big = Conv(act, u, bu)  sum = Add(h, big)  up = Resize(sum, "", twice)  z = Conv(up, v, bv)
        {second}  y = Conv(o, v)"""
    model = network(body, u=np.random.default_rng(2).standard_normal((8, 8, 1, 1), f32) * 1e5)
    result = convert(model, check=True, data=(feed := inputs_of(model)))
    assert (
        result.check.status == "passed" and not result.summary()["fp32"] and {"sum", "up", "z"} <= {*result.plan.scales}
    )
    assert op_counts(result.model)["SkipGroupNorm"] == 2 and worst_error(model, result.model, feed) < 5e-3


def test_the_summary_says_that_it_needs_a_gpu_and_a_session_emulates_it():
    model = network(f"{NORM}  {SILU}  y = Conv(act, v)")
    result, feed = convert(model), inputs_of(model)
    assert "The CPU provider has no NhwcConv, SkipGroupNorm" in str(result)
    assert relative_error(Session(result.model, provider="cpu").run(feed)["y"], run_plain(model, feed)["y"]) < 5e-3
    assert run_plain(convert(model, fuse=False).model, feed)["y"].shape == (2, 8, 5, 6)


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"target": "onnx"}, {"exclude": ["n"]}], ids=str)
def test_it_is_left_alone_where_the_kernel_cannot_be_used(options):
    counts = op_counts(convert(network(f"{NORM}  {SILU}  y = Conv(act, v)"), **options).model)
    assert (counts["InstanceNormalization"], counts["Conv"]) == (1, 2)


@pytest.mark.dry_run
def test_each_form_runs_on_every_card(tmp_path):
    models = [network(f"{NORM}  {each}  y = Conv(z, v)", **BOUNDS) for each in BETWEEN.values()]
    # The runtime infers a fixed image's sizes, and these convolutions do not state their kernels'.
    models += [network(f"{NORM}  z = Conv<pads=[1,1,1,1]>(a, w)  y = Add(z, a)", "float[B,8,5,6] x")]
    kept = convert(network(f"{NORM}  y = Conv(a, v)"), keep_fp32_weights=True).model
    assert op_counts(kept)["NhwcConv"] == 2
    for group, feed in (
        ([*(convert(each).model for each in models), kept], inputs_of(models[0])),
        ([convert(wide := feed_forward(2560, SPLIT)).model], inputs_of(wide)),
    ):
        paths = [tmp_path / f"{index}.onnx" for index in range(len(group))]
        for model, path in zip(group, paths, strict=True):
            onnx.save(model, path)
        assert not any(each["memcpy"] for each in on_every_card(paths, {"feed": feed}, tmp_path))
