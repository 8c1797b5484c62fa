"""ONNX's text format."""

import re
from itertools import accumulate

import onnx

from ..errors import InputError
from .limits import MAX_NESTING, TOO_DEEP
from .protos import scopes, tensors

TEXT_SUFFIX = ".onnxtxt"


def parse_text(text: str) -> onnx.ModelProto:
    # The parser recurses on brackets, and too many would crash the process.
    marks = re.findall(r'"(?:[^"\\]|\\.)*+"|#[^\n]*|([(){}])', text, re.DOTALL)
    if max(accumulate(1 if mark in "({" else -1 for mark in marks if mark), default=0) > 3 * MAX_NESTING:
        raise InputError(TOO_DEEP)
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, IndexError, RuntimeError, ValueError) as error:
        cause = error.args[0]
        lines = (cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)).strip().splitlines()
        raise onnx.parser.ParseError(" ".join(dict.fromkeys(line[:100] for line in lines[:1] + lines[-1:]))) from error


def print_text(model: onnx.ModelProto) -> str:
    """The printer leaves out tensors of some types without a word, so its text is read back."""
    try:
        text = onnx.printer.to_text(model)
        if _contents(onnx.parser.parse_model(text)) == _contents(model):
            return text
    except (onnx.parser.ParseError, IndexError, RuntimeError, ValueError):
        pass
    raise InputError("ONNX text cannot hold this model exactly; give the output the suffix .onnx")


def _contents(model: onnx.ModelProto) -> list[object]:
    arrays = [onnx.numpy_helper.to_array(each) for scope in scopes(model) for each in tensors(scope)]
    return [array.tolist() if array.dtype.kind in "OT" else array.tobytes() for array in arrays]
