"""No value passes its bound, and each rule's test comes near enough to its bound to fail if that were too tight."""

import itertools
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert.analysis.bounds import Bounds
from amp_convert.analysis.bounds.site import RULES
from amp_convert.files.load import load
from amp_convert.graph.nodes import op, walk
from amp_convert.runtime.emulation import emulate
from amp_convert.targets import TARGETS
from amp_convert.transforms.normalise import normalise
from helpers import convert, parse, plain

LOW, HIGH = -3.0, 2.0
SIGNS = np.array([[1, -1, 1, -1], [2, 2, -2, -2], [-3, 3, 3, -3], [0.5, 0.5, 0.5, 0.5]], np.float32).T
F = np.float32
CONSTANTS = {
    "w": SIGNS,
    "hadamard": F(np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]])),
    "alike": F([[1, 1, 1, 1], [0.2, -0.2, 0.2, -0.2], [0, 0, 0, 0], [0, 0, 0, 0]]),
    "c": F([1, -20, 3, 0.5]),
    "g": F([2, 1, -0.5, 3]),
    "pos": F([1, 2, 3, 4]),
    "one": np.ones(4, F),
    "k": SIGNS.reshape(4, 4, 1).repeat(3, 2),
    "kg": SIGNS[:, :2].reshape(4, 2, 1).copy(),
    "qkv": np.concatenate([SIGNS, SIGNS, SIGNS[:, ::-1]], 1),
    "bias12": np.arange(12, dtype=F) / 4,
    "table": F([[1, 2, 3, 4], [-9, 0, 0, 1], [0, 0, 7, 0]]),
    "angles": np.full((4, 2), np.sqrt(0.5), F),
    "values": F([-1, 5]),
    "grow": F([1, 2, 1]),
    **{
        name: F(number)
        for name, number in dict(two=2, three=3, half=0.5, nine=9, minus=-0.5, eps=1e-12, fill=-np.inf).items()
    },
    **{f"i{n}".replace("-", "m"): np.array([n]) for n in (-1, 0, 1, 2, 4)},
    **{f"s{n}": np.array(n) for n in (0, 1, 3)},
    "heads": np.array([0, 0, 2, 2]),
    "rows": np.array([-1, 16]),
    "square": np.array([-1, 4, 2, 2]),
    "pads": np.array([0, 1, 0, 0, 0, 0]),
    "wide": np.array([2, 1, 1, 1]),
    "twice": np.array([1, 1, 2]),
    "ids": np.array([0, 1, 2]),
    "start": np.array([0]),
    "yes": np.array(True),
}
MS = "com.microsoft."
SHIFTED = "t = Add(x, c) "  # Each channel has an interval of its own.
PICKED = " y = Slice(u, i1, i2, im1)"
CENTRED = "n = RMSNormalization(x, one) "
HEAD = CENTRED + "q = MatMul(n, alike) h = Unsqueeze(q, i1) "
# Each computes y from x of [n, 4, 4]. The bound on y is within a tenth of the most that is seen, or the stated factor.
CASES = [
    *(
        f"y = {name}(x)"
        for name in [
            "Abs",
            "Atan",
            "Cos",
            "Erf",
            "Exp",
            "Identity",
            "Neg",
            "Relu",
            "Sigmoid",
            "Sign",
            "Sin",
            "Softplus",
            "Tanh",
        ]
    ),
    *(f"y = {name}(x)" for name in ["Celu", "Elu", "Mish", "Selu", "Gelu", "Dropout"]),
    *(
        f"t = Mul(x, nine) y = {name}(t)"
        for name in ["Ceil", "Floor", "Round", "HardSigmoid", "HardSwish", "Softsign", "ThresholdedRelu"]
    ),
    *(f"t = Add(x, nine) y = {name}(t)" for name in ["Log", "Reciprocal", "Sqrt"]),
    *((f"t = Sub(x, two) y = {name}(t)", 2.1) for name in ("Gelu", "Mish", "HardSwish", "Swish", MS + "QuickGelu")),
    *(f"t = Sub(x, two) y = {name}(t)" for name in ("Elu", "Selu", "Celu")),
    *(f"y = {name}(x, c)" for name in ["Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"]),
    *(f"y = {MS}{name}(x, c)" for name in ("BiasGelu", "FastGelu")),
    *(f"y = {name}(x, c, x)" for name in ("Sum", "Mean")),
    f"y = {MS}Gelu(x)",
    "y = Mul(x, x)",
    "y = Pow(x, two)",
    "y = Pow(x, three)",
    "t = Add(x, nine) y = Pow(t, minus)",
    "y = LeakyRelu<alpha=2.0>(x)",
    "y = Clip(x, half, nine)",
    "y = Mod<fmod=1>(x, half)",
    "t = Mul(x, nine) u = Cast<to=7>(t) y = Cast<to=1>(u)",
    "t = Mul(x, nine) u = Cast<to=7>(t) v = Div(u, i2) y = Cast<to=1>(v)",
    "s = Shape<start=1>(x) y = Cast<to=1>(s)",
    "s = Size(w) y = Cast<to=1>(s)",
    "m = Neg(s1) r = Range(s3, s0, m) y = Cast<to=1>(r)",
    "s = Shape(x) y = ConstantOfShape<value=float[1] {-7}>(s)",
    "y = EyeLike(w)",
    "y = OneHot(ids, s3, values)",
    SHIFTED + "u = Transpose<perm=[0,2,1]>(t) y = Slice(u, i1, i2, i1)",
    SHIFTED + "u = Transpose<perm=[0,2,1]>(t) y = Gather<axis=1>(u, s0)",
    SHIFTED + "u = Reshape(t, heads)" + PICKED,
    SHIFTED + "u = Reshape(t, rows)" + PICKED,
    SHIFTED + "u = Flatten(t)" + PICKED,
    SHIFTED + "v = Unsqueeze(t, im1) u = Squeeze(v, im1)" + PICKED,
    SHIFTED + "u = Expand(t, wide)" + PICKED,
    SHIFTED + "u = Tile(t, twice)" + PICKED,
    SHIFTED + "y = Slice(t, im1, i0, im1, im1)",
    SHIFTED + "u, y = Split<axis=2, num_outputs=2>(t)",
    SHIFTED + "u = Concat<axis=2>(x, t) y = Slice(u, i1, i2, im1)",
    SHIFTED + "u = Concat<axis=0>(x, t)" + PICKED,
    "y = Pad(x, pads, nine)",
    "y = Gather(table, ids)",
    "t = Gather(table, ids) u = Transpose(table) y = MatMul(t, u)",
    "m = Less(x, half) y = Where(m, c, x)",
    "m = Less(x, half) t = Where(m, fill, x) y = Exp(t)",
    "m = Less(x, half) t = Where(m, fill, x) u = Neg(nine) y = Clip(t, u)",
    *(SHIFTED + f"y = {name}(t)" for name in ("Trilu", MS + "Trilu")),
    SHIFTED + "y, i = TopK<largest=0>(t, i1)",
    SHIFTED + "m = Greater(pos, half) y = Compress<axis=2>(t, m)",
    SHIFTED + "i = Cast<to=7>(one) j = Shape(x) e = Expand(i, j) y = GatherElements<axis=2>(t, e)",
    SHIFTED + "i = Cast<to=7>(one) j = Shape(x) e = Expand(i, j) y = ScatterElements<axis=1>(x, e, t)",
    SHIFTED + "y = GatherND(t, i0)",
    SHIFTED + "r = Reshape(t, square) d = DepthToSpace<blocksize=2>(r) y = SpaceToDepth<blocksize=2>(d)",
    SHIFTED + 'y = Resize<mode="linear">(t, , grow)',
    *(
        f"y = {name}<keepdims=0>(x, i1)"
        for name in ["ReduceL1", "ReduceL2", "ReduceMax", "ReduceSum", "ReduceSumSquare"]
    ),
    SHIFTED + "y = ReduceMin(t, im1)",
    SHIFTED + "y = ReduceMean(t, i1)",
    "y = CumSum(x, s1)",
    *(f"y = {name}<kernel_shape=[2]>(x)" for name in ("AveragePool", "MaxPool")),
    *(f"y = {name}(x)" for name in ("GlobalAveragePool", "GlobalMaxPool")),
    "y = Softmax(x)",
    ("t = Mul(x, nine) y = LogSoftmax(t)", 2.1),
    "t = Mul(x, nine) p = Softmax(t) y = MatMul(p, x)",
    "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)",
    "y = MatMul(x, w)",
    "y = MatMul(w, x)",
    "t = Flatten<axis=2>(x) y = Gemm<transB=1, alpha=-2.0, beta=3.0>(t, w, c)",
    f"y = {MS}FusedMatMul<transB=1, alpha=2.0>(x, w)",
    "y = Conv(x, k, c)",
    "y = Conv<group=2>(x, kg)",
    "y = ConvTranspose(x, k)",
    "y = BatchNormalization(x, g, c, c, pos)",
    "y = RMSNormalization(x, g)",
    "y = SimplifiedLayerNormalization(x, g)",
    ("y = LayerNormalization(x, g, one)", 1.2),
    ("y = InstanceNormalization(x, g, one)", 1.2),
    ("y = GroupNormalization<num_groups=4>(x, g, one)", 1.2),
    (f"y = {MS}SkipLayerNormalization(x, x, g, one)", 1.2),
    f"y = {MS}SkipSimplifiedLayerNormalization(x, x, g)",
    f"n, , , y = {MS}SkipLayerNormalization(x, x, g, one, c)",
    "y = LpNormalization(x)",
    "s = Mul(x, x) m = ReduceMean(s, im1) e = Add(m, eps) r = Sqrt(e) y = Div(x, r)",
    "s = Pow(x, two) m = ReduceMean(s, im1) e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r) y = Mul(i, x)",
    CENTRED + "y = MatMul(n, w)",
    CENTRED + "t = Mul(n, two) u = Add(t, pos) y = MatMul(u, w)",
    CENTRED + "p = Pad(n, pads) y = MatMul(p, w)",
    CENTRED + "q = MatMul(n, w) t = Transpose<perm=[0,2,1]>(q) y = MatMul(q, t)",
    CENTRED + "a = MatMul(n, hadamard) z = Sub(x, x) s = Cos(z) h = Mul(a, s) y = MatMul(h, hadamard)",
    # These allow for the rounding of a million keys.
    ("t = Mul(x, nine) y = Attention<q_num_heads=2, kv_num_heads=2>(t, t, x)", 1.2),
    (f"y = {MS}MultiHeadAttention<num_heads=2>(x, x, x, bias12)", 1.2),
    (f"y = {MS}Attention<num_heads=2>(x, qkv, bias12)", 1.2),
    f"y = {MS}RotaryEmbedding(x, start, angles, angles)",
    CENTRED + f"q = MatMul(n, w) u = {MS}RotaryEmbedding<num_heads=1>(q, start, angles, angles)"
    " t = Transpose<perm=[0,2,1]>(u) y = MatMul(u, t)",
    HEAD + "u = Add(h, h) t = Transpose<perm=[0,1,3,2]>(u) y = MatMul(u, t)",
    HEAD + "a, b = Split<axis=3, num_outputs=2>(h) u = Concat<axis=3>(b, a) t = Transpose<perm=[0,1,3,2]>(u)"
    " y = MatMul(u, t)",
    "y = If(yes) <then_branch = a () => (float[n,4,4] t) { t = Add(x, c) },"
    " else_branch = b () => (float[n,4,4] e) { e = Neg(x) }>",
    "y = Loop(s3, yes, x) <body = l (int64 i, bool go, float[n,4,4] s) => (bool on, float[n,4,4] t)"
    " { on = Identity(go) a = Tanh(s) t = Mul(a, c) }>",
    "f, y = Scan(one, x) <num_scan_inputs=1, body = l (float[4] s, float[4,4] r) => (float[4] t, float[4,4] o)"
    " { t = Sin(s) o = Mul(r, c) }>",
]
# ONNX Runtime's CPU provider has no kernel for these, or none at this opset. Each shares its rule with a tested op.
SHARED_RULES = {"Scatter", "ScatterND", "ReverseSequence", "Upsample", "RotaryEmbedding"} | {
    MS + name for name in ("BiasAdd", "BiasSoftmax", "NhwcConv", "TransposeMatMul")
}
DECOMPOSED = [f"y = {MS}BiasSplitGelu(x, pos)", f"y = {MS}SwiGLU(x)", f"t = Neg(x) y = {MS}SwiGLU(x, x)"]


