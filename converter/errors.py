"""The errors that a user can act on. Each message is one line: the cause, then the remedy."""

from .spelling import RespelledError


class AmpConvertError(RespelledError):
    """Base of every error that amp-convert raises on purpose."""


class InputError(AmpConvertError, ValueError):
    """A model, a file or an option cannot be used. The command exits with 2."""


class CannotRunError(AmpConvertError, RuntimeError):
    """A model cannot run here: no runtime, a missing provider, or a refusal by the runtime. Exits with 2."""


class ToleranceError(AmpConvertError):
    """The converted model is further from the original than the tolerance allows. The command exits with 1."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
