"""Plans: stored ones, edited ones, and ones that meet a later release."""

import json
import sys

import numpy as np
import onnx
import pytest
from conversions import converted, expected_of, flags_of
from tuning.support import favour

from amp_convert import InputError, ToleranceError, convert_model
from amp_convert.cli.main import main
from amp_convert.graph.nodes import op, operands, weight
from amp_convert.transforms import canonicalize
from amp_convert.transforms.canonicalize.base import Canonicalization
from helpers import CASES, ROOT, convert, in_fp32, op_counts, parse, standard_feed, worst_error

PLANS = ROOT / "tests" / "stored" / "plans"


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.onnxtxt")), ids=lambda path: path.stem)
def test_a_plan_of_format_1_gives_a_right_model_with_as_much_in_16_bits(path):
    model, plan = onnx.parser.parse_model(path.read_text()), path.with_suffix(".plan-1.json")
    result, stored = convert(model, plan=plan), json.loads(plan.read_text())
    feed = dict(np.load(data)) if (data := path.with_suffix(".npz")).exists() else None
    assert worst_error(model, result.model, feed) < 3e-3
    assert result.plan.scales == stored["scales"]
    now = {name: each for each in result.plan.decisions.values() for name in each.nodes}
    for row in stored["nodes"]:
        found = {now[name].precision for name in row["nodes"] if name in now}
        if row["precision"] == "fp16" or row["rule"] in ("repair", "range", "calibrated"):
            assert found <= {row["precision"]}, row


@pytest.mark.parametrize("plan", sorted(PLANS.glob("*.plan-2.json")), ids=lambda path: path.stem)
def test_a_plan_of_format_2_gives_a_model_that_passes(plan):
    result = convert_model(plan.with_name(plan.name.replace("plan-2.json", "onnxtxt")), plan=plan)
    assert result.check.status == "passed" and result.summary()["arithmetic_share"] in (1, None)


def read(name):
    return onnx.parser.parse_model((PLANS / f"{name}.onnxtxt").read_text())


@pytest.fixture
def saved(tmp_path):
    """Saves a result's plan, after `edit` has changed its document."""

    def save(source, edit=lambda document: None):
        path = tmp_path / "plan.json"
        if hasattr(source, "save_plan"):
            source.save_plan(source := path)
        edit(document := json.loads(source.read_text()))
        path.write_text(json.dumps(document))
        return path

    return save


def test_the_first_stored_plan_keeps_its_repair():
    result = convert_model(
        ROOT / "models" / "tiny.onnx", plan=PLANS / "tiny.plan-1.json", data=ROOT / "models" / "tiny.npz"
    )
    assert (result.summary()["heavy_ops"], result.check.status) == ({"low": 16, "total": 17}, "passed")


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.onnxtxt")), ids=lambda path: path.stem)
@pytest.mark.parametrize("start", ["fresh", "format 1"])
def test_a_saved_plan_repeats_the_bytes_and_the_verdict_with_no_runtime(path, start, saved, monkeypatch):
    first = convert_model(path, plan=None if start == "fresh" else path.with_suffix(".plan-1.json"))
    plan = saved(first)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    second = convert_model(path, plan=plan)
    assert second.model == first.model and second.check == first.check and first.check.status == "passed"
    assert second.explain() == first.explain()


def test_a_users_rule_holds_without_the_rule(saved):
    def loss(model):  # Named like one of the planner's own.
        yield from ((node, "mine") for node in model.graph if node.op_type == "Relu")

    model = read("layer_scale_overflow")
    assert convert_model(model, plan=saved(convert_model(model, rules=[loss]))).plan.decisions["r"].reason == "mine"


