"""Why a tensor is rescaled, or why one that leaves the type's range could not be."""

from functools import cached_property

import ml_dtypes
import onnx_ir as ir

from ..analysis.flow import Owners
from ..graph.nodes import FLOAT, is_tensor, key, operands, walk
from ..pipeline.job import Job
from ..precision.rescale import region_of


class Rescaling:
    def __init__(self, job: Job) -> None:
        self._job, self._plan, self._ranges = job, job.plan, job.constraints.ranges
        self._limit = float(ml_dtypes.finfo(job.options.low.numpy()).max)
        self._nodes = {key(node): node for node in walk(job.prepared.graph)}
        self._obstacles: dict[ir.Value, str] = {}

    def explanation(self, output: str) -> str:
        """Empty for a node that rescaling does not concern."""
        node, plan = self._nodes[output], self._plan
        is_held = plan.decisions[output].rule == "range"
        values = [each for each in (*node.outputs, *(operands(node) if is_held else ())) if is_tensor(each, FLOAT)]
        # The range rule leaves a factor of two to spare.
        limit = self._limit / 2 if is_held else self._limit
        if large := next((each for each in values if self._stored_peak(each) > limit), None):
            subject = "its result" if large in node.outputs else f"its input {large.name}"
            return f"not rescaled: {subject} reaches {self._stored_peak(large):.3g}, but {self._obstacle(large)}"
        if not (scale := plan.scales.get(output, 0)):
            return "not rescaled: only what is too large is, and here a tensor is too small" if is_held else ""
        peak = self._ranges[output].peak if output in self._ranges else 0
        how = f"rescaled: stored {'divided' if scale > 0 else 'multiplied'} by 2^{abs(scale)}"
        if scale > 0 and peak > self._limit / 4:
            side = "past" if peak > self._limit else "near"
            return f"{how}, since it reaches {peak:.3g}, {side} {plan.options.dtype}'s {self._limit:g}"
        return f"{how}, in step with a tensor that would overflow"

    def _stored_peak(self, value: ir.Value) -> float:
        if (name := str(value.name)) not in self._ranges or name in self._plan.mask_limits:
            return 0
        return self._ranges[name].peak / 2 ** self._plan.scales.get(name, 0)

    def _obstacle(self, value: ir.Value) -> str:
        if self._plan.options.lists_only:
            return "--lists-only rescales nothing"
        if value not in self._obstacles:
            region, obstacle = region_of(value, 1, self._owners)
            if not obstacle and any(each.name in self._plan.mask_limits for each in region):
                obstacle = "it is summed with an attention mask"
            self._obstacles |= dict.fromkeys(region, obstacle or "the weights would not fit once they held the factor")
        return self._obstacles[value]

    @cached_property
    def _owners(self) -> Owners:
        return Owners(self._job.prepared)
