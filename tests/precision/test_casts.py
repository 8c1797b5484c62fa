"""Where Casts go, and what each list means."""

import numpy as np
import onnx
import pytest

from amp_convert import InputError, OpLists
from helpers import casts, convert, in_fp32, op_counts, parse, precisions, weights_of, worst_error

W = (8, 8)


def lines(model):
    return [f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})" for node in model.graph.node]


def test_casts_stand_at_the_edges_of_a_region():
    model = parse(
        "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  a = Relu(h)  m = MatMul(a, w)  y = Exp(m) }", w=W
    )
    assert lines(convert(model).model) == [
        "x_fp16 = Cast(x)",
        "h = MatMul(x_fp16, w)",
        "a = Relu(h)",
        "m = MatMul(a, w)",
        "m_fp32 = Cast(m)",
        "y = Exp(m_fp32)",
    ]


def test_one_cast_serves_every_reader():
    text = """g (float[4,8] x) => (float[4,8] h, float[4,8] a, float[4,8] b, float[4,8] c) {
        h = MatMul(x, w)  a = Exp(h)  b = Softplus(h)  m = MatMul(x, v)  c = Add(m, a) }"""
    assert casts(convert(parse(text, w=W, v=W), fp32_ops=["Exp", "Softplus"]).model) == ["h_fp16", "m", "x"]


def test_nothing_goes_through_16_bits_between_two_fp32_nodes():
    text = """g (float[4,8] x) => (float[8,4] y, float[4,8] z) {
        e = Exp(x)  t = Transpose(e)  r = Relu(t)  y = Log(r)  z = MatMul(e, w) }"""
    result = convert(parse(text, w=W))
    assert in_fp32(result) == {"e", "t", "r", "y"}
    assert casts(result.model) == ["e", "z_fp16"]


@pytest.mark.parametrize(
    ("body", "cast"),
    [
        ("m = Expand(small, shape)  y = MatMul(m, w)", "small"),
        ("m = Expand(small, shape)  r = Neg(m)  n = Transpose(r)  y = Gemm<transA=1>(n, w)", "n"),
        ("m = Expand(small, shape)  n = Transpose(m)  y = Gemm<transA=1>(n, w)", "small"),
        ("m = Gather(small, zeros)  y = MatMul(m, w)", "small"),
        ("m = Gather(large, zeros)  y = MatMul(m, w)", "m"),
        ("m = Slice(large, start, end)  y = MatMul(m, w)", "m"),
        ("h = MatMul(small, w)  m = Expand(h, shape)  y = Exp(m)", "h"),
        ("h = MatMul(large, w)  m = Slice(h, start, end)  y = Exp(m)", "m"),
        ("h = MatMul(large, w)  m = Gather(h, zeros)  y = Exp(m)", "m"),
    ],
)
def test_a_cast_goes_on_the_smaller_side(body, cast):
    constants = "<int64[2] shape = {4, 8}, int64[4] zeros = {0, 0, 0, 0}, int64[1] start = {0}, int64[1] end = {4}>"
    model = parse(f"g (float[1,8] small, float[99,8] large) => (float[4,8] y) {constants} {{ {body} }}", w=W)
    found = casts(convert(model, lists_only=True).model)
    assert cast in found and len(found) == 2


@pytest.mark.parametrize(("end", "expected"), [(8, ["x"]), (6, ["a", "b"])])
def test_slices_that_take_a_whole_tensor_between_them_share_one_cast(end, expected):
    text = f"""g (float[8,8] x) => (float[N,8] y, float[M,8] z)
        <int64[1] first = {{0}}, int64[1] half = {{4}}, int64[1] end = {{{end}}}> {{
        a = Slice(x, first, half)  b = Slice(x, half, end)  y = MatMul(a, w)  z = MatMul(b, w) }}"""
    assert casts(convert(parse(text, w=W), lists_only=True).model) == [*expected, "y_fp16", "z_fp16"]


