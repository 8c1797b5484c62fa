"""Plans as JSON files. docs/plans.md describes the format."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from amp_lists import OpLists, listfile

from ..check.verdict import Verdict
from ..errors import InputError
from ..graph.nodes import key, op, walk, weight
from ..options import Options
from ..patterns.driver import Instance
from ..plan.constraints import Constraints
from ..plan.plan import Range, Refusal
from ..report.record import Record
from ..targets import TARGETS
from ..version import __version__
from .plan_format_1 import FormatOne
from .stored import StoredPlan, digest

FORMAT = 3


def dump_plan(record: Record) -> str:
    constraints, given = record.constraints, record.plan.options
    options = {each.name: getattr(given, each.name) for each in fields(Options)}
    errors = {name: error if math.isfinite(error) else None for name, error in record.verdict.errors.items()}
    check, output_digest = asdict(record.verdict) | {"errors": errors}, digest(record.model)
    head = {
        "format": FORMAT,
        "written_by": __version__,
        "options": options | {"lists": given.lists.to_toml(), "chosen": sorted(given.lists.chosen)},
        "model_sha256": digest(record.original),
        "output_sha256": output_digest,
        "check": check,
        "check_sha256": _seal(check, output_digest),
        "scales": constraints.scales,
        "roundable": sorted(constraints.roundable),
    }
    tables: dict[str, Iterable[Any]] = {
        "held": ({"output": name, **why._asdict()} for name, why in sorted(constraints.held.items())),
        "left_out": (each._asdict() for each in sorted(constraints.left_out)),
        "ranges": (
            {"tensor": name, "low": _number(each.low), "high": _number(each.high), "shape": each.shape}
            | ({"is_grown": True} if each.is_grown else {})
            for name, each in constraints.ranges.items()
        ),
        "nodes": ({"output": key(node), "is": _wiring(node)} for node in walk(record.original.graph)),
    }
    # One line for each row keeps a diff of two plans readable.
    parts = (
        f'"{name}": [' + ",".join(f"\n  {json.dumps(row)}" for row in rows) + "\n ]" for name, rows in tables.items()
    )
    return ",\n ".join([json.dumps(head, indent=1).removesuffix("\n}"), *parts]) + "\n}\n"


def read_plan(path: str | os.PathLike[str]) -> StoredPlan:
    try:
        document = json.loads(Path(path).read_bytes())
        if document["format"] not in (1, 2, FORMAT):
            raise InputError(
                f"{path} has format {document['format']!r}, and this version reads up to {FORMAT}; upgrade amp-convert"
            )
        return _parse(document)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}; check the path") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole plan ({type(error).__name__}: {error}); write one with --save-plan"
        ) from error


def _seal(check: Mapping[str, Any], output_digest: str) -> str:
    """Ties a verdict to its result, so that an edit to either shows."""
    return hashlib.sha256(json.dumps([check, output_digest], sort_keys=True).encode()).hexdigest()


def _number(number: float) -> float | str:
    """JSON has no infinity."""
    return number if math.isfinite(number) else str(number)


def _wiring(node: ir.Node) -> str:
    """Exporters number their constants anew each time, so a constant is known by its shape."""
    inputs = (
        ""
        if value is None
        else value.name
        if (tensor := weight(value)) is None
        else f"constant {[*tensor.shape.numpy()]}"
        for value in node.inputs
    )
    return f"{op(node)}({', '.join(map(str, inputs))})"


def _frozen(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if isinstance(each, list) else each for name, each in table.items()}


def _options(given: dict[str, Any]) -> Options:
    lists = replace(listfile.parse(OpLists, given.pop("lists")), chosen=frozenset(given.pop("chosen")))
    options = Options(lists, **given)
    flags = ("keep_fp32_weights", "lists_only", "fuse")
    is_sound = {
        "dtype": options.dtype == lists.dtype,
        "target": options.target in TARGETS,
        "io_dtype": options.io_dtype in ("keep", "low"),
        "opset": options.opset is None or type(options.opset) is int,
        **{name: isinstance(getattr(options, name), bool) for name in flags},
        **{
            name: isinstance(names := getattr(options, name), tuple) and all(isinstance(each, str) for each in names)
            for name in ("exclude", "include")
        },
    }
    for name in (name for name, holds in is_sound.items() if not holds):
        raise ValueError(f"its option {name} cannot be {getattr(options, name)!r}")
    return options


def _parse(document: dict[str, Any]) -> StoredPlan:
    options = _options(_frozen(document["options"]))
    errors = {name: math.inf if error is None else float(error) for name, error in document["check"]["errors"].items()}
    verdict = replace(Verdict(**_frozen(document["check"])), errors=errors)
    stored = partial(StoredPlan, options, verdict=verdict, input_digest=document["model_sha256"])
    scales = {name: int(exponent) for name, exponent in document["scales"].items()}
    if document["format"] == 1:
        old = FormatOne(document["nodes"], scales, options.lists)
        return stored(old.constraints, old.difference)
    constraints = Constraints(
        {
            str(row["tensor"]): Range(
                float(row["low"]), float(row["high"]), tuple(map(int, row["shape"])), bool(row.get("is_grown"))
            )
            for row in document["ranges"]
        },
        scales,
        {str(row["output"]): Refusal(str(row["rule"]), str(row["reason"])) for row in document["held"]},
        frozenset(map(str, document["roundable"])),
        frozenset(Instance(str(row["kind"]), str(row["origin"])) for row in document["left_out"]),
    )
    wiring = {str(row["output"]): str(row["is"]) for row in document["nodes"]}
    is_sealed = document["check_sha256"] == _seal(document["check"], document["output_sha256"])
    return stored(
        lambda _: constraints,
        lambda original, _: _difference(wiring, original),
        output_digest=document["output_sha256"] if is_sealed else "",
    )


def _difference(wiring: Mapping[str, str], original: ir.Model) -> str | None:
    nodes = {key(node): node for node in walk(original.graph)}
    for name, node in nodes.items():
        if name not in wiring:
            return f"it has no node that makes {name!r}, a {op(node)}"
        if _wiring(node) != wiring[name]:
            return f"{name!r} is {_wiring(node)} here, and {wiring[name]} in the plan"
    return next((f"the model has no node that makes {name!r}" for name in wiring if name not in nodes), None)
