"""A model's own attention ops: as exporters write them from opset 23, and as ONNX Runtime's optimizer does."""

from functools import cache

import numpy as np
import onnx
import pytest

from amp_convert import InputError, Session
from helpers import convert, on_every_card, op_counts, parse, relative_error, run_plain, worst_error

pytestmark = pytest.mark.xdist_group("own attention")

f32 = np.float32
KEYS = "flags = Cast<to=9>(mask)  keys = Unsqueeze(flags, middle)"
SPREAD = "size = Shape<start=1>(ids)  square = Concat<axis=0>(size, size)  keep = Expand(keys, square)"
TRIANGLE = "count = Squeeze(size)  at = Range(i0, count, i1)  row = Unsqueeze(at, last)  seen = LessOrEqual(at, row)"
# The nodes that make the mask, the op's attributes, and its fourth input.
MASKS = {
    "none": ("", "", ""),
    "causal flag": ("", "is_causal=1, ", ""),
    "padding": (f"{KEYS}  {SPREAD}", "", ", keep"),
    "causal padding": (f"{KEYS}  {SPREAD}  {TRIANGLE}  both = And(keep, seen)", "", ", both"),
    "-inf": (f"{KEYS}  {SPREAD}  {TRIANGLE}  both = And(keep, seen)  bias = Where(both, zero, fill)", "", ", bias"),
    "-1e9": (f"{KEYS}  {SPREAD}  {TRIANGLE}  both = And(keep, seen)  bias = Where(both, zero, low)", "", ", bias"),
    "padding by -1e9": (f"{KEYS}  {SPREAD}  bias = Where(keep, zero, low)", "", ", bias"),
}
CONSTANTS = """<int64[4] heads = {0, 0, -1, 8}, int64[3] flat = {0, 0, 32}, int64[2] middle = {1, 2}, int64[1] last = {-1},
    int64 i0 = {0}, int64 i1 = {1}, float zero = {0}, float low = {-1e9}>"""


def layer(n, mask, *, is_rotated):
    _, flag, fourth = MASKS[mask]
    lines = [
        f"""{each}m# = MatMul(x#, w{each})  {each}a# = Add({each}m#, b{each})  {each}r# = Reshape({each}a#, {each}s)
        {each}# = Transpose<perm=[0,2,1,3]>({each}r#)"""
        for each in "qkv"
    ]
    lines += [f"{each}t# = RotaryEmbedding({each}#, cosines, sines)" for each in "qk" if is_rotated]
    lines += [
        f"a# = Attention<{flag}scale=0.4>({'qt#, kt#' if is_rotated else 'q#, k#'}, v#{fourth})",
        f"t# = Transpose<perm=[0,2,1,3]>(a#)  f# = Reshape(t#, flat)  o# = MatMul(f#, wo)  x{n + 1} = Add(o#, x#)",
    ]
    return "  ".join(lines).replace("#", str(n))


def encoder(mask, kv_heads=4, *, is_rotated=False):
    layers = "  ".join(layer(n, mask, is_rotated=is_rotated) for n in range(3))
    text = f"""g (int64[B,T] ids, int64[B,T] mask) => (float[B,T,32] x3) {CONSTANTS}
        {{ x0 = Gather(table, ids)  cosines = Gather(cos, ids)  sines = Gather(sin, ids)  {MASKS[mask][0]}  {layers} }}"""
    rng, counts = np.random.default_rng(0), {"q": 4, "k": kv_heads, "v": kv_heads}
    weights = {"wo": (32, 32), "table": rng.standard_normal((30, 32), f32), "fill": f32(-np.inf)}
    for each, count in counts.items():
        weights |= {f"w{each}": (32, 8 * count), f"b{each}": (8 * count,), f"{each}s": np.array([0, 0, count, 8])}
    angles = rng.uniform(0, 6, (30, 4)).astype(f32)
    return parse(text, opset=23, ir_version=11, cos=np.cos(angles), sin=np.sin(angles), **weights)


def with_window(model, sizes):
    model.opset_import[0].version, model.ir_version = 25, 13
    for node in (node for node in model.graph.node if node.op_type == "Attention"):
        node.attribute.extend(onnx.helper.make_attribute(f"{side}_window_size", size) for side, size in sizes.items())
    return model


