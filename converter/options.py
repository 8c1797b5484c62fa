"""What the user asked for, checked and in one form."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from amp_lists import OpLists, targets

LOW_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
DEFAULT_TOLERANCE = {"fp16": 1e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Options:
    """The choices that shape the converted model. A plan holds them, so that it can be repeated."""

    lists: OpLists
    dtype: str = "fp16"
    target: str = "cuda"
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    io_dtype: Literal["keep", "low"] = "keep"
    keep_fp32_weights: bool = False
    lists_only: bool = False
    fuse: bool = True
    opset: int | None = None
    low_io: tuple[str, ...] = ()
    cache: Literal["keep", "low", "shared"] = "keep"
    weights_only: bool = False
    without: tuple[str, ...] = ()
    """The kinds of fusion, and the attention ops, that were slower on the GPU that `card` names."""
    card: str = ""
    """The GPU that the model was tuned on. Plans store it under this name."""
    settings: tuple[str, ...] = ()
    """What a Session sets on that GPU, each as `name=value`."""

    @property
    def low(self) -> ir.DataType:
        return LOW_TYPES[self.dtype]

    @property
    def kernels(self) -> targets.KernelTable:
        return targets.target(self.target)
