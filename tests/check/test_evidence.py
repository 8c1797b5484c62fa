"""What `passed` needs: every part judged, every branch run, each decision pinned, and the edges stated."""

import json
import re

import numpy as np
import onnx
import pytest

from amp_convert import OpLists, ToleranceError, convert_model, verify_model
from amp_convert.cli.main import main
from amp_convert.pipeline import stages
from amp_convert.runtime import memory
from amp_convert.transforms.fuse.activation import Swish
from helpers import CASES, convert, in_fp32, op_counts, parse, standard_feed, weights_of, worst_error

f32 = np.float32
W = dict.fromkeys("abc", (16, 16))


def case(name):
    return onnx.parser.parse_model((CASES / "check" / f"{name}.onnxtxt").read_text())


def changed(model, name, change):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(each for each in model.graph.initializer if each.name == name)
    contents = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(contents), contents.dtype), name))
    return model


def detector(bias):
    """YOLOv8's layout: 4 rows of boxes in pixels, then a row of scores for each class."""
    return parse(
        """g (float[1,3,64,64] images) => (float[1,84,64] y) <float stride = {300}, int64[3] flat = {1, -1, 64}> {
            h = Conv<strides=[8,8]>(images, stem)  b = Conv(h, box)  br = Reshape(b, flat)  boxes = Mul(br, stride)
            c = Conv(h, cls, prior)  cr = Reshape(c, flat)  scores = Sigmoid(cr)  y = Concat<axis=1>(boxes, scores) }""",
        stem=np.random.default_rng(0).normal(0, 0.05, (16, 3, 8, 8)).astype(f32),
        box=(4, 16, 1, 1),
        cls=(80, 16, 1, 1),
        prior=np.full(80, bias, f32),
    )


@pytest.mark.parametrize("bias", [-3, -7])
def test_a_detector_fails_once_its_scores_are_zeroed(bias):
    result = convert(model := detector(bias), check=True)
    assert result.check.status == verify_model(model, result.model).status == "passed" and not in_fp32(result)
    assert verify_model(model, changed(result.model, "prior", lambda each: each - 50)).status == "failed"


def test_a_detector_that_finds_nothing_is_not_passed():
    result = convert(detector(-20), check=True)
    assert re.search("'y' has a part that holds probabilities .*data=", result.check.why)
    assert result.check.status == "unchecked" and result.plan.decisions["c"].rule == "unjudged"


DECIDING = {
    "TopK": ("float[8,64,16] y", "v, i = TopK<axis=1>(h, k)  p = GatherElements<axis=1>(x, i)  y = Add(p, v)"),
    "threshold": ("float[8,64,16] y", "t = Greater(h, edge)  y = Where(t, x, far)"),
    "rounding": ("float[8,64,16] y", "r = Floor(h)  y = Sub(h, r)"),
    "quantising": (
        "float[8,64,16] y",
        "q = QuantizeLinear(h, step)  d = DequantizeLinear(q, step)  e = Sub(d, h)  y = Mul(e, x)",
    ),
}


@pytest.mark.parametrize("kind", DECIDING)
def test_near_ties_do_not_count_and_wrong_weights_do(kind):
    output, body = DECIDING[kind]
    text = f"g (float[8,64,16] x) => ({output}) {{ h = MatMul(x, a)  {body} }}"
    model = parse(text, a=(16, 16), k=np.array([64]), edge=f32(0.1), far=f32(40), step=f32(0.3))
    result = convert(model, check=True, tolerance=7e-3)
    assert (result.check.status, result.summary()["heavy_ops"]["low"]) == ("passed", 1)
    assert result.check.measured_on.endswith("with its own)")
    assert verify_model(model, changed(result.model, "a", np.negative)).status == "failed"