def test_a_verdict_of_format_1_is_never_repeated(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = convert_model(read("cancelling"), plan=PLANS / "cancelling.plan-1.json", force=True)
    assert result.check.status == "unchecked"


def undo_repairs(document):
    document["held"] = []
    for row in document["nodes"]:
        row |= {"precision": "fp16"} if row.get("rule") == "repair" else {}


@pytest.mark.parametrize("start", ["fresh", "format 1"])
def test_an_edited_plan_is_checked_again_and_repaired(start, saved):
    model = read("cancelling")
    plan = saved(convert_model(model) if start == "fresh" else PLANS / "cancelling.plan-1.json", undo_repairs)
    assert convert_model(model, plan=plan, check=False).check.status == "unchecked"
    result = convert_model(model, plan=plan)
    assert "so it was repaired" in str(result) and worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize("edit", [{"tolerance": 0.5}, {"errors": {"y": 0.0}}, {"measured_on": "everything"}])
def test_an_edited_verdict_is_not_repeated(edit, saved):
    plan = saved(convert_model(model := read("cancelling")), lambda document: document["check"].update(edit))
    assert convert_model(model, plan=plan, check=False).check.status == "unchecked"


@pytest.mark.parametrize(
    "edit", [{"target": "foo"}, {"dtype": "fp8"}, {"opset": "21"}, {"io_dtype": 1}, {"exclude": 3}, {"fuse": "no"}]
)
def test_options_that_do_not_exist_are_refused(edit, saved):
    plan = saved(PLANS / "cancelling.plan-1.json", lambda document: document["options"].update(edit))
    with pytest.raises(InputError, match=f"its option {next(iter(edit))} cannot be"):
        convert_model(read("cancelling"), plan=plan)


def test_generated_samples_do_not_overrule_the_users(saved):
    model = read("cancelling")
    plan = saved(convert_model(model, data=standard_feed(model)), undo_repairs)
    result = convert_model(model, plan=plan, force=True)
    assert result.check.status == "unchecked" and "on generated samples it is off by" in result.check.why
    assert in_fp32(convert_model(model, plan=plan, data=standard_feed(model))) == {"up", "down"}


def test_other_weights_are_not_repaired(saved):
    model = read("cancelling")
    far = next(each for each in model.graph.initializer if each.name == "far")
    far.float_data[0] = 1.5
    plan = saved(convert_model(model))
    with pytest.raises(ToleranceError):
        convert_model(read("cancelling"), plan=plan)


def test_a_node_that_was_set_to_fp32_by_hand_stays_so(saved):
    plan = saved(PLANS / "cancelling.plan-1.json", lambda document: document["nodes"][0].update(precision="fp32"))
    assert "h" in in_fp32(convert_model(read("cancelling"), plan=plan))


@pytest.mark.parametrize("scales", [{"x": 1}, {"y": 1}, {"t": 3}, {"r": 2}])
def test_scales_that_change_the_meaning_are_refused(scales, saved):
    plan = saved(PLANS / "layer_scale_overflow.plan-1.json", lambda document: document["scales"].update(scales))
    with pytest.raises(InputError, match="would change what the model computes"):
        convert_model(read("layer_scale_overflow"), plan=plan, check=False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("down = Sub", "down = Add", "'down' is Add"),
        ("y = MatMul (down, b)", "r = Relu (down)  y = MatMul (r, b)", "no node that makes 'r'"),
        ("up = Add (h, far)\n   down = Sub (up, far)", "down = Sub (h, far)", "'(up|down)'"),
    ],
)
@pytest.mark.parametrize("start", ["fresh", "format 1"])
def test_another_graph_is_refused(old, new, cause, start, saved):
    plan = saved(convert_model(read("cancelling")) if start == "fresh" else PLANS / "cancelling.plan-1.json")
    other = onnx.parser.parse_model((PLANS / "cancelling.onnxtxt").read_text().replace(old, new))
    with pytest.raises(InputError, match=f"does not fit.*{cause}"):
        convert_model(other, plan=plan)


class FactorIntoProduct(Canonicalization):
    """A fold that a later release might add: a Mul or a Div by a constant, into the MatMul or the Conv beside it."""

    kind, roots = "factor", ("Mul", "Conv")

    def rewrite(self, node):
        earlier = operands(node)[0].producer()
        is_pair = (op(earlier), op(node)) in (("MatMul", "Mul"), ("Div", "Conv"))
        if not (is_pair and weight(earlier.inputs[1]) and weight(node.inputs[1])):
            return None
        layer, factor, function = (earlier, node, np.multiply) if op(node) == "Mul" else (node, earlier, np.divide)
        weights = self.editor.derive(function, [layer.inputs[1], factor.inputs[1]], "folded")
        return self.folded(
            [earlier, node], node, self.builder.add(op(layer), earlier.inputs[0], weights, **layer.attributes)
        )


@pytest.fixture
def later_release(monkeypatch):
    return lambda: monkeypatch.setattr(canonicalize, "PATTERNS", (*canonicalize.PATTERNS, FactorIntoProduct))


def test_a_later_fold_swallows_no_scaled_tensor(later_release):
    later_release()
    model = read("layer_scale_overflow")
    assert "f" not in convert_model(model).plan.decisions
    result = convert_model(model, plan=PLANS / "layer_scale_overflow.plan-1.json")
    assert "f" in result.plan.decisions and not in_fp32(result) and worst_error(model, result.model) < 3e-3


