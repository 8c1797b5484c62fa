"""Which of a model's inputs and outputs become 16-bit."""

from collections.abc import Container, Iterable
from fnmatch import fnmatchcase

import onnx_ir as ir

from ..analysis.caches import Caches
from ..analysis.flow import Owners, downstream
from ..errors import InputError
from ..graph.nodes import FLOAT, is_tensor, op, readers, walk
from ..options import Options


def low_interface(model: ir.Model, options: Options, caches: Caches, guarded: Container[ir.Node]) -> set[ir.Value]:
    """`guarded` are the nodes that a safety rule protects. What the user names is 16-bit in spite of them."""
    floats = float_interface(model)
    values = {value for pattern in options.low_io for value in named(pattern, floats) or refuse(pattern, floats)}
    if options.cache != "keep":
        values.update(caches.values)
    if options.io_dtype == "low":
        losses = [node.outputs[0] for node in walk(model.graph) if op(node) in options.lists.loss_outputs]
        kept = {*losses, *(value for node in downstream(losses, lambda _: True) for value in node.outputs)}
        owners = Owners(model)
        for value in model.graph.inputs:
            if any(node in guarded for each in owners.copies(value) for node in readers(each)):
                kept.add(value)
        values |= set(floats) - kept
    return values.intersection(floats)


def float_interface(model: ir.Model) -> list[ir.Value]:
    values = (*model.graph.inputs, *model.graph.outputs)
    return [value for value in values if is_tensor(value, FLOAT) and not value.is_initializer()]


def named(pattern: str, values: list[ir.Value]) -> list[ir.Value]:
    exact = [value for value in values if value.name == pattern]
    return exact or [value for value in values if fnmatchcase(str(value.name), pattern)]


def refuse(pattern: str, values: Iterable[ir.Value]) -> list[ir.Value]:
    names = list(dict.fromkeys(str(value.name) for value in values))
    known = ", ".join(names[:6] + ["..."] * (len(names) > 6)) or "none"
    raise InputError(f"--low-io: no float32 input or output matches {pattern!r}; there are {known}")
