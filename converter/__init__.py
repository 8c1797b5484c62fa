"""Convert ONNX models to fp16 or bf16: fast, checked, and with a reason for every node."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from amp_lists import OpLists

from .errors import AmpConvertError, CannotRunError, InputError, ToleranceError
from .version import __version__

if TYPE_CHECKING:
    from .api import convert_model, tune_model, verify_model
    from .conversion import Conversion
    from .folder import convert_folder
    from .serve.session import Session

__all__ = [
    "AmpConvertError",
    "CannotRunError",
    "Conversion",
    "InputError",
    "OpLists",
    "Session",
    "ToleranceError",
    "__version__",
    "convert_folder",
    "convert_model",
    "tune_model",
    "verify_model",
]

# Importing onnx takes a while, and `amp-convert --help` should not wait for it.
_LAZY = {
    "convert_folder": ".folder",
    "convert_model": ".api",
    "tune_model": ".api",
    "verify_model": ".api",
    "Conversion": ".conversion",
    "Session": ".serve.session",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
