"""What a conversion learns that the graph alone does not tell. It speaks of the original, so no fold can outdate it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..transforms.driver import Instance
from .plan import Ranges, Refusal

REPAIRED = Refusal("repair", "in 16 bits the model missed its tolerance")


@dataclass(frozen=True)
class Constraints:
    ranges: Ranges = field(default_factory=dict)
    """Before rescaling."""
    scales: Mapping[str, int] = field(default_factory=dict)
    held: Mapping[str, Refusal] = field(default_factory=dict)
    """The original nodes that stay fp32, by output. A folded node does if any of its origins does."""
    roundable: frozenset[str] = frozenset()
    """Tensors that were seen to lose nothing by rounding, where their ranges are no longer known."""
    left_out: frozenset[Instance] = frozenset()
    """The fusions with which the model did not pass its check."""
