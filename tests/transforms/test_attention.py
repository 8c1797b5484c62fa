from itertools import pairwise

import numpy as np
import onnx
import pytest

from amp_convert import convert_model
from graphs import SIZES, assert_same, attributes, feed, fused, ints, reasons, session
from helpers import convert, dry_run, op_counts, parse, relative_error, run_emulated, worst_error

f32 = np.float32
PROJECTIONS = """
    q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(SOURCE, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(SOURCE, wv)  v1 = Add(bv, v0)  v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)
"""
PADDING = "m1 = Unsqueeze(mask, one_two)  keep = Cast<to=9>(m1)"
POSITIONS = """
    shape = Shape(x)  length = Gather(shape, i1)  at = Range(i0, length, i1)  row = Unsqueeze(at, one)
"""
MERGE = "o = MatMul(p, v)  o1 = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(o1, merged)"
CONSTANTS = {
    **dict.fromkeys(["wq", "wk", "wv"], (32, 32)),
    "bq": (32,),
    "bv": (32,),
    "heads": ints(0, 0, 4, 8),
    "merged": ints(0, 0, 32),
    "one_two": ints(1, 2),
    "c": f32(0.3),
    "zero": f32(0),
    "unit": f32(1),
    "lowest": np.finfo(f32).min,
    "minus_inf": f32(-np.inf),
    "i0": np.int64(0),
    "i1": np.int64(1),
    "one": ints(1),
    "per_head": np.arange(4, dtype=f32).reshape(4, 1, 1),
}


def attention(middle, *, cross=False, outputs="", merge=MERGE, opset=17, **constants):
    """`middle` gets the scores `s`, and makes the probabilities `p`."""
    inputs = "float[B,T,32] memory, int64[B,T] mask" if cross else "int64[B,S] mask"
    body = f"{PROJECTIONS.replace('SOURCE', 'memory' if cross else 'x')} s = MatMul(q, k) {middle} {merge}"
    text = f"g(float[B,S,32] x, {inputs}) => (float[B,S,32] y {outputs}) {{ {body} }}"
    return parse(text, opset, 10, **CONSTANTS | constants)


GUARD = "p0 = Softmax(t)  nan = IsNaN(p0)  p = Where(nan, zero, p0)"
PLAIN = "t = Mul(s, c)  p = Softmax(t)"
CAUSAL = f"{POSITIONS} seen = LessOrEqual(at, row)  t = Where(seen, s, lowest)  p = Softmax(t)"
PADDED = f"{PADDING} m = Where(keep, zero, minus_inf)  s1 = Div(s, c)  t = Add(s1, m) {GUARD}"
MASKS = {
    "guarded": PADDED,
    "arithmetic": f"{PADDING} f = Cast<to=1>(m1) g = Sub(unit, f) m = Mul(g, lowest) t = Add(m, s) p = Softmax(t)",
    "filled": f"{PADDING} hide = Not(keep)  t = Where(hide, lowest, s)  p = Softmax(t)",
    "clamped": f"{PADDING} m = Where(keep, zero, minus_inf)  u = Add(s, m)  t = Max(u, lowest)  p = Softmax(t)",
    "relative, scaled after": f"""{PADDING} {POSITIONS} d = Sub(at, row)  e = Cast<to=1>(d)  r = Mul(e, per_head)
        s1 = Add(s, r)  s2 = Mul(s1, c)  t = Where(keep, s2, minus_inf) {GUARD}""",
    "one ahead": f"{POSITIONS} n = Add(row, i1)  seen = LessOrEqual(at, n)  t = Where(seen, s, lowest) p = Softmax(t)",
    "backwards": f"{POSITIONS} seen = LessOrEqual(row, at)  t = Where(seen, s, lowest)  p = Softmax(t)",
    "mildly causal": f"{POSITIONS} seen = Greater(at, row)  m = Where(seen, c, zero)  t = Add(s, m)  p = Softmax(t)",
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("to", "opset"), [("cuda", 17), ("rocm", 17), ("onnx", 23)])
def test_masks_become_a_bias(mask, to, opset):
    model = attention(MASKS[mask], opset=opset)
    result, fusions = fused(model, to)
    assert [each.op for each in fusions] == ["Attention" if to == "onnx" else "com.microsoft.Attention"]
    assert op_counts(result)["Softmax"] == op_counts(result)["Transpose"] == 0
    assert not attributes(result, "Attention").get("unidirectional")
    assert_same(result, model)


TRIANGLE = f"""{POSITIONS} n = Unsqueeze(length, first)  square = Concat<axis=0>(n, n)  full = Expand(minus_inf, square)
    m = Trilu<upper=1>(full, i1)  t = Add(s, m)  p = Softmax(t)"""
