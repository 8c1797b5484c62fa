"""Plans as JSON files. docs/plans.md describes the format."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from ..errors import InputError, one_line
from ..graph.nodes import key, op, walk, weight
from ..options import Options
from ..precision.constraints import Constraints
from ..precision.plan import Range, Refusal
from ..transforms.driver import Instance
from ..version import __version__
from .plan_format_1 import FormatOne
from .plan_schema import SWITCHES, DocumentOne, DocumentTwo, Head, options_of, verdict_of
from .record import Record
from .stored import StoredPlan, digest

FORMAT = 3


def dump_plan(record: Record) -> str:
    constraints, given = record.constraints, record.plan.options
    options = {each.name: getattr(given, each.name) for each in fields(Options)}
    options |= {name: bool(options[name]) for name in SWITCHES}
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
        contents = json.loads(Path(path).read_bytes())
        # Not strict, since a tool may write 2 as 2.0.
        if (version := msgspec.convert(contents, Head, strict=False).format) not in (1, 2, FORMAT):
            raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade amp-convert")
        document = msgspec.convert(contents, DocumentOne if version == 1 else DocumentTwo, strict=False)
        options, verdict = options_of(document), verdict_of(document)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a whole plan ({one_line(error):.200}); write one with --save-plan") from error
    if isinstance(document, DocumentOne):
        old = FormatOne(document.nodes, document.scales, options.lists)
        return StoredPlan(options, old.constraints, old.difference, verdict, document.model_sha256)
    assert isinstance(document, DocumentTwo)
    constraints = Constraints(
        {row.tensor: Range(row.low, row.high, row.shape, row.is_grown) for row in document.ranges},
        document.scales,
        {row.output: Refusal(row.rule, row.reason) for row in document.held},
        document.roundable,
        frozenset(Instance(row.kind, row.origin) for row in document.left_out),
    )
    wiring = {row.output: row.wiring for row in document.nodes}
    is_sealed = document.check_sha256 == _seal(document.check, document.output_sha256)
    return StoredPlan(
        options,
        lambda _: constraints,
        lambda original, _: _difference(wiring, original),
        verdict,
        document.model_sha256,
        document.output_sha256 if is_sealed else "",
    )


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


def _difference(wiring: Mapping[str, str], original: ir.Model) -> str | None:
    nodes = {key(node): node for node in walk(original.graph)}
    for name, node in nodes.items():
        if name not in wiring:
            return f"it has no node that makes {name!r}, a {op(node)}"
        if _wiring(node) != wiring[name]:
            return f"{name!r} is {_wiring(node)} here, and {wiring[name]} in the plan"
    return next((f"the model has no node that makes {name!r}" for name in wiring if name not in nodes), None)
