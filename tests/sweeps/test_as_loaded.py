"""Seeded random networks, as the CUDA provider has them after its own rewrites, which the check does not see.

The steps are those that its optimizer looks for. Exclusions put Casts in the middle of them.
"""

import random
import re

import numpy as np
import onnx
import onnxruntime
import pytest

from helpers import convert, parse, relative_error, run_emulated, run_plain
from places import cuda, runs_on

pytestmark = runs_on(cuda(90))

# `#` is the step's result, `$` the last one, and `@` any earlier one. All are [batch, length, 16].
AS_IMAGE = "#t = Transpose<perm=[0,2,1]>($)  #i = Unsqueeze(#t, two)"
FROM_IMAGE = "#s = Squeeze(#o, two)  # = Transpose<perm=[0,2,1]>(#s)"
SCORES = "#q = MatMul($, #w)  #k = Transpose<perm=[0,2,1]>(@)  #s = MatMul(#q, #k)"
CENTRED = "#m = ReduceMean<axes=[-1]>($)  #c = Sub($, #m)"
STEPS = [
    *["# = MatMul($, #w)", "#h = MatMul($, #w)  # = Add(#h, #b)"] * 3,
    "#h = MatMul($, #w)  #a = Add(#b, #h)  # = Add(#a, @)",
    "#l = Mul($, #up)  #h = MatMul(#l, #w)  # = Div(#h, #up)",
    "#l = Div($, #up)  #h = MatMul(#l, #w)  # = Mul(#up, #h)",
    "#u = Transpose(#w)  # = MatMul($, #u)",
    "#t = Transpose<perm=[1,0,2]>($)  #h = MatMul(#t, #w)  # = Transpose<perm=[1,0,2]>(#h)",
    "#t = Transpose<perm=[1,0,2]>($)  #l = Mul(#t, half)  #h = MatMul(#l, #w)  # = Transpose<perm=[1,0,2]>(#h)",
    "#t = Transpose<perm=[1,2,0]>($)  #h = MatMul(#w, #t)  # = Transpose<perm=[2,0,1]>(#h)",
    "#t = Transpose<perm=[0,2,1]>($)  #h = MatMul(#w, #t)  # = Transpose<perm=[0,2,1]>(#h)",
    "#z = Shape($)  #f = Reshape($, rows)  #g = Gemm<transB=1>(#f, #w, #b)  # = Reshape(#g, #z)",
    "#z = Shape($)  #f = Reshape($, rows)  #g = Gemm(#f, #w)  #a = Sum(#g, #f)  # = Reshape(#a, #z)",
    "#z = Shape($)  #f = Reshape($, rows)  #t = Transpose(#f)  #g = Gemm(#w, #t)  #u = Transpose(#g)  # = Reshape(#u, #z)",
    "#z = Shape($)  #f = Reshape($, rows)  #h = MatMul(#f, #w)  #n = BatchNormalization(#h, #gain, #b, #b, #gain)"
    "  # = Reshape(#n, #z)",
    f"{AS_IMAGE}  #c = Conv<pads=[0,1,0,1]>(#i, #kernel, #b)  #o = Relu(#c)  {FROM_IMAGE}",
    f"{AS_IMAGE}  #p = Pad(#i, pads)  #c = Conv(#p, #kernel)  #a = Add(#c, #i)  #o = Relu(#a)  {FROM_IMAGE}",
    f"{AS_IMAGE}  #c = Conv<pads=[0,1,0,1]>(#i, #kernel)  #o = BatchNormalization(#c, #gain, #b, #b, #gain)  {FROM_IMAGE}",
    f"{AS_IMAGE}  #c = Conv<pads=[0,1,0,1]>(#i, #kernel)  #l = Div(#c, #up)  #r = Relu(#l)  #o = Mul(#r, #up)  {FROM_IMAGE}",
    f"{AS_IMAGE}  #p = Pad(#i, pads)  #o = AveragePool<kernel_shape=[1,3]>(#p)  {FROM_IMAGE}",
    f"{AS_IMAGE}  #o = InstanceNormalization(#i, #gain, #b)  {FROM_IMAGE}",
    f"{SCORES}  #d = Div(#s, four)  #p = Softmax(#d)  # = MatMul(#p, @)",
    f"{SCORES}  #d = Div(#s, four)  #e = Sub(one, mask)  #f = Mul(#e, fill)  #a = Add(#d, #f)  #p = Softmax(#a)"
    "  # = MatMul(#p, @)",
    f"{SCORES}  #d = Div(#s, four)  #e = Cast<to=9>(mask)  #f = Not(#e)  #a = Where(#f, fill, #d)  #p = Softmax(#a)"
    "  # = MatMul(#p, @)",
    "#a = Add($, @)  # = Softmax(#a)",
    "#a = Add($, #b)  # = Softmax(#a)",
    "#a = Add($, @)  # = LayerNormalization(#a, #gain, #b)",
    "#a = Add($, #b)  #r = Add(#a, @)  #n = LayerNormalization(#r, #gain)  # = Add(#n, #r)",
    f"{CENTRED}  #p = Pow(#c, square)  #y = ReduceMean<axes=[-1]>(#p)  #e = Add(#y, eps)  #r = Sqrt(#e)  #d = Div(#c, #r)"
    "  #g = Mul(#d, #gain)  # = Add(#g, #b)",
    "#p = Pow($, square)  #y = ReduceMean<axes=[-1]>(#p)  #e = Add(#y, eps)  #r = Sqrt(#e)  #d = Div($, #r)  # = Mul(#gain, #d)",
    "#p = Pow($, square)  #y = ReduceMean<axes=[-1]>(#p)  #e = Add(#y, eps)  #r = Sqrt(#e)  #d = Div(one, #r)"
    "  #n = Mul($, #d)  # = Mul(#gain, #n)",
    "#d = Div($, root)  #e = Erf(#d)  #a = Add(#e, one)  #m = Mul($, #a)  # = Mul(#m, half)",
    "#c = Pow($, cube)  #d = Mul(#c, cubic)  #e = Add($, #d)  #f = Mul(#e, slope)  #t = Tanh(#f)  #a = Add(#t, one)"
    "  #h = Mul($, half)  # = Mul(#h, #a)",
    "#s = Sigmoid($)  # = Mul($, #s)",
    "#l = Mul($, four)  #s = Sigmoid(#l)  # = Mul(#s, $)",
    "#g = MatMul($, #w)  #u = MatMul($, #v)  #s = Sigmoid(#g)  #a = Mul(#g, #s)  #m = Mul(#a, #u)  # = MatMul(#m, #w)",
    "#r = Relu($)  # = Clip(#r, minus, four)",
    "#a = Abs(@)  #e = Add(#a, half)  #r = Div(one, #e)  # = Mul(#r, $)",
    "#c = Cast<to=1>($)  #d = Dropout(#c)  # = Identity(#d)",
    "#h = Cast<to=10>($)  # = Cast<to=1>(#h)",
    "#z = Add($, zero)  # = Mul(#z, one)",
    "#l = Slice($, start, middle, last)  #r = Slice($, middle, end, last)  #n = Neg(#r)  # = Concat<axis=-1>(#n, #l)",
    "#g = Greater($, zero)  #n = Not(#g)  #l = Mul($, half)  # = Where(#n, #l, $)",
]
SCALARS = dict(zero=0, half=0.5, one=1, minus=-1, square=2, cube=3, four=4, root=2**0.5, eps=1e-5)
SCALARS |= dict(cubic=0.044715, slope=(2 / np.pi) ** 0.5)
VECTORS = dict(two=[2], rows=[-1, 16], pads=[0, 0, 0, 1, 0, 0, 0, 1], start=[0], middle=[8], end=[16], last=[-1])


