"""What a model whose past and present may be one buffer cannot take. It is stored in the model's metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from .marks import PREFIX
from .nodes import rank

_KEY = f"{PREFIX}shared_cache"


class SharedCache(NamedTuple):
    """Its attention reads no more of the mask than how many tokens each row has."""

    mask: str
    tokens: str
    """An input of [batch, new tokens, ...]."""
    past: str
    """One of the caches."""
    positions: tuple[str, ...]
    """The inputs that it does not read, but takes to count from 0."""
    longest: int
    longest_below_sm80: int

    @property
    def refuses(self) -> str:
        positions = [f"{name!r} that do not count from 0" for name in self.positions]
        kinds = ("left padding", "any padding after the first step", "several new tokens on a past in a batch")
        fewer = f" ({self.longest_below_sm80} below sm80)" * (self.longest_below_sm80 < self.longest)
        return f"{', '.join((*kinds, *positions))}, or more than {self.longest} tokens{fewer}"

    def refusal(self, feed: Mapping[str, Any]) -> str | None:
        """What is wrong with a call. The mask and the positions must be arrays."""
        mask, new = np.asarray(feed[self.mask]), feed[self.tokens].shape[1]
        (batch, total), real = mask.shape, mask != 0
        if total > self.longest:
            return f"it has {total} tokens, and takes at most {self.longest}"
        if total != (past := feed[self.past].shape[2]) + new or not new:
            return f"{self.mask!r} covers {total} tokens, but there are {past} cached and {new} new ones"
        if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
            return f"{self.mask!r} has padding before a token"
        if total > new and not real.all():
            return f"{self.mask!r} has padding, and this is not the first step"
        if total > new > 1 and batch > 1:
            return f"it has {new} new tokens on a past, in a batch of {batch}"
        for name in self.positions:
            if ((np.asarray(feed[name]) != np.arange(total - new, total)) & real[:, -new:]).any():
                return f"{name!r} does not count the tokens from 0"
        return None

    def mark(self, model: ir.Model) -> None:
        model.metadata_props[_KEY] = json.dumps(self._asdict() | {"refuses": self.refuses}, separators=(",", ":"))


def marked_shared_cache(model: ir.Model) -> SharedCache | None:
    if _KEY not in model.metadata_props:
        return None
    ranks = {value.name: rank(value) or 0 for value in model.graph.inputs}
    try:
        found = json.loads(model.metadata_props[_KEY])
        lengths = (int(found[name]) for name in ("longest", "longest_below_sm80"))
        form = SharedCache(found["mask"], found["tokens"], found["past"], (*found["positions"],), *lengths)
        if (
            (ranks[form.mask], ranks[form.past]) == (2, 4)
            and ranks[form.tokens] > 1
            and all(map(ranks.__getitem__, form.positions))
        ):
            return form
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        pass
    raise InputError("what the model's metadata says of its shared cache does not fit it; convert its original again")
