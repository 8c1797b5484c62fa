"""A query that keeps no key gives what it gives in the original, on every row, however the scores are held."""

import numpy as np
import onnx
import pytest

from amp_convert.files.load import load
from amp_convert.transforms.normalise import normalised_copy
from amp_convert.transforms.pack import pack
from helpers import ROOT, convert, on_every_card, op_counts, parse, relative_error, run_emulated, run_plain

f32 = np.float32
LEAST = np.finfo(f32).min
PRODUCT = "f = Cast<to=1>(keep)  n = Sub(one, f)  bias = Mul(n, fill)"
CHOICE = "bias = Where(keep, zero, fill)"
CAUSAL = """size = Shape(x)  count = Gather(size, i1)  at = Range(i0, count, i1)  row = Unsqueeze(at, last)
    seen = LessOrEqual(at, row)"""
POSITION = f"{CAUSAL}  gap = Sub(at, row)  index = Abs(gap)  position = Gather(table, index)"
SOFTMAX, ZEROING = "p = Softmax(m)", "r = Softmax(m)  bad = IsNaN(r)  p = Where(bad, zero, r)"
MASKING = {
    "product": f"{PRODUCT}  m = Add(s, bias)  {SOFTMAX}",
    "subtracted": f"f = Cast<to=1>(keep)  n = Sub(one, f)  big = Neg(fill)  bias = Mul(n, big)  m = Sub(s, bias)  {SOFTMAX}",
    "two flags": f"f = Cast<to=1>(keep)  g = Mul(f, f)  n = Sub(one, g)  bias = Mul(n, fill)  m = Add(s, bias)  {SOFTMAX}",
    "filled zeros": f"size = Shape(keep)  z = ConstantOfShape(size)  bias = Where(keep, z, fill)  m = Add(s, bias)  {SOFTMAX}",
    "selected": f"m = Where(keep, s, fill)  {SOFTMAX}",
    "zeroed": f"{CHOICE}  m = Add(s, bias)  {ZEROING}",
    "causal, zeroed": f"{CAUSAL}  both = And(seen, keep)  bias = Where(both, zero, fill)  m = Add(s, bias)  {ZEROING}",
    "two summed": f"{CAUSAL} {PRODUCT}  c = Where(seen, zero, fill)  b = Add(c, bias)  m = Add(s, b)  {SOFTMAX}",
    "two in turn": f"{CAUSAL} {PRODUCT}  c = Where(seen, zero, fill)  t = Add(s, c)  m = Add(t, bias)  {SOFTMAX}",
    "selected, then added": f"{CAUSAL} {PRODUCT}  t = Where(seen, s, fill)  m = Add(t, bias)  {SOFTMAX}",
    "under a triangle of -inf": f"{CAUSAL} {PRODUCT}  t = Where(seen, s, minus_inf)  m = Add(t, bias)  {ZEROING}",
    "floored": f"{CAUSAL} {PRODUCT}  c = Where(seen, zero, fill)  b = Add(c, bias)  t = Add(s, b)  m = Max(t, fill) {SOFTMAX}",
    "position bias": f"{POSITION} {PRODUCT}  b = Add(position, bias)  m = Add(s, b)  {SOFTMAX}",
    "position bias apart": f"{POSITION} {PRODUCT}  t = Add(s, position)  m = Add(t, bias)  {SOFTMAX}",
    "fed": f"m = Add(s, keep)  {SOFTMAX}",
    "fed, zeroed": f"m = Add(s, keep)  {ZEROING}",
}
# The source of the keys, and the mask's axes.
KINDS = {
    "cross": ("context", "B,1,1,K"),
    "graph": ("x", "B,1,T,T"),
    "by head": ("x", "B,2,T,T"),
    "padded": ("x", "B,1,1,T"),
    "broadcast": ("context", "B,1,?,K"),
}
SIZES = {"B": 3, "T": 5, "K": 7, "1": 1, "2": 2, "?": 5}
FORMS = {
    "cuda": {},
    "unfused": {"fuse": False},
    "onnx": {"target": "onnx"},
    "onnx 23": {"target": "onnx", "opset": 23},
    "tensorrt": {"target": "tensorrt"},
    "rocm": {"target": "rocm"},
}
CASES = [
    *(("cross", "product", fill) for fill in (LEAST, -1e9, -1e4)),
    *(("cross", "product", fill) for fill in (-1e3, -100)),
    *(("cross", masking, -1e3) for masking in ("two flags", "filled zeros")),
    ("padded", "two summed", -1e3),
    ("cross", "subtracted", -1e9),
    ("cross", "selected", -1e4),
    ("cross", "zeroed", -np.inf),
    ("graph", "zeroed", LEAST),
    ("by head", "product", LEAST),
    ("by head", "zeroed", -np.inf),
    ("padded", "product", LEAST),
    ("padded", "causal, zeroed", -np.inf),
    *(("padded", masking, fill) for masking in ("two summed", "two in turn") for fill in (LEAST, -1e4)),
    ("padded", "selected, then added", LEAST),
    ("padded", "selected, then added", -1e4),
    ("padded", "under a triangle of -inf", LEAST),
    ("padded", "floored", LEAST),
    ("padded", "position bias", LEAST),
    ("padded", "position bias", -1e4),
    ("padded", "position bias apart", -1e9),
    ("broadcast", "fed", LEAST),
    ("cross", "fed", -1e4),
    ("cross", "fed, zeroed", -np.inf),
]
# No fused op can leave a score out and keep its neighbour, or subtract a bias.
UNFUSED = (("padded", "selected, then added", -1e4), ("cross", "subtracted", -1e9))
CONSTANTS = """<int64[4] heads = {0, 0, 2, 8}, int64[3] flat = {0, 0, 16}, float one = {1}, float zero = {0},
    float scale = {0.75}, int64 i0 = {0}, int64 i1 = {1}, int64[1] last = {-1}, int64[2] middle = {1, 2}>"""