def test_a_flipped_tie_on_one_sample_fails_nothing():
    text = """g (float[2000,16] x) => (float[20,1,16] y) { h = MatMul(x, a)  s = Tanh(h)  t = MatMul(s, b)
        best, rows = TopK<axis=0>(t, k)  y = Gather(x, rows) }"""
    result = convert(model := parse(text, a=(16, 16), b=(16, 1), k=np.array([20]))).model
    feeds = ({"x": np.random.default_rng(seed).standard_normal((2000, 16), f32)} for seed in range(50))
    flipped = [feed for feed in feeds if worst_error(model, result, feed) > 1e-2]
    assert len(flipped) > 10 and {verify_model(model, result, data=[each]).status for each in flipped} == {"passed"}


def test_the_error_with_its_own_decisions_is_set_beside_the_originals_noise():
    output, body = DECIDING["quantising"]
    model = parse(f"g (float[8,64,16] x) => ({output}) {{ h = MatMul(x, a)  {body} }}", a=(16, 16), step=f32(0.3))
    said = convert(model, check=True, tolerance=7e-3).check.holds_for
    assert re.search(r"near ties that flip move 'y' by \S+, and the original's moves by", " ".join(said))


def test_decisions_that_flip_far_more_often_than_the_originals_are_repaired():
    text = """g (float[2048,16] x) => (float[2048,16] y) { h = MatMul(x, a)  up = Add(h, far)  down = Sub(up, far)
        t = Greater(down, edge)  s = Where(t, one, edge)  k = MatMul(x, b)  y = Mul(k, s) }"""
    model = parse(text, **W, far=f32(24), edge=f32(0.1), one=f32(1))
    assert worst_error(model, convert(model).model, standard_feed(model)) > 1e-2
    result = convert(model, check=True)
    assert result.check.status == "passed" and "up" in in_fp32(result) and "k" not in in_fp32(result)


def test_a_decision_whose_differences_are_rounded_away_is_repaired():
    text = "g (float[64,16] x) => (int64[64,1] y) { h = MatMul(x, a)  s = Add(h, far)  y = ArgMax<axis=1>(s) }"
    result = convert(parse(text, a=(16, 16), far=f32(4000)), check=True)
    assert result.check.status == "passed" and "s" in in_fp32(result) and "h" not in in_fp32(result)


def branching(condition, inputs="", opset=17):
    return parse(
        f"""g (float[n,16] x{inputs}) => (float[n,16] y) <float far = {{3000}}, float never = {{99}}, int64 two = {{2}}> {{
            {condition}  y = If(go) <
            then_branch = t () => (float[n,16] u) {{ h = MatMul(x, a)  up = Add(h, far)  d = Sub(up, far)  u = MatMul(d, b) }},
            else_branch = e () => (float[n,16] v) {{ v = MatMul(x, c) }}> }}""",
        opset,
        **W,
    )


RARE = "m = ReduceMax<keepdims=0>(x)  go = Greater(m, never)"


@pytest.mark.parametrize("opset", [11, 17, 21])
@pytest.mark.parametrize("data", [None, {"x": np.random.default_rng(0).standard_normal((4, 16))}])
def test_a_branch_that_no_sample_takes_is_forced(opset, data):
    result = convert(model := branching(RARE, opset=opset), check=True, data=data)
    assert "with a branch forced" in result.check.measured_on and result.check.status == "passed"
    assert "up" in in_fp32(result) and verify_model(model, convert(model).model, data=data).status == "failed"


def test_a_branch_that_cannot_be_entered_is_named(tmp_path, capsys):
    model = parse(
        """g (float[n,m] x) => (float[n,?] y) <float never = {99}> { m = ReduceMax<keepdims=0>(x)  go = Greater(m, never)
            y = If(go) <then_branch = t () => (float[n,7] u) { u = MatMul(x, odd) },
                        else_branch = e () => (float[n,m] v) { v = Neg(x) }> }""",
        odd=(7, 7),
    )
    onnx.save(model, source := str(tmp_path / "model.onnx"))
    assert main([source, "-o", output := str(tmp_path / "out.onnx"), "--require-check"]) == 1
    assert "then branch of If 'y' never ran" in capsys.readouterr().err and not (tmp_path / "out.onnx").exists()
    assert main([source, "-o", output]) == 1 and "--force" in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()
    assert main([source, "-o", output, "--force"]) == 0 and "UNCHECKED" in capsys.readouterr().out
    assert main(["verify", source, output, "--json"]) == 1
    assert "--data" in json.loads(capsys.readouterr().out)["missing"][0]
    assert {each.key: each.value for each in onnx.load(output).metadata_props}["amp_convert.error"] == "unchecked"
    with pytest.raises(ToleranceError, match="a check is required"):
        convert_model(model, require_check=True, force=True)


