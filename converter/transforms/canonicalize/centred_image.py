"""An image's or a signal's mean, taken out before the convolution whose instance norm would take it out afterwards.

On a pale image, or in a temperature in kelvins, the mean dwarfs the contrast. The norm would magnify the rounding of
the one to the size of the other. Padding with zeros brings a contrast of its own, so only a convolution with none
needs this.
"""

import onnx_ir as ir

from ...analysis.flow import downstream, is_plain
from ...analysis.shapes import Shapes
from ...graph.nodes import FLOAT, attribute, is_tensor, op, operands, rank, sole_reader
from ...graph.notes import PINNED
from ..driver import Rewrite
from .base import Canonicalization
from .layer import is_padded, pads_with_constant

# An input with more channels holds learned features, which vary as much as they are large.
_MOST_COLOURS, MOST_SENSORS = 4, 32


def is_instance_norm(node: ir.Node, shapes: Shapes) -> bool:
    """Whether it normalises each channel by itself, whatever its op."""
    if op(node) not in ("GroupNormalization", "LayerNormalization") or len(dims := shapes[node.inputs[0]] or ()) < 3:
        return op(node) == "InstanceNormalization"
    if op(node) == "GroupNormalization":
        return attribute(node, "num_groups") == dims[1]
    return attribute(node, "axis", -1) % len(dims) == 2


class CentredImage(Canonicalization):
    kind, roots, phase = "centred image", ("Conv",), 6

    def prepare(self) -> None:
        def keeps_flat(node: ir.Node) -> bool:
            return is_plain(node) and not pads_with_constant(node)

        inputs = [each for each in self.editor.model.graph.inputs if (rank(each) or 0) > 1]
        self._images = {*inputs, *(node.outputs[0] for node in downstream(inputs, keeps_flat))}

    def rewrite(self, layer: ir.Node) -> Rewrite | None:
        (image, kernel, *_), count = operands(layer), rank(layer.inputs[1]) or 0
        if image not in self._images or count < 3 or not is_tensor(image, FLOAT):
            return None
        if is_padded(layer) or PINNED.of(layer):
            return None
        features = self._normalised(layer.outputs[0])
        channels = (self.shapes[image] or (0, 0))[1]
        is_raw = channels in range(1, (MOST_SENSORS if count == 3 else _MOST_COLOURS) + 1)
        if not (features and is_raw) or any(each.name in self.scaled for each in features):
            return None
        add = self.builder.add
        centred = add("Sub", image, add("ReduceMean", image, axes=list(range(2, count))), shape=image.shape)
        bare = self.builder.copy(layer, centred, kernel)
        return Rewrite({features[0]: bare}, shifted=[bare, *features[1:]])

    def _normalised(self, value: ir.Value) -> list[ir.Value]:
        """The value and any reshaped form of it, if nothing but an instance norm reads them."""
        found, dims = [value], self.shapes[value]
        while dims and (node := sole_reader(found[-1])) is not None and node.inputs[0] is found[-1]:
            own = self.shapes[node.outputs[0]] or ()
            if own[:2] != dims[:2] or len(node.outputs) > 1:
                break
            if is_instance_norm(node, self.shapes):
                return found
            if op(node) != "Reshape":
                break
            found.append(node.outputs[0])
        return []
