"""The types and attributes that an op takes, for standard ops and for ONNX Runtime's own."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import onnx


class Attribute(NamedTuple):
    type: str  # INT, FLOATS, STRING, ...
    default: Any = None
    description: str = ""


@dataclass(frozen=True)
class Signature:
    """One version of an op. A parameter is a type variable such as `T`, or a fixed type such as `tensor(float)`."""

    since: int
    input_names: tuple[str, ...]
    input_params: tuple[str, ...]
    output_params: tuple[str, ...]
    allowed: Mapping[str, frozenset[str]]
    attributes: Mapping[str, Attribute]
    standard: bool

    def input_param(self, index: int) -> str:
        """Only the last input can be variadic, so it stands for all that follow it."""
        return self.input_params[min(index, len(self.input_params) - 1)]

    def output_param(self, index: int) -> str:
        return self.output_params[min(index, len(self.output_params) - 1)]

    @property
    def float_params(self) -> list[str]:
        """The parameters that may be fp32, fp16 or bf16, inputs first."""
        params = dict.fromkeys(self.input_params + self.output_params)
        return [each for each in params if re.search(r"\bb?float(16)?\)", " ".join(self.allowed[each]))]


def read_table(name: str) -> Any:
    """One of the files that tools/make_kernel_tables.py writes."""
    return json.loads((resources.files(__package__) / f"{name}.json").read_bytes())


@cache
def unpack_types(packed: str) -> frozenset[str]:
    """The tables write `float seq(tensor(bool))` for `tensor(float)` and `seq(tensor(bool))`."""
    return frozenset(each if "(" in each else f"tensor({each})" for each in packed.split())


@cache
def _standard_schemas() -> dict[str, list[onnx.defs.OpSchema]]:
    schemas = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain or schema.domain.startswith("ai.onnx"):
            schemas[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    return dict(schemas)


@cache
def _runtime_schemas() -> dict[str, list[dict[str, Any]]]:
    return read_table("schemas")


def _from_standard(schema: onnx.defs.OpSchema) -> Signature:
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    inputs, outputs = (tuple(each.type_str for each in side) for side in (schema.inputs, schema.outputs))
    allowed = {param: frozenset(constraints.get(param, [param])) for param in inputs + outputs}
    attributes = {
        name: Attribute(
            each.type.name,  # type: ignore[attr-defined]
            onnx.helper.get_attribute_value(each.default_value),
            each.description,
        )
        for name, each in schema.attributes.items()
    }
    names = tuple(each.name for each in schema.inputs)
    return Signature(schema.since_version, names, inputs, outputs, allowed, attributes, standard=True)


def _from_table(row: dict[str, Any]) -> Signature:
    inputs, outputs = tuple(row["inputs"].values()), tuple(row["outputs"])
    allowed = {param: unpack_types(row["types"].get(param, param)) for param in inputs + outputs}
    attributes = {name: Attribute(*each) for name, each in row["attributes"].items()}
    return Signature(row["since"], tuple(row["inputs"]), inputs, outputs, allowed, attributes, standard=False)


def known_ops() -> set[str]:
    return {*_standard_schemas(), *_runtime_schemas()}


@cache
def versions(op: str) -> tuple[Signature, ...]:
    """Every version of the op, newest first."""
    found = [*map(_from_standard, _standard_schemas().get(op, [])), *map(_from_table, _runtime_schemas().get(op, []))]
    return tuple(sorted(found, key=lambda each: -each.since))


@cache
def signature(op: str, opset: int) -> Signature | None:
    """The op as it is at `opset`, the version that the model imports for the op's domain. None if it is unknown."""
    return next((each for each in versions(op) if each.since <= opset), None)
