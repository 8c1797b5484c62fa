"""The layout that docs/contributing.md describes."""

import ast
import graphlib
import tomllib
from importlib.util import resolve_name

import pytest
from packaging.version import Version

from amp_convert.targets import TARGETS
from amp_convert.transforms.finalize import ATTRIBUTE_STEPS, STEPS
from amp_convert.transforms.finalize.gate_sizes import GATE_SIZES
from amp_convert.transforms.fuse import FUSIONS
from amp_convert.transforms.fuse.attention import CALLS
from amp_convert.transforms.fuse.attention.kernels import ANY_SIZE
from amp_convert.transforms.legalize import LEGALIZATIONS
from helpers import ROOT

# Each imports only from the lines below it.
LAYERS = """
    __main__
    cli passes
    folder
    api
    tuning
    conversion
    report
    pipeline
    check
    serve
    samples
    precision
    runtime
    transforms
    analysis
    ops
    graph
    files
    targets
    options progress errors version
    spelling
"""
DEPTH = {name: depth for depth, line in enumerate(LAYERS.split("\n")) for name in line.split()}
SOURCES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): ast.parse(path.read_text())
    for package, folder in (("amp_convert", "converter"), ("amp_lists", "amp_lists"))
    for path in (ROOT / folder).rglob("*.py")
}


def imports(name):
    """The project's modules that this one imports, inside functions and for type checking too."""
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            for alias in node.names:
                choices = (f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__")
                yield from [each for each in choices if each in SOURCES][:1]


def test_there_is_no_circle_of_imports():
    order = list(graphlib.TopologicalSorter({name: set(imports(name)) for name in SOURCES}).static_order())
    assert len(order) == len(SOURCES) > 100


def test_each_layer_imports_only_from_those_below_it():
    def is_allowed(source, target):
        (package, part, *_), (other_package, other_part, *_) = source.split("."), target.split(".")
        if "amp_lists" in (package, other_package):
            return other_package == "amp_lists"
        return part in ("__init__", other_part) or DEPTH[part] < DEPTH[other_part]

    assert [(name, each) for name in SOURCES for each in imports(name) if not is_allowed(name, each)] == []


def test_nothing_compares_a_targets_name():
    comparisons = [
        (name, node.lineno)
        for name, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(each, ast.Constant) and each.value in TARGETS for each in ast.walk(node))
    ]
    assert comparisons == []


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_names_only_what_exists(name):
    target = TARGETS[name]
    assert target.name == target.kernels.name == name
    assert set(target.fusions) <= {ANY_SIZE, *(pattern.kind for pattern in FUSIONS)}
    assert set(target.legalizations) <= set(LEGALIZATIONS)
    assert set(target.steps) <= {GATE_SIZES, *ATTRIBUTE_STEPS, *(each.kind for each in STEPS)}
    assert {form.op for form in target.attention} <= set(CALLS)


@pytest.mark.parametrize(("extra", "target"), [("gpu", "cuda"), ("rocm", "rocm"), ("migraphx", "migraphx")])
def test_an_extra_admits_no_runtime_that_is_too_old_for_its_target(extra, target):
    (runtime,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    lowest = Version(runtime.rpartition(">=")[2])
    assert all(Version(needed) <= lowest for needed in TARGETS[target].oldest_runtime.values())
