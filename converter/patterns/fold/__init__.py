"""Folds: exact in fp32, and made before the plan, so that it sees a norm or a GELU as one node."""

import onnx_ir as ir

from ...graph.edit import Editor, sweep
from ...graph.nodes import FLOAT, is_tensor, walk
from .batch_norm import fold_batch_norm
from .gelu import fold_gelu
from .norm import fold_norm


def fold(model: ir.Model) -> None:
    """Fold every match that has no node with `meta["pinned"]`, which marks a choice of the user's."""
    editor = Editor(model)
    for node in list(walk(model.graph)):
        for pattern in (fold_norm, fold_gelu, fold_batch_norm):
            if node.outputs and is_tensor(node.outputs[0], FLOAT):
                pattern(node, editor)
    sweep(model)