def bounds_of(proto, ranges, target=TARGETS["cuda"]):
    normalise(model := load(proto))
    return model, Bounds(model, target, ranges)


def graph_of(body, kind="float[n,4,4]"):
    model = parse(f"g ({kind} x) => (float y) {{ {body} }}", opset=24, ir_version=10)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    used = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    made = {name for node in model.graph.node for name in node.output}
    for name in sorted((used - made) & CONSTANTS.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(CONSTANTS[name]), name))
    return model


def extreme_inputs():
    """Rows of each mix of the ends and zero, the same in a whole sample or not, and a sweep of the range."""
    rows = F(list(itertools.product((LOW, 0, -HIGH, HIGH), repeat=4)))
    alike, rng = rows[:, None].repeat(4, 1), np.random.default_rng(0)
    sweep = np.linspace(LOW, HIGH, 501, dtype=F)[:, None, None] * np.ones((4, 4), F)
    return np.concatenate([alike, alike.swapaxes(1, 2), rng.choice(rows, (999, 4)), sweep])


@pytest.mark.parametrize("case", [*CASES, *((each, 1.8) for each in DECOMPOSED)], ids=lambda case: str(case)[:70])
def test_a_rule_holds_and_is_nearly_reached(case):
    body, factor = (case, 1.1) if isinstance(case, str) else case
    model, bounds = bounds_of(proto := graph_of(body), {"x": (LOW, HIGH)})
    runnable = ir.to_proto(emulate(model)) if body in DECOMPOSED else proto
    seen = plain(runnable)({"x": extreme_inputs()})["y"]
    low, high = bounds.ends[model.graph.outputs[0]]
    assert low <= np.nanmin(seen) and np.nanmax(seen) <= high
    assert max(-low, high) <= factor * np.nanmax(np.abs(seen))


