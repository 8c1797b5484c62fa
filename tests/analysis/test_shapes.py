"""Shapes and constant folding, against the expected results of the onnx package's own node tests."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from amp_convert.analysis.shapes import Shapes, divide, rules
from amp_convert.analysis.shapes.dims import substitute, symbol, unknowns
from amp_convert.transforms.normalise import normalise
from graphs import assert_same, finished, fused, prepared
from helpers import convert, op_counts, parse, run_plain, standard_feed, worst_error


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    plain = (case for case in found if len(case.model.graph.node) < 30)
    return [
        case
        for case in plain
        if all(isinstance(each, np.ndarray | np.generic) for part in case.data_sets[0] for each in part)
    ]


def results(case, proto):
    """The shapes, and each output with its expected array."""
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    model = ir.from_proto(proto)
    normalise(model)
    return Shapes(model), list(zip(model.graph.outputs, case.data_sets[0][1], strict=True))


def test_polynomials_divide_exactly_or_not_at_all():
    a, b = symbol(0), symbol(1)
    assert divide((a + b) * a * 12, (a + b) * 4) == a * 3
    assert divide(a * 6, 4) is divide(a + 1, a) is divide(a, b) is None


def test_constants_are_folded_to_the_expected_values():
    checked = 0
    for case in cases():
        proto = onnx.load_from_string(case.model.SerializeToString())
        for value, array in zip(proto.graph.input, case.data_sets[0][0], strict=True):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        del proto.graph.input[:]
        shapes, outputs = results(case, proto)
        for value, expected in outputs:
            if (contents := shapes.contents(value)) is not None and contents.dtype != object:
                checked += 1
                assert contents.dtype == expected.dtype and contents.shape == expected.shape, case.name
                np.testing.assert_allclose(contents, expected, rtol=2e-3, atol=1e-6, err_msg=case.name)
    assert checked > 150


def test_symbolic_sizes_give_the_expected_shapes():
    checked = 0
    for case in cases():
        proto, sizes = onnx.load_from_string(case.model.SerializeToString()), []
        for value, array in zip(list(proto.graph.input), case.data_sets[0][0], strict=True):
            if array.dtype == np.int64 and array.ndim < 2:
                proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
                proto.graph.input.remove(value)
                continue
            for dim in value.type.tensor_type.shape.dim:
                sizes.append(dim.dim_value)
                dim.ClearField("dim_value")
        shapes, outputs = results(case, proto)
        for value, expected in outputs:
            for dim, size in zip(shapes[value], expected.shape, strict=True) if shapes[value] is not None else ():
                if all(number < len(sizes) for number in unknowns(dim)):
                    checked += 1
                    assert substitute(dim, sizes.__getitem__) == size, case.name
    assert checked > 1500


def shapes_of(text, **weights):
    """Each value's shape by name, with the inputs' axes as `x0`, `x1`, ... and any other unknown as None."""
    model = ir.from_proto(parse(text, **weights))
    normalise(model)
    shapes = Shapes(model)
    names = {symbol(number): f"{name}{axis}" for number, (name, axis) in shapes.input_axes.items()}
    values = (value for node in shapes.nodes() for value in node.outputs)
    return {
        v.name: shapes[v] and [dim if isinstance(dim, int) else names.get(dim) for dim in shapes[v]] for v in values
    }


def test_an_if_keeps_the_sizes_that_its_branches_agree_on():
    found = shapes_of("""g(float[B,S,8] x, bool c) => (float[?,?,?] y) {
        h = If<then_branch = a () => (float[1,5,8] t) { t = Neg(x) },
               else_branch = b () => (float[1,5,8] e) { e = Concat<axis=1>(x, x) }>(c)  y = Abs(h) }""")
    assert found["h"] == ["x0", None, 8]


def test_a_loop_keeps_the_sizes_that_its_body_gives_back():
    found = shapes_of("""g(float[B,S,8] x, int64 n) => (float[?,?,?] y) {
        same, grown, second, steps = Loop(n, "", x, x, x) <body = l (int64 i, bool go, float[1,5,8] a, float[1,5,8] b, float[1,5,8] c)
            => (bool on, float[1,5,8] a2, float[1,5,8] b2, float[1,5,8] c2, float[1,5,8] s) {
            on = Identity(go)  a2 = Neg(a)  b2 = Concat<axis=1>(b, x)  c2 = Neg(b)  s = Abs(a) }>
        y = Add(same, grown) }""")
    assert found["same"] == found["a2"] == ["x0", "x1", 8] and found["steps"] == [None, "x0", "x1", 8]
    # The third state takes on the second's growth only in the second iteration.
    assert found["grown"] == found["second"] == found["c2"] == ["x0", None, 8]


def test_a_scan_passes_its_slices_in():
    found = shapes_of("""g(float[B,8] h, float[B,S,8] x) => (float[?,?,?] y) {
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = s (float[?,?] a, float[?,?] t) => (float[?,?] b, float[?,?] o) { b = Neg(a)  o = Abs(t) }>
        y = Neg(all) }""")
    assert (found["last"], found["all"]) == (["h0", 8], ["x0", None, 8])


def test_attention_is_fused_after_a_branch_and_inside_a_loop():
    layer = "k{0} = Transpose<perm=[0,2,1]>({1})  s{0} = MatMul({1}, k{0})  p{0} = Softmax(s{0})  {2} = MatMul(p{0}, x)"
    model = parse(
        f"""g(float[B,S,8] x, bool c) => (float[B,S,8] y) <int64 n = {{2}}> {{
        h = If<then_branch = a () => (t) {{ t = Neg(x) }}, else_branch = b () => (e) {{ e = Abs(x) }}>(c)
        {layer.format(1, "h", "o")}
        y = Loop(n, "", o) <body = l (int64 i, bool go, float[?,?,?] u) => (bool on, float[?,?,?] w) {{
            on = Identity(go)  {layer.format(2, "u", "w")} }}> }}"""
    )
    result, _ = fused(model)
    assert op_counts(result)["Attention"] == 2
    assert_same(result, model)


@pytest.mark.parametrize(
    ("node", "width"),
    [
        ("Attention<num_heads=2>(x, w, b)", 16),
        ("Attention<num_heads=2, qkv_hidden_sizes=[8,8,32]>(x, w, b)", 32),
        ("MultiHeadAttention<num_heads=2>(x, x, m)", 48),
        ("MultiHeadAttention<num_heads=2>(x, heads, heads)", 16),
        ("SkipLayerNormalization(x, x, g)", 16),
        ("SkipSimplifiedLayerNormalization(x, x, g)", 16),
        ("BiasGelu(m, b)", 48),
    ],
)
def test_shapes_pass_through_the_fused_ops(node, width):
    text = f"""g(float[B,S,16] x) => (float[?,?,?] y) {{ m = MatMul(x, w)  r = Reshape(x, split)
        heads = Transpose<perm=[0,2,1,3]>(r)  h = com.microsoft.{node}  y = Neg(h) }}"""
    weights = dict(w=(16, 48), b=(48,), g=(16,), split=np.array([0, 0, 2, 8]))
    assert shapes_of(text, **weights)["y"] == ["x0", "x1", width]
    assert run_plain(parse(text, **weights), {"x": np.ones((2, 3, 16), np.float32)})["y"].shape == (2, 3, width)


def test_an_axis_of_minus_one_is_unknown_and_stays_declared():
    model = parse("g(float[-1,1,-1] x) => (float[?,1,?] y) { c = Conv<pads=[3,3]>(x, k)  y = Relu(c) }", k=(1, 1, 3))
    result = convert(model).model
    assert [
        [dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in result.graph.value_info
        if each.name != "k"
    ] == [[0, 1, 0]] * 3


def random_window(rng):
    name = rng.choice(["MaxPool", "AveragePool", "LpPool", "Conv", "ConvTranspose"])
    size, stride, dilation = rng.integers(1, 4, 3).tolist()
    given = {"kernel_shape": [size], "strides": [stride], "dilations": [dilation]}
    given |= {"ceil_mode": int(rng.integers(2))} if "Pool" in name else {}
    padding = rng.choice(["pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER"])
    given |= {"pads": rng.integers(0, size, 2).tolist()} if padding == "pads" else {"auto_pad": f'"{padding}"'}
    settings = ", ".join(f"{key}={each}" for key, each in given.items())
    text = f"""g(float[B,1,{rng.integers(7, 14)}] x) => (float[?,?,?] y) {{
        p = {name}<{settings}>({"x" if "Pool" in name else "x, k"})  n = Shape(p)  y = ConstantOfShape(n) }}"""
    return parse(text, int(rng.choice([19, 22])), 10, k=(1, 1, size))


def test_the_size_of_a_windows_result_is_the_runtimes_or_unknown():
    rng, counts = np.random.default_rng(0), Counter()
    for _ in range(300):
        original = random_window(rng)
        try:
            length = run_plain(original, standard_feed(original))["y"].shape[2]
        except Exception:  # The runtime refuses some of these.
            continue
        model = prepared(original)
        assert run_plain(finished(model), standard_feed(original))["y"].shape[2] == length, onnx.printer.to_text(
            original
        )
        found = Shapes(model)[model.graph.outputs[0]][2]
        assert not isinstance(found, int) or found == length
        counts[isinstance(found, int)] += 1
    assert counts[True] > 150 and counts[False] > 50


def test_a_bug_in_a_shape_rule_raises(monkeypatch):
    monkeypatch.setitem(rules.RULES, "Transpose", lambda *_: [][0])
    with pytest.raises(IndexError):
        shapes_of("g(float[B,8] x) => (float[8,B] y) { y = Transpose(x) }")


@pytest.mark.parametrize(
    "node",
    [
        "Transpose<perm=[0,5]>(x)",
        "Transpose<perm=[0]>(table)",
        "Slice(n, table, table)",
        "Gather(n, five)",
        "Concat<axis=0>(x, n)",
        "Reshape(n, five)",
        "Slice(x, n, n, five)",
        "Slice(n, five, five, five)",
        "Tile(x, five)",
        "Range(zero, zero, zero)",
        "MatMul(x, zero)",
        "Expand(n, five)",
        "Add(n, three)",
    ],
)
def test_a_node_that_cannot_run_is_no_bug(node):
    """Exports have such nodes in branches for other ranks."""
    constants = dict(five=np.array([5]), zero=np.int64(0), three=np.arange(3), table=np.array([[0]]))
    found = shapes_of(f"g(float[B,8] x) => (int64 y) {{ n = Shape(x)  h = {node}  y = Size(h) }}", **constants)
    assert found["y"] == ()


@pytest.mark.parametrize(("step", "rows"), [("Concat<axis=0>(s, k)", 0), ("Add(s, k)", 1)])
def test_a_loops_state_keeps_only_the_declared_sizes_that_hold_in_every_step(step, rows):
    model = parse(
        f"""g(float[1,8] x, int64 n) => (float[?,8] y) {{
            y = Loop(n, "", x) <body = b(int64 i, bool c, float[1,8] s) => (bool c2, float[?,8] s2) {{
                c2 = Identity(c)  h = MatMul(s, w)  r = Relu(h)  k = MatMul(r, w)  s2 = {step} }}> }}""",
        w=(8, 8),
    )
    result = convert(model).model
    body = next(node for node in result.graph.node if node.op_type == "Loop").attribute[0].g
    sizes = {tuple(dim.dim_value for dim in each.type.tensor_type.shape.dim) for each in body.value_info}
    assert [dim.dim_value for dim in body.input[2].type.tensor_type.shape.dim] == [rows, 8]
    assert sizes <= {(rows, 8), (0, 8)}
    assert worst_error(model, result, {"x": np.ones((1, 8), np.float32), "n": np.array(3)}) < 3e-3


def test_a_repeat_of_constant_counts_has_a_size():
    text = """g (float[B,3] x) => (int64[?,?] places) {
        most = ReduceMax<keepdims=0>(counts)  steps = Range(zero, most, one)  column = Unsqueeze(counts, last)
        taken = Less(steps, column)  places = NonZero(taken) }"""
    model = ir.from_proto(
        parse(text, counts=np.array([2, 1, 2]), zero=np.int64(0), one=np.int64(1), last=np.array([1]))
    )
    normalise(model)
    assert Shapes(model)[model.graph.outputs[0]] == (2, 5)


@pytest.mark.parametrize(("start", "is_known"), [(0, True), (0.5, True), (1.5, False)])
@pytest.mark.parametrize("length", ["N", "7"])
def test_a_range_of_floats_up_to_a_size_is_that_long(start, is_known, length):
    text = f"""g (float[{length}] x) => (float[?] y) {{ size = Shape(x)  count = Squeeze(size)  end = Cast<to=1>(count)
        y = Range(start, end, step) }}"""
    normalise(model := ir.from_proto(parse(text, start=np.float32(start), step=np.float32(1))))
    shapes = Shapes(model)
    assert (shapes[model.graph.outputs[0]] == shapes[model.graph.inputs[0]]) == is_known
