import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert.graph.notes import PINNED
from amp_convert.transforms.normalise import normalise
from amp_convert.transforms.simplify import simplify
from graphs import assert_same, finished, fused, ints, prepared, simplified
from helpers import op_counts, parse

f32 = np.float32
NUMBERS = {"i0": np.int64(0), "i1": np.int64(1), "first": ints(0), "last": ints(-1), "rest": ints(-1)}


def test_a_scale_that_is_computed_from_a_static_axis_becomes_a_constant():
    model = parse(
        """g(float[B,S,16] x) => (float[B,S,16] y) {
            shape = Shape(x)  d = Gather(shape, last)  f = Cast<to=1>(d)  root = Sqrt(f)  y = Div(x, root) }""",
        **NUMBERS,
    )
    result = simplified(model)
    assert op_counts(result) == {"Div": 1}
    assert_same(result, model)


def test_reshape_targets_become_constants_and_sizes_are_recorded():
    model = parse(
        """g(float[B,S,16] x) => (float[B,S,?,4] y) {
            lead = Shape<end=2>(x)  shape = Concat<axis=0>(lead, rest, four)  r = Reshape(x, shape)  y = Relu(r) }""",
        **NUMBERS,
        four=ints(4),
    )
    result = prepared(model)
    assert [node.op_type for node in result.graph] == ["Reshape", "Relu"] and result.graph[0].outputs[0].shape[2] == 4
    assert_same(finished(result), model)


def test_axes_that_only_share_a_name_are_not_taken_to_be_equal():
    model = parse("g(float[S] a, float[S] b) => (int64[2] y) { n = Shape(a)  m = Shape(b)  y = Concat<axis=0>(n, m) }")
    assert op_counts(simplified(model))["Shape"] == 2


def test_an_empty_batch_keeps_working():
    model = parse(
        """g(float[B,S,T] x) => (float[B,?] y) {
            shape = Shape(x)  b = Gather(shape, first)  tail = Shape<start=1>(x)  n = ReduceProd(tail)
            target = Concat<axis=0>(b, n)  y = Reshape(x, target) }""",
        **NUMBERS,
    )
    assert_same(simplified(model), model, [{"B": 0, "S": 2, "T": 3, "P": 0}])


def test_nodes_that_change_nothing_are_dropped():
    model = parse(
        """g(float[B,4] x) => (float[B,4] y) {
            a = Identity(x)  b = Cast<to=1>(a)  c = Dropout(b)  d = Mul(unit, c)  e = Expand(d, ones)  y = Relu(e) }""",
        unit=f32(1),
        ones=ints(1, 1),
    )
    assert op_counts(simplified(model)) == {"Relu": 1}


@pytest.mark.parametrize(
    "node", ["Mul(x, lifted)", "Dropout(x, half, training)", "Div(unit, x)", "Slice(x, last, start, first, rest)"]
)
def test_nodes_that_only_look_idle_stay(node):
    constants = {"lifted": np.ones((1, 1), f32), "half": f32(0.5), "training": np.True_, "unit": f32(1)}
    model = parse(
        f"g(float[4] x) => (float y) {{ a = {node}  y = ReduceMax<keepdims=0>(a) }}",
        **NUMBERS,
        **constants,
        start=ints(-9),
    )
    assert len(simplified(model).graph.node) == 2


def test_duplicates_are_merged_unless_random_or_chosen():
    text = "g(float[B,4] x) => (float[B,4] y) {{ a = {0}(x)  b = {0}(x)  y = Add(a, b) }}"
    assert op_counts(simplified(parse(text.format("Relu"))))["Relu"] == 1
    assert op_counts(simplified(parse(text.format("RandomNormalLike"))))["RandomNormalLike"] == 2
    model = ir.from_proto(parse(text.format("Relu")))
    normalise(model)
    PINNED.set(model.graph[1], True)
    simplify(model)
    assert len(model.graph) == 3


def test_folding_never_grows_the_file():
    model = parse(
        """g(int64[B] ids) => (float[B,40] y) {
            x = Gather(table, ids)  w = Transpose(table)  h = MatMul(x, w)  wide = Expand(half, forty)
            y = Add(h, wide) }""",
        table=(40, 8),
        half=f32(0.5),
        forty=ints(40),
    )
    assert op_counts(simplified(model)) == op_counts(model)


def test_an_initializer_that_can_be_fed_is_not_folded():
    model = parse("g(float[2] x, float[2] w) => (float[2] y) { n = Neg(w)  y = Add(x, n) }", w=(2,))
    assert op_counts(simplified(model))["Neg"] == 1


@pytest.mark.parametrize(("column", "gathers"), [("at", 0), ("row", 1)])
def test_a_gather_that_leaves_elements_in_place_becomes_a_reshape(column, gathers):
    model = parse(
        f"""g(float[B,S] x) => (float[B,?,1] y) {{
            shape = Shape(x)  b = Gather(shape, i0)  s = Gather(shape, i1)  at = Range(i0, s, i1)
            rows = Range(i0, b, i1)  row = Unsqueeze(rows, last)  start = Mul(row, s)  zero = Mul(at, i0)
            wide = Add(start, zero)  index = Add(wide, {column})  flat = Flatten<axis=2>(x)
            picked = Gather(flat, index)  y = Neg(picked) }}""",
        **NUMBERS,
    )
    result = simplified(model)
    assert op_counts(result)["Flatten"] == gathers
    assert_same(result, model)


def test_a_loop_may_change_its_sizes():
    model = parse(
        """g(float[1] x) => (int64[3,1] lengths) {
            grown, lengths = Loop(three, , x) <body = body(int64 i, bool go, float[1] v)
                => (bool on, float[?] w, int64[1] n) {
                on = Identity(go)  w = Concat<axis=0>(v, v)  shape = Shape(v)  n = Identity(shape) }> }""",
        three=np.int64(3),
    )
    assert op_counts(finished(prepared(model)))["Shape"] == 1


