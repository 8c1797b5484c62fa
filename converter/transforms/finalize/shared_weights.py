"""A weight that branches share is stored once, though each branch was folded, planned and fused by itself."""

import hashlib
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor, sweep
from ...graph.nodes import FLOAT, weight

_SMALL = 32  # Elements that take less room than a node.


def share_weights(model: ir.Model) -> None:
    """Equal weights become one. One that is the rounding of another becomes a Cast, which a runtime makes at load."""
    if not any(model.graph.subgraphs()):
        return
    by_shape, builder = defaultdict(list), Builder(Editor(model))
    for value in model.graph.initializers.values():
        tensor, is_in_body = weight(value), any(node.graph is not model.graph for node in value.consumers())
        if tensor is not None and tensor.size > _SMALL and tensor.dtype.is_floating_point() and is_in_body:
            by_shape[tensor.shape.numpy()].append(value)
    for values in (each for each in by_shape.values() if len(each) > 1):
        narrow = {value.dtype for value in values if value.dtype and value.dtype.bitwidth == 16}
        first: dict[tuple[object, bytes], ir.Value] = {}
        for value in sorted(values, key=lambda value: value.dtype != FLOAT):
            assert value.const_value is not None
            contents = value.const_value.numpy()
            for dtype in narrow if value.dtype == FLOAT else ():
                with np.errstate(over="ignore"):
                    first.setdefault(_key(contents.astype(dtype.numpy())), value)
            if (kept := first.setdefault(key := _key(contents), value)).dtype != value.dtype:
                kept = first[key] = builder.at(model.graph[0]).add("Cast", kept, to=value.dtype)
            if kept is not value:
                value.replace_all_uses_with(kept)
    sweep(model)


def _key(contents: np.ndarray) -> tuple[object, bytes]:
    return contents.dtype, hashlib.sha256(np.ascontiguousarray(contents).view(np.uint8).data).digest()