def test_every_rule_has_a_case():
    bodies = [*(each if isinstance(each, str) else each[0] for each in CASES), *DECOMPOSED]
    tested = {op(node) for body in bodies for node in walk(ir.from_proto(graph_of(body)).graph)}
    assert RULES.keys() - tested == SHARED_RULES
    assert {RULES[name] for name in SHARED_RULES} <= {RULES[name] for name in tested & RULES.keys()}


@pytest.mark.parametrize(
    "body",
    [
        "y = Div(one, x)",
        "y = Log(x)",
        "y = ReduceSum(x, i0)",
        "y = CumSum(x, s0)",
        "t = Transpose<perm=[2,1,0]>(x) u = Transpose<perm=[1,0,2]>(x) y = MatMul(t, u)",
        "y = Tan(x)",
        "y = MaxPool<kernel_shape=[2], dilations=[5], pads=[1,1]>(x)",
        'y = Resize<mode="cubic">(x, , grow)',
        "y = Loop(s3, yes, x) <body = l (int64 i, bool go, float[n,4,4] s) => (bool on, float[n,4,4] t)"
        " { on = Identity(go) t = Add(s, s) }>",
    ],
)
def test_what_can_grow_without_limit_has_no_bound(body):
    model, bounds = bounds_of(graph_of(body), {"x": (LOW, HIGH)})
    assert bounds.peak(model.graph.outputs[0]) == np.inf


