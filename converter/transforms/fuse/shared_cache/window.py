"""Whether an attention's masks let each token see just those before it, and how many of them."""

from collections.abc import Sequence

import numpy as np

from ....graph.nodes import MASKING
from ...driver import NearMiss
from ..attention.match import Attention
from .steps import LONGEST, OutOfReach, Step, Steps

_NOT_CAUSAL = "its mask is more than causal, with or without a sliding window"


def window_of(attention: Attention, steps: Steps) -> tuple[int | None, int]:
    """The tokens that each one sees, itself included, if that is bounded; and up to what length that holds."""
    for mask in attention.core.masks:
        steps.require_linear(mask.value)
    longest, new = LONGEST, steps.fitted(Step(1, 0, 1)).new
    while True:
        try:
            farthest = _seen(attention, steps, steps.fitted(Step(1, max(longest - new, 0), new)))
            break
        except OutOfReach:  # A stored table ends before that.
            if longest <= 32:
                raise
            longest //= 2
    count = int(farthest[0, -1].sum())
    window = count if count < longest else None
    edge = min(count, longest - 8)
    trials = (
        Step(2, 0, 5, 2),
        Step(2, 3, 1),
        Step(1, 2, 4),
        Step(1, max(edge - 2, 0), 5),
        Step(1, (edge + longest) // 3, 3),
    )
    _require_band(attention, steps, [steps.fitted(each) for each in trials], window)
    if not _is_band(farthest, Step(1, longest - new, new), window):
        raise NearMiss(_NOT_CAUSAL)
    return window, longest


def _require_band(attention: Attention, steps: Steps, trials: Sequence[Step], window: int | None) -> None:
    if not all(_is_band(_seen(attention, steps, step), step, window) for step in trials):
        raise NearMiss(_NOT_CAUSAL)


def _is_band(seen: np.ndarray, step: Step, window: int | None) -> bool:
    distance = step.positions[:, None] - np.arange(step.past + step.new)
    return bool((seen == ((distance >= 0) & (distance < (window or np.inf))))[:, : step.new - step.padding].all())


def _seen(attention: Attention, steps: Steps, step: Step) -> np.ndarray:
    """By batch and head, row and key."""
    added = np.zeros((1, step.new, step.past + step.new), np.float32)
    for mask in attention.core.masks:
        contents = steps.run(mask.value, step)[mask.value]
        term = steps.by_factor(contents, mask.axes, (attention.rows, attention.core.keys), step)
        with np.errstate(over="ignore"):
            added = (
                added + term.astype(np.float32) * mask.scale
                if mask.keeps is None
                else np.where(term == mask.keeps, added, -np.inf)
            )
    if not ((added == 0) | (added <= MASKING)).all():
        raise NearMiss("a bias is added to its scores")
    return added == 0