WEIGHTS = dict.fromkeys(("wq", "wk", "wv", "wo"), (16, 16)) | {"minus_inf": f32(-np.inf)}


def layer(masking, source="x", keys="k = Transpose<perm=[0,2,3,1]>(k1)  v = Transpose<perm=[0,2,1,3]>(v1)"):
    return f"""q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul({source}, wk)  k1 = Reshape(k0, heads)  v0 = MatMul({source}, wv)  v1 = Reshape(v0, heads)  {keys}
        raw = MatMul(q, k)  s = Mul(raw, scale)  {masking}
        o = MatMul(p, v)  o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, flat)  y = MatMul(o2, wo)"""


def attention(kind, masking, fill):
    source, axes = KINDS[kind]
    dtype = "float" if "fed" in masking else "bool"
    text = f"""g (float[B,T,16] x, float[B,K,16] context, {dtype}[{axes}] keep) => (float[B,T,16] y) {CONSTANTS}
        {{ {layer(MASKING[masking], source)} }}"""
    return parse(text, fill=f32(fill), table=f32([0, 12, -20, 30, 9]), **WEIGHTS)


def with_empty_rows(kind, masking="", fill=0):
    """The second sequence has padding on both sides, and the third is all padding."""
    rng = np.random.default_rng(0)
    keep = rng.random([SIZES[axis] for axis in KINDS[kind][1].split(",")]) < 0.7
    keep[0], keep[2, 0, 0] = True, False
    keep[1, ..., :2], keep[1, ..., 2], keep[1, ..., -1] = False, True, False
    keep = np.where(keep, f32(0), f32(fill)) if "fed" in masking else keep
    return {"x": rng.standard_normal((3, 5, 16), f32), "context": rng.standard_normal((3, 7, 16), f32), "keep": keep}


def is_fused(model):
    return any("Attention" in name for name in op_counts(model))


def worst_row(model, result, feed, runs=(run_emulated, run_plain)):
    """With the scores in 16 bits, and in fp32 as the CPU provider keeps them. A row is measured against a usual one."""
    expected = next(iter(run_plain(model, feed).values()))
    found = [next(iter(run(result, feed).values())) for run in runs]
    return np.max(np.linalg.norm(np.stack(found) - expected, axis=-1)) / np.linalg.norm(expected, axis=-1).mean()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_row_is_the_originals(case, form):
    result = convert(model := attention(*case), **FORMS[form])
    assert result.plan.low_heavy_ops == 6
    assert form not in ("cuda", "onnx 23") or is_fused(result.model) == (case not in UNFUSED)
    assert worst_row(model, result.model, with_empty_rows(*case)) < 2e-2