def test_an_integer_that_wraps_around_may_be_any_of_its_type():
    model, bounds = bounds_of(graph_of("t = Add(x, x) y = Cast<to=1>(t)", "int8[n]"), {"x": (0, 100)})
    assert bounds.ends[model.graph.outputs[0]] == pytest.approx((-128, 127), rel=1e-3)


@pytest.mark.parametrize(
    ("body", "kind", "ends", "reached"),
    [
        ("y = Div(x, x)", "int64[n]", (49, 49), 1),
        ("a = Abs(x) y = Min(a, i4)", "int64[n]", None, -(2.0**63)),
        ("y = ThresholdedRelu(x)", "float[n]", (0.5, 3), 0),
        ("y = CumSum(x, s0)", "float16[3100]", (0, 17), 65536),  # Its kernel rounds each step, and may always round up.
    ],
)
def test_a_corner_is_inside_the_bound(body, kind, ends, reached):
    proto = graph_of(body, kind)
    proto.graph.output[0].type.tensor_type.elem_type = proto.graph.input[0].type.tensor_type.elem_type
    model, bounds = bounds_of(proto, {"x": ends} if ends else {})
    low, high = bounds.ends[model.graph.outputs[0]]
    assert low <= reached <= high


@pytest.mark.parametrize(
    ("body", "what", "reached"),
    [
        ("t = Add(x, nine) y = MatMul(t, w)", "partial sums", 2 * 3 * 11),
        ("m = Neg(c) y = Sum(x, c, m)", "partial sums", 23),
        ("y = ReduceMean(x, im1)", "sum", 12),
        ("y = InstanceNormalization(x, one, one)", "variance", 2.5**2 * 4 / 3),
        (f"y = {MS}SkipLayerNormalization(x, x, g, one, c)", "sum", 26),
        (f"y = {MS}BiasGelu(x, c)", "biased input", 23),
        (f"y = {MS}MultiHeadAttention<num_heads=1>(x, x, x)", "unscaled scores", 36),
        (f"y = {MS}MultiHeadAttention<num_heads=1, scale=3.0>(x, x, x)", "scores", 108),
        (f"y = {MS}Attention<num_heads=2>(x, qkv, bias12)", "Q, K and V", 30),
    ],
)
def test_what_a_kernel_stores_is_bounded_too(body, what, reached):
    model, bounds = bounds_of(graph_of(body), {"x": (LOW, HIGH)})
    assert reached <= bounds.inside[model.graph.outputs[0].producer()][what] <= 3 * reached


