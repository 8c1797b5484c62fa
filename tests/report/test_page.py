"""The HTML report, in a real browser."""

import copy
import json
import re

import numpy as np
import onnx
import pytest

from amp_convert import convert_model
from amp_convert.cli.main import main
from amp_convert.report.formats import render
from amp_lists import OpLists
from helpers import ROOT, parse

TINY = ROOT / "models" / "tiny.onnx"
pytestmark = pytest.mark.xdist_group("browsers")
NAMES = [
    "</script><script>document.title='run'</script>",
    "<!--<script>",
    "<img src=x>",
    "&amp; $data ${x} \"'",
    "名前",
    "two  spaces",
]


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, given as data or as a file. The page must raise no error and fetch nothing."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_report(report):
        if isinstance(report, dict):
            (tmp_path / "shown.html").write_text(render(report), encoding="utf-8")
            report = tmp_path / "shown.html"
        page.goto(report.as_uri())
        return page

    yield open_report
    page.close()
    assert not problems


def details(folder, model, **options):
    convert_model(model, force=True, **options).save_report(folder / "report.json")
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return details(
        tmp_path_factory.mktemp("tiny"), TINY, exclude="/layer.0/attention/Softmax", data=TINY.with_suffix(".npz")
    )


@pytest.fixture
def data(converted):
    return copy.deepcopy(converted)


def rows(page, section):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    return page.locator(f"#{section} tbody tr").evaluate_all(script)


def heights(page, path):
    """The y of each dot or line of a path. It grows downward."""
    drawn = "".join(each.get_attribute("d") for each in page.locator(path).all())
    return [float(part.lower().split(",")[1].split("h")[0]) for part in drawn.split("M")[1:]]


def test_the_command_writes_a_page_with_the_data_of_the_json_report(show, tmp_path):
    html, plain = tmp_path / "report.html", tmp_path / "report.json"
    assert main(map(str, [TINY, "-o", tmp_path / "out.onnx", "--report", html, "--report", plain])) == 0
    page = show(html)
    assert json.loads(page.text_content("#data")) == json.loads(plain.read_text())
    assert page.inner_text("h1") == "tiny.onnx"
    assert "100%\nfp16 arithmetic" in page.inner_text("#figures")


def test_agreement_is_shown_and_never_rounded_up(show, converted):
    figures = {"cosine": {"c": 1, "a": 0.9999999}, "top1": {"b": 0.99999}}
    text = show(converted | {"check": converted["check"] | figures}).inner_text("#verdict")
    assert "cosine at least 0.999999 for a" in text and "top1 the same in 99.9%" in text


def test_every_part_is_shown(show, data):
    page = show(data)
    assert page.inner_text("#verdict h2").startswith("Passed")
    [(name, error, result)] = rows(page, "outputs")
    assert (name, result) == ("logits", "within the tolerance")
    assert float(error) == pytest.approx(data["check"]["error"], rel=0.05)
    assert len(heights(page, "#ranges .dots:is(.fp16, .fp32)")) == len(data["ranges"]) > 0
    assert len(heights(page, "#errors .dots")) == len(data["errors"]) > 0
    assert "excluded by '/layer.0/attention/Softmax'" in rows(page, "regions")[0][3]
    results = [row[1] for row in rows(page, "fusions")]
    assert results[0].startswith("missed: ") and "made: Attention" in results
    page.locator("#fusions summary").first.click()
    assert page.locator("#fusions code").first.inner_text() in [each["at"] for each in data["fusions"] if each["why"]]


def test_rescaling_moves_a_dot_from_over_the_limit_to_under_it(show, data):
    data["ranges"] = [data["ranges"][0] | {"before": 2.0**17, "after": 2.0**10}]
    page = show(data)
    [before], [after] = heights(page, "#ranges .dots.before"), heights(page, "#ranges .dots.fp16")
    largest, smallest = heights(page, "#ranges path.limit")
    assert before < largest < after < smallest
    assert (largest - before) / (after - before) == pytest.approx(1 / 7, rel=0.01)


