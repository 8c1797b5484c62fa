"""Each flag under "To change" is applied as a user would, and must change the precision of its row."""

import json
import re
import shlex
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx
import pytest

from amp_convert import convert_model, verify_model
from amp_convert.cli.convert import convert
from amp_convert.cli.main import main
from amp_convert.cli.options import conversion_arguments
from amp_convert.errors import InputError, ToleranceError
from amp_convert.spelling import entry_point
from amp_convert.targets import TARGETS
from decoders import decoder
from helpers import CASES, ROOT, loads_on_cuda, parse, worst_error

TINY = ROOT / "models" / "tiny.onnx"
LOW = ("fp16", "bf16")
ALL_CASES = sorted(CASES.glob("*/*.onnxtxt"))


@pytest.fixture(autouse=True)
def as_on_the_command_line():
    with entry_point(caller="command"):
        yield


def converted(model, words):
    flags = convert.make_context("convert", ["model", *words]).params
    own = ("model", "output", "force", "require_check", "report", "save_plan", "json")
    return convert_model(model, force=True, **conversion_arguments({k: v for k, v in flags.items() if k not in own}))


def followed(words, change):
    given, _, dropped = change.partition("leave out ")
    text = f" {shlex.join(words)} "
    for each in filter(None, f" {shlex.join(shlex.split(dropped))}".split(" --")):
        assert f" --{each} " in text or not each.strip(), change
        text = text.replace(f" --{each} ", " ")
    return shlex.split(text) + shlex.split(given.removesuffix(", and "))


def distinct(rows):
    """Each exclusion takes a conversion of its own, so the first and the last stand for those that layers repeat."""
    groups = defaultdict(list)
    for row in rows:
        is_exclusion = row["change"].startswith("--exclude")
        kind = row["op"], row["reason"], row["fusion"], row["caution"], len(row["names"]), "*" in row["change"]
        groups[kind if is_exclusion else row["output"]].append(row)
    return [row for group in groups.values() for row in (group if len(group) <= 4 else [group[0], group[-1]])]


def ineffective(model, flags):
    """The rows whose advice leaves them as they are, and how many were tried."""
    words, results, failures = shlex.split(flags), {}, []
    rows = distinct(row for row in converted(model, words).explain() if row["change"])
    for row in rows:
        if row["change"] not in results:
            results[row["change"]] = converted(model, followed(words, row["change"])).plan.decisions
        after = results[row["change"]]
        if row["precision"] in LOW:
            is_changed = not any(each.is_low for each in after.values() if set(each.nodes) & set(row["names"]))
        else:
            same = [after[row["output"]]] if row["output"] in after else after.values()
            is_changed = any(each.is_low for each in same if row["names"][-1] in each.nodes)
        if not is_changed:
            failures.append((row["names"], row["op"], row["rule"], row["change"]))
    return failures, len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("path", ALL_CASES, ids=lambda path: path.stem)
def test_every_flag_changes_its_row(path):
    try:
        failures, count = ineffective(path, "--no-check")
    except InputError as error:
        assert "export" in str(error)  # A case of bad input.
    else:
        assert count and not failures


MIXED = """g (float[2,8] x, int64[2] ids) => (float[2,8] y) {
    [embed] e = Gather(table, ids)  [add] a = Add(x, e)  [first] h = MatMul(a, w)  [soft] s = Softmax(h)
    [clip] c = Clip(s, zero, one)  [exp] p = Exp(c)  [last] y = MatMul(p, w) }"""


@pytest.mark.parametrize(
    "flags",
    [
        "--exclude first --exclude exp",
        "--exclude '*' --include last",
        "--exclude 's*' --exclude '*t' --fp32 Softmax",
        "--keep-fp32-weights --fp32-if Softmax:axis=-1",
        "--lists-only --preset mxnet",
        "--dtype bf16",
        "--target tensorrt --io-dtype low",
    ],
)
def test_advice_fits_the_flags_that_were_given(flags):
    model = parse(MIXED, opset=11, table=(4, 8), w=(8, 8), zero=np.float32(0), one=np.float32(1))
    failures, count = ineffective(model, f"--no-check {flags}")
    assert count >= 6 and not failures