LAYERS = [
    "#h = MatMul($, #w)  # = Add(#h, #b)",
    "#h = MatMul($, #w)  #g = Sigmoid(#h)  #u = MatMul($, #v)  #m = Mul(#h, #g)  #p = Mul(#m, #u)  # = MatMul(#p, #w)",
    "#h = MatMul($, #w)  #a = Add(#h, #b)  #g = Gelu(#a)  #d = MatMul(#g, #v)  # = Add(#d, $)",
    "#a = Add($, e)  # = LayerNormalization(#a, #g0, #b)",
    "#s = Mul($, $)  #m = ReduceMean(#s, last)  #e = Add(#m, eps)  #r = Sqrt(#e)  # = Div($, #r)",
    "#n = LayerNormalization($, #g0, #b)  #a = MatMul(#n, #w)  #c = MatMul(#n, #v)  #qr = Reshape(#a, heads)"
    "  #kr = Reshape(#c, heads)  #q = Transpose<perm=[0,2,1,3]>(#qr)  #k = Transpose<perm=[0,2,3,1]>(#kr)"
    "  #x = Transpose<perm=[0,2,1,3]>(#kr)  #s = MatMul(#q, #k)  #p = Softmax(#s)  #o = MatMul(#p, #x)"
    "  #t = Transpose<perm=[0,2,1,3]>(#o)  # = Reshape(#t, flat)",
    "#n = LayerNormalization($, #g0, #b)  #a = MatMul(#n, #w)  #h = Reshape(#a, heads)"
    "  #q = Transpose<perm=[0,2,1,3]>(#h)  #l, #r = Split<axis=3, num_outputs=2>(#q)  #m = Neg(#r)"
    "  #c = Concat<axis=3>(#m, #l)  #x = Cos(#q)  #y = Sin(#q)  #d = Mul(#q, #x)  #e = Mul(#c, #y)  #u = Add(#d, #e)"
    "  #k = Transpose<perm=[0,1,3,2]>(#u)  #s = MatMul(#u, #k)  #p = Softmax(#s)  #o = MatMul(#p, #u)"
    "  #t = Transpose<perm=[0,2,1,3]>(#o)  # = Reshape(#t, flat)",
    "#l, #r = Split<axis=2, num_outputs=2>($)  #n = Neg(#r)  #c = Concat<axis=2>(#n, #l)  # = Mul(#c, #b)",
    "#t = Transpose<perm=[0,2,1]>($)  #c = Conv<pads=[1,1]>(#t, #k0)  #r = Relu(#c)  # = Transpose<perm=[0,2,1]>(#r)",
    "#m = ReduceMax($, tokens)  #h = MatMul(#m, #w)  # = Sub($, #h)",
    "#r = Reshape($, heads)  #t = Transpose<perm=[0,1,3,2]>(#r)  #f = Reshape(#t, flat)  # = MatMul(#f, #v)",
    "# = If(flag) <then_branch = t () => (float[b,s,16] #t) { #t = MatMul($, #w) },"
    " else_branch = e () => (float[b,s,16] #e) { #e = Tanh($) }>",
]


