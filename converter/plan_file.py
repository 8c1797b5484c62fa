"""Plans as JSON files. docs/plans.md describes the format."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from amp_lists import listfile

from .errors import InputError
from .graph.files.layout import single_file
from .graph.nodes import key, op, walk, weight
from .measure.verdict import Verdict
from .options import Options
from .plan.plan import Decision, Plan
from .record import Record
from .version import __version__

FORMAT = 1


@dataclass(frozen=True)
class StoredPlan:
    plan: Plan
    wiring: Mapping[str, list[str]]
    """Each node's inputs, by which a graph that the plan does not fit is told."""
    digest: str
    """Of the model, weights included, that the verdict holds for."""
    verdict: Verdict


def digest(model: ir.Model) -> str:
    hasher = hashlib.sha256()
    for piece in single_file(model):
        hasher.update(
            piece if isinstance(piece, bytes) else np.ascontiguousarray(piece.numpy()).reshape(-1).view(np.uint8).data
        )
    return hasher.hexdigest()


def _wiring(node: ir.Node) -> list[str]:
    """Exporters number their constants anew each time, so a constant is known by its shape."""
    return [
        ""
        if value is None
        else str(value.name)
        if (tensor := weight(value)) is None
        else f"constant {list(tensor.shape.numpy())}"
        for value in node.inputs
    ]


def dump_plan(record: Record) -> str:
    plan, nodes = record.built.plan, {key(node): node for node in walk(record.prepared.graph)}
    options = {each.name: getattr(plan.options, each.name) for each in fields(Options)}
    errors = {name: error if math.isfinite(error) else None for name, error in record.verdict.errors.items()}
    head = {
        "format": FORMAT,
        "written_by": __version__,
        "options": options | {"lists": plan.options.lists.to_toml(), "chosen": sorted(plan.options.lists.chosen)},
        "model_sha256": digest(record.original),
        "check": asdict(record.verdict) | {"errors": errors},
        "low_io": plan.low_io,
        "scales": plan.scales,
    }
    # One line for each node keeps a diff of two plans readable.
    rows = (
        json.dumps({"output": name, "inputs": _wiring(nodes[name]), **asdict(each)})
        for name, each in plan.decisions.items()
    )
    return json.dumps(head, indent=1).removesuffix("\n}") + ',\n "nodes": [\n  ' + ",\n  ".join(rows) + "\n ]\n}\n"


def read_plan(path: str | os.PathLike[str]) -> StoredPlan:
    try:
        document = json.loads(Path(path).read_bytes())
        if document["format"] != FORMAT:
            raise InputError(
                f"{path} has format {document['format']!r}, and this version reads {FORMAT}; upgrade amp-convert"
            )
        return _parse(document)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}; check the path") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a whole plan ({type(error).__name__}: {error}); write one with --save-plan"
        ) from error


def _frozen(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if isinstance(each, list) else each for name, each in table.items()}


def _parse(document: dict[str, Any]) -> StoredPlan:
    options = _frozen(document["options"])
    lists = replace(listfile.parse(options.pop("lists")), chosen=frozenset(options.pop("chosen")))
    wiring, decisions = {}, {}
    for row in document["nodes"]:
        name = row.pop("output")
        wiring[name] = list(row.pop("inputs"))
        decisions[name] = Decision(**_frozen(row))
    scales = {name: int(exponent) for name, exponent in document["scales"].items()}
    plan = Plan(Options(lists, **options), decisions, tuple(document["low_io"]), scales=scales)
    errors = {name: math.inf if error is None else float(error) for name, error in document["check"]["errors"].items()}
    return StoredPlan(
        plan, wiring, document["model_sha256"], replace(Verdict(**_frozen(document["check"])), errors=errors)
    )


def require_fit(stored: StoredPlan, model: ir.Model) -> None:
    """Name the first difference between a prepared model and the one that the plan was made for."""
    remedy = "convert this model without --plan"
    nodes = {key(node): node for node in walk(model.graph)}
    for name, node in nodes.items():
        if (decision := stored.plan.decisions.get(name)) is None:
            raise InputError(f"the plan does not fit: it has no node that makes {name!r}, a {op(node)}; {remedy}")
        if (op(node), _wiring(node)) != (decision.op, stored.wiring[name]):
            found, planned = (
                f"{op(node)}({', '.join(_wiring(node))})",
                f"{decision.op}({', '.join(stored.wiring[name])})",
            )
            raise InputError(f"the plan does not fit: {name!r} is {found} here, and {planned} in the plan; {remedy}")
    if missing := [name for name in stored.plan.decisions if name not in nodes]:
        raise InputError(f"the plan does not fit: the model has no node that makes {missing[0]!r}; {remedy}")
