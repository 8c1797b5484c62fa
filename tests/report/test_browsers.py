"""Layout, the keyboard, the history and the search, in Chromium and in Firefox."""

import json

import pytest

from amp_convert import convert_model
from firefox import firefox_page
from helpers import ROOT

pytestmark = pytest.mark.xdist_group("browsers")

FRAME = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
BACK = (
    "new Promise((done) => { addEventListener('popstate', () => setTimeout(done), { once: true }); history.back(); })"
)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request, program, tmp_path_factory):
    if request.param == "firefox":
        with firefox_page(program("firefox", "firefox-esr"), tmp_path_factory.mktemp("profile")) as page:
            yield page, page.problems
    else:
        page, problems = request.getfixturevalue("browser").new_page(offline=True), []
        page.on("pageerror", problems.append)
        yield page, problems


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a miss."""
    result = convert_model(ROOT / "models" / "tiny.onnx", lists_only=True, check=True, tolerance=1e-6, force=True)
    result.save_report(path := tmp_path_factory.mktemp("report") / "report.html")
    return path.as_uri(), result


@pytest.fixture
def page(tab, report):
    page, problems = tab
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(report[0])
    yield page
    assert not problems


def each(page, selector, expression):
    return page.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => {expression})")


def column(page, label):
    return each(page, f'#nodes td[data-label="{label}"]', "e.firstChild.textContent")


def search(page, text):
    each(page, "#search", f"(e.value = {json.dumps(text)}, e.dispatchEvent(new Event('input')))")
    return column(page, "Node")


@pytest.mark.parametrize("width", [390, 1010])
def test_everything_is_in_view_and_legible(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate(FRAME)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cells = 'td[data-label="Precision"], td[data-label="Because"], svg text'
    boxes = each(page, cells, "e.getBoundingClientRect().toJSON()")
    assert len(boxes) > 100 and all(0 <= box["left"] < box["right"] <= width and box["height"] >= 12 for box in boxes)


def test_the_keyboard_reads_a_plot_and_finds_a_node(page):
    ranges = page.evaluate("JSON.parse(document.querySelector('#data').textContent).ranges")
    each(page, "#ranges svg", "e.focus()")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.parentElement.id") == "errors"
    each(page, "#ranges svg", "e.focus()")
    highest = max(ranges, key=lambda each: each["after"])
    for key, point in [("ArrowRight", ranges[0]), ("End", ranges[-1]), ("ArrowLeft", ranges[-2]), ("ArrowUp", highest)]:
        page.keyboard.press(key)
        assert each(page, "#ranges .readout code", "e.textContent") == [point["tensor"]]
    page.keyboard.press("Enter")
    assert each(page, "#search", "e.value") == [highest["tensor"]] and len(column(page, "Node")) == 1
    page.evaluate(BACK)
    assert page.evaluate("document.activeElement.parentElement.id") == "ranges"


def test_paging_keeps_the_focus_in_view_to_the_last_page(page, report):
    total = len(report[1].explain())
    each(page, "#nodes button:last-child", "e.focus()")
    for _ in range(total // 50 + 1):
        page.keyboard.press("Enter")
    assert each(page, "#nodes .status", "e.textContent") == [f"{total // 50 * 50 + 1} to {total} of {total}"]
    [(text, top)] = each(page, ":focus", "[e.textContent, e.getBoundingClientRect().top]")
    assert text == "Next" and 0 <= top < 800


def test_back_returns_from_a_clicked_dot(page, report):
    before = search(page, "Add")
    each(page, "#errors", "e.scrollIntoView()")
    place, [box] = (
        page.evaluate("scrollY"),
        each(page, "#errors circle.first-bad", "e.getBoundingClientRect().toJSON()"),
    )
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert column(page, "Node") == report[1].explain(report[1].check.first_bad_tensor)[0]["names"]
    assert page.evaluate("scrollY") > place
    page.evaluate(BACK)
    assert (column(page, "Node"), page.evaluate("scrollY")) == (before, pytest.approx(place, abs=1))


def test_the_first_bad_tensor_is_a_link_and_is_marked(page, report):
    assert len(each(page, "circle.first-bad", "1")) == 2
    each(page, "#verdict a", "e.focus()")
    page.keyboard.press("Enter")
    assert column(page, "Node") == report[1].explain(report[1].check.first_bad_tensor)[0]["names"]


def test_search_takes_exact_ops_and_the_globs_of_explain(page, report):
    rows = report[1].explain()
    for word in ("Mul", "mul", "MatMul"):
        assert search(page, word) == [row["names"][-1] for row in rows if row["op"].lower() == word.lower()] != []
    assert search(page, "Sum") == []
    for glob in ("*/Softmax", "/layer.[!0]/*/MatMul_?", "/layer.[0-1]/attention/Soft*"):
        assert search(page, glob) == [row["names"][-1] for row in report[1].explain(glob)]
    assert search(page, "[z-a]( *\\") == []