def row_of(result, name):
    [row] = result.explain(name)
    return row


NORM = """g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)
    m = ReduceMean<axes=[-1]>(h)  c = Sub(h, m)  p = Pow(c, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, epsilon)
    s = Sqrt(e)  n = Div(c, s)  g = Mul(n, gain)  y = Add(g, bias) }"""


def test_a_folded_norm_is_excluded_whole():
    model = parse(NORM, opset=13, w=(8, 8), gain=(8,), bias=(8,), two=np.float32(2), epsilon=np.float32(1e-5))
    for index, node in enumerate(model.graph.node[1:]):
        node.name = f"/ln/{node.op_type}_{index}"
    row = row_of(convert_model(model, check=False), "y")
    assert (len(row["names"]), row["change"]) == (9, "--exclude '/ln/*'")
    after = converted(model, ["--no-check", *shlex.split(row["change"])]).plan.decisions.values()
    assert {name for each in after if each.rule == "excluded" for name in each.nodes} == set(row["names"])


def test_nothing_is_offered_where_no_flag_helps():
    text = """g (float[1,4,4] boxes, float[1,1,4] scores) => (int64[n,3] y) {
        b = MatMul(boxes, w)  [nms] y = NonMaxSuppression(b, scores, most) }"""
    row = row_of(convert_model(parse(text, w=(4, 4), most=np.array([2])), check=False), "nms")
    assert (row["precision"], row["change"]) == ("fp32", "")


OVERFLOWS = """g (float[2,8] x) => (float[2,8] y, float[2,8] z) {
    [big] h = MatMul(x, w)  [scale] y = MatMul(h, w)  [fine] z = MatMul(x, v) }"""


def overflowing():
    return parse(OVERFLOWS, w=np.eye(8, dtype="f") * 1000, v=(8, 8))


def test_an_overflow_is_offered_the_wider_range_and_says_why_it_was_not_rescaled():
    row = row_of(convert_model(overflowing()), "scale")
    assert (row["rule"], row["change"], row["caution"]) == ("range", "--dtype bf16", "It makes the whole model bf16.")
    assert (
        row["rescaling"].startswith("not rescaled: its result reaches") and "y, which is an output" in row["rescaling"]
    )
    assert ineffective(overflowing(), "") == ([], 3)


def test_a_flag_that_overrules_a_safeguard_comes_with_a_caution():
    text = "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  [soft] p = Softmax(h)  y = Log(p) }"

    def delicate(model):
        yield from ((node, "it is delicate") for node in model.graph if node.op_type == "MatMul")

    row = row_of(convert_model(parse(text, w=(8, 8)), check=False, rules=[delicate]), "h")
    assert row["change"] == "--low MatMul" and "(it is delicate), and may break the model" in row["caution"]


def test_rescaling_is_explained():
    result = convert_model(ROOT / "tests/stored/plans/layer_scale_overflow.onnxtxt")
    rows = result.explain()
    assert (
        {row["output"] for row in rows if row["rescaling"].startswith("rescaled: ")} == set(result.plan.scales) != set()
    )
    assert any(f"divided by 2^{row['scale']}, since it reaches" in row["rescaling"] for row in rows)
    text = "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  [squash] y = Softsign(h) }"
    row = row_of(convert_model(parse(text, w=np.full((8, 8), 3e4, "f"))), "squash")
    assert "its input h reaches" in row["rescaling"] and "Softsign squash cannot carry" in row["rescaling"]


@pytest.mark.parametrize(
    "name", ["a,b", "a  b", " a ", "a\u200db", "a\nb", "a\\nb,", "a\\x2cb", "it's [a]*", "-a", "a\u00a0b"]
)
def test_the_flag_that_is_printed_names_its_node_alone(tmp_path, capsys, name):
    model = parse(
        "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  [a] i = MatMul(h, w)  [b] y = MatMul(i, w) }", w=(8, 8)
    )
    model.graph.node[0].name = name
    onnx.save(model, path := tmp_path / "m.onnx")
    assert main(["explain", str(path), "h", "--no-check"]) == 0
    printed = " ".join(capsys.readouterr().out.partition("To change")[2].split())
    assert main(["explain", str(path), "--no-check", "--json", *shlex.split(printed)]) == 0
    assert [row["precision"] for row in json.loads(capsys.readouterr().out)] == ["fp32", "fp16", "fp16"]


