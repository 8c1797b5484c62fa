"""What the host must know to feed a packed model, and to read its results."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

# The inputs that say where the tokens are. The first three are [rows, width], with an entry for each place.
INDICES = {
    "texts": ir.DataType.INT32,  # The token's row in the batch, or -1 in a place that no text needs.
    "tokens": ir.DataType.INT64,  # Its index in the flattened batch.
    "positions": ir.DataType.INT64,  # Its index in its own row.
    "slots": ir.DataType.INT64,  # [batch, length]: each token's flat place. For padding, the one past the last.
    "offsets": ir.DataType.INT32,  # Each row's width, then where each row begins and ends, twice.
}


class PerToken(NamedTuple):
    """An output that comes packed, as [places, ...]."""

    source: str
    """The output of the layers that has it."""
    dims: tuple[int | str, ...]
    """Its usual shape, with `batch` and `length` by name, and -1 for their product."""
    fill: float | None
    """What the original gives for padding, if that is one number."""


class Packed(NamedTuple):
    layers: ir.Model
    head: ir.Model | None
    """It makes the outputs that are not per token, as by pooling."""
    carried: Mapping[str, str]
    """By input of the head: the output of the layers that it takes."""
    mask: str
    padding: int
    """The value that marks padding in the mask."""
    indices: Mapping[str, str]
    """By input: which of INDICES it is."""
    inputs: Mapping[str, str]
    """By input: the original input whose tokens it takes, as [rows, width, ...]."""
    outputs: Mapping[str, PerToken]
    picked: tuple[str, ...]
    """Further outputs of the head. One is NaN if the model has taken a padded token."""
    longest: int | None
    """The length of a table of positions."""

    def is_exact(self, output: str) -> bool:
        """Whether it is the original's for padded tokens too."""
        return output not in self.outputs or self.outputs[output].fill is not None
