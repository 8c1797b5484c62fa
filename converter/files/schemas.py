"""Refusing a node that does not have the form which ONNX gives its op. No runtime loads one, in any branch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import onnx

from ..errors import InputError
from .protos import scopes_in
from .validate import AGAIN, describe

_ELEMENT_TYPES = set(onnx.TensorProto.DataType.values())
_NAMES_A_TYPE = {"to", "dtype", "output_dtype", "output_datatype"}  # Of a result. A runtime may ignore the others.
_MOST_ELEMENTS = 2**48  # More than any machine holds.


class _Side(NamedTuple):
    least: int
    most: int
    required: Mapping[int, str]


class _Form(NamedTuple):
    inputs: _Side
    outputs: _Side
    attributes: Mapping[str, int]
    required: Sequence[str]
    has_modes: bool
    """Whether its string attributes are words of the standard. Otherwise they are data, and may be any bytes."""


def check_nodes(model: onnx.ModelProto) -> None:
    """Attributes that the schema does not know are let through, since a vendor's runtime may.

    A function's nodes are not looked at: they have their form only once they are inlined.
    """
    owners = (*model.functions, model)  # The model's opset is the one that holds, once functions are inlined.
    opsets = {each.domain: each.version for owner in owners for each in owner.opset_import}
    local = {(each.domain, each.name) for each in model.functions}
    for node in (node for scope in scopes_in(model.graph) for node in scope.node):
        is_local = (node.domain, node.op_type) in local
        form = None if is_local else _form(node.op_type, opsets.get(node.domain, 1), node.domain)
        for fault in _faults(node, form):
            raise InputError(f"{describe(node)} {fault}; {AGAIN}")


def check_interface(model: onnx.ModelProto) -> None:
    """Only these sizes bind: a runtime takes those of an output or a body for hints."""
    for value in model.graph.input:
        count = 1
        for size in (dim.dim_value for dim in value.type.tensor_type.shape.dim):
            if (count := count * max(size, 1)) > _MOST_ELEMENTS:
                raise InputError(
                    f"{value.name!r} has an axis of {size}, and so more than 2^48 elements; make that axis dynamic"
                )


@cache
def _form(op: str, opset: int, domain: str) -> _Form | None:
    if not 0 < opset < 2**31 or not onnx.defs.has(op, opset, domain):
        return None
    if is_constant := (op, domain) == ("Constant", ""):
        opset = onnx.defs.onnx_opset_version()  # A runtime makes it a weight before it consults any schema.
    schema, single = onnx.defs.get_schema(op, opset, domain), onnx.defs.OpSchema.FormalParameterOption.Single
    inputs, outputs = (
        {index: each.name for index, each in enumerate(side) if each.option == single}
        for side in (schema.inputs, schema.outputs)
    )
    return _Form(
        _Side(schema.min_input, 2**31 if is_constant else schema.max_input, inputs),
        _Side(schema.min_output, schema.max_output, outputs),
        {name: int(each.type) for name, each in schema.attributes.items()},  # type: ignore[call-overload]
        [name for name, each in schema.attributes.items() if each.required],
        not domain and all(each.types != {"tensor(string)"} for each in schema.inputs),
    )


def _faults(node: onnx.NodeProto, form: _Form | None) -> Iterator[str]:
    if not node.op_type:
        yield "has no op"
    if form is None:
        return
    for noun, names, side in (("input", node.input, form.inputs), ("output", node.output, form.outputs)):
        given = {index for index, name in enumerate(names) if name}
        yield from (f"lacks its {noun} {name}" for index, name in side.required.items() if index not in given)
        if side.least and (len(names) < side.least or not given):
            yield f"has {len(given)} {noun}s, and needs {side.least}"
        if max(given, default=-1) >= side.most:
            yield f"has {len(names)} {noun}s, and can have {side.most}"
    if node.op_type == "Constant" and len(node.attribute) != 1:
        yield f"has {len(node.attribute)} values, and needs one"
    present = {each.name for each in node.attribute}
    yield from (f"lacks its attribute {name}" for name in form.required if name not in present)
    for each in (each for each in node.attribute if each.name in form.attributes):
        if each.type != (wanted := form.attributes[each.name]):
            found, needed = map(onnx.AttributeProto.AttributeType.Name, (each.type, wanted))
            yield f"has an attribute {each.name} of type {found}, which must be {needed}"
        elif each.type == each.STRING and form.has_modes and each.s.decode(errors="ignore").encode() != each.s:
            yield f"has an attribute {each.name} that is not UTF-8"
        elif node.op_type == "ConstantOfShape" and (count := math.prod(each.t.dims)) != 1:
            yield f"has a value of {count} elements, and needs one"
        elif each.name in _NAMES_A_TYPE and not _is_type(each, form):
            yield f"has {each.name}={each.i}, which is no element type"


def _is_type(attribute: onnx.AttributeProto, form: _Form) -> bool:
    """Where the attribute is optional, 0 stands for none."""
    return attribute.i in _ELEMENT_TYPES and bool(attribute.i or attribute.name not in form.required)
