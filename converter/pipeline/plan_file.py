"""Plans as JSON files, as docs/formats.md describes them. Each field is checked by its annotation when it is read."""

import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
import numpy as np
import onnx_ir as ir
from msgspec import Meta, Struct

from amp_lists import ListError, listfile

from ..check.verdict import Verdict
from ..errors import InputError, one_line
from ..files.serialise import single_file
from ..graph.metadata import unmarked
from ..graph.nodes import key, op, walk, weight
from ..options import Options
from ..precision.plan import Constraints, Range, Refusal
from ..targets import TARGETS
from ..transforms.driver import Instance
from ..transforms.widen import WAS_16_BIT
from ..version import __version__
from .plan_format_1 import Decided, FormatOne

FORMAT = 4

Exponent = Annotated[int, Meta(ge=-126, le=126)]  # Both the factor and its inverse are normal float32s.
Size = Annotated[int, Meta(ge=0, le=2**48)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Error = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # A user's metric may be negative.

_SWITCHES = [each.name for each in fields(Options) if isinstance(each.default, bool)]
_REQUIRED = {"lists", "chosen", "status", "tolerance", "errors"}


class Head(Struct):
    format: int


class Document(Head):
    options: dict[str, Any]
    check: dict[str, Any]
    model_sha256: str
    scales: dict[str, Exponent]


class DocumentOne(Document):
    nodes: list[Decided]


class Held(Struct):
    output: str
    rule: str
    reason: str


class LeftOut(Struct):
    kind: str
    origin: str


class Seen(Struct):
    tensor: str
    low: float
    high: float  # JSON has these as the text "inf", "-inf" or "nan" where they are not finite.
    shape: Annotated[tuple[Size, ...], Meta(max_length=64)]
    is_grown: bool = False

    def __post_init__(self) -> None:
        if any(1e300 < abs(each) < math.inf for each in (self.low, self.high)):
            raise ValueError("a range is past 1e300")


class Wired(Struct):
    output: str
    wiring: str = msgspec.field(name="is")


class DocumentTwo(Document):
    """Formats 3 and 4 too."""

    output_sha256: str
    check_sha256: str
    roundable: frozenset[str]
    held: list[Held]
    left_out: list[LeftOut]
    ranges: list[Seen]
    nodes: list[Wired]
    cosine: dict[str, Error] = msgspec.field(default_factory=dict)
    top1: dict[str, Error] = msgspec.field(default_factory=dict)
    widened: bool = False
    input_ranges: dict[str, tuple[Error, Error]] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class StoredPlan:
    """Whatever its file's format: constraints on one graph, and a verdict on one result."""

    options: Options
    constraints: Callable[[ir.Model], Constraints]
    """For the normalised original."""
    difference: Callable[[ir.Model, ir.Model], str | None]
    """From the original and the folded model: the first way in which this is not the plan's graph."""
    verdict: Verdict
    input_digest: str
    output_digest: str = ""
    is_widened: bool = False
    """Whether it is for a 16-bit model that was made fp32 first."""

    @property
    def has_own_criteria(self) -> bool:
        """Whether the verdict rests on samples or a metric that only the user has."""
        return "given" in self.verdict.measured_on or "metric" in self.verdict.errors


def digest(model: ir.Model) -> str:
    """Of the graph and the weights. The marks are left out: they hold the version, and the verdict itself."""
    hasher = hashlib.sha256()
    for piece in single_file(unmarked(model)):
        hasher.update(
            piece if isinstance(piece, bytes) else np.ascontiguousarray(piece.numpy()).reshape(-1).view(np.uint8).data
        )
    return hasher.hexdigest()


def dump_plan(original: ir.Model, result: ir.Model, given: Options, constraints: Constraints, verdict: Verdict) -> str:
    options = {each.name: getattr(given, each.name) for each in fields(Options)}
    options |= {name: bool(options[name]) for name in _SWITCHES}
    errors = {name: error if math.isfinite(error) else None for name, error in verdict.errors.items()}
    check, output_digest = asdict(verdict) | {"errors": errors}, digest(result)
    del check["overflow"], check["worst_stretch"]
    if not verdict.unjudged:  # So that earlier releases read every plan but a forced one.
        del check["unjudged"]
    agreement = {name: check.pop(name) for name in ("cosine", "top1")}  # They refuse a verdict with unknown fields.
    if not given.weights_only:
        del options["weights_only"]
    is_widened = WAS_16_BIT.of(original.graph)
    head = {
        "format": FORMAT if is_widened or given.weights_only else 3,
        "written_by": __version__,
        **({"widened": True} if is_widened else {}),
        "options": options | {"lists": given.lists.to_toml(), "chosen": sorted(given.lists.chosen)},
        "model_sha256": digest(original),
        "output_sha256": output_digest,
        "check": check,
        "check_sha256": _seal(check, output_digest),
        **agreement,
        "input_ranges": {name: list(map(float, ends)) for name, ends in constraints.input_ranges.items()},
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
        "nodes": ({"output": key(node), "is": _wiring(node)} for node in walk(original.graph)),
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
        if (version := msgspec.convert(contents, Head, strict=False).format) not in (1, 2, 3, FORMAT):
            raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade amp-convert")
        document = msgspec.convert(contents, DocumentOne if version == 1 else DocumentTwo, strict=False)
        options, verdict = _options_of(document), _verdict_of(document)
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
        {name: ends for name, ends in document.input_ranges.items() if ends[0] <= ends[1]},
    )
    wiring = {row.output: row.wiring for row in document.nodes}
    is_sealed = document.check_sha256 == _seal(document.check, document.output_sha256)
    return StoredPlan(
        options,
        lambda _: constraints,
        lambda original, _: _difference(wiring, original),
        replace(verdict, cosine=document.cosine, top1=document.top1),
        document.model_sha256,
        document.output_sha256 if is_sealed else "",
        document.widened,
    )


def _seal(check: Mapping[str, Any], output_digest: str) -> str:
    """Ties a verdict to its result, so that an edit to either shows."""
    return hashlib.sha256(json.dumps([check, output_digest], sort_keys=True).encode()).hexdigest()


def _number(number: float) -> float | str:
    """JSON has no infinity."""
    return number if math.isfinite(number) else str(number)


def _wiring(node: ir.Node) -> str:
    """Exporters number their constants anew each time, so a constant is known by its shape."""

    def name(value: ir.Value) -> str:
        tensor = weight(value)
        return str(value.name) if tensor is None else f"constant {[*tensor.shape.numpy()]}"

    return f"{op(node)}({', '.join('' if value is None else name(value) for value in node.inputs)})"


def _difference(wiring: Mapping[str, str], original: ir.Model) -> str | None:
    nodes = {key(node): node for node in walk(original.graph)}
    for name, node in nodes.items():
        if name not in wiring:
            return f"it has no node that makes {name!r}, a {op(node)}"
        if _wiring(node) != wiring[name]:
            return f"{name!r} is {_wiring(node)} here, and {wiring[name]} in the plan"
    return next((f"the model has no node that makes {name!r}" for name in wiring if name not in nodes), None)


def _options_of(document: Document) -> Options:
    stored: dict[str, Any] = {"lists": str, "chosen": frozenset[str], "target": Literal[tuple(TARGETS)]}
    # Earlier releases wrote a switch as the caller gave it.
    stored |= dict.fromkeys(_SWITCHES, bool | Literal[0, 1] | None)
    given = _typed(document.options, get_type_hints(Options) | stored, "option")
    given |= {name: bool(given[name]) for name in _SWITCHES if name in given}
    try:
        lists = replace(listfile.parse(given.pop("lists")), chosen=given.pop("chosen"))
    except ListError as error:
        raise ValueError(f"its option lists is damaged: {error}") from error
    if (options := Options(lists, **given)).dtype != lists.dtype:
        raise ValueError(f"its option dtype cannot be {options.dtype!r}, with lists for {lists.dtype}")
    return options


def _verdict_of(document: Document) -> Verdict:
    stored = {"tolerance": Amount, "errors": dict[str, Error | None]}
    given = _typed(document.check, get_type_hints(Verdict) | stored, "verdict's")
    errors = {name: float("inf") if error is None else error for name, error in given.pop("errors").items()}
    return Verdict(**given, errors=errors)


def _typed(table: dict[str, Any], types: dict[str, Any], what: str) -> dict[str, Any]:
    """A field that an earlier format lacks is left to its default."""
    for name in sorted(table.keys() - types.keys()):
        raise ValueError(f"its {what} {name!r:.60} is unknown")
    for name in sorted(_REQUIRED & types.keys() - table.keys()):
        raise ValueError(f"its {what} {name} is missing")
    result = {}
    for name, value in table.items():
        try:
            result[name] = msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise ValueError(f"its {what} {name} cannot be {value!r:.60}: {error}") from error
    return result
