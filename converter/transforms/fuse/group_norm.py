"""GroupNorm with its SiLU, and then with the sum before it, as one op on an image whose channels are last."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import Dim, Dims, product
from ...graph.nodes import array, attribute, attributes, op, operand, operands, producer
from ...ops import RESHAPES
from ..driver import NearMiss, Rewrite
from .activation import SWISH, swish
from .base import Fusion, source, uncast
from .biases import Biased, biased, total_bias
from .images import to_first, to_last

GROUP_NORM, SKIP_GROUP_NORM = "com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm"
WIDEST_GROUP = 512  # The kernel gives each group to one block of threads, and two channels to each thread.
# It deals an image's pixels out evenly among up to 1023 blocks, so one block gets all of a prime number.
_MOST_BLOCKS, _MOST_PIXELS_A_BLOCK, _ENOUGH_BLOCKS = 1023, 4096, 16


class _Norm(NamedTuple):
    x: ir.Value
    groups: int
    gamma: np.ndarray
    beta: np.ndarray
    epsilon: float
    has_silu: bool
    covers: list[ir.Node]


class GroupNorm(Fusion[_Norm]):
    """GroupNormalization, or a norm over all that a Reshape has put behind the batch and the groups."""

    kind, roots = "GroupNorm", ("GroupNormalization", "InstanceNormalization", "LayerNormalization")

    def match(self, node: ir.Node) -> _Norm | None:
        if not self.builder.has(GROUP_NORM) or (found := self._core(node)) is None:
            return None
        x, groups, covers = found
        dims = self.builder.dims(covers[-1].outputs[0])
        channels = dims[1]
        if not isinstance(channels, int) or groups < 1 or channels % groups:
            return None
        gamma, beta = (self._parameter(node, index, groups, channels) for index in (1, 2))
        while (reader := self.builder.readers.only(result := covers[-1].outputs[0])) and op(reader) in ("Add", "Mul"):
            numbers = _per_channel(operands(reader)[reader.inputs[0] is result], dims)
            if numbers is None or reader.outputs[0].dtype != result.dtype:
                break
            gamma, beta = (gamma, beta + numbers) if op(reader) == "Add" else (gamma * numbers, beta * numbers)
            covers.append(reader)
        silu = self._silu(covers[-1].outputs[0])
        return _Norm(x, groups, gamma, beta, attribute(node, "epsilon", 1e-5), bool(silu), [*covers, *silu])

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
            if op(node) == SWISH and attribute(node, "alpha") == 1:
                covers = [node]
            elif op(node) == "Mul" and (gated := swish(node, self.builder)) and gated[:2] == (value, 1):
                covers = gated.covers
            else:
                continue
            if {*nodes} == {*covers} and all(each.outputs[0].dtype == value.dtype for each in covers):
                return covers if node.graph is value.graph else []
        return []

    def check(self, match: _Norm) -> None:
        self.builder.require_type(match.covers)
        if (width := len(match.gamma) // match.groups) % 2 or width > WIDEST_GROUP:
            raise NearMiss(f"its groups have {width} channels, and the kernel takes an even number to {WIDEST_GROUP}")
        if not _is_spread(*self._image(match)[2:]):
            raise NearMiss("its length may have no divisor by which the kernel can spread it over the GPU")

    def _image(self, match: _Norm) -> Dims:
        """Where it was flattened from an image, the norm of that image needs no Transpose of its own."""
        dims, flatten = self.builder.dims(match.x), source(match.x, match.covers[-1], *RESHAPES)
        if flatten and len(earlier := self.shapes[flatten.inputs[0]] or ()) == 4 and earlier[:2] == dims[:2]:
            return earlier
        return (*dims[:2], product(dims[2:-1]), dims[-1])

    def rewrite(self, match: _Norm) -> Rewrite:
        builder, last, x = self.builder, match.covers[-1], match.x
        dims = builder.dims(x)
        data = to_last(builder.reshape(x, self._image(match), last), last, builder)
        gamma, beta = (builder.editor.constant(each.astype(np.float32), f"{x.name}_norm") for each in match[2:4])
        settings = {"groups": match.groups, "epsilon": match.epsilon, "activation": int(match.has_silu)}
        result = builder.fused(last, GROUP_NORM, [data, gamma, beta], builder.dims(data), match.covers, **settings)
        result = builder.reshape(to_first(result, last, builder), dims, last)
        return Rewrite({last.outputs[0]: result}, GROUP_NORM, match.covers)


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


def _per_channel(value: ir.Value, dims: Dims) -> np.ndarray | None:
    contents = array(uncast(value))
    if contents is None or contents.ndim > len(dims):
        return None
    sizes = (1,) * (len(dims) - contents.ndim) + contents.shape
    return contents.astype(np.float64).ravel() if contents.size == sizes[1] and sizes[1] in (1, dims[1]) else None


class _Sum(NamedTuple):
    norm: ir.Node
    maker: ir.Node
    """The Add, or a layer whose bias is all that there is to add."""
    data: Biased
    skip: Biased | None


class SkipGroupNorm(Fusion[_Sum]):
    """A residual or a time embedding, and the layers' biases, each of which would be a kernel."""

    kind, roots = "residual and GroupNorm", (GROUP_NORM,)

    def match(self, node: ir.Node) -> _Sum | None:
        builder, total = self.builder, operands(node)[0]
        maker, dims = total.producer(), self.shapes[total]
        if maker is None or maker.graph is not node.graph or not builder.has(SKIP_GROUP_NORM):
            return None
        if dims is None or len(dims) != 4 or not attribute(node, "channels_last", 1):
            return None
        if not all(each.is_initializer() for each in operands(node)[1:]):
            return None
        if (whole := biased(total, node, builder, may_be_shared=True)).bias is not None:
            return _Sum(node, maker, whole, None) if builder.sources(dims[:1], maker) is not None else None
        for data, skip in (operands(maker), operands(maker)[::-1]) if op(maker) == "Add" else ():
            if self.shapes[data] == dims and self.shapes[skip] in (dims, (dims[0], 1, 1, dims[3])):
                return _Sum(node, maker, biased(data, maker, builder), biased(skip, maker, builder))
        return None

    def check(self, match: _Sum) -> None:
        self.builder.require_type([match.maker, match.norm])

    def rewrite(self, match: _Sum) -> Rewrite:
        (norm, maker, data, skip), builder = match, self.builder
        total, *parameters = operands(norm)
        dims, parts = builder.dims(total), [data, *filter(None, [skip])]
        if skip is None:
            zero = builder.constant(0, builder.dtype)
            second = builder.add(maker, "Expand", zero, builder.vector([dims[0], dims[3]], maker))
        else:
            second = skip.bare(maker, builder)
        bias, is_private = total_bias(parts, builder), builder.readers.is_private(total)
        if bias is not None and is_private:
            bias = builder.editor.derive(partial(_centred, attribute(norm, "groups")), [bias], f"{bias.name}_centred")
        inputs = [data.bare(maker, builder), *parameters, second, bias]
        covers = [maker, norm] if skip else [norm]
        # It goes where the sum is made, since others may read that before the norm does.
        result = builder.fused(maker, SKIP_GROUP_NORM, inputs, dims, covers, **attributes(norm))
        results = {norm.outputs[0]: result}
        if not is_private:
            producer(result).resize_outputs(2)
            kept = results[total] = producer(result).outputs[1]
            kept.name, kept.dtype = builder.editor.name("sum"), builder.dtype
            builder.declare(kept, dims)
        return Rewrite(results, SKIP_GROUP_NORM, covers)


def _centred(groups: int, bias: np.ndarray) -> np.ndarray:
    """The norm takes no notice of a group's mean, but its kernel loses digits of the variance to one."""
    rows = bias.astype(np.float32).reshape(groups, -1)
    return (rows - rows.mean(1, keepdims=True)).ravel()
