"""GroupNorm with its SiLU, and then with the sum before it, as one op on an image whose channels are last."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from ...analysis.flow import downstream, is_plain, upstream
from ...analysis.shapes import Dim, Dims, product
from ...graph.nodes import (
    TO_FIRST,
    array,
    attribute,
    attributes,
    op,
    operand,
    operand_orders,
    operands,
    other_operand,
    walk,
    weight,
)
from ...ops import HEAVY, NORMS, RESHAPES
from ...ops.activations import QUICK_GELU
from ...ops.norms import GROUP_NORM, SKIP_GROUP_NORM
from ..canonicalize.layer import per_channel
from ..driver import NearMiss, Rewrite
from .activation import swish
from .base import Fusion, FusionBuilder, Phase, source, uncast
from .biases import Biased, biased, total_bias
from .layout import to_last

WIDEST_GROUP = 512  # The kernel gives each group to one block of threads, and two channels to each thread.
# It deals an image's pixels out evenly among up to 1023 blocks, so one block gets all of a prime number.
_MOST_BLOCKS, _MOST_PIXELS_A_BLOCK, _ENOUGH_BLOCKS = 1023, 4096, 16
_MOST_SPREADS = 128  # The kernel takes the squared mean from the mean square. With this mean, 2% of the rest is noise.


class GroupNorm(Fusion):
    """GroupNormalization, or a norm over all that a Reshape has put behind the batch and the groups."""

    kind, roots = "GroupNorm", ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
    phase = Phase.ATTENTION

    def prepare(self) -> None:
        norms = (node for node in walk(self.editor.model.graph) if op(node) in NORMS)
        self._normalised = downstream(node.outputs[0] for node in norms)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not self.builder.has(GROUP_NORM) or (found := self._core(node)) is None:
            return None
        x, groups, covers = found
        dims = self.builder.dims(covers[-1].outputs[0])
        channels = dims[1]
        if not isinstance(channels, int) or groups < 1 or channels % groups:
            return None
        gamma, beta = (self._parameter(node, index, groups, channels) for index in (1, 2))
        while (reader := self.builder.readers.only(result := covers[-1].outputs[0])) and op(reader) in ("Add", "Mul"):
            constant = other_operand(reader, result)
            numbers = per_channel(uncast(constant) or constant, channels, len(dims) - 2, result)
            if numbers is None or reader.outputs[0].dtype != result.dtype:
                break
            gamma, beta = (gamma, beta + numbers) if op(reader) == "Add" else (gamma * numbers, beta * numbers)
            covers.append(reader)
        silu = self._silu(covers[-1].outputs[0])
        covers += silu
        builder, width = self.builder.at(covers[-1]), channels // groups
        builder.require_type(covers)
        if width % 2 or width > WIDEST_GROUP:
            raise NearMiss(f"its groups have {width} channels, and the kernel takes an even number to {WIDEST_GROUP}")
        if not _is_spread(*_as_image(x, builder)[2:]):
            raise NearMiss("its length may have no divisor by which the kernel can spread it over the GPU")
        if x.producer() not in self._normalised and _may_be_flat(x, channels, groups):
            raise NearMiss("a flat image makes a group's channels alike, and the kernel then loses their variance")
        data = to_last(builder.reshape(x, _as_image(x, builder)), builder)
        parameters = (self.editor.constant(each.astype(np.float32), f"{x.name}_norm") for each in (gamma, beta))
        settings = {"groups": groups, "epsilon": attribute(node, "epsilon", 1e-5), "activation": int(bool(silu))}
        result = builder.fused(GROUP_NORM, [data, *parameters], builder.dims(data), covers, **settings)
        result = builder.reshape(builder.add("Transpose", result, perm=TO_FIRST), builder.dims(x))
        return Rewrite({covers[-1].outputs[0]: result}, GROUP_NORM, covers)

    def _core(self, node: ir.Node) -> tuple[ir.Value, int, list[ir.Node]] | None:
        """The input, the number of groups, and the nodes up to where the result has its channels again."""
        x, dims = operands(node)[0], self.shapes[node.inputs[0]]
        if dims is None or len(dims) < 3:
            return None
        if op(node) == "GroupNormalization":
            return x, attribute(node, "num_groups"), [node]
        if op(node) == "LayerNormalization" and (attribute(node, "axis", -1) % len(dims) != 2 or node.outputs[1:]):
            return None
        split, back = source(x, node, "Reshape"), self.builder.readers.only(node.outputs[0])
        if split is None or back is None or op(back) != "Reshape" or not isinstance(dims[1], int):
            return None
        x, result = operands(split)[0], self.shapes[back.outputs[0]]
        is_grouped = result and len(result) > 2 and result[0] == dims[0] and result[1] != dims[1]
        if not (result and is_grouped and self.shapes[x] == result):
            return None
        if op(node) == "LayerNormalization" and any(np.ptp(_constant(each)) for each in operands(node)[1:]):
            return None
        return x, dims[1], [split, node, back]

    def _parameter(self, node: ir.Node, index: int, groups: int, channels: int) -> np.ndarray:
        if (value := operand(node, index)) is None:
            return np.zeros(channels)
        numbers = _constant(value).ravel()[: 1 if op(node) == "LayerNormalization" else None]
        if np.isnan(numbers).any() or numbers.size not in (1, groups, channels):
            raise NearMiss("its scale and bias are not constants")
        return np.repeat(numbers, channels // numbers.size)

    def _silu(self, value: ir.Value) -> list[ir.Node]:
        nodes = self.builder.readers.few(value) or []
        for node in nodes:
            if op(node) == QUICK_GELU and attribute(node, "alpha") == 1:
                covers = [node]
            elif op(node) == "Mul" and (gated := swish(node, self.builder)) and gated[:2] == (value, 1):
                covers = gated.covers
            else:
                continue
            if {*nodes} == {*covers} and all(each.outputs[0].dtype == value.dtype for each in covers):
                return covers if node.graph is value.graph else []
        return []


def _may_be_flat(x: ir.Value, channels: int, groups: int) -> bool:
    """Whether a flat input may give nearly one number in all channels of some group: no layer sets them apart."""

    def is_alike(layer: ir.Node) -> bool:
        filters = weight(uncast(layer.inputs[1])) if op(layer) == "Conv" else None
        if filters is None or filters.shape[0] != channels:
            return False
        levels = filters.numpy().reshape(groups, channels // groups, -1).sum(2, dtype=np.float64)
        return bool((np.abs(levels.mean(1)) > _MOST_SPREADS * levels.std(1)).any())

    values = (x, *(each for node in upstream([x], is_plain, operands) for each in operands(node)))
    layers = {node for each in values if (node := each.producer()) is not None and op(node) in HEAVY}
    return all(map(is_alike, layers))


def _as_image(x: ir.Value, builder: FusionBuilder) -> Dims:
    """Where it was flattened from an image, the norm of that image needs no Transpose of its own."""
    dims, flatten = builder.dims(x), source(x, builder.node, *RESHAPES)
    earlier = builder.shapes[None if flatten is None else flatten.inputs[0]] or ()
    return earlier if len(earlier) == 4 and earlier[:2] == dims[:2] else (*dims[:2], product(dims[2:-1]), dims[-1])


def _is_spread(*sizes: Dim) -> bool:
    """Either side of a dynamic image is taken to be small enough to be that divisor. A lone dynamic length is not."""
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    blocks = max(count for count in range(1, _MOST_BLOCKS + 1) if not fixed % count)
    dynamic = [size for size in sizes if not isinstance(size, int)]
    if not dynamic:
        return blocks >= _ENOUGH_BLOCKS or fixed <= blocks * _MOST_PIXELS_A_BLOCK
    return blocks >= _ENOUGH_BLOCKS or 1 not in sizes


def _constant(value: ir.Value) -> np.ndarray:
    """NaN if it is none."""
    contents = array(uncast(value), 1 << 24)
    return np.array([np.nan]) if contents is None else contents.astype(np.float64)


class SkipGroupNorm(Fusion):
    """A residual or a time embedding, and the layers' biases, each of which would be a kernel."""

    kind, roots, absorbs = "residual and GroupNorm", (GROUP_NORM,), GroupNorm.kind

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        builder, total = self.builder, operands(node)[0]
        maker, dims = total.producer(), self.shapes[total]
        if maker is None or maker.graph is not node.graph or not builder.has(SKIP_GROUP_NORM):
            return None
        if dims is None or len(dims) != 4 or not attribute(node, "channels_last", 1):
            return None
        if not all(each.is_initializer() for each in operands(node)[1:]):
            return None
        if (whole := biased(total, node, builder, may_be_shared=True)).bias is not None:
            return self._with_sum(node, maker, whole) if builder.at(maker).sources(dims[:1]) is not None else None
        for data, skip in operand_orders(maker) if op(maker) == "Add" else ():
            if self.shapes[data] == dims and self.shapes[skip] in (dims, (dims[0], 1, 1, dims[3])):
                return self._with_sum(node, maker, biased(data, maker, builder), biased(skip, maker, builder))
        return None

    def _with_sum(self, norm: ir.Node, maker: ir.Node, data: Biased, skip: Biased | None = None) -> Rewrite:
        """`maker` is the Add, or a layer whose bias is all that there is to add."""
        # The op goes where the sum is made, since others may read that before the norm does.
        builder, (total, *parameters) = self.builder.at(maker), operands(norm)
        builder.require_type([maker, norm])
        dims, is_private = builder.dims(total), builder.readers.is_private(total)
        if skip is None:
            second = builder.add("Expand", builder.constant(0, builder.dtype), builder.vector([dims[0], dims[3]]))
        else:
            second = skip.bare(builder)
        bias = total_bias([data, *filter(None, [skip])], builder)
        if bias is not None and is_private:
            bias = self.editor.derive(partial(_centred, attribute(norm, "groups")), [bias], f"{bias.name}_centred")
        inputs, covers = [data.bare(builder), *parameters, second, bias], [maker, norm] if skip else [norm]
        result = builder.fused(SKIP_GROUP_NORM, inputs, dims, covers, **attributes(norm))
        sums = {} if is_private else {total: builder.sum_output(result, 1)}
        return Rewrite({norm.outputs[0]: result, **sums}, SKIP_GROUP_NORM, covers)


def _centred(groups: int, bias: np.ndarray) -> np.ndarray:
    """The norm takes no notice of a group's mean, but its kernel loses digits of the variance to one."""
    rows = bias.astype(np.float32).reshape(groups, -1)
    return (rows - rows.mean(1, keepdims=True)).ravel()
