"""One copy of a model's weights on the GPU, for all of its sessions.

The runtime puts a shared value in an initializer's place by its name, after it has optimised the graph. Its optimiser
transposes some initializers and keeps their names, so only those that it is known to leave alone are shared.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..graph.nodes import bodies, op, sole_reader, weight
from ..ops import FUSED, HEAVY
from ..runtime.device import Device
from ..runtime.tensors import Copier, borrowed, run_bound, to_value

_SMALLEST = 4096  # Bytes.
_TYPES = tuple(ir.DataType[name] for name in ("BFLOAT16", "FLOAT", "FLOAT16", "INT8", "UINT8"))
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LEFT_ALONE = (HEAVY | FUSED.keys()) - {"GRU", "LSTM", "RNN"}  # cuDNN's recurrences keep a packed copy.


def shareable(model: ir.Model, *, is_nhwc: bool) -> dict[str, ir.TensorProtocol]:
    def is_read_as_it_is(node: ir.Node, index: int) -> bool:
        if op(node) in _CONVOLUTIONS and (is_nhwc or _absorbs_its_reader(node)):
            return False  # Each session makes new weights of them.
        return op(node) in _LEFT_ALONE or (op(node), index) == ("Gather", 0)

    def is_left_alone(value: ir.Value) -> bool:
        # A Transpose of it is folded into a new weight, as when a table is also the output matrix.
        uses = [use for use in value.uses() if op(use.node) != "Transpose"]
        return bool(uses) and not value.is_graph_output() and all(is_read_as_it_is(*use) for use in uses)

    if any(any(bodies(node)) for node in model.graph):  # It has no graphs, and a body may reuse a name.
        return {}
    return {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := weight(value)) is not None and tensor.dtype in _TYPES and tensor.nbytes >= _SMALLEST
        if is_left_alone(value)
    }


def _absorbs_its_reader(convolution: ir.Node) -> bool:
    reader = sole_reader(convolution.outputs[0])
    is_scaling = reader is not None and op(reader) in ("BatchNormalization", "Mul")
    return is_scaling and reader is not None and weight(reader.inputs[1]) is not None


def upload_weights(tensors: dict[str, ir.TensorProtocol], device: Device) -> dict[str, Any]:
    """One is in host memory at a time. They pass through sessions of their own, whose pools are freed with them."""
    staging, values = Device(device.provider, device.number), {}
    staging.select()
    pools = {dtype: _pool(dtype, device) for dtype in {each.dtype for each in tensors.values()}}
    for name, tensor in tensors.items():
        like = {"x": np.zeros((), tensor.dtype.numpy()), "shape": np.array(tensor.shape.numpy(), np.int64)}
        target = run_bound(pools[tensor.dtype], {key: to_value(key, each) for key, each in like.items()}, device.number)
        source = {"y": to_value(name, tensor.numpy())}
        Copier(source, staging).overwrite(target, source)
        values[name] = borrowed(target["y"])
    return values


def _pool(dtype: ir.DataType, device: Device) -> Any:
    """A session that makes a tensor of any shape. OrtValue's own pool doubles as it grows, and is never freed."""
    text = f"g ({dtype.name.lower()} x, int64[N] shape) => ({dtype.name.lower()}[] y) {{ y = Expand(x, shape) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    return device.open(model.SerializeToString(), arena_extend_strategy="kSameAsRequested")