def random_graph(seed):
    rng, names = np.random.default_rng(seed), ["z", "l1_", "l2_", "l3_", "l4_"]
    layers = (random.Random(f"{seed}{name}").choice(LAYERS) for name in names[1:])
    body = [
        each.replace("#", name).replace("$", last) for each, last, name in zip(layers, names, names[1:], strict=False)
    ]
    text = "g (int64[b,s] ids, float[b,s,16] x, bool flag) => (float[b,s,16] l4_)"
    shapes = {"w": (16, 16), "v": (16, 16), "b": (16,), "g0": (16,), "k0": (16, 16, 3)}
    weights = {name + part: F(rng.standard_t(3, shape) / 3) for name in names[1:] for part, shape in shapes.items()}
    sizes = {"heads": [0, 0, 2, 8], "flat": [0, 0, 16], "last": [-1], "tokens": [1]}
    weights |= {name: np.array(each) for name, each in sizes.items()} | {"table": (40, 16), "eps": F(1e-6)}
    return parse(f"{text} {{ e = Gather(table, ids)  z = Add(e, x)  {'  '.join(body)} }}", 20, 9, **weights)


@pytest.mark.parametrize("seed", range(24))
def test_no_tensor_of_a_converted_random_graph_passes_its_bound(seed):
    """With 16-bit rounding, on inputs that climb towards the largest share of any bound."""
    options, rng = ({}, {"target": "onnx"}, {"fuse": False})[seed % 3], np.random.default_rng(seed)
    model, bounds = bounds_of(
        convert(random_graph(seed), **options).model, {"x": (LOW, HIGH)}, TARGETS[options.get("target", "cuda")]
    )
    emulated = emulate(model)
    made = {value.name: value for node in emulated.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT}
    ends = {value.name: bounds.ends[value] for node in model.graph for value in node.outputs if value.name in made}
    emulated.graph.outputs[:] = [made[name] for name in ends]
    run, flag = plain(ir.to_proto(emulated)), np.array(seed % 2 == 0)
    # The onnx target allows for 16-bit sums, and one over any number of keys has no useful bound.
    assert "target" in options or all(np.isfinite(each).all() for each in ends.values())
    is_past = [max(map(abs, each)) > 65504 for each in ends.values()]
    holding = list(ends)[: [*is_past, True].index(True)]  # After an overflow, nothing is claimed.
    ids, x = rng.integers(0, 40, (64, 3)), F(rng.choice([LOW, HIGH], (64, 3, 16)))
    for _ in range(12):
        shares = np.zeros(64)
        results = run({"ids": ids, "x": x, "flag": flag})
        for name in holding:
            (low, high), seen = ends[name], results[name]
            assert low <= seen.min() and seen.max() <= high, name
            if seen.shape[:1] == (64,) and name not in ("e", "z"):
                shares += np.abs(seen).reshape(64, -1).max(1) / max(-low, high)
        best = np.argsort(-shares)[:8].repeat(8)
        ids, x = ids[best], np.where(rng.random(x.shape) < 0.1, F(rng.uniform(LOW, HIGH, x.shape)), x[best])