def texts(length):
    """Whole, padded on the right, on the left, where a causal mask leaves rows with no key, and all padding."""
    at = np.arange(length)
    mask = np.array([at < length, at <= length // 2, at >= length // 2, at < 0], np.int64)
    return {"ids": np.random.default_rng(0).integers(0, 30, mask.shape), "mask": mask}


FORMS = [(mask, kv_heads, kv_heads == 2) for mask in MASKS if mask != "padding by -1e9" for kv_heads in (4, 2)]


@cache
def converted(mask, kv_heads, is_rotated):
    return (model := encoder(mask, kv_heads, is_rotated=is_rotated)), convert(model, check=True).model


@pytest.mark.parametrize(("mask", "kv_heads", "is_rotated"), FORMS)
def test_it_is_right_on_every_row_with_no_transpose_and_is_padded_once(mask, kv_heads, is_rotated):
    model, result = converted(mask, kv_heads, is_rotated)
    counts = op_counts(result)
    assert (counts["Attention"], counts["Transpose"]) == (3, 0) and counts["Pad"] <= 5 + (mask == "-1e9")
    assert counts["MatMul"] <= (12 if is_rotated else 6)
    assert max(worst_error(model, result, texts(length)) for length in (1, 7, 16)) < 5e-3


@pytest.mark.dry_run
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_it_runs_fused_with_no_plan_in_no_more_launches(form, tmp_path):
    guard = 6 * (form[0] == "-1e9")  # Of the empty rows: three launches, and one in each layer.
    paths = tmp_path / "original.onnx", tmp_path / "converted.onnx"
    for model, path in zip(converted(*form), paths, strict=True):
        onnx.save(model, path)
    runs = [each["run"] for each in on_every_card(paths, {"feed": texts(7)}, tmp_path, (75, 90))]
    for before, after in zip(runs[:2], runs[2:], strict=True):
        assert (
            after["launches"] <= before["launches"] + guard
            and not after["plans"]
            and "unfused" not in after["attention"]
        )


def test_a_rotary_embedding_keeps_its_positions_and_so_its_checks_of_them():
    model = encoder("padding", 2, is_rotated=True)
    for node in (node for node in model.graph.node if node.op_type == "RotaryEmbedding"):
        node.input[1:] = "cos", "sin", "ids"
    result = convert(model, check=True).model
    assert not op_counts(result)["Transpose"] and worst_error(model, result, texts(7)) < 5e-3
    assert {len(node.input) for node in result.graph.node if node.op_type == "RotaryEmbedding"} == {4}


@pytest.mark.parametrize("target", ["onnx", "migraphx"])
@pytest.mark.parametrize("sizes", [{"right": 0}, {"left": 2, "right": 2}], ids=str)
def test_a_row_whose_window_holds_only_padding_gives_the_originals_result(sizes, target):
    model = with_window(encoder("padding by -1e9"), sizes)
    assert worst_error(model, convert(model, target=target).model, texts(16)) < 5e-3


def test_a_window_is_not_padded_for_buckets():
    with pytest.raises(InputError, match="Attention a0 may read the padding"):
        Session(with_window(encoder("padding by -1e9"), {"left": 2, "right": 2}), "cpu", buckets={"T": [64]})


@pytest.mark.parametrize("target", ["rocm", "migraphx"])
def test_a_size_guard_does_not_hide_the_width_of_the_values(target):
    text = """g (float[2,1,32] q, float[2,K,32] c, float[2,1,1,K] b) => (float[2,1,32] y) {
        a = Attention<q_num_heads=4, kv_num_heads=4>(q, c, c, b)  y = MatMul(a, w) }"""
    model = parse(text, 23, 10, w=(32, 32))
    assert worst_error(model, convert(model, target=target).model) < 5e-3


@pytest.mark.parametrize("columns", ["1", "K", "?"])
def test_a_mask_of_one_column_is_ignored_as_the_runtime_does(columns):
    text = f"""g (float[B,S,16] x, int32[B,{columns}] mask) => (float[B,S,16] y) {{
        y = com.microsoft.Attention<num_heads=2, mask_filter_value=-3.4e38>(x, w, b, mask) }}"""
    model = parse(text, w=(16, 48), b=(48,))
    feed = {"x": np.random.default_rng(0).standard_normal((2, 5, 16), f32), "mask": np.int32([[1], [0]])}
    assert worst_error(model, convert(model).model, feed) < 5e-3


def test_a_rotary_embedding_need_not_state_its_heads():
    text = """g (float[2,3,32] x) => (float[2,3,2,2,8] y) { h = MatMul(x, w)
        t = com.microsoft.RotaryEmbedding(h, start, cos, sin)  r = Reshape(t, heads)  y = Transpose<perm=[0,1,3,2,4]>(r) }"""
    model = parse(text, w=(32, 32), heads=np.array([2, 3, 2, 2, 8]), start=np.array([0]), cos=(9, 4), sin=(9, 4))
    assert worst_error(model, convert(model).model) < 5e-3


def test_cross_attention_is_written_anew_too():
    heads = "  ".join(
        f"{n}m = MatMul({x}, w{n})  {n}r = Reshape({n}m, split)  {n} = Transpose<perm=[0,2,1,3]>({n}r)"
        for n, x in zip("qkv", ("x", "context", "context"), strict=True)
    )
    text = f"""g (float[B,T,32] x, float[B,K,32] context, bool[B,1,T,K] keep) => (float[B,T,32] y) {CONSTANTS} {{ {heads}
        a = Attention(q, k, v, keep)  t = Transpose<perm=[0,2,1,3]>(a)  f = Reshape(t, flat)  y = MatMul(f, wo) }}"""
    model = parse(text, 23, 11, split=np.array([0, 0, 4, 8]), **dict.fromkeys(("wq", "wk", "wv", "wo"), (32, 32)))
    rng, result = np.random.default_rng(0), convert(model).model
    feed = {"x": rng.standard_normal((2, 5, 32), f32), "context": rng.standard_normal((2, 3, 32), f32)}
    assert not op_counts(result)["Transpose"]
    assert worst_error(model, result, feed | {"keep": rng.random((2, 1, 5, 3)) < 0.4}) < 5e-3


def test_its_padding_can_be_skipped():
    feed, model = texts(200), encoder("padding")
    feed["mask"][1:, 20:] = feed["mask"][2:] = 0
    feed["mask"][2:, :3] = 1
    actual, real = Session(convert(model, check=True), "cpu", skip_padding=True).run(feed)["x3"], feed["mask"] == 1
    assert not actual[~real].any() and relative_error(actual[real], run_plain(model, feed)["x3"][real]) < 5e-3


@pytest.mark.parametrize("change", ["softcap", "excluded"])
def test_another_form_stays_as_it_is(change):
    model = encoder("padding")
    nodes = [node for node in model.graph.node if node.op_type == "Attention"]
    for node in nodes if change == "softcap" else ():
        node.attribute.add(name="softcap", f=3, type="FLOAT")
    result = convert(model, check=True, exclude=[node.output[0] for node in nodes if change == "excluded"]).model
    assert op_counts(result)["Transpose"] == 12 and worst_error(model, result, texts(7)) < 5e-3


def optimised(mask, fill, axes="B,T"):
    numbers = {"lengths": "numbers = ReduceSum<keepdims=0>(flags, one)", "flags": "numbers = Identity(flags)"}[mask]
    text = f"""g (int64[{axes}] ids, int64[{axes}] mask) => (float[{axes},32] y) {{
        x = Gather(table, ids)  flags = Cast<to=6>(mask)  {numbers}
        a = com.microsoft.Attention<num_heads=4, mask_filter_value={fill}>(x, w, b, numbers)  y = MatMul(a, wo) }}"""
    table = np.random.default_rng(0).standard_normal((30, 32), f32)
    return parse(text, table=table, w=(32, 96), b=(96,), wo=(32, 32), one=np.array([1]))


@pytest.mark.dry_run
@pytest.mark.parametrize("fill", ["-10000.0", "-3.4e38"])
@pytest.mark.parametrize("mask", ["lengths", "flags"])
def test_the_optimizers_op_runs_fused_with_no_plan_at_any_length(mask, fill, tmp_path):
    (result := convert(model := optimised(mask, fill), check=True)).save(path := tmp_path / "model.onnx")
    feeds = {str(length): texts(length) for length in (1, 7, 16)}
    runs = [run for each in on_every_card([path], feeds, tmp_path) for run in each["runs"]]
    assert all(run["attention"] == {"memory-efficient": 1} and not run["plans"] for run in runs)
    for feed in feeds.values():
        assert worst_error(model, result.model, {name: each[:3] for name, each in feed.items()}) < 5e-3


def test_it_keeps_its_flags_with_no_fusions():
    result = convert(optimised("flags", "-10000.0"), fuse=False)
    assert op_counts(result.model).keys().isdisjoint(("Softmax", "Where"))
