"""What the worker does with a model on the CPU provider. It imports little, so that the worker starts soon."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..errors import CannotRunError, InputError, one_line

# A kernel may lack a form of its op. In older releases, the schemas of the runtime's own ops lack bf16.
_MISSING = re.compile(
    r"not implemented for CPU|Type 'tensor\(bfloat16\)' .* of operator \(\w*(Attention|Skip|Gelu|Rotary)"
)
# The place in the runtime's source and the condition that failed there, which come before the words for a user.
_ASSERTION = re.compile(r"\S+\.(h|cc):\d+ .*? was false\. (?=\w)")
_open: dict[str, Any] = {}


class LoadError(CannotRunError):
    """The runtime refuses the model itself, whatever it is fed."""


class MissingKernelError(LoadError):
    """The CPU provider lacks a kernel that a GPU may have."""


class LeadIn(NamedTuple):
    """The steps that a streaming model takes before a sample, each on the states that the one before returned."""

    feedback: Mapping[str, str]
    """Each state's output, by its input."""
    frames: Sequence[Mapping[str, Any]]
    """The feeds of the steps, in a cycle. The first also has the states to start from."""
    steps: int


def load(path: str, optimise: bool = False, libraries: Sequence[str] = (), threads: int = 0) -> None:
    """With `optimise`, it gets the rewrites that the runtime makes for every provider."""
    import onnxruntime as runtime

    options, levels = runtime.SessionOptions(), runtime.GraphOptimizationLevel
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimise else levels.ORT_DISABLE_ALL
    # In the graph's own order a probe runs right after its tensor is made, and the tensor can be freed.
    options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # The runtime reuses a buffer by the names of its axes, and a first step's empty caches belie those.
    options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for library in libraries:
        register(library, options)
    close()
    with _refusals(path, LoadError):
        _open[path] = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def register(library: str, options: Any) -> None:
    try:
        options.register_custom_ops_library(library)
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        remedy = "give a library of custom ops for this ONNX Runtime"
        raise InputError(f"{library} cannot be registered ({one_line(error)}): {remedy}") from None


def require_distinct_domains(error: Exception) -> None:
    """The runtime notices only when it makes a session."""
    if "Domain already set" in one_line(error):
        raise InputError(
            "two libraries of custom ops have the same domain, and ONNX Runtime takes one library for each: "
            "leave one out, or build their ops into one library"
        ) from None


def run(path: str, feed: Mapping[str, Any]) -> dict[str, Any]:
    return outputs_of(_open[path], path, feed)


def states_after(path: str, lead_in: LeadIn) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for step in range(lead_in.steps):
        results = run(path, {**lead_in.frames[step % len(lead_in.frames)], **states})
        states = {name: results[output] for name, output in lead_in.feedback.items()}
    return states


def outputs_of(session: Any, path: str, feed: Mapping[str, Any]) -> dict[str, Any]:
    with _refusals(path, CannotRunError):
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def close() -> None:
    _open.clear()


@contextmanager
def _refusals(path: str, usual: type[CannotRunError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        require_distinct_domains(error)
        is_missing = type(error).__name__ == "NotImplemented" or _MISSING.search(one_line(error))
        kind = MissingKernelError if is_missing else usual
        message = _ASSERTION.sub("", one_line(error)).replace(path, "the model")
        raise kind(message[:400]) from None