def test_a_branch_that_never_ran_stays_fp32_and_the_rest_is_converted(tmp_path):
    model = parse(
        """g (float[n,m] x, float[n,16] z) => (float[n,?] y, float[n,16] h) <float never = {99}> { h = MatMul(z, a)
            m = ReduceMax<keepdims=0>(x)  go = Greater(m, never)
            y = If(go) <then_branch = t () => (float[n,7] u) { u = MatMul(x, odd) },
                        else_branch = e () => (float[n,m] v) { v = Neg(x) }> }""",
        odd=(7, 7),
        a=(16, 16),
    )
    result = convert(model, check=True)
    assert result.plan.decisions["u"].rule == "unjudged" and "h" not in in_fp32(result)
    assert result.check.status == "unchecked" and "never ran" in result.check.why
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan).model == result.model
    with pytest.raises(ToleranceError, match="a check is required"):
        convert_model(model, require_check=True)


def test_a_forced_plan_takes_force_again(tmp_path):
    model, zeros = parse("g (float[n,16] x) => (float[n,16] y) { y = MatMul(x, a) }", **W), {"x": np.zeros((2, 16))}
    result = convert_model(model, data=zeros, force=True)
    result.save_plan(plan := tmp_path / "plan.json")
    with pytest.raises(ToleranceError, match="could not be checked"):
        convert_model(model, plan=plan)
    assert convert_model(model, plan=plan, force=True).model == result.model


BODIES = {
    "Loop": """y = Loop(three, "", x) <body = l (int64 i, bool go, float[n,16] s) => (bool on, float[n,16] t) { on = Identity(go)  LAYER }>""",
    "Scan": """y, all = Scan(x, ticks) <num_scan_inputs = 1, scan_output_axes = [1],
        body = l (float[n,16] s, float tick) => (float[n,16] t, float[n,16] copy) { LAYER  copy = Neg(t) }>""",
    "If in a Loop": """y = Loop(three, "", x) <body = l (int64 i, bool go, float[n,16] s) => (bool on, float[n,16] r) {
        on = Identity(go)  late = Less(one, i)
        r = If(late) <then_branch = a () => (float[n,16] t) { LAYER }, else_branch = b () => (float[n,16] k) { k = Neg(s) }> }>""",
}


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("kind", BODIES)
def test_an_overflow_in_a_body_is_rescaled(kind, opset):
    layer = "h = MatMul(s, big)  g = MatMul(h, big)  t = LayerNormalization(g, gain)"
    big = np.random.default_rng(0).normal(0, 100, (16, 16)).astype(f32)
    text = f"g (float[n,16] x) => (float[n,16] y) {{ {BODIES[kind].replace('LAYER', layer)} }}"
    model = parse(
        text, opset, big=big, gain=np.ones(16, f32), three=np.int64(3), one=np.int64(1), ticks=np.zeros(2, f32)
    )
    result = convert(model, check=True)
    assert "g" in result.plan.scales and result.summary()["heavy_ops"] == {"low": 2, "total": 2}
    assert result.check.status == "passed" and worst_error(model, result.model) < 1e-2
    assert verify_model(model, convert(model).model).first_bad_tensor == "g"


def sharing(first, second, after="y = Identity(r)"):
    return parse(
        f"""g (float[n,16] x, bool go) => (float[n,16] y) {{ r = If(go) <
            then_branch = t () => (float[n,16] u) {{ {first} }}, else_branch = e () => (float[n,16] v) {{ {second} }}>  {after} }}""",
        big=np.random.default_rng(0).normal(0, 100, (16, 16)).astype(f32),
        huge=np.random.default_rng(1).normal(0, 100, (16, 16)).astype(f32),
        gain=np.ones(16, f32),
        small=f32(0.01),
    )