def test_each_bound_is_drawn_above_the_range_that_was_seen(show, data):
    bounds = {"a": 100.0, "b": None, "c": 1e30}
    data["ranges"] = [{"tensor": name, "before": 1.0, "after": 1.0, "bound": each} for name, each in bounds.items()]
    data["nodes"] = [data["nodes"][0] | {"range": [-1, 1], "bound": each} for each in bounds.values()]
    data["overflow"] = {"proved": False, "text": "<b>2</b> tensors rest on samples", "unproved": 2, "first": "b"}
    page = show(data)
    [near, far], [seen, *_] = heights(page, "#ranges .dots.bound"), heights(page, "#ranges .dots.fp32")
    largest = heights(page, "#ranges path.limit")[0]
    assert far < largest < near < seen and seen - near > 30  # The loose bound does not flatten the plot.
    assert (seen - near) / (seen - largest) == pytest.approx(2 / np.log10(65504), rel=0.01)
    for text in ("bound 100", "no bound is known", "bound 1.00e+30"):
        page.press("#ranges svg", "ArrowRight")
        assert page.inner_text("#ranges .readout").endswith(f"reaches 1, in fp32; {text}")
    assert [row[4] for row in rows(page, "nodes")] == ["-1 to 1\nbound 100", "-1 to 1", "-1 to 1\nbound 1.00e+30"]
    assert "Overflow: <b>2</b> tensors rest on samples" in page.inner_text("#verdict")


def test_search_finds_fused_and_folded_ops(show, data):
    page = show(data)
    page.fill("#search", "Erf")
    assert [row[1] for row in rows(page, "nodes")] == [each["op"] for each in data["nodes"] if "Gelu" in each["op"]]
    for word, op in (("Attention",) * 2, ("com.microsoft.BiasGelu",) * 2):
        page.fill("#search", word)
        fused = [each["names"][-1] for each in data["nodes"] if each["fusion"] == f"fused into {op}"]
        assert [row[0].split("\n")[0] for row in rows(page, "nodes")] == fused != []


def test_a_dot_for_a_second_output_leads_to_its_node(show, tmp_path):
    text = """g (float[2,8] x) => (float[2,4] y) {
        h = MatMul(x, w)  [halve] first, half = Split<axis=1>(h)  y = Mul(first, half) }"""
    data = details(tmp_path, parse(text, w=(8, 8)), check=False)
    page = show(data | {"errors": [{"tensor": "half", "error": 1e-3}]})
    page.click("#errors svg")
    assert [row[:2] for row in rows(page, "nodes")] == [["halve", "Split"]]


