"""Showing that padding changes none of a model's results, before any request is padded."""

import onnx_ir as ir

from ..analysis.padding import PaddingProof
from ..analysis.padding.entries import Contract
from ..analysis.roles import roles_of
from ..analysis.shapes import Shapes, Symbolic
from ..errors import InputError
from ..graph.builder import NearMiss
from ..transforms.normalise import normalised_copy
from ..transforms.pack import drop_alignment
from .buckets import Buckets


def prove(buckets: Buckets, model: ir.Model) -> None:
    """Find the masks and where to cut the outputs, or raise an InputError with the reason."""
    model = normalised_copy(model)
    roles, inputs = roles_of(model), {value.name: value for value in model.graph.inputs}
    drop_alignment(model)
    shapes = Shapes(model, trusts_names=True)
    lengths = {value for value, role in roles.items() if role.kind == "lengths"}
    for name, places in buckets.places.items():
        masks = {
            value: role.padding
            for value, role in roles.items()
            if role.kind == "mask" and (value.name, len(value.shape or ()) - 1) in places
        }
        counted = frozenset(value for value in lengths if (value.name, 0) not in places)
        tensor, axis = places[0]
        length = (shapes[inputs[tensor]] or ())[axis]
        try:
            if not isinstance(length, Symbolic) or length.unknown is None:
                raise NearMiss("the model takes only one size of it")
            if tied := [each for each in roles if length in _other_axes(each, places, shapes)]:
                raise NearMiss(f"input {tied[0].name!r} must be as long, under another name")
            proof = PaddingProof(shapes, length, Contract(masks, counted))
            buckets.cuts[name] = [(str(each.name), cut) for each in model.graph.outputs for cut in proof.cuts(each)]
        except NearMiss as miss:
            raise InputError(f"buckets: {name!r} cannot be padded, since {miss}: leave it out of buckets") from miss
        buckets.masks |= {str(value.name): padding for value, padding in masks.items()}
        buckets.unmasked |= {str(value.name): proof.entries.unmasked for value in masks if proof.entries.unmasked}
        buckets.lowest[name] = {str(each.name): int(each in counted) for each in (*counted, *proof.entries.indices)}


def _other_axes(value: ir.Value, places: list[tuple[str, int]], shapes: Shapes) -> list[object]:
    return [dim for axis, dim in enumerate(shapes[value] or ()) if (value.name, axis) not in places]