@pytest.mark.parametrize("masking", ["two summed", "two in turn", "selected, then added"])
@pytest.mark.parametrize(("causal", "padding"), [(-1e9, LEAST), (-1e4, LEAST), (LEAST, -1e9), (LEAST, -100)])
def test_every_row_is_the_originals_under_unequal_fills(masking, causal, padding):
    model = attention("padded", masking, padding)
    model.graph.initializer.append(onnx.numpy_helper.from_array(f32(causal), "causal"))
    next(node for node in model.graph.node if node.op_type == "Where").input[2] = "causal"
    for form in ("cuda", "unfused", "onnx 23"):
        assert worst_row(model, convert(model, **FORMS[form]).model, with_empty_rows("padded")) < 2e-2


@pytest.mark.parametrize(
    ("fills", "scale"),
    [
        ((-1e9, -1e9, -20), 1),
        ((-1e30, -1e30, -1e4), 1),
        ((-200, -200, -1e9), 1),
        ((-100, 0, -1e9), 8),
        ((-3e4, 0, -1e9), 1),
    ],
)
def test_every_row_is_the_originals_under_mixed_fills(fills, scale):
    masking = f"""a = Where(first, zero, fa)  b = Where(second, zero, fb)  c = Where(third, zero, fc)
        t = Add(s, a)  u = Add(t, b)  w = Mul(u, gain)  m = Add(w, c)  {SOFTMAX}"""
    masks = ", ".join(f"bool[B,1,T,K] {name}" for name in ("first", "second", "third"))
    text = f"g (float[B,T,16] x, float[B,K,16] context, {masks}) => (float[B,T,16] y) {CONSTANTS} {{ {layer(masking, 'context')} }}"
    model = parse(text, gain=f32(scale), **dict(zip(("fa", "fb", "fc"), f32(fills), strict=True)), **WEIGHTS)
    rng, feed = np.random.default_rng(0), with_empty_rows("cross")
    feed = {"x": feed["x"] / scale, "context": feed["context"]}
    feed |= {name: rng.random((3, 1, 5, 7)) < 0.2 for name in ("first", "second", "third")}
    for form in ("cuda", "unfused", "tensorrt"):
        result = convert(model, **FORMS[form])
        assert result.plan.low_heavy_ops >= 4 and worst_row(model, result.model, feed) < 2e-2


@pytest.mark.parametrize("form", ["cuda", "unfused", "tensorrt"])
def test_a_mild_fill_does_not_round_away_a_bias_that_is_fed(form):
    masking = f"{CHOICE}  b = Add(bias, given)  m = Add(s, b)  {SOFTMAX}"
    text = f"""g (float[B,T,16] x, float[B,K,16] context, bool[B,1,1,K] keep, float[B,2,T,K] given) => (float[B,T,16] y)
        {CONSTANTS} {{ {layer(masking, "context")} }}"""
    model, given = parse(text, fill=f32(-1e4), **WEIGHTS), np.random.default_rng(0).standard_normal((3, 2, 5, 7), f32)
    assert worst_row(model, convert(model, **FORMS[form]).model, with_empty_rows("cross") | {"given": given}) < 2e-2


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("masking", ["product", "two summed", "selected, then added", "under a triangle of -inf"])
def test_every_row_is_the_originals_in_bf16(masking, fuse):
    result = convert(model := attention("padded", masking, LEAST), dtype="bf16", fuse=fuse).model
    assert is_fused(result) == fuse
    assert worst_row(model, result, with_empty_rows("padded"), [run_emulated]) < 6e-2


def test_every_row_is_the_originals_at_an_opset_with_no_where():
    model = attention("cross", "product", LEAST)
    model.opset_import[0].version = 8
    next(node for node in model.graph.node if node.op_type == "Softmax").attribute.add(name="axis", i=3, type="INT")
    assert worst_row(model, convert(model).model, with_empty_rows("cross")) < 1e-2


def test_a_huge_fill_takes_the_place_of_an_unfused_layers_scores():
    nodes = convert(attention("cross", "product", LEAST), fuse=False).model.graph.node
    makers = {node.output[0]: node for node in nodes}
    choice = makers[makers["p"].input[0]]
    assert (choice.op_type, choice.input[1]) == ("Where", "s")