def test_a_later_fold_is_fp32_if_one_of_its_origins_was_held(later_release):
    later_release()
    result = convert_model(model := read("hardswish_opset11"), plan=PLANS / "hardswish_opset11.plan-1.json")
    assert not op_counts(result.model)["Div"] and result.plan.decisions["y"].rule == "calibrated"
    assert worst_error(model, result.model) < 3e-3


def test_a_later_fold_ends_the_stored_verdict(later_release, saved):
    plan = saved(convert_model(model := read("hardswish_opset11")))
    assert convert_model(model, plan=plan, check=False).check.status == "passed"
    later_release()
    assert convert_model(model, plan=plan, check=False).check.status == "unchecked"
    assert convert_model(model, plan=plan).check.status == "passed"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_that_another_tool_saved_again_gives_the_same_model(tmp_path, encoding):
    first, path = convert_model(model := read("layer_scale_overflow")), tmp_path / "plan.json"
    first.save_plan(path)
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float), sort_keys=True), encoding)
    assert convert_model(model, plan=path, check=False).model == first.model


@pytest.mark.parametrize("given", [{"fuse": 0}, {"lists_only": 1}, {"fuse": None}, {"metric": lambda *_: -0.5}])
def test_a_plan_that_was_written_can_be_read(tmp_path, given):
    model, path = parse("g (float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=(8, 8)), tmp_path / "plan.json"
    (first := convert_model(model, **given)).save_plan(path)
    plan = json.loads(path.read_text())
    assert {type(plan["options"][name]) for name in ("fuse", "lists_only")} == {bool}
    assert convert_model(model, plan=path).check == first.check
    plan["options"] |= {name: each for name, each in given.items() if name != "metric"}  # As earlier releases wrote it.
    path.write_text(json.dumps(plan))
    assert convert_model(model, plan=path).model == first.model


def test_a_stored_plan_with_an_infinite_range_gives_a_right_model():
    plan, model = PLANS / "infinite" / "mask.plan-3.json", PLANS / "infinite" / "mask.onnxtxt"
    result = convert_model(model, plan=plan)
    assert '"low": "-inf"' in plan.read_text() and result.check.status == "passed"
    assert (
        result.summary()["arithmetic_share"] == 1
        and worst_error(onnx.parser.parse_model(model.read_text()), result.model) < 3e-3
    )


def test_a_plan_replays_where_only_a_part_of_a_rewritten_node_is_too_large(tmp_path):
    text = """g (float[B,T,16] x) => (float[B,T,16] y) <int64 time = {1}, float one = {1}> { h = MatMul(x, w)
        mean = ReduceMean<axes=[1]>(h)  d = Sub(h, mean)  squares = Mul(d, d)  biased = ReduceMean<axes=[1]>(squares)
        shape = Shape(h)  length = Gather(shape, time)  n = Cast<to=1>(length)  total = Mul(biased, n)  fewer = Sub(n, one)
        variance = Div(total, fewer)  deviation = Sqrt(variance)  z = Div(d, deviation)  y = MatMul(z, w) }"""
    first = convert(model := parse(text, w=(16, 16)), check=True)
    first.save_plan(plan := tmp_path / "plan.json")
    assert op_counts(first.model)["LayerNormalization"] == 1 and convert(model, plan=plan).model == first.model


@pytest.mark.parametrize("command", [["convert"], ["tune", "--provider=cpu"]], ids=lambda words: words[0])
def test_the_commands_save_and_replay_an_infinite_range(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    favour(monkeypatch, "without attention")
    model = str(PLANS / "infinite" / "mask.onnxtxt")
    assert main([*command, model, "-o", "first.onnx", "--save-plan", "plan.json"]) == 0
    assert main([model, "-o", "second.onnx", "--plan", "plan.json"]) == 0
    assert '"-inf"' in (tmp_path / "plan.json").read_text() and onnx.load("first.onnx") == onnx.load("second.onnx")


@pytest.mark.parametrize(
    "case",
    [each for each in sorted(CASES.glob("*/*.onnxtxt")) if expected_of(each).get("outcome") != "refused"],
    ids=lambda case: f"{case.parent.name}/{case.stem}",
)
def test_every_cases_plan_replays(case, tmp_path, monkeypatch):
    first, second = converted(case, *flags_of(case)), tmp_path / "second.onnx"
    if not first.output.exists():
        first = converted(case, *flags_of(case), "--force")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # So it cannot be checked and repaired again.
    assert main([str(case), "-o", str(second), "--force", "--plan", str(first.plan)]) == first.code
    assert onnx.load(second) == onnx.load(first.output)