def matrices(model):
    return sum(each.shape == (16, 16) for each in weights_of(model).values())


def test_branches_are_scaled_alike_so_that_their_weights_are_stored_once(tmp_path):
    first = "a = MatMul(x, big)  b = MatMul(a, huge)  u = LayerNormalization(b, gain)"
    second = "s = Mul(x, small)  z = Tanh(s)  c = MatMul(z, big)  d = MatMul(c, huge)  v = LayerNormalization(d, gain)"
    result = convert(sharing(first, second), check=True)
    assert result.plan.scales.keys() == {"b", "d"} and matrices(result.model) == 2


def test_a_scale_passes_out_of_an_if(tmp_path):
    first, second = "a = MatMul(x, big)  u = MatMul(a, huge)", "c = MatMul(x, huge)  v = MatMul(c, big)"
    result = convert(model := sharing(first, second, "y = LayerNormalization(r, gain)"), check=True)
    assert result.plan.scales.keys() >= {"u", "v", "r"} and not in_fp32(result)
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan).model == result.model and worst_error(model, result.model) < 3e-3


def test_a_weight_that_one_branch_reads_in_fp32_is_stored_once():
    result = convert(model := sharing("u = MatMul(x, big)", "v = MatMul(x, big)"), exclude="v", check=True)
    assert matrices(result.model) == 1 and "u" not in in_fp32(result) and worst_error(model, result.model) < 3e-3


def test_what_grows_with_the_size_is_made_safe_or_its_limit_is_stated():
    result = convert(model := case("product_over_dynamic_axis"), check=True)
    assert result.plan.decisions["g"].reason == "its result grows too large with the sizes" and "4K" in str(result)
    assert re.search("sizes up to about .* 'g' grows", " ".join(verify_model(model, convert(model).model).holds_for))


@pytest.mark.parametrize("body", ["y = MatMul(h, b)", "s = Mul(h, h)  y = MatMul(s, b)"])
def test_the_stated_largest_input_is_about_right(body):
    result = convert(
        model := parse(f"g (float[64,16] x) => (float[64,16] y) {{ h = MatMul(x, a)  {body} }}", **W), check=True
    )
    largest = float(re.search(r"float inputs up to about (\S+)", str(result))[1])
    unit = (x := standard_feed(model)["x"]) / np.abs(x).max()
    assert worst_error(model, result.model, {"x": unit * largest * f32(0.6)}) < 1e-2
    assert not worst_error(model, result.model, {"x": unit * largest * 2}) < 1


def test_the_summary_names_the_sizes_and_the_steering_values():
    text = str(convert(case("branch_chosen_by_sample_rate"), check=True))
    assert "sizes tried: n 1, 2; t 37, 64" in text and "values tried: sr 8000, 16000" in text


def test_a_range_brings_its_overflow_to_light():
    model = parse("g (float[n,16] x) => (float[n,16] y) { s = Mul(x, x)  h = MatMul(s, a)  y = Tanh(h) }", **W)
    assert "h" not in in_fp32(convert(model, check=True))
    assert "h" in in_fp32(convert(model, check=True, ranges={"x": (0, 255)}))


GATED = parse("g (float[n,16] x) => (float[n,16] y) { h = MatMul(x, a)  s = Sigmoid(h)  y = Mul(h, s) }", **W)


def test_a_fusion_that_does_not_load_is_dropped(monkeypatch):
    def rewrite(self, match, sound=Swish.rewrite):
        for value in (result := sound(self, match)).results.values():
            value.producer().op_type = "BiasGelu"  # It needs a second input.
        return result

    monkeypatch.setattr(Swish, "rewrite", rewrite)
    result = convert(GATED, check=True)
    assert result.check.status == "passed" and op_counts(result.model)["Sigmoid"] == 1 and "1 SiLU" in str(result)