def draw(seed):
    """A model, the nodes to exclude, and a feed."""
    rng, names, lines = random.Random(seed), ["x"], []
    weights = {name: np.float32(each) for name, each in SCALARS.items()} | {k: np.array(v) for k, v in VECTORS.items()}
    weights["fill"] = np.float32(rng.choice([-1e4, -1e9, -3.4e38]))
    for number in range(6):
        name, step = f"l{number}_", rng.choice(STEPS) if number % 5 else "# = MatMul($, #w)"
        lines.append(step.replace("#", name).replace("$", names[-1]).replace("@", rng.choice(names)))
        own = dict(w=(16, 16), v=(16, 16), b=(16,), kernel=(16, 16, 1, 3), up=np.float32(10 ** rng.uniform(-7, 7)))
        own["gain"] = np.float32([rng.uniform(0.5, 2) for _ in range(16)])
        weights |= {name + part: each for part, each in own.items()}
        names.append(name)
    body, sizes = "  ".join(lines), (rng.choice([1, 3]), rng.choice([5, 8, 13]))
    batch, length = rng.choice([sizes, "bs"])
    kind, used = (
        f"float[{batch},{length},16]",
        {name: weights[name] for name in re.findall(r"\w+", body) if name in weights},
    )
    model = parse(f"g ({kind} x, float[{batch},1,{length}] mask) => ({kind} {names[-1]}) {{ {body} }}", **used)
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    mask = np.ones((sizes[0], 1, sizes[1]), np.float32)
    mask[0, 0, sizes[1] // 2 :] = 0
    feed = {"x": np.random.default_rng(seed).standard_normal((*sizes, 16), np.float32), "mask": mask}
    return model, [node.name for node in model.graph.node if seed % 2 and rng.random() < 0.08], feed


def as_loaded(model, feed, folder):
    """What the provider has made of a model that it runs, in ops that can be emulated."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CUDAExecutionProvider"]).run(None, feed)
    loaded = onnx.load(folder / "loaded.onnx")
    for node in list(loaded.graph.node):
        if node.op_type.startswith("Memcpy"):
            node.op_type = "Identity"
        elif node.op_type == "BiasSoftmax":
            loaded.graph.node.append(onnx.helper.make_node("Add", node.input, [scores := f"{node.output[0]}_scores"]))
            node.CopyFrom(onnx.helper.make_node("Softmax", [scores], node.output))
    return loaded


@pytest.mark.parametrize("seed", range(40))
def test_a_result_is_right_after_either_providers_rewrites(seed, tmp_path):
    model, excluded, feed = draw(seed)
    result, [(name, expected)] = convert(model, check=True, exclude=excluded).model, run_plain(model, feed).items()
    assert relative_error(run_emulated(as_loaded(result, feed, tmp_path), feed)[name], expected) < 1e-2
    on_cpu = onnxruntime.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])
    assert relative_error(on_cpu.run(None, feed)[0], expected) < 1e-2


@pytest.mark.parametrize("target", ["cuda", "onnx", "tensorrt"])
@pytest.mark.parametrize("excluded", [[], ["t"], ["u"]])
@pytest.mark.parametrize("between", ["Identity(t)", "Mul(t, half)"])
@pytest.mark.parametrize("sizes", ["3,5", "b,s"])
def test_a_layer_on_a_transposed_batch_loads(sizes, between, excluded, target, tmp_path):
    body = (
        f"h = MatMul(x, w)  c = Concat<axis=1>(h, h)  t = Transpose<perm=[1,0,2]>(c)  u = {between}  y = MatMul(u, v)"
    )
    model = parse(
        f"g (float[{sizes},16] x) => (float[?,?,16] y) <float half = {{0.5}}> {{ {body} }}", w=(16, 16), v=(16, 16)
    )
    for node in model.graph.node:
        node.name = node.output[0]
    feed = {"x": np.random.default_rng(0).standard_normal((3, 5, 16), np.float32)}
    result = convert(model, exclude=excluded, target=target).model
    as_loaded(result, feed, tmp_path)
    on_cpu = onnxruntime.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])
    assert relative_error(on_cpu.run(None, feed)[0], run_plain(model, feed)["y"]) < 2e-3


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "body",
    [
        "s = Softplus(h)  t = Transpose<perm=[1,0,2]>(s)  r = Relu(t)  u = Transpose<perm=[0,2,1]>(r)  y = MatMul(v, u)",
        "t = Transpose<perm=[1,0,2]>(h)  r = Relu(t)  u = Transpose<perm=[0,2,1]>(r)  y = MatMul(v, u)",
        "s = Softplus(h)  a = Transpose<perm=[1,0,2]>(s)  b = Transpose<perm=[1,0,2]>(h)  u = Add(a, b)  y = MatMul(u, v)",
        "a = Transpose<perm=[1,0,2]>(h)  u = Concat<axis=0>(a, a)  y = MatMul(u, v)",
        "s = Softplus(h)  a = Unsqueeze(s, first)  t = Transpose<perm=[0,2,1,3]>(a)  u = ReduceMax<axes=[0], keepdims=0>(t)"
        "  y = MatMul(u, v)",
        "t = Transpose<perm=[1,0,2]>(x)  r = Reshape(t, rows)  u = Reshape(r, whole)  g = MatMul(u, v)  y = Add(g, u)",
        "u = If(yes) <then_branch = a () => (float[?,?,16] t) { g = MatMul(h, w)  t = Transpose<perm=[1,0,2]>(g) },"
        " else_branch = b () => (float[?,?,16] e) { e = Softplus(h) }>  y = MatMul(u, v)",
    ],
)
def test_a_layer_loads_where_the_runtime_brings_a_transpose_to_it(body, dtype, tmp_path):
    text = f"g (float[3,5,16] x) => (float[?,?,?] y) <bool yes = {{1}}, int64[1] first = {{0}}> {{ h = MatMul(x, w)  {body} }}"
    sizes = dict(rows=np.array([-1, 16]), whole=np.array([5, 3, 16]))
    model, feed = parse(text, w=(16, 16), v=(16, 16), **sizes), {"x": np.ones((3, 5, 16), np.float32)}
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    for excluded in ([], ["make_u"], ["make_y"]):
        result = convert(model, dtype=dtype, exclude=excluded).model
        assert (
            relative_error(run_emulated(as_loaded(result, feed, tmp_path), feed)["y"], run_plain(model, feed)["y"])
            < 2e-2
        )
        if dtype == "fp16":
            onnxruntime.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(("order", "values", "turned"), [("qk", "x", 4), ("kq", "x", 32), ("qk", "e", 32)])
def test_a_rotary_embedding_stays_outside_a_grouped_attention(order, values, turned, tmp_path):
    """Inside, these would not run, swap Q and K, and project V from another tensor."""
    rotary = f"com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim={turned}>"
    turns = "  ".join(f"{each} = MatMul(x, w{each})  {each}r = {rotary}({each}, places, cos, sin)" for each in order)
    text = f"""g (float[B,S,64] x, int64[B,S] places, float[B,2,P,32] pk, float[B,2,P,32] pv, int32[B] last, int32 total)
        => (float[B,S,64] y, float[B,2,T,32] nk, float[B,2,T,32] nv) {{ e = Tanh(x)  {turns}  v = MatMul({values}, wv)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(qr, kr, v, pk, pv, last, total) }}"""
    angles = np.float32(np.arange(16)[:, None] * 0.5 ** np.arange(turned // 2))
    model = parse(text, wq=(64, 64), wk=(64, 64), wv=(64, 64), cos=np.cos(angles), sin=np.sin(angles))
    feed = {"x": np.random.default_rng(0).standard_normal((1, 8, 64), np.float32), "places": np.arange(8)[None]}
    feed |= {"last": np.int32([7]), "total": np.array(8, np.int32)} | dict.fromkeys(
        ("pk", "pv"), np.zeros((1, 2, 0, 32), "f")
    )
    loaded = as_loaded(convert(model).model, feed, tmp_path)
    assert relative_error(run_emulated(loaded, feed)["y"], run_plain(model, feed)["y"]) < 5e-3


def test_faint_embeddings_do_not_reach_the_kernel_that_sums_their_squares_in_16_bits(tmp_path):
    text = """g (int64[B,S] ids, int64[B,S] kinds) => (float[B,S,16] y) <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}>
        { a = Gather(words, ids)  shape = Shape(ids)  length = Gather(shape, one)  r = Range(zero, length, one)
        u = Unsqueeze(r, first)  e = Expand(u, shape)  b = Gather(places, e)  c = Gather(segments, kinds)  s = Add(a, b)
        t = Add(s, c)  n = LayerNormalization<epsilon=1e-12>(t, gain, shift)  y = com.microsoft.Attention<num_heads=2>(n, w, bias) }"""
    rng = np.random.default_rng(0)
    tables = {name: np.float32(rng.normal(0, 0.002, (32, 768))) for name in ("words", "places", "segments")}
    model = parse(text, **tables, gain=np.ones(768, "f"), shift=(768,), w=(768, 48), bias=(48,))
    feed = {"ids": rng.integers(0, 32, (1, 8)), "kinds": np.zeros((1, 8), np.int64)}
    loaded = as_loaded(convert(model, fuse=False).model, feed, tmp_path)
    assert relative_error(run_emulated(loaded, feed)["y"], run_plain(model, feed)["y"]) < 5e-3


def test_an_excluded_norm_passes_for_tensorrt_too(tmp_path):
    body = f"{CENTRED}  #p = Pow(#c, two)  #v = ReduceMean<axes=[-1]>(#p)  #e = Add(#v, eps)  #r = Sqrt(#e)  #d = Div(#c, #r)"
    text = f"""g (float[b,16] x) => (float[b,16] y) <float two = {{2}}, float eps = {{1e-5}}> {{ h = MatMul(x, w)
        {body.replace("$", "h").replace("#", "")}  g = Mul(d, gain)  n = Add(g, gain)  y = MatMul(n, w) }}"""
    model, feed = (
        parse(text, w=(16, 16), gain=(16,)),
        {"x": np.random.default_rng(0).standard_normal((3, 16), np.float32)},
    )
    for node in model.graph.node:
        node.name = node.output[0]
    result = convert(model, target="tensorrt", exclude=["d"], check=True).model
    assert (
        relative_error(run_emulated(as_loaded(result, feed, tmp_path), feed)["y"], run_plain(model, feed)["y"]) < 5e-3
    )


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[1,0,2]>(h)  u = MatMul(t, w)  y = Transpose<perm=[1,0,2]>(u)",
        "m = ReduceMean<axes=[1,2]>(h)  c = Sub(h, m)  p = Mul(c, c)  v = ReduceMean<axes=[1,2]>(p)  e = Add(v, eps)"
        "  r = Sqrt(e)  n = Div(c, r)  y = MatMul(n, w)",
    ],
)
def test_an_empty_batch_runs_at_an_opset_whose_reshape_takes_0_for_a_copy(body):
    model = parse(
        f"g (float[b,s,16] x) => (float[b,s,16] y) <float eps = {{1e-5}}> {{ h = MatMul(x, w)  {body} }}",
        13,
        w=(16, 16),
    )
    session = onnxruntime.InferenceSession(convert(model).model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.zeros((0, 5, 16), np.float32)})[0].shape == (0, 5, 16)
