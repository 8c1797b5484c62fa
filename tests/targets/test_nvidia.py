"""Each fused form on each card, in the dry run."""

from itertools import permutations, product

import numpy as np
import onnx
import pytest
from transforms.test_attention import CAUSAL, CONSTANTS, PADDED, PADDING, PLAIN, attention
from transforms.test_layers import LAYER_NORM, residual, rotary

from amp_convert import OpLists, Session, convert_model
from amp_convert.check.checker import Checker
from graphs import assert_same, attributes, feed, fixed, fused, ints, reasons, session
from helpers import (
    CARDS,
    CASES,
    convert,
    in_fp32,
    loads_on_cuda,
    on_every_card,
    op_counts,
    parse,
    relative_error,
    run_plain,
    sweep_types,
    worst_error,
)


def cached(kv_heads, opset=17):
    return parse(
        f"""g(float[B,8,S,16] q, float[B,{kv_heads},S,16] new, float[B,{kv_heads},P,16] past, int64[B,total] mask)
            => (float[B,8,S,16] y) {{
            present = Concat<axis=2>(past, new)  u = Reshape(present, lifted)  e = Expand(u, group)
            v = Reshape(e, all_heads)  k = Transpose<perm=[0,1,3,2]>(v)  s = MatMul(q, k)
            m = Reshape(mask, keys)  keep = Cast<to=9>(m)  t = Where(keep, s, lowest)  p = Softmax<axis=3>(t)  y = MatMul(p, v) }}""",
        opset,
        lowest=CONSTANTS["lowest"],
        lifted=ints(0, 0, 1, -1, 16),
        group=ints(1, 1, 8 // kv_heads, 1, 1),
        all_heads=ints(0, 8, -1, 16),
        keys=ints(0, 1, 1, -1),
    )


WIDE_HEADS = {"heads": ints(0, 0, 2, 16)}
FORMS = {
    **{
        f"{name} {kind}": attention(middle, cross=kind == "cross", **WIDE_HEADS)
        for (name, middle), kind in product({"plain": PLAIN, "padded": PADDED}.items(), ("self", "cross"))
    },
    "causal": attention(CAUSAL, **WIDE_HEADS),
    "one KV head": cached(1),
    "grouped": cached(4),
    "ungrouped": cached(8),
    "grouped, narrow V": parse(
        """g(float[B,4,S,16] q, float[B,2,S,16] k, float[B,2,S,8] v) => (float[B,4,S,8] y) {
            k1 = Reshape(k, keys)  k2 = Expand(k1, group)  k3 = Reshape(k2, all_keys)  k4 = Transpose<perm=[0,1,3,2]>(k3)
            v1 = Reshape(v, values)  v2 = Expand(v1, group)  v3 = Reshape(v2, all_values)
            s = MatMul(q, k4)  p = Softmax<axis=3>(s)  y = MatMul(p, v3) }""",
        keys=ints(0, 0, 1, -1, 16),
        values=ints(0, 0, 1, -1, 8),
        group=ints(1, 1, 2, 1, 1),
        all_keys=ints(0, 4, -1, 16),
        all_values=ints(0, 4, -1, 8),
    ),
    "rotary": rotary(
        "angles = Concat<axis=-1>(half, half)",
        positions="size = Shape(each)  at = ConstantOfShape<value=float[1] {2}>(size)",
    ),
    "residual": residual(LAYER_NORM),
    "activations": parse(
        "g(float[B,S,32] x) => (float[B,S,32] y) { h = MatMul(x, w)  a = Add(h, b)  g = Gelu(a)  s = Sigmoid(g)  y = Mul(g, s) }",
        20,
        9,
        w=(32, 32),
        b=(32,),
    ),
}
SIZES = [{"B": 2, "S": rows, "T": other, "P": other} for rows in (1, 7, 8, 16) for other in (1, 4, 7, 8, 12)]


@pytest.mark.dry_run
@sweep_types
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_fused_with_no_plan_on_every_card_at_odd_and_even_lengths(form, dtype, tmp_path):
    feeds = {str(index): feed(FORMS[form], sizes) for index, sizes in enumerate(SIZES)}
    result = convert_model(FORMS[form], dtype=dtype, io_dtype="low", check=False)
    result.save(path := tmp_path / "model.onnx")
    assert result.summary()["fused"] and not op_counts(result.model)["Softmax"] and "cuDNN plan" not in str(result)
    reports = on_every_card([path], feeds, tmp_path, CARDS if dtype == "fp16" else CARDS[1:])
    assert {each["memcpy"] for each in reports} == {0}
    assert not any(run["plans"] or "unfused" in run["attention"] for each in reports for run in each["runs"])


@pytest.mark.dry_run
@pytest.mark.parametrize("form", ["plain cross", "padded cross", "grouped"])
def test_at_a_fixed_opset_it_is_fused_too(form, tmp_path):
    feeds = {str(index): feed(FORMS[form], sizes) for index, sizes in enumerate(SIZES)}
    result = convert_model(FORMS[form], opset=17, check=False)
    result.save(path := tmp_path / "model.onnx")
    assert result.summary()["fused"] == {"com.microsoft.MultiHeadAttention": 1} and "cuDNN plan" in str(result)
    reports = on_every_card([path], feeds, tmp_path)
    assert {each["memcpy"] for each in reports} == {0}
    assert not any("unfused" in run["attention"] for each in reports for run in each["runs"])


def test_a_runtime_that_does_not_load_opset_23_gets_the_other_op(monkeypatch, tmp_path):
    check = Checker.check

    def check_up_to_opset_22(checker, model):
        model = model.clone()
        model.opset_imports[""] += 100 * (model.opset_imports[""] > 22)
        return check(checker, model)

    with monkeypatch.context() as patch:
        patch.setattr(Checker, "check", check_up_to_opset_22)
        result = convert_model(FORMS["padded cross"])
    assert result.check.status == "passed" and op_counts(result.model)["MultiHeadAttention"] == 1
    result.save_plan(tmp_path / "plan.json")
    assert convert_model(FORMS["padded cross"], plan=tmp_path / "plan.json").model == result.model


def test_an_op_that_would_run_unfused_is_not_called_fused():
    result = convert_model(cross(2, 12, 0.3), check=False)
    assert not result.summary()["fused"] and "unfused kernel on some cards: the head size" in str(result)


@pytest.mark.dry_run
def test_a_model_of_fixed_sizes_keeps_the_form_that_cudnn_takes(tmp_path):
    model = fixed(FORMS["padded self"], sizes := {"B": 2, "S": 13, "P": 0})
    convert_model(model, check=False).save(path := tmp_path / "model.onnx")
    reports = on_every_card([path], {"one": feed(model, sizes)}, tmp_path, (80, 90))
    assert [each["run"]["attention"] for each in reports] == [{"memory-efficient": 1}, {"cudnn": 1}]


def test_at_a_fixed_opset_a_growing_cache_has_few_lengths_to_plan_for():
    result, _ = fused(model := FORMS["grouped"], may_raise=False)
    result.graph.output.add(name=(keys := attributes(result, "MultiHeadAttention")["inputs"][1]))
    ours = session(result)
    steps = (feed(model, {"B": 1, "S": 1, "P": past}) for past in range(256))
    assert len({ours.run([keys], each)[0].shape for each in steps}) == 16


@pytest.mark.parametrize("may_raise", [True, False])
@pytest.mark.parametrize("form", ["padded self", "plain cross", "padded cross", "one KV head", "grouped", "ungrouped"])
def test_padded_tokens_change_nothing(form, may_raise):
    result, _ = fused(FORMS[form], may_raise=may_raise)
    assert op_counts(result)["Pad"] or (form, may_raise) == ("plain cross", True)
    assert_same(result, FORMS[form], SIZES)


def test_a_fully_masked_row_gives_the_padding_no_weight():
    model = attention(
        f"{PADDING}  t = Where(keep, s, lowest)  p = Softmax(t)",
        cross=True,
        wq=np.zeros((32, 32), "f"),
        bq=np.zeros(32, "f"),
    )
    arrays = feed(model, {"B": 1, "S": 8, "T": 3, "P": 0}) | {"mask": np.zeros((1, 3), np.int64)}
    assert relative_error(*(session(each).run(None, arrays)[0] for each in (fused(model)[0], model))) < 1e-5


@pytest.mark.parametrize(
    ("rows", "keys", "pads"), [(8, 7, True), (8, 16, False), ("S", 16, False), (3, "T", True), (8, "T", True)]
)
def test_keys_are_padded_only_where_the_sizes_may_need_it(rows, keys, pads):
    text = (CASES / "cards" / "cross_attention_odd_key_count.onnxtxt").read_text()
    model = onnx.parser.parse_model(
        text.replace(",s,", f",{rows},").replace(",t,", f",{keys},").replace(",t]", f",{keys}]")
    )
    counts = op_counts(fused(model)[0])
    assert (counts["Attention"], bool(counts["Pad"])) == (1, pads)


def test_an_opset_that_cannot_pad_keeps_the_attention_unfused():
    result, fusions = fused(cached(1, opset=10), may_raise=False)
    assert op_counts(result)["Softmax"] == 1 and "--opset 11" in reasons(fusions)
    assert not {"Pad", "Mod", "MultiHeadAttention"} & set(op_counts(result)) and len(result.opset_import) == 1


@pytest.mark.dry_run
@pytest.mark.parametrize("opset", [None, 17])
@pytest.mark.parametrize("heads", [ints(0, 0, 2, 16), ints(0, 0, 8, 4)])
def test_causal_attention_runs_fused_on_long_inputs_with_any_head_size(heads, opset, tmp_path):
    result = convert_model(model := attention(CAUSAL, heads=heads), opset=opset, check=False)
    result.save(path := tmp_path / "model.onnx")
    reports = on_every_card([path], {"long": feed(model, {"B": 1, "S": 13001, "P": 0})}, tmp_path, (75, 90))
    assert all(set(each["run"]["attention"]) <= {"flash", "memory-efficient"} for each in reports)


def cross(heads, depth, scale, value_depth=None):
    value_depth = value_depth or depth
    return parse(
        f"""g(float[B,S,{heads},{depth}] q, float[B,T,{heads},{depth}] k, float[B,T,{heads},{value_depth}] v)
            => (float[B,{heads},S,{value_depth}] y) {{
            a = Transpose<perm=[0,2,1,3]>(q)  b = Transpose<perm=[0,2,3,1]>(k)  c = Transpose<perm=[0,2,1,3]>(v)
            s = MatMul(a, b)  t = Mul(s, scale)  p = Softmax<axis=3>(t)  y = MatMul(p, c) }}""",
        scale=np.float32(scale),
    )


@pytest.mark.parametrize(
    ("heads", "depth", "scale", "rank"),
    [(2, 64, 1 / 8, 3), (2, 64, 1, 4), (32, 64, 1 / 8, 3), (33, 64, 1 / 8, 4), (2, 25, 1 / 5, 4)],
)
def test_keys_have_their_heads_first_where_a_kernel_would_drop_the_scale_or_read_no_bias(heads, depth, scale, rank):
    result, _ = fused(model := cross(heads, depth, scale), may_raise=False)
    assert_same(result, model)
    result.graph.output.add(name=(keys := attributes(result, "MultiHeadAttention")["inputs"][1]))
    assert run_plain(result, feed(model, SIZES[0]))[keys].ndim == rank


def test_wide_attention_with_another_head_size_for_v_stays_unfused():
    assert op_counts(fused(cross(4, 64, 1, 32), may_raise=False)[0])["MultiHeadAttention"] == 1
    assert "too wide" in reasons(fused(cross(40, 64, 1, 32), may_raise=False)[1])
    assert op_counts(fused(cross(40, 25, 1, 24), may_raise=False)[0])["MultiHeadAttention"] == 1
    assert "too wide" in reasons(fused(cross(41, 25, 1, 24), may_raise=False)[1])


@pytest.mark.dry_run
def test_an_unusual_scale_never_reaches_the_tensorrt_cross_attention_kernel(tmp_path):
    models = {"usual": cross(2, 64, 1 / 8), "unusual": cross(2, 64, 1)}
    for name, model in models.items():
        sizes = {"B": 2, "S": 9, "T": 77, "P": 0}
        convert_model(fixed(model, sizes), io_dtype="low", check=False).save(tmp_path / f"{name}.onnx")
    feeds = {"short": feed(models["usual"], sizes)}
    usual, unusual = on_every_card([tmp_path / f"{name}.onnx" for name in models], feeds, tmp_path, [75])
    assert (usual["run"]["attention"], unusual["run"]["attention"]) == ({"tensorrt": 1}, {"memory-efficient": 1})


@pytest.mark.dry_run
def test_a_cast_between_a_transpose_and_a_matmul_loads(tmp_path):
    models = {}
    for order in (each for rank in (3, 4) for each in permutations(range(rank))):
        for exclude, first in (((), "Exp(x)"), ("y", "MatMul(x, w)")):
            kind = f"float[{','.join('8' * len(order))}]"
            text = (
                f"g({kind} x) => ({kind} y) {{ r = {first}  t = Transpose<perm={list(order)}>(r)  y = MatMul(t, w) }}"
            )
            result = convert(model := parse(text, w=(8, 8)), exclude=exclude)
            assert worst_error(model, result.model) < 2e-3
            models[str(len(models))] = result.model
    for body in (
        "a = Transpose<perm=[0,2,1]>(x)  e = Exp(a)  t = Transpose<perm=[2,0,1]>(e)  y = MatMul(t, w)",
        "t = Transpose<perm=[1,0,2]>(x)  y = com.microsoft.FusedMatMul(t, w)",
    ):
        models[str(len(models))] = convert(parse(f"g(float[8,8,8] x) => (float[8,8,8] y) {{ {body} }}", w=(8, 8))).model
    assert len(loads_on_cuda(models, tmp_path)) == 62


@pytest.mark.dry_run
def test_a_first_cache_has_the_type_of_its_attention(tmp_path):
    text = """g(float[1,3,32] x, int32[1] last, int32 total) => (float[1,3,32] y, float[1,2,3,16] k, float[1,2,3,16] v) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, "", "", last, total) }"""
    result = convert(parse(text))
    assert not in_fp32(result) and loads_on_cuda({"model": result.model}, tmp_path)["model"]["cpu_float"] == {}


RECURRENT = {
    "LSTM": (4, ["", "clip=3.0", "input_forget=1", 'activations=["Sigmoid","Relu","Tanh"]']),
    "GRU": (3, ["linear_before_reset=1", "linear_before_reset=1, clip=3.0", 'linear_before_reset=1, activations=["Tanh","Tanh"]']),
    "RNN": (1, ['activations=["Tanh"]', 'activations=["Relu"]', "clip=3.0", 'activations=["Elu"], activation_alpha=[0.5]']),
}  # fmt: skip


@pytest.mark.dry_run
def test_a_form_is_16_bit_just_where_the_provider_takes_it(tmp_path):
    head, models = "g(float[2,2,8] x) => (float[?,?,?,?] y)", {}
    for name, (gates, forms) in RECURRENT.items():
        for form in forms:
            text = f"{head} {{ y = {name}<{', '.join(filter(None, ['hidden_size=8', form]))}>(x, w, w) }}"
            models[str(len(models))] = parse(text, w=(1, 8 * gates, 8))
    for pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        text = f'g(float[1,2,8,8] x) => (float[?,?,?,?] y) {{ y = ConvTranspose<auto_pad="{pad}">(x, w) }}'
        models[pad] = parse(text, w=(2, 2, 3, 3))
    taken = {name: not each["cpu_float"] for name, each in loads_on_cuda(models, tmp_path).items()}
    lists = OpLists.preset().move(lower_precision=list(RECURRENT))
    assert {name: not in_fp32(convert(model, lists=lists)) for name, model in models.items()} == taken


def test_bf16_says_that_it_needs_sm80():
    assert "sm80" in str(convert_model(FORMS["residual"], dtype="bf16", check=False))
    assert "sm80" not in str(convert_model(FORMS["residual"], dtype="bf16", target="rocm", check=False))


def test_the_largest_batch_is_stated_and_holds_only_on_the_gpu():
    result = convert_model(CASES / "cards" / "attention_batch_over_65535.onnxtxt")
    assert "axis 0 of 'q' may be at most 65535" in str(result)
    arrays = dict.fromkeys("qkv", np.zeros((65536, 4, 16), np.float32))
    assert Session(result, "cpu").run(arrays)["y"].shape == (65536, 2, 4, 8)


def test_a_fixed_batch_that_is_too_large_stays_unfused():
    text = (CASES / "cards" / "attention_batch_over_65535.onnxtxt").read_text().replace("[b,", "[70000,")
    result = convert_model(onnx.parser.parse_model(text), check=False)
    assert op_counts(result.model)["Softmax"] == 1 and "its batch is over 65535" in result.explain("p")[0]["fusion"]


@pytest.mark.dry_run
def test_a_table_of_positions_needs_no_copy_from_the_host(tmp_path):
    text = """g(float[B,S,32] x) => (float[B,S,32] y) { shape = Shape(x)  length = Gather(shape, i1)
        at = Range(i0, length, i1)  places = Gather(table, at)  h = Add(x, places)  y = MatMul(h, w) }"""
    result = convert(model := parse(text, table=(64, 32), w=(32, 32), i0=np.int64(0), i1=np.int64(1)))
    assert worst_error(model, result.model) < 2e-3
    assert loads_on_cuda({"model": result.model}, tmp_path)["model"]["memcpy"] == 0