TABLE = f"""{POSITIONS} n = Unsqueeze(length, first)  square = Concat<axis=0>(n, n)
    seen = Slice(table, origin, square, last_two)  t = Where(seen, s, lowest)  p = Softmax(t)"""
EVERYTHING = f"{POSITIONS} seen = GreaterOrEqual(row, i0)  m = Where(seen, zero, minus_inf)  t = Add(s, m) {GUARD}"


@pytest.mark.parametrize(("middle", "causal"), [(PLAIN, 0), (EVERYTHING, 0), (CAUSAL, 1), (TRIANGLE, 1), (TABLE, 1)])
def test_causal_and_unmasked_attention_need_no_bias(middle, causal):
    table = np.tri(16, dtype=bool)[None, None]
    model = attention(middle, first=ints(0), table=table, origin=ints(0, 0), last_two=ints(2, 3))
    result, _ = fused(model)
    assert op_counts(result) == {"MatMul": 1, "Add": 1, "Split": 1, "Attention": 1}
    assert attributes(result, "Attention")["is_causal"] == causal
    assert_same(result, model)


def test_a_fully_masked_row_stays_finite():
    model = attention(PADDED)
    arrays = feed(model, SIZES[0])
    arrays["mask"][1] = 0
    assert np.isfinite(session(fused(model)[0]).run(None, arrays)[0]).all()


@pytest.mark.parametrize(("may_raise", "name"), [(True, "Attention"), (False, "MultiHeadAttention")])
def test_cross_attention(may_raise, name):
    model = attention(PADDED, cross=True)
    result, _ = fused(model, may_raise=may_raise)
    assert op_counts(result)[name] == 1 and not op_counts(result)["Transpose"]
    assert_same(result, model)


def test_lengths_that_share_a_name_may_differ():
    honest, model = attention(PADDED, cross=True), attention(PADDED, cross=True)
    for value in model.graph.input[1:]:
        value.type.tensor_type.shape.dim[1].dim_param = "S"
    result, arrays = fused(model)[0], feed(honest, SIZES[0])
    assert op_counts(result)["Attention"] == 1
    assert relative_error(session(result).run(None, arrays)[0], session(honest).run(None, arrays)[0]) < 1e-5


def test_axes_without_names():
    named, model = attention(PADDED), attention(PADDED)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.ClearField("dim_param")
    result, _ = fused(model)
    assert op_counts(result)["MatMul"] == 0
    assert_same(result, named)


def test_keys_that_are_returned_are_not_computed_twice():
    model = attention(PLAIN, outputs=", float[B,4,8,S] k")
    result, _ = fused(model)
    assert op_counts(result)["Attention"] == 1 and op_counts(result)["MatMul"] == 1
    assert_same(result, model)


def test_einsum_with_another_depth_for_values():
    model = parse(
        """g(float[B,S,4,8] q, float[B,T,4,8] k, float[B,T,4,16] v) => (float[B,S,4,16] y) {
            s = Einsum<equation="bjhd,bihd->bhji">(k, q)  t = Mul(s, c)  p = Softmax<axis=2>(t)
            y = Einsum<equation="bhji,bjhd->bihd">(p, v) }""",
        c=f32(0.2),
    )
    result, _ = fused(model)
    assert op_counts(result)["Attention"] == 1 and {"Einsum", "Softmax", "Transpose"}.isdisjoint(op_counts(result))
    assert_same(result, model)


