"""Telling an invalid model from a bug of ours, once a stage has raised.

onnx's strict inference cannot be required of every input, since it refuses many models that a runtime takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from ..errors import AmpConvertError, InputError, one_line
from .save import skeleton


@contextmanager
def blaming(model: ir.Model) -> Iterator[None]:
    """An unexpected error becomes onnx's refusal of the model, if it has one. Otherwise it goes on as it is."""
    try:
        yield
    except (AmpConvertError, MemoryError, OSError):
        raise
    except Exception as error:
        if not (refusal := inference_error(model)):
            raise
        stumble = f"{type(error).__name__}: {one_line(error):.100}"
        raise InputError(f"the model is invalid ({refusal:.300}), which led to {stumble}; export it again") from error


def inference_error(model: ir.Model) -> str:
    """Why onnx's strict type and shape inference refuses the model. Empty if it does not."""
    try:
        onnx.shape_inference.infer_shapes(skeleton(model), check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        # The later lines follow from the first.
        return str(error).partition("\n")[0].removeprefix("[ShapeInferenceError] Inference error(s): ").strip()
    return ""
