"""Which ONNX ops run in 16 bits: the op lists, their presets, and each target's kernels."""

from .conditions import Condition
from .listfile import OpLists
from .names import ListError, dtype_name

__all__ = ["Condition", "ListError", "OpLists", "dtype_name"]