def test_a_residual_stream_with_no_norm_is_cast_once():
    layers = " ".join(f"h{n} = MatMul(x{n}, w)  x{n + 1} = Add(x{n}, h{n})" for n in range(3))
    model = parse(f"g (float[4,8] x0) => (float[4,8] x3) {{ {layers} }}", w=W)
    result = convert(model).model
    assert casts(result) == ["x0", "x3_fp16"] and worst_error(model, result) < 5e-3


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("Add(h, e)", "float"),
        ("Sum(h, h, e)", "float"),
        ("Max(h, e, h)", "float"),
        ("Less(h, e)", "bool"),
        ("Where(flag, h, e)", "float"),
        ("Concat<axis=0>(h, e)", "float"),
    ],
)
def test_multicast_widens_to_the_widest_input(call, kind):
    text = f"g (float[4,8] x, bool flag) => ({kind}[n,8] y) {{ h = MatMul(x, w)  e = Exp(x)  y = {call} }}"
    assert casts(convert(parse(text, w=W)).model) == ["h", "x"]
    assert precisions(convert(parse(text.replace("Exp(x)", "Relu(h)"), w=W)))["y"] == "fp16"


@pytest.mark.parametrize(("constant", "precision"), [(0.5, "fp16"), (1e5, "fp32"), (1e-9, "fp32"), (-np.inf, "fp16")])
@pytest.mark.parametrize("lists_only", [False, True])
def test_a_constant_widens_only_if_it_does_not_fit(constant, precision, lists_only):
    text = "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  r = Relu(h)  y = Mul(r, c) }"
    model = parse(text, w=W, c=np.float32(constant))
    result = convert(model, lists_only=lists_only)
    assert precisions(result)["y"] == precision
    assert weights_of(result.model)["c"] == np.float32(constant)


def test_one_entry_that_would_be_flushed_keeps_a_divisor_in_fp32():
    model = parse(
        "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  y = Div(h, c) }", w=W, c=np.float32([1] * 7 + [1e-9])
    )
    assert in_fp32(convert(model)) == {"y"}


def test_a_weight_that_does_not_fit_outranks_the_users_list():
    model = parse("g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", w=np.full(W, 1e6, np.float32))
    assert convert(model, target_dtype_ops=["MatMul"]).plan.decisions["y"].rule == "constant"
    assert precisions(convert(model, dtype="bf16")) == {"y": "bf16"}


def test_a_shared_weight_keeps_its_fp32_values_for_an_fp32_reader():
    model = parse("g (float[8,8] x) => (float[8,8] y) { h = MatMul(x, w)  y = Pow(h, w) }", w=W)
    stored = weights_of(convert(model).model)
    np.testing.assert_array_equal(stored["w"], weights_of(model)["w"])
    np.testing.assert_array_equal(stored["w_fp16"], stored["w"].astype(np.float16))


EMBEDDING = "g (int64[4] ids) => (float[4,8] y) { e = Gather(table, ids)  y = MatMul(e, w) }"


def test_weights_and_tables_are_stored_in_16_bits():
    converted = convert(parse(EMBEDDING, table=(50, 8), w=W)).model
    assert {array.dtype for array in weights_of(converted).values()} == {np.dtype(np.float16)}
    assert casts(converted) == ["y_fp16"]


def test_fp32_weights_are_cast_at_run_time_and_a_table_after_its_gather():
    converted = convert(parse(EMBEDDING, table=(50, 8), w=W), keep_fp32_weights=True).model
    assert {array.dtype for array in weights_of(converted).values()} == {np.dtype(np.float32)}
    assert casts(converted) == ["e", "w", "y_fp16"]


@pytest.mark.parametrize(
    ("op", "gates", "states"), [("LSTM", 4, "h0, h0"), ("GRU<linear_before_reset=1>", 3, "h0"), ("RNN", 1, "h0")]
)
def test_recurrent_inputs_go_low_together(op, gates, states):
    op = op.replace(">", ", hidden_size=4>") if "<" in op else op + "<hidden_size=4>"
    text = f'g (float[3,1,4] x, float[1,1,4] h0) => (float[3,1,1,4] y) {{ y = {op}(x, w, r, b, "", {states}) }}'
    model = parse(text, w=(1, 4 * gates, 4), r=(1, 4 * gates, 4), b=(1, 8 * gates))
    assert convert(model).plan.decisions["y"].rule == "rounds-inside"
    result = convert(model, target_dtype_ops=[op.partition("<")[0]])
    assert casts(result.model) == ["h0", "x", "y_fp16"]
    assert worst_error(model, result.model) < 5e-3
    assert convert(model, target="rocm").plan.decisions["y"].rule == "kernel"
    assert convert(model, dtype="bf16").plan.decisions["y"].rule == "kernel"