def test_a_result_that_does_not_load_is_never_written(monkeypatch, tmp_path, capsys):
    def finish(model, sound=stages.share_weights):
        for node in (node for node in model.graph if node.op_type == "MatMul" and node.outputs[0].dtype.bitwidth == 16):
            node.replace_input_with(0, model.graph.inputs[0])  # The emulation, all in fp32, cannot see this.

    monkeypatch.setattr(stages, "share_weights", finish)
    onnx.save(GATED, source := str(tmp_path / "model.onnx"))
    assert main([source, "-o", str(output := tmp_path / "out.onnx"), "--force"]) == 1 and not output.exists()
    assert "the original runs, but the result does not" in capsys.readouterr().err


def test_a_large_model_runs_in_pieces_with_the_same_verdict(monkeypatch):
    text = """g (float[n,16] x) => (float[n,16] y, float[n,16] h) { h = MatMul(x, a)  g = MatMul(h, b)  k = MatMul(g, c)
        r = Add(k, h)  y = MatMul(r, a) }"""
    whole = convert(model := parse(text, **W), check=True)
    counts, split = [], memory._cuts
    monkeypatch.setattr(memory, "PIECE_BYTES", 600)
    monkeypatch.setattr(memory, "_cuts", lambda graph: counts.append(len(cuts := split(graph))) or cuts)
    assert convert(model, check=True).check == whole.check and min(counts) >= 2


def spoiled_verdict(model, name, change, lists=None, **arguments):
    """Of a conversion that passes, once one of its weights is changed."""
    result = convert(model, check=True, lists=lists, **arguments)
    assert result.check.status == "passed"
    return verify_model(model, changed(result.model, name, change), **arguments).status


def test_features_are_not_taken_for_padded_tokens_by_their_number():
    text = """g (int64[b,s] ids, int64[b,s] keep) => (float[b,16] y) <float fill = {-1e9}, int64[1] one = {1}> {
        e = Gather(a, ids)  s = ReduceMean<axes=[2], keepdims=0>(e)  k = Cast<to=9>(keep)  m = Where(k, s, fill)  p = Softmax(m)
        u = Unsqueeze(p, one)  o = MatMul(u, e)  f = Flatten(o)  y = MatMul(f, b) }"""
    data = {"ids": [range(16)], "keep": [np.arange(16) < 3]}
    assert spoiled_verdict(parse(text, **W), "b", lambda each: each * (np.arange(16) < 3), data=data) == "failed"


@pytest.mark.parametrize(
    ("output", "tail", "change"),
    [
        ("bool[64,16]", "y = Greater(h, high)", lambda each: each * 0),
        (
            "float[64,16]",
            "s = Mul(h, spreads)  y = Add(s, spreads)",
            lambda each: each * np.where(np.arange(16), 1, -1),
        ),
        ("float[64,16]", "k = Greater(x, zero)  y = Where(k, h, mild)", np.negative),
    ],
    ids=["a rare flag", "a small one of several results", "a mild fill"],
)
def test_what_is_small_beside_the_rest_is_judged(output, tail, change):
    model = parse(
        f"g (float[64,16] x) => ({output} y) {{ h = MatMul(x, a)  {tail} }}",
        a=(16, 16),
        high=f32(2.3),
        spreads=f32(1.6) ** np.arange(16, dtype=f32),
        zero=f32(0),
        mild=f32(-1000),
    )
    assert spoiled_verdict(model, "a", change, data=standard_feed(model)) == "failed"


@pytest.mark.parametrize(
    ("setting", "body", "weights", "change"),
    [
        (
            "float",
            "u = MatMul(x, a)  v = MatMul(x, b)  k = Greater(setting, seven)  y = Where(k, v, u)",
            "b",
            np.negative,
        ),
        (
            "int64",
            "w = Gather(many, setting)  y = MatMul(x, w)",
            "many",
            lambda each: each * (np.arange(8) != 5)[:, None, None],
        ),
    ],
)
def test_each_choice_that_a_setting_makes_is_tried(setting, body, weights, change):
    text = f"g (float[n,16] x, {setting} setting) => (float[n,16] y) {{ {body} }}"
    assert spoiled_verdict(parse(text, **W, many=(8, 16, 16), seven=f32(7)), weights, change) == "failed"