UNSQUEEZED = "keep = Unsqueeze(mask, middle)"
SLICED = """size = Shape(ids)  rows = Gather(size, origin)  cut = Slice(mask, origin, rows, origin)  length = Gather(size, last)
    target = Concat<axis=0>(rows, ones, length)  keep = Reshape(cut, target)"""


def text_encoder(output, head="", fill=LEAST, keep=UNSQUEEZED):
    text = f"""g (int64[B,T] ids, int64[B,T] mask) => ({output}) {CONSTANTS} {{
        x = Gather(table, ids)  {keep}  {layer(MASKING["product"])}  {head} }}"""
    table = np.random.default_rng(0).standard_normal((30, 16), f32)
    return parse(text, fill=f32(fill), table=table, origin=np.array([0]), ones=np.array([1, 1]), **WEIGHTS)


TEXTS = {"ids": np.arange(27).reshape(3, 9), "mask": (np.arange(9) < np.array([[9], [4], [0]])).astype(np.int64)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fill", [LEAST, -1e4])
def test_a_text_that_is_all_padding_gives_the_originals_rows(fill, form):
    result = convert(model := text_encoder("float[B,T,16] y", fill=fill), **FORMS[form]).model
    assert (form != "cuda" or is_fused(result)) and worst_row(model, result, TEXTS) < 1e-2


@pytest.mark.parametrize(
    ("output", "head", "keep"),
    [("float[B,T,16] y", "", SLICED), ("float[B,16] z", "z = Gather<axis=1>(y, i0)", UNSQUEEZED)],
    ids=["sliced mask", "first token"],
)
def test_so_it_does_in_the_forms_that_exports_have(output, head, keep):
    result = convert(model := text_encoder(output, head, keep=keep)).model
    assert is_fused(result) and worst_row(model, result, TEXTS) < 1e-2


def test_an_instance_norm_that_goes_anyway_does_not_hold_the_opset_back():
    text = f"""g (float[B,T,16] sound, float[B,K,16] context, bool[B,1,1,K] keep) => (float[B,T,16] y) {CONSTANTS} {{
        t = Transpose<perm=[0,2,1]>(sound)  c = Conv(t, kernel)  normal = InstanceNormalization(c, ones, ones)
        x = Transpose<perm=[0,2,1]>(normal)  {layer(MASKING["product"], "context")} }}"""
    model = parse(text, fill=f32(LEAST), kernel=(16, 16, 1), ones=np.ones(16, f32), **WEIGHTS)
    result = convert(model).model
    assert op_counts(result)["Attention"] == 1 and not op_counts(result)["InstanceNormalization"]
    feed = with_empty_rows("cross")
    assert worst_row(model, result, {"sound": feed.pop("x"), **feed}) < 2e-2


@pytest.mark.parametrize(("dtype", "fill"), [("fp16", LEAST), ("bf16", LEAST), ("fp16", -1e4), ("bf16", -1e4)])
def test_a_guarded_encoder_is_packed_without_its_guard(dtype, fill):
    result = convert(text_encoder("float[B,16] z", "z = Gather<axis=1>(y, i0)", fill), dtype=dtype).model
    layers = pack(normalised_copy(load(result))).layers
    assert not {"HardSigmoid", "Mul", "ReduceMax"} & {node.op_type for node in layers.graph}


@pytest.mark.parametrize("form", FORMS)
def test_the_tiny_classifier_is_right_on_a_sequence_that_is_all_padding(form):
    model = onnx.load(ROOT / "models" / "tiny.onnx")
    feed = {"input_ids": TEXTS["ids"], "attention_mask": TEXTS["mask"]}
    assert worst_row(model, convert(model, **FORMS[form]).model, feed) < 1e-2


@pytest.mark.parametrize(("past", "heads"), [(0, 2), (3, 2), (4, 2), (3, 1)])
def test_a_left_padded_decoder_gets_its_zeros_from_the_op(past, heads):
    keys = """k2 = Transpose<perm=[0,2,1,3]>(k1)  all_k = Concat<axis=2>(past_k, k2)  k = Transpose<perm=[0,1,3,2]>(all_k)
        v2 = Transpose<perm=[0,2,1,3]>(v1)  v = Concat<axis=2>(past_v, v2)"""
    depth = 16 // heads
    text = f"""g (float[B,T,16] x, float[B,{heads},P,{depth}] past_k, float[B,{heads},P,{depth}] past_v,
        bool[B,1,T,S] keep) => (float[B,T,16] y,
        float[B,{heads},S,{depth}] all_k, float[B,{heads},S,{depth}] v) {CONSTANTS}
        {{ {layer(MASKING["zeroed"], keys=keys)} }}"""
    text = text.replace("{0, 0, 2, 8}", f"{{0, 0, {heads}, {depth}}}")
    result = convert(model := parse(text, fill=f32(-np.inf), **WEIGHTS)).model
    rng, at = np.random.default_rng(0), np.arange(past + 5)
    feed = {name: rng.standard_normal((3, heads, past, depth), f32) for name in ("past_k", "past_v")}
    feed["keep"] = (at <= at[past:, None]) & (at >= np.array([0, past + 2, past + 5]).reshape(3, 1, 1, 1))
    assert is_fused(result) and op_counts(result)["HardSigmoid"] == 0
    assert worst_row(model, result, feed | {"x": rng.standard_normal((3, 5, 16), f32)}) < 1e-2


def test_so_does_a_self_attention_with_no_cache_and_on_the_cpu_too():
    case = ("graph", "zeroed", -np.inf)
    result, feed = convert(model := attention(*case)).model, with_empty_rows(*case)
    assert is_fused(result) and not {"HardSigmoid", "Mul"} & {*op_counts(result)}
    assert worst_row(model, result, feed) < 1e-2
    assert relative_error(run_plain(result, feed)["y"], run_plain(model, feed)["y"]) < 1e-2


@pytest.mark.parametrize("fill", [LEAST, -np.inf])
def test_padding_beyond_a_sliding_window_is_the_originals(fill):
    masking = f"""{CAUSAL}  gap = Sub(at, row)  far = Abs(gap)  near = LessOrEqual(far, reach)  both = And(near, keep)
        bias = Where(both, zero, fill)  m = Add(s, bias)  {ZEROING}"""
    text = f"g (float[B,T,16] x, bool[B,1,1,T] keep) => (float[B,T,16] y) {CONSTANTS} {{ {layer(masking)} }}"
    result = convert(model := parse(text, fill=f32(fill), reach=np.int64(8), **WEIGHTS)).model
    x = np.random.default_rng(0).standard_normal((2, 200, 16), f32)
    feed = {"x": x, "keep": np.arange(200) < np.array([200, 30]).reshape(2, 1, 1, 1)}
    assert op_counts(result)["Min"] > 0 and worst_row(model, result, feed) < 2e-2  # It runs in blocks.
    assert "HardSigmoid" not in op_counts(result)


@pytest.mark.dry_run
def test_it_runs_on_every_card(tmp_path):
    for case in (("cross", "product", LEAST), ("graph", "zeroed", -np.inf)):
        convert(attention(*case)).save(path := tmp_path / f"{case[0]}.onnx")
        found = on_every_card([path], {"feed": with_empty_rows(*case)}, tmp_path)
        assert not any("unfused" in each["run"]["attention"] for each in found)


OWN_MASKS = {
    "choice": CHOICE,
    "product": PRODUCT,
    "position bias": f"{POSITION}  own = Where(keep, zero, fill)  bias = Add(position, own)",
    "fed": "bias = Identity(keep)",
}


@pytest.mark.parametrize("form", ["cuda", "unfused", "onnx", "tensorrt"])
@pytest.mark.parametrize(
    ("masking", "fill"),
    [
        (masking, fill)
        for masking in OWN_MASKS
        for fill in (-np.inf, LEAST, -3.4e38, -1e9)
        if (masking, fill) != ("product", -np.inf)
    ],
)
def test_every_row_of_a_models_own_attention_op_is_the_originals(masking, fill, form):
    dtype = "float" if masking == "fed" else "bool"
    text = f"""g (float[B,T,16] x, float[B,K,16] context, {dtype}[B,1,T,T] keep) => (float[B,T,16] y) {CONSTANTS} {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  {OWN_MASKS[masking]}
        o = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, bias)  y = MatMul(o, wo) }}"""
    model = parse(text, 23, fill=f32(fill), table=f32([0, 12, -20, 30, 9]), **WEIGHTS)
    result = convert(model, **FORMS[form])
    assert result.plan.low_heavy_ops >= 5
    assert worst_row(model, result.model, with_empty_rows("graph", masking, fill)) < 2e-2
    assert (
        fill > LEAST
        or masking not in ("choice", "product")
        or "HardSigmoid" not in op_counts(result.model)
        or form == "tensorrt"
    )


def test_on_rocm_a_mild_fill_is_taken_from_an_empty_row_since_the_kernel_adds_it_in_16_bits():
    result = convert(attention("padded", "product", -1e4), target="rocm").model
    bias = next(node for node in result.graph.node if node.op_type == "Attention").input[5]
    result.graph.output.add(name=bias)
    found = run_plain(result, with_empty_rows("padded"))[bias]
    assert not found[2].any() and found[1].min() == -1e4


@pytest.mark.parametrize("form", ["cuda", "unfused"])
@pytest.mark.parametrize(("causal", "padding"), [(LEAST, -1e9), (-1e9, LEAST)])
@pytest.mark.parametrize(
    "masking",
    [
        f"{PRODUCT}  c = Where(seen, zero, ahead)  t = Add(s, c)  m = Add(t, bias)",
        "t = Where(seen, s, ahead)  m = Where(keep, t, fill)",
    ],
    ids=["added", "selected"],
)
def test_unequal_fills_keep_their_order(masking, causal, padding, form):
    body = layer(f"{CAUSAL}  {masking}  {SOFTMAX}")
    text = (
        f"g (float[B,T,16] x, float[B,K,16] context, bool[B,1,1,T] keep) => (float[B,T,16] y) {CONSTANTS} {{ {body} }}"
    )
    model, feed = parse(text, fill=f32(padding), ahead=f32(causal), **WEIGHTS), with_empty_rows("padded")
    feed["keep"][2, ..., -1] = True
    assert worst_row(model, convert(model, **FORMS[form]).model, feed) < 2e-2


OWN_OPS = {
    "causal": "Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, k, v, bias)",
    "unidirectional": "com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, , , bias)",
    "with offsets": "com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, offsets, , bias)",
    "packed": "com.microsoft.Attention<num_heads=2>(x, w, offsets, , , bias)",
}


def own_op(kind):
    text = f"""g (float[B,T,16] x, float[B,K,16] context, bool[B,1,T,T] keep) => (float[B,T,16] y) {CONSTANTS} {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  {CHOICE}  o = {OWN_OPS[kind]}  y = MatMul(o, wo) }}"""
    return parse(text, 23 if kind == "causal" else 17, fill=f32(-1e9), w=(16, 48), offsets=(48,), **WEIGHTS)


@pytest.mark.parametrize("form", ["cuda", "tensorrt"])
@pytest.mark.parametrize("kind", OWN_OPS)
def test_an_own_op_that_is_causal_or_finishes_its_queries(kind, form):
    result = convert(model := own_op(kind), **FORMS[form])
    assert is_fused(result.model) == (form == "cuda") and result.plan.low_heavy_ops >= 5
    assert worst_row(model, result.model, with_empty_rows("graph")) < 2e-2


@pytest.mark.parametrize("past", [0, 3])
def test_a_causal_op_sees_its_past_and_no_later_key(past):
    text = f"""g (float[B,T,16] x, float[B,2,P,8] pk, float[B,2,P,8] pv, bool[B,1,T,K] keep)
        => (float[B,T,16] y, float[B,2,K,8] nk, float[B,2,K,8] nv) {CONSTANTS} {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  {CHOICE}
        o, nk, nv = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, k, v, bias, pk, pv)  y = MatMul(o, wo) }}"""
    model, rng = parse(text, 23, fill=f32(-1e9), **WEIGHTS), np.random.default_rng(0)
    feed = {name: rng.standard_normal((3, 2, past, 8), f32) for name in ("pk", "pv")}
    keep = np.arange(past + 5) >= np.reshape([0, 2, past + 2], (3, 1, 1, 1))
    feed |= {"x": rng.standard_normal((3, 5, 16), f32), "keep": keep.repeat(5, 2)}
    assert worst_row(model, convert(model).model, feed) < 2e-2
