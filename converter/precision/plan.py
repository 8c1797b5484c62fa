"""The plan and its constraints: what was decided about a model and what was learnt of it, keyed by tensor name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from ..graph.nodes import stands_for
from ..ops import HEAVY
from ..options import Options
from ..transforms.driver import Instance


class Range(NamedTuple):
    """What the samples showed of a tensor in fp32."""

    low: float
    high: float
    shape: tuple[int, ...]
    is_grown: bool = False
    """Whether it grows with the inputs' sizes, and its ends are those to expect at the sizes that people use."""

    def times(self, factor: float) -> "Range":
        return self._replace(low=self.low * factor, high=self.high * factor)

    @property
    def peak(self) -> float:
        """The largest finite magnitude of the two ends. An infinity is as good in 16 bits as in 32."""
        return max((abs(end) for end in (self.low, self.high) if abs(end) < float("inf")), default=0.0)


Ranges = Mapping[str, Range]


class Refusal(NamedTuple):
    """Why a node stays fp32."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Decision:
    """One node's precision, and why."""

    op: str
    nodes: tuple[str, ...]
    """The nodes of the original that this one stands for: several, if they were folded."""
    precision: str
    """`fp16`, `bf16`, `fp32`, or `unchanged` for a node with no float32 data."""
    rule: str
    reason: str
    low_inputs: tuple[int, ...] = ()
    low_outputs: tuple[int, ...] = ()

    @property
    def is_low(self) -> bool:
        return self.precision in ("fp16", "bf16")


@dataclass(frozen=True)
class Plan:
    """The precision of each node that simplifying and folding leave."""

    options: Options
    decisions: Mapping[str, Decision]
    """By the name of the node's first output."""
    low_io: tuple[str, ...] = ()
    """The inputs and outputs that become 16-bit."""
    mask_limits: Mapping[str, float] = field(default_factory=dict)
    """Attention masks, each with the magnitude that its fill is cut to on its way into 16 bits."""
    scales: Mapping[str, int] = field(default_factory=dict)
    """Rescaled tensors: each is stored divided by two to this power."""
    is_too_small: bool = False
    """Whether it has 16-bit regions, and each is taken to gain less than its Casts take."""

    @property
    def heavy(self) -> list[Decision]:
        """Those of the heavy ops that have float32 data."""
        return [each for each in self.decisions.values() if each.op in HEAVY and each.precision != "unchanged"]

    @property
    def low_heavy_ops(self) -> int:
        return sum(each.is_low for each in self.heavy)


REPAIRED = Refusal("repair", "in 16 bits the model missed its tolerance")
NEAR_MISS = Refusal("repair", "in 16 bits the model came so near its tolerance that other inputs may miss it")
TOO_FAINT = Refusal("shares", "its values are shares of a sum, and shrink too far with the sizes")
READS_FAINT = Refusal("shares", "it reads shares of a sum, which shrink too far with the sizes")
UNJUDGED = Refusal("unjudged", "no sample judged it")
PAST_BOUND = Refusal("bound", "the weights allow an overflow here, and no sample was run")


@dataclass(frozen=True)
class Constraints:
    """What the graph alone does not tell. They refer to the original graph, so no new fold can outdate them."""

    ranges: Ranges = field(default_factory=dict)
    """Before rescaling."""
    scales: Mapping[str, int] = field(default_factory=dict)
    held: Mapping[str, Refusal] = field(default_factory=dict)
    """The original nodes that stay fp32, by output. A folded node does if any of its origins does."""
    roundable: frozenset[str] = frozenset()
    """Tensors that were seen to lose nothing by rounding, where their ranges are no longer known."""
    left_out: frozenset[Instance] = frozenset()
    """The fusions with which the model did not pass its check."""
    input_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Those that the user stated, for the overflow proof."""

    def holding(self, nodes: Iterable[ir.Node], why: Refusal) -> "Constraints":
        """With these nodes in fp32 too. One that is held already keeps its reason."""
        return replace(self, held={origin.output: why for origin in stands_for(*nodes)} | dict(self.held))