def test_a_plain_comma_in_a_name_is_pointed_out():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }")
    model.graph.node[0].name = "a,b"
    with pytest.raises(InputError, match=r"Did you mean 'a\\x2cb'"):
        converted(model, ["--exclude", "a,b"])


def test_a_miss_blames_io_dtype_only_where_that_did_it():
    model = parse(
        "g (float[2,8] x) => (float[2,8] y) { c = Sub(x, mean)  y = MatMul(c, w) }", mean=np.float32(1000), w=(8, 8)
    )
    data = {"x": 1000 + np.random.default_rng(0).standard_normal((2, 8), "f")}
    with pytest.raises(
        ToleranceError, match="To mend it, leave out --io-dtype low: then the model is within"
    ) as caught:
        convert_model(model, io_dtype="low", data=data)
    assert "--data" not in str(caught.value)
    with pytest.raises(ToleranceError, match=r"give --data.*give --tolerance") as caught:
        convert_model(model, io_dtype="low", tolerance=1e-7)
    assert "--io-dtype" not in str(caught.value)


def test_a_miss_blames_the_users_own_list():
    with pytest.raises(ToleranceError, match="leave out --low MatMul: then"):
        converted(overflowing(), ["--low", "MatMul"]).check.require()


def test_the_tolerance_that_is_offered_is_enough():
    model = parse("g (float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=(8, 8))
    offer = convert_model(model, tolerance=1e-6, force=True).check.remedies[-1]
    assert converted(model, offer.partition(",")[0].split()[1:]).check.status == "passed"


def cancelling():
    """Its middle layer returns the difference of two products that are nearly equal."""
    text = """g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  a = Tanh(h)
        p = MatMul(x, v)  q = MatMul(x, near)  d = Sub(p, q)  m = Mul(a, d)  y = MatMul(m, w) }"""
    v, noise = np.random.default_rng(0).standard_normal((2, 8, 8), "f")
    return parse(text, w=(8, 8), v=v, near=v + 0.002 * noise)


def test_after_a_miss_the_tolerance_that_repair_reaches_is_offered():
    missed = convert_model(cancelling(), tolerance=1e-6, force=True).check
    [offer] = [each for each in missed.remedies if "--tolerance" in each]
    tolerance, low = re.fullmatch(r"give --tolerance (\S+), .* with (\d) of 4 heavy ops in fp16", offer).groups()
    result = convert_model(cancelling(), tolerance=float(tolerance))
    assert missed.error > 0.05 and float(tolerance) <= 2e-3
    assert (result.check.status, result.plan.low_heavy_ops) == ("passed", int(low))


def test_the_error_of_a_miss_is_that_of_the_model_that_is_forced():
    text = """g (float[1,4,8] x) => (float[1,4,8] y) {
        h = MatMul(x, w)  b = Add(h, bias)  s = Add(b, x)  y = LayerNormalization(s, gain, bias) }"""
    model, data = parse(text, w=(8, 8), gain=(8,), bias=(8,)), {"x": np.random.default_rng(0).random((1, 4, 8), "f")}
    result = convert_model(model, data=data, tolerance=1e-6, force=True, io_dtype="low")
    assert result.summary()["fused"] and result.check.first_bad_tensor
    assert result.check.errors == verify_model(model, result.model, data=data, tolerance=1e-6).errors


def test_a_forced_model_gives_up_a_fusion_that_multiplies_its_error():
    check = convert_model(TINY, tolerance=1e-6, force=True).check
    assert check.error < 2e-3 and float(re.search(r"--tolerance (\S+),", check.remedies[-1])[1]) <= 2e-3


@pytest.mark.parametrize(
    "model",
    [cancelling(), CASES / "wrong/policy_masked_after_softmax.onnxtxt", CASES / "numeric/tiny_weights.onnxtxt"],
    ids=["cancelling", "policy", "too small"],
)
def test_no_flag_overrules_what_the_check_found(model):
    rows = [row for row in convert_model(model).explain() if row["precision"] == "fp32"]
    assert {"repair", "range"} & {row["rule"] for row in rows} and any(row["change"] for row in rows)
    for change in {row["change"] for row in rows} - {""}:
        result = converted(model, shlex.split(change))
        assert result.check.status == "passed", change
        assert all(result.plan.decisions[row["output"]].is_low for row in rows if row["change"] == change)


def test_what_was_given_is_not_asked_for():
    assert "--range" not in str(convert_model(overflowing(), ranges={"x": (-3, 3)}))
    text = """g (float[2,8] x, int64[1] count) => (float[2,8] y, float[n,8] z) <int64[1] zero = {0}> {
        y = MatMul(x, w)  some = Slice(x, zero, count)  z = MatMul(some, w) }"""
    data = {"x": np.random.default_rng(0).standard_normal((2, 8), "f"), "count": np.array([0])}
    summary = str(convert_model(parse(text, w=(8, 8)), data=data))
    assert "give other --data that reaches there" in summary and "give --data" not in summary


TRANSPOSED = """g (float[8,8,8] x) => (float[8,8,8] y) {{
    h = MatMul(x, w)  t = Transpose<perm={}>(h)  y = MatMul(t, w) }}"""


def test_an_excluded_transpose_is_fp32_in_the_file():
    result = convert_model(model := parse(TRANSPOSED.format([1, 0, 2]), w=(8, 8)), exclude="t", check=False)
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    [moved] = [node.output[0] for node in graph.node if node.op_type == "Transpose"]
    [kind] = [each.type.tensor_type.elem_type for each in graph.value_info if each.name == moved]
    assert (row_of(result, "t")["precision"], kind) == ("fp32", onnx.TensorProto.FLOAT)
    assert worst_error(model, result.model) < 2e-3


@pytest.mark.dry_run
def test_an_excluded_transpose_loads(tmp_path):
    orders = {"batch": [1, 0, 2], "matrix": [0, 2, 1], "both": [2, 0, 1]}
    models = {name: parse(TRANSPOSED.format(order), w=(8, 8)) for name, order in orders.items()}
    results = {name: convert_model(each, exclude="t", check=False).model for name, each in models.items()}
    assert loads_on_cuda(results, tmp_path).keys() == orders.keys()


def test_a_fused_op_that_is_not_emulated_is_named_with_a_flag_that_helps(monkeypatch):
    text = """g (float[1,2,8] x) => (float[1,2,1280] y) { h = MatMul(x, w)  b = Add(h, bias)
        left, right = Split<axis=-1, num_outputs=2>(b)  gate = Gelu(right)  y = Mul(left, gate) }"""
    model, fused = parse(text, opset=20, ir_version=9, w=(8, 2560), bias=(2560,)), "com.microsoft.BiasSplitGelu"
    known = {name: each for name, each in TARGETS["cuda"].arithmetic.items() if name != fused}
    monkeypatch.setitem(TARGETS, "cuda", replace(TARGETS["cuda"], arithmetic=known))
    [missing] = convert_model(model, io_dtype="low").check.missing
    assert missing.startswith(f"the rounding inside a 16-bit {fused} is not emulated; use --no-fuse")
    assert convert_model(model, io_dtype="low", fuse=False).check.status == "passed"


def test_a_model_of_text_is_told_only_of_limits_that_text_can_reach():
    text = """g (int64[batch,length] ids) => (float[batch,8,8] y) {
        e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose<perm=[0,2,1]>(h)  y = MatMul(t, h) }"""
    summary = str(convert_model(parse(text, table=(400, 8), w=(8, 8))))
    assert "up to 32k tokens" in summary and "images" not in summary and "sound" not in summary
    result = convert_model(TINY, check=False)
    assert "65535" in str(result.model.metadata_props) and "65535" not in str(result)


def test_a_poor_result_names_its_remedies():
    generated, given = convert_model(overflowing()), convert_model(overflowing(), data={"x": np.eye(2, 8, dtype="f")})
    assert "Try        give --data" in str(generated)
    assert given.check.remedies == ("give --dtype bf16, which has fp32's range",)


def test_a_type_that_would_do_harm_is_no_remedy():
    text = """g (float[1,4,4,4] x) => (float[1,4,4,4] y) {
        a = Conv(x, w)  p = MaxPool<kernel_shape=[1,1]>(a)  b = Conv(p, v)  y = Conv(b, big) }"""
    weights = {"w": (4, 4, 1, 1), "v": (4, 4, 1, 1), "big": np.full((4, 4, 1, 1), 6e4, "f")}
    result = convert_model(parse(text, **weights))
    assert result.summary()["heavy_ops"] == {"low": 2, "total": 3}
    assert result.check.remedies and "--dtype" not in " ".join(result.check.remedies)


def test_a_type_that_would_miss_is_no_remedy():
    assert "--dtype" not in " ".join(convert_model(overflowing(), tolerance=1e-3).check.remedies)
    model = parse("g (float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=(8, 8))
    for tolerance, is_offered in ((1e-3, True), (1e-6, False)):
        remedies = convert_model(model, dtype="bf16", tolerance=tolerance, force=True).check.remedies
        assert ("--dtype fp16" in " ".join(remedies)) == is_offered


def test_include_is_not_offered_where_the_node_needs_a_scale():
    text = """g (float[2,8] x) => (float[2,8] y) { [first] a = MatMul(x, w)  r = Relu(a)  [big] b = MatMul(r, w2)
        c = LayerNormalization(b, gain)  [last] y = MatMul(c, v) }"""
    large = np.random.default_rng(0).standard_normal((2, 8, 8), "f") * 200
    model = parse(text, w=large[0], w2=large[1], gain=(8,), v=(8, 8))
    result = convert_model(model, exclude="*")
    assert [row_of(result, name)["change"] for name in ("big", "last")] == ["leave out --exclude '*'", "--include last"]
    assert ineffective(model, "--exclude '*'")[0] == []


def test_an_exclusion_says_what_else_it_takes():
    model = parse(OVERFLOWS, w=(8, 8), v=(8, 8))
    model.graph.node[1].name = "big"
    rows = convert_model(model, check=False).explain()
    assert [row["caution"] for row in rows] == ["It names 2 nodes that are 16-bit, not only this one."] * 2 + [""]


@pytest.mark.slow
def test_an_exclusion_that_loses_the_shared_cache_says_so():
    model = decoder(layers=1)
    rows = [row for row in convert_model(model, cache="shared", check=False).explain() if row["precision"] in LOW]
    warned = [row for row in rows if "no longer be shared" in row["caution"]]
    silent = [row for row in rows if row not in warned]

    def loses_it(row):
        return "cannot be shared" in str(convert_model(model, cache="shared", check=False, exclude=row["names"]))

    assert silent and any(map(loses_it, warned))
    assert [row["output"] for row in silent if loses_it(row)] == []


def test_explain_takes_the_name_of_a_call():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "f": 1]>
        g (float[2,2] x) => (float[2,2] y) { [block] h = f.F(x)  [other] y = f.F(h) }
        <domain: "f", opset_import: ["": 17]> F (a) => (c) { [product] b = MatMul(a, a)  [act] c = Relu(b) }""")
    rows = convert_model(model, check=False).explain("block")
    assert [row["names"] for row in rows] == [["block/product"], ["block/act"]]


def test_a_size_that_was_spelled_anew_is_one_row():
    text = """g (float[n,m] x) => (float[n,m] y, int64[2] s) {
        y = Relu(x)  t = Transpose(y)  [size] sizes = Shape(t)  [twice] s = Add(sizes, sizes) }"""
    result = convert_model(parse(text), check=False)
    assert sum(each.nodes == ("size",) for each in result.plan.decisions.values()) > 1
    assert [(row["op"], row["output"]) for row in result.explain("size")] == [("Shape", "sizes")]