@pytest.mark.parametrize(("to", "opset"), [("cuda", 17), ("onnx", 23)])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads_read_the_cache_without_repeating_it(kv_heads, to, opset):
    model = parse(
        f"""g(float[B,4,S,8] q, float[B,{kv_heads},S,8] new, float[B,{kv_heads},P,8] past, int64[B,total] mask)
            => (float[B,4,S,8] y, float[B,{kv_heads},total,8] present) {{
            present = Concat<axis=2>(past, new)  u = Unsqueeze(present, two)  e = Expand(u, group)
            v = Reshape(e, all_heads)  k = Transpose<perm=[0,1,3,2]>(v)  s = MatMul(q, k)
            {PADDING}  t = Where(keep, s, lowest)  p = Softmax(t)  y = MatMul(p, v) }}""",
        opset,
        10,
        **CONSTANTS | {"two": ints(2), "group": ints(1, 1, 4 // kv_heads, 1, 1), "all_heads": ints(0, 4, -1, 8)},
    )
    result, _ = fused(model, to)
    sources = {node.output[0]: node.input[0] for node in result.graph.node if node.op_type in ("Pad", "Reshape")}
    _, k, v, *_ = attributes(result, "Attention")["inputs"]
    for _ in range(4):
        k, v = sources.get(k, k), sources.get(v, v)
    assert k == v == "present" and op_counts(result)["Pad"] == (0 if to == "onnx" else 2)  # K is V, and the bias.
    assert_same(result, model)


def test_both_branches_of_a_merged_decoder():
    def branch(keys, name):
        body = f"""{keys} k = Transpose<perm=[0,1,3,2]>(v)  s = MatMul(x, k)  p = Softmax(s)  {name} = MatMul(p, v)"""
        return f"{name}_graph () => (float[B,4,S,8] {name}) {{ {body} }}"

    model = parse(
        f"""g(float[B,4,P,8] past, float[B,4,S,8] x, bool cached) => (float[B,4,S,8] y) {{
            y = If<then_branch = {branch("v = Concat<axis=2>(past, x)", "a")},
                   else_branch = {branch("n = Shape(x)  e = ConstantOfShape(n)  v = Add(x, e)", "b")}>(cached) }}"""
    )
    result, _ = fused(model)
    assert op_counts(result)["Attention"] == 2
    arrays = feed(model, SIZES[0])
    for case in (arrays, arrays | {"cached": np.array(False), "past": np.zeros((1, 4, 0, 8), f32)}):
        assert relative_error(session(result).run(None, case)[0], session(model).run(None, case)[0]) < 1e-5


@pytest.mark.parametrize(
    ("middle", "outputs", "why"),
    [
        ("p = Softmax(s)", ", float[B,4,S,S] p", "probabilities are read twice"),
        ("p = Softmax(s)", ", float[B,4,S,S] s", "scores are also read"),
        ("t = Tanh(s)  p = Softmax(t)", "", "more than a scaled and masked product"),
        ("p = Softmax<axis=2>(s)", "", "does not run over the keys"),
        ("p = Softmax<axis=1>(s)", "", "does not run over the keys"),
        ("t = Softmax(s)  p = Mul(t, per_head)", "", "changes its probabilities"),
        (f"{PADDING} t = Where(keep, s, c)  p = Softmax(t)", "", "does more to its scores"),
        ("t = Max(s, zero)  p = Softmax(t)", "", "does more to its scores"),
    ],
)
def test_a_near_miss_is_left_alone_with_a_reason(middle, outputs, why):
    model = attention(middle, outputs=outputs)
    result, fusions = fused(model)
    assert op_counts(result)["Softmax"] == 1 and why in reasons(fusions)
    assert_same(result, model)


def test_a_classifier_is_no_near_miss():
    assert fused(parse("g(float[B,8] x) => (float[B,4] y) { s = MatMul(x, w)  y = Softmax(s) }", w=(8, 4)))[1] == []


@pytest.mark.parametrize("to", ["migraphx", "onnx"])
def test_a_target_gets_only_the_ops_that_it_has(to):
    result, fusions = fused(attention(PADDED), to)
    assert not any(node.domain for node in result.graph.node) and "no fp32 attention op" in reasons(fusions)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 3e-3), ("bf16", 3e-2)])
def test_both_types_are_fused(dtype, tolerance):
    model = attention(f"{PADDING} m = Where(keep, zero, minus_inf)  s1 = Mul(s, c)  t = Add(s1, m) {GUARD}")
    result, arrays = convert_model(model, dtype=dtype, check=False).model, feed(model, SIZES[0])
    assert op_counts(result)["Attention"] == 1
    assert relative_error(run_emulated(result, arrays)["y"], session(model).run(None, arrays)[0]) < tolerance


@pytest.mark.parametrize("excluded", ["q0", "k1", "s", "t", "p", "o"])
def test_an_excluded_node_keeps_its_attention_unfused(excluded):
    model = attention(PLAIN)
    for node in model.graph.node:
        node.name = f"at_{node.output[0]}"
    assert op_counts(convert_model(model, check=False, exclude=[f"at_{excluded}"]).model)["Softmax"] == 1


def test_weights_that_are_cast_at_run_time_leave_the_projections_outside():
    model = attention(PLAIN)
    result, arrays = convert_model(model, check=False, keep_fp32_weights=True).model, feed(model, SIZES[0])
    assert op_counts(result)["Attention"] == 1
    assert relative_error(run_emulated(result, arrays)["y"], session(model).run(None, arrays)[0]) < 3e-3


def test_fusion_can_be_turned_off():
    assert op_counts(convert_model(attention(PLAIN), check=False, fuse=False).model)["Softmax"] == 1


def test_a_query_that_overflows_is_not_hidden_in_a_fused_op():
    rng = np.random.default_rng(2)
    # The bias is an input, so that no power of two can be folded into it.
    model = attention(PLAIN, c=f32(3e-6), wq=(rng.standard_normal((32, 32)) * 1e4).astype(f32))
    model.graph.input.append(onnx.helper.make_tensor_value_info("bq", onnx.TensorProto.FLOAT, [32]))
    result, arrays = convert_model(model).model, feed(model, SIZES[0])
    assert op_counts(result)["Softmax"] == 1
    assert relative_error(run_emulated(result, arrays)["y"], session(model).run(None, arrays)[0]) < 1e-2