def test_a_first_axis_that_is_summed_over_is_no_batch():
    text = "g (float[points,16] x) => (float[16,16] y) { h = MatMul(x, a)  r = Abs(h)  s = Mul(r, four)  t = Transpose(s)  y = MatMul(t, s) }"
    result = convert(model := parse(text, **W, four=f32(4)), check=True)
    assert worst_error(model, result.model, standard_feed(model, dynamic=20000)) < 1e-2


def test_an_error_that_builds_up_along_a_scan_is_found():
    text = """g (float[T,16] x) => (float[16] last, float[T,16] y) { h = MatMul(x, a)  last, y = Scan(start, h) <num_scan_inputs = 1,
        body = l (float[16] s, float[16] e) => (float[16] t, float[16] o) { m = MatMul(s, turn)  t = Add(m, e)  o = Identity(t) }> }"""
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((16, 16)))[0].astype(f32)
    result = convert(model := parse(text, a=(16, 16), start=np.zeros(16, f32), turn=turn), check=True)
    assert "m" in in_fp32(result) and worst_error(model, result.model, standard_feed(model, dynamic=3000)) < 1e-2


def test_a_branch_for_faint_inputs_is_not_forced_on_loud_ones():
    first, second = "s = Mul(x, boost)  u = MatMul(s, a)", "v = MatMul(x, a)"
    text = f"""g (float[n,16] x) => (float[n,16] y) <float faint = {{0.001}}, float boost = {{32768}}> {{
        p = Abs(x)  m = ReduceMax<keepdims=0>(p)  go = Less(m, faint)  y = If(go) <
        then_branch = t () => (float[n,16] u) {{ {first} }}, else_branch = e () => (float[n,16] v) {{ {second} }}> }}"""
    result = convert(parse(text, **W), check=True)
    assert result.check.status == "passed" and result.summary()["heavy_ops"] == {"low": 2, "total": 2}


def test_an_output_that_is_rightly_constant_needs_no_evidence():
    text = "g (float[n,16] x) => (float[n,16] h, bool[n,16] bad, float[n,16] z) { h = MatMul(x, a)  bad = IsNaN(h)  z = Mul(h, zero) }"
    assert convert(parse(text, **W, zero=f32(0)), check=True).check.status == "passed"


def test_samples_of_zeros_and_a_refused_range_are_no_evidence():
    model = parse("g (int64[n] ids) => (float[n,16] y) { e = Gather(a, ids)  y = MatMul(e, b) }", **W)
    with pytest.raises(ToleranceError, match="only zeros"):
        convert(model, check=True, data={"ids": [0, 0]})
    assert "narrower ranges=" in " ".join(convert(model, check=True, ranges={"ids": (1, 17)}).check.missing)


def test_the_tokens_of_a_greedy_loop_are_pinned():
    text = """g (float[32,16] x) => (float[32,16] last, int64[40,32] tokens) <int64 count = {40}> { last, tokens = Loop(count, "", x) <
        body = l (int64 i, bool go, float[32,16] s) => (bool on, float[32,16] t, int64[32] pick) { on = Identity(go)
            logits = MatMul(s, out)  pick = ArgMax<axis=1, keepdims=0>(logits)  e = Gather(table, pick)
            m = MatMul(s, a)  r = Add(m, e)  t = Tanh(r) }> }"""
    model = parse(
        text, a=(16, 16), out=(16, 500), table=np.random.default_rng(0).standard_normal((500, 16)).astype(f32)
    )
    lists = OpLists.preset().move(lower_precision="MatMul")
    assert convert(model, check=True, lists=lists).summary()["heavy_ops"] == {"low": 2, "total": 2}
    assert spoiled_verdict(model, "out", np.negative, lists=lists) == "failed"


def test_verify_and_a_conversion_state_one_largest_input():
    text = (
        "g (float[1,8,16] x) => (float[1,8,8] y) { q = MatMul(x, a)  k = Transpose<perm=[0,2,1]>(q)  y = MatMul(q, k) }"
    )
    result = convert(model := parse(text, **W), check=True)
    assert verify_model(model, result.model).holds_for == result.check.holds_for != ()