@pytest.mark.parametrize("call", ["GRU<hidden_size=4>(x, w, r)", 'LSTM<hidden_size=3>(x, w, r3, "", "", "", "", p)'])
def test_recurrent_forms_that_cuda_leaves_to_the_cpu_stay_fp32(call):
    model = parse(
        f"g (float[3,1,4] x) => (float[3,1,1,n] y) {{ y = {call} }}",
        w=(1, 12, 4),
        r=(1, 12, 4),
        r3=(1, 12, 3),
        p=(1, 9),
    )
    assert convert(model).plan.decisions["y"].rule == "kernel"
    assert precisions(convert(model, target="onnx", target_dtype_ops=["GRU", "LSTM"])) == {"y": "fp16"}


@pytest.mark.parametrize(("mode", "precision"), [('<mode="cubic">', "fp32"), ('<mode="linear">', "fp16"), ("", "fp16")])
def test_conditional_fp32(mode, precision):
    text = f'g (float[1,2,4,4] x) => (float[1,2,8,8] y) {{ h = Conv(x, w)  y = Resize{mode}(h, "", scales) }}'
    model = parse(text, w=(2, 2, 1, 1), scales=np.float32([1, 1, 2, 2]))
    assert precisions(convert(model))["y"] == precision
    by_default_value = convert(model, conditional_fp32_ops=[("Resize", "mode", ["nearest"])])
    assert (precisions(by_default_value)["y"] == "fp32") == (mode == "")


SOFTMAX = "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  p = Softmax(h)  y = MatMul(p, w) }"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, set()),
        ({"lists_only": True}, {"p"}),
        ({"fp32_ops": ["Softmax"]}, {"p"}),
        ({"fp32_ops": [], "lists_only": True}, set()),
        ({"target_dtype_ops": ["Conv"]}, {"h", "p", "y"}),
        ({"lists": OpLists.preset().move(fp32="MatMul")}, {"h", "p", "y"}),
    ],
)
def test_a_kernel_that_computes_in_fp32_takes_16_bits_unless_the_user_says_otherwise(options, kept):
    assert in_fp32(convert(parse(SOFTMAX, w=W), **options)) == kept


def test_low_io_spares_losses():
    text = """g (float[4,8] x, int64[4] labels) => (float[4,8] h, float loss, float twice, float[4,8] e) {
        h = MatMul(x, w)  loss = SoftmaxCrossEntropyLoss(h, labels)  twice = Add(loss, loss)  e = Exp(h) }"""
    model = parse(text, w=W)
    graph = (converted := convert(model, io_dtype="low").model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert list(types.items()) == [("x", 10), ("labels", 7), ("h", 10), ("loss", 1), ("twice", 1), ("e", 10)]
    assert worst_error(model, converted) < 5e-3


@pytest.mark.parametrize("io_dtype", ["keep", "low"])
def test_inputs_and_constants_that_are_outputs_too(io_dtype):
    model = parse(
        "g (float[8,8] x) => (float[8,8] x, float[8,8] w, float[8,8] y, float[8,8] y) { y = MatMul(x, w) }", w=W
    )
    converted = convert(model, io_dtype=io_dtype).model
    assert [value.name for value in converted.graph.output] == ["x", "w", "y", "y"]
    assert worst_error(model, converted) < 5e-3


def test_a_value_from_outside_a_loop_is_cast_outside_it():
    text = """g (float[8,8] x, int64 n) => (float[8,8] y) { y = Loop(n, "", x) <body = b (int64 i, bool c, float[8,8] s)
        => (bool d, float[8,8] t) { d = Identity(c)  t = MatMul(s, x) }> }"""
    converted = convert(parse(text.replace("8,8", "1024,1024"))).model
    assert [node.op_type for node in converted.graph.node] == ["Cast", "Loop"]


def test_scan_bodies_are_converted():
    text = """g (float[4,8] s0, float[3,4,8] xs) => (float[4,8] s, float[3,4,8] ys) { s, ys = Scan(s0, xs) <num_scan_inputs = 1,
        body = b (float[4,8] old, float[4,8] x) => (float[4,8] new, float[4,8] y) { y = MatMul(x, w)  new = Add(old, y) }> }"""
    model = parse(text, w=W)
    result = convert(model)
    assert precisions(result) == {"y": "fp16", "new": "fp32", "s": "fp32"}
    assert worst_error(model, result.model) < 5e-3


def test_an_unknown_op_keeps_its_types():
    model = parse(
        "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  u = my.Op(h)  r = Relu(u)  y = MatMul(r, w) }", w=W
    )
    model.opset_import.add(domain="my", version=1)
    result = convert(model, check=True, force=True)
    assert casts(result.model) == ["h", "r", "x", "y_fp16"]
    assert result.check.status == "unchecked" and "custom_ops=" in str(result)


def test_a_sparse_weight_is_converted():
    model = parse("g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }")
    parts = [onnx.numpy_helper.from_array(each, "w") for each in (np.float32([1.5, -2]), np.int64([0, 63]))]
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, W))
    stored = weights_of(convert(model, check=True).model)["w"]
    assert (stored.dtype, stored[0, 0], stored[7, 7], np.count_nonzero(stored)) == (np.float16, 1.5, -2, 2)


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_and_the_metadata_stay(opset):
    model = parse(SOFTMAX, opset=opset, ir_version=10, w=W)
    model.producer_name, model.doc_string, model.model_version, model.graph.doc_string = "maker", "about", 3, "graph"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    converted = convert(model, target="onnx").model
    for field in ("producer_name", "doc_string", "model_version", "ir_version", "opset_import"):
        assert getattr(converted, field) == getattr(model, field)
    assert model.metadata_props[0] in converted.metadata_props and converted.graph.doc_string == "graph"
    assert op_counts(converted)["Cast"] == 2


