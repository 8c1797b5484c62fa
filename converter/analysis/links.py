"""Which inputs of one model are another's results: an encoder's states, or the caches of a decoder's first step."""

import onnx_ir as ir

from ..graph.nodes import FLOAT, is_tensor, rank
from .caches import caches_of
from .decoder import decoder_of, tokens_of
from .roles import roles_of


class Ends:
    """What a normalised model gives and takes."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.caches, roles = model, caches_of(model), roles_of(model)
        decoder = decoder_of(model, roles)
        tokens, own = (decoder.tokens, decoder.mask) if decoder else ((tokens_of(roles),), None)
        self.masks = [value for value, role in roles.items() if role.kind == "mask" and value is not own]
        floats = (value for value, role in roles.items() if role.kind == "other" and is_tensor(value, FLOAT))
        self.states = [value for value in floats if rank(value) == 3 and value not in tokens and tokens[0] is not None]

    def taken_from(self, other: "Ends") -> dict[ir.Value, ir.Value]:
        """Each input that `other` has a result or an input for."""
        pasts, presents = self.caches.pasts, other.caches.presents
        if None in pasts.values() and not other.caches.pasts and len(presents) == len(pasts):
            links = dict(zip(pasts, presents, strict=True))
        elif len(self.states) == 1 and not other.caches.values and not other.states and other.model.graph.outputs:
            links = {self.states[0]: other.model.graph.outputs[0]}
        else:
            return {}
        if not all(_fits(*pair) for pair in links.items()):
            return {}
        masks = self.masks if len(self.masks) == 1 else [each for each in self.masks if "encoder" in str(each.name)]
        by_name = {value.name: value for value in other.masks}
        for mask in masks if other.masks else ():
            links[mask] = by_name.get(mask.name, other.masks[0])
        return links

    def twins(self, other: "Ends") -> dict[ir.Value, ir.Value]:
        """Those that must have the type of a result of `other`: also any input that has the name of one."""
        outputs = {value.name: value for value in other.model.graph.outputs}
        named = {value: outputs[value.name] for value in self.model.graph.inputs if value.name in outputs}
        return {
            ours: theirs
            for ours, theirs in (named | self.taken_from(other)).items()
            if is_tensor(ours, FLOAT) and is_tensor(theirs, FLOAT)
        }


def _fits(wanted: ir.Value, given: ir.Value) -> bool:
    if (
        not is_tensor(given, FLOAT)
        or wanted.shape is None
        or given.shape is None
        or len(wanted.shape) != len(given.shape)
    ):
        return False
    return all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(wanted.shape, given.shape, strict=True)
    )