@pytest.mark.dry_run
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_cuda_kernels_accept_them_in_a_cuda_graph(dtype, tmp_path):
    shifted = f"{POSITIONS} far = Add(at, length)  seen = Greater(far, row) t = Where(seen, s, lowest) p = Softmax(t)"
    models = [attention(middle) for middle in (CAUSAL, shifted, *MASKS.values())]
    paths = [tmp_path / f"{index}.onnx" for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        convert_model(model, dtype=dtype, check=False).save(path)
    np.savez(tmp_path / "feed.npz", **feed(models[0], SIZES[0]))
    reports = dry_run(*paths, "--inputs", tmp_path / "feed.npz", "--option", "enable_cuda_graph=1")
    assert [(each["memcpy"], each["run"]["status"]) for each in reports] == [(0, "ok")] * len(paths)
    assert reports[0]["run"]["launches"] == 6  # Two Casts, the projection, its bias and its split, and the attention.


def shuffled(rng, name, sizes, order):
    """An input that a random chain of Transposes and Reshapes turns into `name`, whose axes are `order`."""
    orders = ["".join(rng.permutation(list(order))) for _ in range(2)] + [order]
    nodes, constants, value = "", {}, f"{name}_input"
    for index, (old, new) in enumerate(pairwise(orders)):
        # Going through another split of the same elements sometimes scrambles the axes, and sometimes does not.
        dims = [sizes[axis] for axis in old]
        constants[f"{name}{index}_shape"] = ints(*dims)
        constants[f"{name}{index}_flat"] = ints(*[[-1], dims[::-1], [dims[0], -1]][rng.integers(3)])
        result = name if new is order and index else f"{name}{index}"
        nodes += f"""{result}_a = Reshape({value}, {name}{index}_flat)
            {result}_b = Reshape({result}_a, {name}{index}_shape)
            {result} = Transpose<perm={[old.index(axis) for axis in new]}>({result}_b) """
        value = result
    return f"float{[int(sizes[axis]) for axis in rng.permutation(list(order))]} {name}_input", nodes, constants


@pytest.mark.parametrize("seed", range(40))
def test_any_layout(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bhstd", rng.choice([1, 2, 2, 3, 4, 6], 5).tolist(), strict=True)) | {"t": 4, "d": 6}
    orders = {"q": "bhsd", "k": "bhdt", "v": "bhtd", "m": "bhst"}
    lone = {"q": "", "k": rng.choice(["", "h", "b"]), "v": rng.choice(["", "h"]), "m": rng.choice(["", "h", "hs", "b"])}
    parts = [shuffled(rng, name, sizes | dict.fromkeys(lone[name], 1), order) for name, order in orders.items()]
    model = parse(
        f"""g({", ".join(part[0] for part in parts)}) => (float[?,?] y) {{ {" ".join(part[1] for part in parts)}
            s = MatMul(q, k)  t = Add(s, m)  p = Softmax(t)  o = MatMul(p, v)
            r = Transpose<perm={rng.permutation(4).tolist()}>(o)  y = Reshape(r, rows) }}""",
        23,
        10,
        rows=ints(2, -1),
        **{name: array for part in parts for name, array in part[2].items()},
    )
    result, fusions = fused(model, "onnx" if seed % 2 else "cuda")
    assert not op_counts(result)["Softmax"], reasons(fusions)
    assert_same(result, model, SIZES[:1])


def test_attention_between_channels_of_a_dynamic_length_is_left_as_it_is():
    text = """g (float[b,8,n] x) => (float[b,8,n] y) { a = Conv(x, w)  q = LpNormalization(a)  c = Conv(x, u)
        k = LpNormalization(c)  v = Conv(x, r)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)
        o = MatMul(p, v)  y = Conv(o, u) }"""
    model = parse(text, w=(8, 8, 1), u=(8, 8, 1), r=(8, 8, 1))
    assert worst_error(model, convert(model).model) < 5e-3


def test_a_nan_in_one_text_does_not_reach_the_others_in_the_emulation():
    model = attention(MASKS["mildly causal"])
    result, x = convert(model).model, np.random.default_rng(0).standard_normal((2, 8, 32), f32)
    x[1, 3] = np.nan
    found = run_emulated(result, {"x": x, "mask": np.ones((2, 8), np.int64)})["y"]
    assert any(node.domain and node.op_type == "Attention" for node in result.graph.node)
    assert np.isnan(found).any((1, 2)).tolist() == [False, True]
