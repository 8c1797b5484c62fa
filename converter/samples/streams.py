"""A sample late in a stream, for a model whose caller feeds its states back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..analysis.states import is_step_data, states_of
from ..runtime.cpu import Feed, Runner
from ..runtime.distance import CHAOS, NUDGE, agree, all_finite
from ..runtime.execute import LeadIn
from ..runtime.memory import PIECE_BYTES
from ..runtime.traits import weight_bytes
from .generate import Generator
from .sizes import SIZES

_MOST_STEPS, _LEAST_STEPS, _FRAMES = 1000, 10, 50
_ELEMENTS = 1 << 24  # Of the inputs of all steps.


def long_stream(
    model: ir.Model, generator: Generator, runner: Runner, first: Feed, results: Feed, given: Sequence[Feed]
) -> tuple[Feed, LeadIn] | None:
    """The feed of the last step, and the steps before it. None if the model has no state, or it does not last.

    `results` are the model's for `first`. The frames are the `given` samples, if there are any.
    """
    shapes = _shapes(results) | _shapes(first)
    feedback = {str(a.name): str(b.name) for a, b in states_of(model, generator.roles, shapes).items()}
    if not feedback or weight_bytes(model) > PIECE_BYTES:
        return None
    elements = max(sum(each.size for each in first.values() if isinstance(each, np.ndarray)), 1)
    steps = max(min(_MOST_STEPS, generator.most_steps, _ELEMENTS // elements), _LEAST_STEPS)
    frames = [each for each in given if _shapes(each) == _shapes(first)][:steps]
    if not frames:
        start = first | {name: np.zeros_like(first[name]) for name in feedback}
        frames = [start | each for each in _new_data(generator, first, feedback, min(steps, _FRAMES))]
    while steps >= _LEAST_STEPS:
        lead_in = LeadIn(feedback, frames, steps)
        if (states := _stable_states(model, runner, lead_in)) is not None:
            return frames[steps % len(frames)] | states, lead_in
        steps //= 10
    return None


def _shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in feed.items() if isinstance(each, np.ndarray)}


def _new_data(generator: Generator, first: Feed, states: dict[str, str], count: int) -> list[Feed]:
    roles = generator.roles.items()
    data = {value: role for value, role in roles if is_step_data(value, role) and value.name not in states}
    shapes = {str(value.name): first[str(value.name)].shape for value in data}
    return replace(generator, roles=data, shapes=shapes).samples(SIZES[0][0], count=count)


def _stable_states(model: ir.Model, runner: Runner, lead_in: LeadIn) -> Feed | None:
    """None if they explode or are chaotic: no precision holds those, so the model is not run for that long."""
    nudged = [
        {name: each * NUDGE if _is_float_data(each) else each for name, each in frame.items()}
        for frame in lead_in.frames
    ]
    last = lead_in.steps - 1
    lead_ins = [LeadIn(lead_in.feedback, frames, last) for frames in (lead_in.frames, nudged)]
    run, other = runner.attempt(model, [each.frames[last % len(each.frames)] for each in lead_ins], lead_ins)
    if not isinstance(run, dict) or not isinstance(other, dict):
        return None
    states = {name: run[output] for name, output in lead_in.feedback.items()}
    is_calm = all(agree(run[output], other[output], CHAOS) for output in lead_in.feedback.values())
    is_bounded = all_finite(states.values()) and all(np.abs(each).max(initial=0) < 1e8 for each in states.values())
    return states if is_calm and is_bounded else None


def _is_float_data(contents: object) -> bool:
    return isinstance(contents, np.ndarray) and contents.dtype.kind == "f" and contents.size > 1