def test_long_chains_and_wide_fan_outs():
    node, count = onnx.helper.make_node, 1500
    model = parse("g(float[B] v0) => (float[?] y) { }")
    model.graph.node.extend(node("Concat", [f"v{i}", f"v{i}"], [f"v{i + 1}"], axis=0) for i in range(count))
    model.graph.node.extend(node("Relu", ["v0"], [f"r{i}"]) for i in range(count))
    model.graph.node.append(node("Concat", [f"v{count}", *(f"r{i}" for i in range(count))], ["y"], axis=0))
    assert op_counts(fused(model)[0])["Concat"] == count + 1


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(("height", "width"), [(5, 7), (16, 3), (13, 13)])
def test_a_table_that_is_interpolated_to_fewer_entries_is_stored_so(mode, coordinates, height, width):
    model = parse(
        f"""g(float[B,64,{height},{width}] x) => (float[B,64,{height},{width}] y) {{
            r = Reshape(table, grid)  t = Transpose<perm=[0,3,1,2]>(r)
            p = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(t, "", "", sizes)  y = Add(x, p) }}""",
        table=(1, 144, 64),
        grid=ints(1, 12, 12, 64),
        sizes=ints(1, 64, height, width),
    )
    result = simplified(model)
    assert op_counts(result)["Resize"] == (mode == "nearest" or height * width > 144)
    assert_same(result, model)


@pytest.mark.parametrize(("axis", "flattens"), [(2, 0), (1, 1)])
def test_a_softmax_over_the_last_axis_needs_no_flatten(axis, flattens):
    body = f"f = Flatten<axis={axis}>(x)  p = Softmax(f)  s = Shape(x)  r = Reshape(p, s)  y = Neg(r)"
    result = simplified(model := parse(f"g (float[B,S,T] x) => (float[B,S,T] y) {{ {body} }}"))
    assert op_counts(result)["Flatten"] == flattens
    assert_same(result, model)


@pytest.mark.parametrize(
    ("settings", "resizes"),
    [("mode='nearest'", 0), ("keep_aspect_ratio_policy='not_larger'", 2)],
)
def test_a_resized_fill_is_made_at_its_size(settings, resizes):
    body = f"""s = Shape(x)  t = Mul(s, steps)  a = ConstantOfShape<value=float[1] {{2}}>(s)  b = ConstantOfShape<value=float[1] {{3}}>(s)
        c = Resize<{settings}>(a, '', '', t)  d = Resize<{settings}>(b, '', '', t)  y = Sub(c, d)""".replace("'", '"')
    result = simplified(model := parse(f"g (float[H,W] x) => (float[?,?] y) {{ {body} }}", 18, steps=ints(2, 3)))
    assert op_counts(result)["Resize"] == resizes
    assert_same(result, model)


COMPUTED = {
    "weight norm": "n = ReduceL2<axes=[0]>(v)  d = Div(v, n)  w = Mul(d, g)",
    "LoRA": "d = MatMul(a, b)  w = Add(v, d)",
    "standardised": """r = Reshape(v, rows)  n, n1, n2 = BatchNormalization<training_mode=1>(r, g, c, mean, var)
        w = Reshape(n, square)""",
    "by its own statistics": """r = Reshape(v, rows)  m = ReduceMean<axes=[0,2], keepdims=0>(r)  s = Mul(r, r)
        d = ReduceMean<axes=[0,2], keepdims=0>(s)  n = BatchNormalization(r, g, c, m, d)  w = Reshape(n, square)""",
}
PARTS = dict(
    v=(80, 80), g=(80,), c=(80,), mean=(80,), var=(80,), a=(80, 2), b=(2, 80), rows=ints(1, 80, 80), square=ints(80, 80)
)


@pytest.mark.parametrize("name", COMPUTED)
def test_a_weight_that_is_computed_from_stored_ones_is_stored(name):
    model = parse(f"g (float[B,80] x) => (float[B,80] y) {{ {COMPUTED[name]}  y = MatMul(x, w) }}", **PARTS)
    result = simplified(model)
    assert op_counts(result) == {"MatMul": 1}
    assert_same(result, model)


@pytest.mark.parametrize(
    "body", ["w = MatMul(a, b)  y = MatMul(x, w)", "w = Mul(v, g)  h = MatMul(x, w)  y = MatMul(h, v)"]
)
def test_a_computed_weight_that_would_grow_the_file_is_not(body):
    model = parse(f"g (float[B,80] x) => (float[B,80] y) {{ {body} }}", **PARTS)
    assert op_counts(simplified(model)) == op_counts(model)


@pytest.mark.parametrize(("other", "count"), [("Identity", 0), ("Neg", 2)])
def test_ifs_that_only_pick_a_shape_go_once_their_conditions_are_known(other, count):
    def squeeze(x, y):
        return f"""{x}_size = Shape({x})  {x}_last = Gather({x}_size, last)  {x}_is = Equal({x}_last, i1)
            {y} = If({x}_is) <then_branch = a () => (float[] {y}_a) {{ {y}_a = Squeeze({x}, last) }},
                else_branch = b () => (float[] {y}_b) {{ {y}_b = {other}({x}) }}>"""

    text = f"g (float[B,4,1] x) => (float[B,4] y) {{ {squeeze('x', 'h')}  {squeeze('h', 'k')}  y = Relu(k) }}"
    result = simplified(model := parse(text, **NUMBERS))
    assert op_counts(result)["If"] == count
    assert_same(result, model)
