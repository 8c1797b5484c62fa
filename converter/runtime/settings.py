"""The SessionOptions of each session that is opened. The caller's own are never changed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from ..errors import AmpConvertError, InputError, one_line
from .execute import register

Libraries = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

NOTHING = "g (float[0] x) => (int64[1] y) { y = Shape(x) }"


def small_model(graph: str) -> bytes:
    """From a graph in ONNX's text format."""
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString()


@dataclass(frozen=True)
class Settings:
    given: Any = None
    """The caller's SessionOptions."""
    is_fixed: bool = False
    """Whether a copy of those would lose something, so that they are used as they are."""
    libraries: tuple[str, ...] = ()
    """Of custom ops."""
    weights: Mapping[str, Any] = field(default_factory=dict)
    """OrtValues that take the place of the model's initializers."""
    has_threads: bool = True
    """A session that computes nothing on the CPU needs no pool of them."""
    entries: Mapping[str, str] = field(default_factory=dict)
    """Config entries, for those that the caller's options leave open. Fixed options get none."""

    def given_entry(self, entry: str) -> str | None:
        """A config entry of the caller's options."""
        with suppress(RuntimeError):  # There is no such entry.
            return None if self.given is None else self.given.get_session_config_entry(entry)
        return None

    @contextmanager
    def lost_ops_explained(self) -> Iterator[None]:
        """SessionOptions do not say whether ops were registered on them, so only a load shows that some were lost."""
        try:
            yield
        except AmpConvertError as error:
            if self.given is None or not self.libraries or "not a registered function/op" not in str(error):
                raise
            raise InputError(
                f"no library of custom_ops has an op ({one_line(error.__cause__ or error)}), and beside those, "
                "ops that are registered on session_options are not used: give all libraries in one of the two ways"
            ) from error

    def make(self, runtime: Any, *, optimise: bool) -> Any:
        if self.is_fixed:
            return self.given
        if self.given is None:
            options = runtime.SessionOptions()
            options.log_severity_level = 4  # Each failure is raised too.
        else:
            options = _copy(self.given, runtime)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for entry, text in self.entries.items():
            if self.given_entry(entry) is None:
                options.add_session_config_entry(entry, text)
        if not optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_mem_reuse = False  # See `execute.load`.
        if not self.has_threads:
            options.intra_op_num_threads = 1
        for library in self.libraries:
            register(library, options)
        for name, value in self.weights.items():
            options.add_initializer(name, value)
        return options


def _copy(options: Any, runtime: Any) -> Any:
    """Only a session can make one. It has all but the custom ops and the providers that were added to them."""
    return runtime.InferenceSession(small_model(NOTHING), options, ["CPUExecutionProvider"]).get_session_options()


def settings_from(given: Any, libraries: tuple[str, ...], runtime: Any, *, has_custom_ops: bool) -> Settings:
    if given is None:
        return Settings(libraries=libraries)
    if not isinstance(given, runtime.SessionOptions):
        raise InputError(f"session_options is a {type(given).__name__}: give an onnxruntime.SessionOptions")
    if hasattr(given, "has_providers") and given.has_providers():
        raise InputError("session_options has a provider of its own: name it as Session's provider instead")
    # The session that makes a copy would write the caller's files too.
    is_fixed = (has_custom_ops and not libraries) or given.enable_profiling or bool(given.optimized_model_filepath)
    try:
        is_fixed = is_fixed or not _copy(given, runtime)
    except Exception:  # They fit one model alone, as with external initializers.
        is_fixed = True
    if is_fixed and libraries:
        raise InputError("custom_ops cannot be added to these session_options: call their register_custom_ops_library")
    return Settings(given, is_fixed, libraries)


def library_paths(libraries: Libraries | None) -> tuple[str, ...]:
    """Absolute, so that the system's loader does not look for another file of that name."""
    if libraries is None:
        return ()
    is_list = isinstance(libraries, Iterable) and not isinstance(libraries, str | bytes)
    given: Any = libraries if is_list else [libraries]
    try:
        paths = [Path(each) for each in given]
    except TypeError:
        raise InputError(f"custom_ops is {libraries!r:.80}: give the path of a library, or a list of them") from None
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise InputError(f"there is no custom-op library at {missing[0]!r}: give the path of its .so or .dll file")
    return tuple(dict.fromkeys(str(path.resolve()) for path in paths))