CONV = "g (float[n,2,4,4] x) => (float[n,2,4,4] y) {{ h = Conv(x, w)  y = {}(h) }}"


def test_bf16_raises_the_opset_and_says_so():
    result = convert(parse(CONV.format("Relu"), w=(2, 2, 1, 1)), dtype="bf16", check=True)
    assert set(precisions(result).values()) == {"bf16"}
    assert "opset was raised from 17 to 22" in str(result)


def test_bf16_keeps_the_opset_if_a_node_would_lose_its_kernel():
    result = convert(parse(CONV.format("MaxPool<kernel_shape=[1,1]>"), w=(2, 2, 1, 1)), dtype="bf16")
    assert result.model.opset_import[0].version == 17 and in_fp32(result) == {"h", "y"}
    assert "Conv stays fp32: bf16 needs opset 22, where cuda has no MaxPool" in str(result)


CHAIN = """g (float[4,8] x) => (float[4,8] d) { ["enc/0/q"] a = MatMul(x, w)  ["enc/0/k"] b = MatMul(a, w)
    ["enc/1/q"] c = MatMul(b, w)  d = MatMul(c, w) }"""


@pytest.mark.parametrize(
    ("exclude", "include", "kept"),
    [
        ("enc/*", [], "abc"),
        ("enc/*", "enc/0/*", "c"),
        (["enc/*", "enc/0/k"], "enc/0/*", "bc"),
        ("*", "enc/?/q", "bd"),
        ("d", [], "d"),
    ],
)
def test_the_most_specific_pattern_wins(exclude, include, kept):
    assert in_fp32(convert(parse(CHAIN, w=W), exclude=exclude, include=include)) == set(kept)


@pytest.mark.parametrize(
    ("pattern", "hint"), [("enc/0/v", "Did you mean 'enc/0/[qk]'"), ("enc", r"'\*enc\*'"), ("zz*", "explain")]
)
def test_a_pattern_that_matches_nothing_is_an_error(pattern, hint):
    with pytest.raises(InputError, match=hint):
        convert(parse(CHAIN, w=W), excluded_sym_names=[pattern])


def test_excluding_a_call_or_a_branching_node_excludes_what_is_inside():
    text = """g (float[4,8] x, bool flag) => (float[4,8] y) { [one] a = f.Dense(x, w)  [two] b = f.Dense(a, w)
        [choice] y = If(flag) <then_branch = t () => (float[4,8] p) { [left] p = MatMul(b, w) },
                               else_branch = e () => (float[4,8] q) { [right] q = MatMul(w4, w) }> }
        <domain: "f", opset_import: ["": 17]> Dense (i, k) => (o) { [dense] o = MatMul(i, k) }"""
    model = parse(text, w=W, w4=(4, 8))
    model.opset_import.add(domain="f", version=1)
    result = convert(model, exclude=["one", "choice"], include="right", lists_only=True)
    assert {each.nodes[0] for each in result.plan.decisions.values() if each.is_low} == {"two/dense", "right"}