def test_an_op_is_on_one_line(show, data):
    ops = ["InstanceNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"]
    data["nodes"] = [data["nodes"][0] | {"op": op} for op in ops]
    page = show(data)
    count = """cells => cells.map(cell => {
        const text = new Range(); text.selectNode(cell.lastChild); return text.getClientRects().length })"""
    for width in (390, 1010, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator('td[data-label="Op"]').evaluate_all(count) == [1, 1]


def test_search_and_filter(show, data):
    page = show(data)
    page.fill("#search", "SOFTMAX layer.1")
    assert [row[:3] for row in rows(page, "nodes")] == [["/layer.1/attention/Softmax", "Softmax", "fp16"]]
    page.select_option("#precision", "fp32")
    assert page.inner_text("#nodes .status") == "Nothing matches."
    page.fill("#search", "softmax")
    assert [row[0] for row in rows(page, "nodes")] == ["/layer.0/attention/Softmax"]


def test_a_dot_leads_to_its_node(show, data):
    data["ranges"] = [each | {"bound": None} for each in data["ranges"]]
    data["ranges"][5] |= {"before": 9000.0, "after": 9000.0}
    tensor, page = data["ranges"][5]["tensor"], show(data)
    spot = {"x": 80, "y": 10}
    page.hover("#ranges svg", position=spot)
    assert page.inner_text("#ranges .readout").startswith(f"{tensor}\nreaches 9.00e+3")
    page.click("#ranges svg", position=spot)
    assert [row[1] for row in rows(page, "nodes")] == [node["op"] for node in data["nodes"] if node["output"] == tensor]


def test_a_failed_conversion(show, tmp_path):
    model = parse(
        "g (float[2,8] x) => (float[2,8] y) { big = MatMul(x, w) y = MatMul(big, w) }", w=np.full((8, 8), 1e4, "f")
    )
    page = show(details(tmp_path, model, lists_only=True, data=[{"x": np.ones((2, 8), "f")}]))
    assert page.inner_text("#verdict h2").startswith("Failed: error not finite")
    assert "The first bad tensor is big, which overflows" in page.inner_text("#verdict")
    assert rows(page, "outputs") == [["y", "not finite, or another shape", "missed"]]
    assert max(heights(page, "#errors .dots.failed")) < min(heights(page, "#errors path.limit"))


def test_an_unchecked_conversion_claims_no_measurement(show, tmp_path):
    page = show(details(tmp_path, TINY, check=False))
    assert page.inner_text("#verdict h2").startswith("Unchecked: the check is off; leave out --no-check")
    assert page.locator("#run dd").last.inner_text() == "--no-check"
    assert page.locator("svg").count() == 0 and not rows(page, "outputs") and rows(page, "nodes")


def test_a_model_that_was_converted_already(show, tmp_path):
    page = show(details(tmp_path, convert_model(TINY, check=False).model))
    assert "No node was planned." in page.inner_text("#regions")


def test_chaotic_outputs_are_not_shown_as_a_measured_pass(show, data):
    data["check"] |= {"errors": {"logits": 0.4}, "error": None, "chaotic": ["logits"], "status": "unchecked"}
    data["check"] |= {"why": "it is chaotic", "missing": ["it is chaotic", "a branch never ran"]}
    page = show(data)
    text = page.inner_text("#verdict.unchecked")
    assert all(each in text for each in ("Unchecked: it is chaotic", "a branch never ran", "the sizes tried"))
    assert rows(page, "outputs")[0][2].startswith("chaotic")


def test_limits_far_from_the_data_are_named_but_not_drawn(show, tmp_path):
    page = show(details(tmp_path, TINY, dtype="bf16"))
    assert not heights(page, "#ranges path.limit")
    assert "largest bf16, 3.39e+38" in page.inner_text("#ranges .readout")


def test_zeros_and_infinities(show, data):
    data["check"]["tolerance"] = 0
    data["ranges"] = [{"tensor": "a", "before": 0, "after": 0, "bound": None}]
    data["errors"] = [{"tensor": "a", "error": 0}, {"tensor": "b", "error": None}]
    data["nodes"][0] |= {"range": [None, 0], "bound": None}
    page = show(data)
    assert (
        heights(page, "#errors .dots.failed") < heights(page, "#errors .dots.passed") == heights(page, "#ranges .dots")
    )
    assert rows(page, "nodes")[0][4] == "infinite to 0"


@pytest.mark.parametrize(("name", "shown"), [*zip(NAMES, NAMES, strict=True), ("a\u202eb\n", r"a\u202eb\n")])
def test_names_stay_text(show, tmp_path, name, shown):
    model = parse("g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w) y = Exp(h) }", w=(8, 8))
    last = model.graph.node[1]
    model.graph.name = model.graph.output[0].name = last.name = last.output[0] = name
    page = show(details(tmp_path, model))
    assert page.title().split() == f"{shown}: amp-convert report".split()
    page.fill("#search", shown)
    assert rows(page, "outputs")[0][0] == rows(page, "regions")[0][1] == rows(page, "nodes")[0][0] == shown
    assert page.locator("script").count() == 2 and page.locator("img").count() == 0


def test_ten_thousand_nodes_make_a_small_document(show, data):
    names = [f"/block.{index}/Op" for index in range(10_000)]
    data["nodes"] = [data["nodes"][0] | {"names": [name], "output": name} for name in names]
    data["ranges"] = [{"tensor": name, "before": 8.0 + n, "after": 1.0, "bound": 9.0} for n, name in enumerate(names)]
    data["errors"] = [{"tensor": name, "error": 1e-3} for name in names]
    data["fp32_regions"] = [data["fp32_regions"][0] | {"nodes": each} for each in (names, *([name] for name in names))]
    data["fusions"] = [data["fusions"][0] | {"at": name} for name in names]
    page = show(data)
    assert page.locator("*").count() < 2000
    assert len(heights(page, "#errors .dots")) == 10_000
    page.click("#nodes button:text('Next')")
    assert page.inner_text("#nodes .status") == "51 to 100 of 10,000"
    assert rows(page, "nodes")[0][0] == names[50]
    page.fill("#search", "block.9999/")
    assert [row[0] for row in rows(page, "nodes")] == [names[-1]]


def test_a_refused_model_and_a_forced_one_have_different_pages(show, tmp_path, capsys):
    path, samples = tmp_path / "report.html", tmp_path / "mine.npz"
    onnx.save(parse("g (float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=(8, 8)), model := tmp_path / "m.onnx")
    np.savez(samples, x=np.random.default_rng(0).standard_normal((5, 8), "f"))
    command = [
        *map(str, (model, "--report", path, "--data", samples)),
        "--tolerance",
        "1e-6",
        "--fp32",
        "Exp",
        "--no-fuse",
    ]
    assert main(command) == 1
    page = show(path)
    assert all(
        each in page.inner_text("#verdict") for each in ("No model was written", "give --tolerance 0.000", "--force")
    )
    error = re.search(r"output 'y' is off by (\S+)", capsys.readouterr().err)[1]
    assert f"Output y is off by {error}." in page.inner_text("#verdict")
    assert "not written" in page.inner_text("#figures")
    assert page.locator("#run dd").all_inner_texts() == [
        str(samples),
        "x 5x8",
        "--no-fuse --fp32 Exp --tolerance 1e-06",
    ]
    assert rows(page, "fusions") == [["every kind", "left out: --no-fuse was given", "everywhere"]]
    assert main([*command, "--force"]) == 0
    page = show(path)
    assert f"written all the same, to {tmp_path / 'm_fp16.onnx'}" in page.inner_text("#verdict")
    assert "not written" not in page.inner_text("#figures") and "--force" not in page.inner_text("#verdict")


def test_rescaled_rows_can_be_searched_for(show, tmp_path):
    page = show(data := details(tmp_path, ROOT / "tests" / "stored" / "plans" / "layer_scale_overflow.onnxtxt"))
    page.fill("#search", "rescaled")
    found = rows(page, "nodes")
    assert len(found) == data["rescaled"] > 0 and all("rescaled: stored" in row[3] for row in found)


def test_fusions_that_were_left_out_are_listed(show, tmp_path):
    convert_model(TINY, check=False).save_plan(plan := tmp_path / "plan.json")
    left_out = [{"kind": kind, "origin": ""} for kind in ("attention", "early shape")]
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"left_out": left_out}))
    found = rows(show(details(tmp_path, TINY, plan=plan, check=False)), "fusions")
    why = "left out: with it the model did not pass its check"
    assert found[:2] == [["attention", why, "2 places"], ["early shape", why, "everywhere"]]


def test_like_regions_share_a_row_and_their_costs_add_up(show, data):
    region = data["fp32_regions"][0]
    like = [region | {"nodes": [f"n{index}"], "cost_share": 0.01} for index in range(25)]
    data["fp32_regions"] = [region | {"reasons": ["another"], "cost_share": 0.1}, *like]
    found = rows(show(data), "regions")
    assert [row[0] for row in found] == ["25%", "10%"] and "25 like regions of 1 node" in found[0][1]


def test_a_cast_that_overflows_is_ringed(show, tmp_path):
    model = parse(
        "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  big = Mul(h, h)  y = Sqrt(big) }",
        w=np.eye(8, dtype="f") * 1000,
    )
    data = details(tmp_path, model, lists=OpLists.preset().move(lower_precision=["Sqrt"], fp32=["Mul"]))
    assert data["check"]["first_bad_tensor"] not in [row["output"] for row in data["nodes"]]
    page = show(data)
    assert [page.locator(f"#{plot} circle.first-bad").count() for plot in ("ranges", "errors")] == [1, 1]
