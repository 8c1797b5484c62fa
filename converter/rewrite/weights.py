"""Weights in 16 bits. They are rounded once, when they are written."""

import numpy as np
import onnx_ir as ir

from ..graph.edit import Editor
from ..options import Options


def cut_fill(contents: np.ndarray, limit: float | None) -> np.ndarray:
    """Cut a mask's finite fill to the limit."""
    return contents if limit is None else np.where(np.isinf(contents), contents, np.clip(contents, -limit, limit))


def store_low(value: ir.Value, options: Options, limit: float | None, editor: Editor) -> ir.Value:
    name = f"{value.name}_{options.dtype}"
    return editor.derive(lambda contents: cut_fill(contents, limit), [value], name, dtype=options.low)
