"""A decoder's inputs by what they are for, and those of them that follow from the tokens so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.metadata import marked_shared_cache
from ..graph.nodes import attribute, op, rank, readers, size, walk
from .flow import Owners
from .roles import Role

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Decoder:
    tokens: tuple[ir.Value, ...]
    """The inputs of [batch, new tokens, ...]. The first holds the tokens themselves."""
    mask: ir.Value | None
    """Over the past and the new tokens. An encoder's mask is not this one."""
    padding: int
    positions: tuple[ir.Value, ...]
    flags: Mapping[ir.Value, bool]
    """Each input that picks a branch, and its value where there is a past."""
    caches: Mapping[ir.Value, Role]
    context: tuple[ir.Value, ...]
    """What an encoder gives: it is the same at every step."""
    longest: int | None
    """The rows of a table that the positions index."""

    @property
    def growing(self) -> list[ir.Value]:
        return [value for value, role in self.caches.items() if role.grows]

    def empty(self, batch: int) -> Arrays:
        """The caches of a first step. An encoder's that the model does not make itself is left out."""

        def shape(value: ir.Value) -> list[int]:
            sizes = [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape or ()]
            dynamic = [axis for axis, each in enumerate(sizes[:-2] or sizes[:1]) if each is None][:1]
            return [batch if axis in dynamic else each or 0 for axis, each in enumerate(sizes)]

        return {
            str(value.name): _typed(np.zeros(shape(value)), value)
            for value, role in self.caches.items()
            if role.present
        }

    def fed_back(self, results: Mapping[str, Any], *, is_first: bool) -> Arrays:
        """A merged decoder returns the encoder's keys in its first step only."""
        caches = ((value, role) for value, role in self.caches.items() if role.present and (role.grows or is_first))
        return {str(value.name): results[role.present] for value, role in caches}

    def derived(self, real: np.ndarray, new: int) -> Arrays:
        """The mask, the positions and the flags. `real` says which of the past and the new tokens are no padding."""
        past = real.shape[1] - new
        found: dict[ir.Value, Any] = {
            value: np.full(value.shape.numpy() if value.shape else (), on_past == bool(past))
            for value, on_past in self.flags.items()
        }
        if self.mask is not None:
            found[self.mask] = real != self.padding
        counted = np.maximum(real.cumsum(1)[:, past:] - 1, 0)
        for value in self.positions:
            outer = [dim if isinstance(dim, int) else 1 for dim in list(value.shape or ())[:-2]]
            is_one_row = list(value.shape or ())[-2:-1] == [1] and (counted == counted[0]).all()
            rows = np.tile(counted[:1] if is_one_row else counted, (*outer, 1, 1))
            found[value] = np.arange(past, past + new) if rank(value) == 1 else rows
        return {str(value.name): _typed(each, value) for value, each in found.items()}

    def real(self, feed: Mapping[str, Any], length: int) -> np.ndarray:
        """By the feed's own mask, if it has one."""
        if self.mask is not None and self.mask.name in feed:
            return np.asarray(feed[str(self.mask.name)]) != self.padding
        return np.ones((feed[str(self.tokens[0].name)].shape[0], length), bool)


def decoder_of(model: ir.Model, roles: Mapping[ir.Value, Role]) -> Decoder | None:
    """None unless the model has a cache that grows, and tokens."""
    caches = {value: role for value, role in roles.items() if role.kind == "cache"}
    if not any(role.grows for role in caches.values()) or (first := tokens_of(roles)) is None:
        return None
    floats = (
        value for value, role in roles.items() if role.kind == "other" and rank(value) == 3 and value is not first
    )
    keys = [value for value, role in caches.items() if not role.grows]
    states = [value for value in floats if keys or _is_named_encoder(value)]
    foreign = {_axis_name(value, -2) for value in (*keys, *states)} - {None}
    others = (
        value
        for value, role in roles.items()
        if role.kind in ("ids", "number", "other") and value not in (first, *states)
    )
    axis = _axis_name(first, 1)
    tokens = (first, *(value for value in others if axis and _axis_name(value, 1) == axis))
    masks = [value for value, role in roles.items() if role.kind == "mask" and rank(value) == 2]
    if (form := marked_shared_cache(model)) is not None:  # Its graph no longer shows what these are for.
        masks = [value for value in roles if value.name == form.mask]
    theirs = [each for each in masks if _axis_name(each, 1) in foreign or _is_named_encoder(each)]
    own = next((each for each in masks if each not in theirs), None)
    positions = tuple(
        value for value, role in roles.items() if role.kind == "positions" or (form and value.name in form.positions)
    )
    longest = min((roles[value].rows for value in positions if roles[value].rows), default=None)
    tokens = tuple(value for value in tokens if value is not own and value not in positions)
    padding = roles[own].padding if own else 0
    return Decoder(tokens, own, padding, positions, _flags(model, caches), caches, (*keys, *states, *theirs), longest)


def tokens_of(roles: Mapping[ir.Value, Role]) -> ir.Value | None:
    """Ids, or else embeddings."""
    found = (value for kind in ("ids", "other") for value, role in roles.items() if role.kind == kind)
    return next((value for value in found if (rank(value) or 0) > 1 and not _is_named_encoder(value)), None)


def _is_named_encoder(value: ir.Value) -> bool:
    return "encoder" in str(value.name).lower()


def _axis_name(value: ir.Value, axis: int) -> str | None:
    dim = value.shape[axis] if value.shape is not None and len(value.shape) > 1 else None
    return dim.value if isinstance(dim, ir.SymbolicDim) else None


def _flags(model: ir.Model, caches: Mapping[ir.Value, Role]) -> dict[ir.Value, bool]:
    owners, flags = Owners(model), {}
    users = {
        node for value, role in caches.items() if role.grows for each in owners.copies(value) for node in readers(each)
    }
    for value in (each for each in model.graph.inputs if each.dtype == ir.DataType.BOOL and size(each) == 1):
        for node in (node for each in owners.copies(value) for node in readers(each) if op(node) == "If"):
            sides = [not users.isdisjoint(walk(attribute(node, name))) for name in ("then_branch", "else_branch")]
            if sides[0] != sides[1]:
                flags[value] = sides[0]
    return flags


def _typed(contents: Any, value: ir.Value) -> np.ndarray:
    assert value.dtype is not None
    return np.array(contents, value.dtype.numpy(), order="C")
