"""Finding ONNX Runtime, and choosing among its execution providers."""

import io
import os
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from typing import Any

import onnx

from ..errors import CannotRunError, InputError

# In order of preference.
PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "rocm": "ROCMExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "migraphx": "onnxruntime-migraphx",
    "rocm": "onnxruntime-rocm",
    "cpu": "onnxruntime",
}


def import_runtime() -> Any:
    """The onnxruntime module."""
    try:
        import onnxruntime
    except ImportError as error:
        raise CannotRunError(
            f"ONNX Runtime cannot be imported ({one_line(error)}): "
            "install amp-convert with one of its extras [cpu], [gpu], [migraphx] or [rocm]"
        ) from error
    return onnxruntime


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def short_name(provider: str) -> str:
    """`cuda` for `cuda`, `CUDA` or `CUDAExecutionProvider`."""
    name = provider.lower().removesuffix("executionprovider")
    if name not in PROVIDERS:
        raise InputError(f"unknown provider {provider!r}: choose from {', '.join(PROVIDERS)}")
    return name


def candidates(provider: str | None) -> list[str]:
    """The providers to try, best first. A GPU build lists its provider even where it cannot start."""
    built_in = import_runtime().get_available_providers()
    available = [name for name, full_name in PROVIDERS.items() if full_name in built_in]
    if provider is None:
        return available
    name = short_name(provider)
    if name not in available:
        raise CannotRunError(f"this ONNX Runtime has no {PROVIDERS[name]}: {remedy(name)}")
    return [name]


def installed_packages() -> list[str]:
    """The builds of ONNX Runtime that pip believes are installed. They share a folder, so only one can be whole."""
    return [package for package in PACKAGES.values() if any(metadata.distributions(name=package))]


def remedy(provider: str) -> str:
    installed = installed_packages()
    install = f"pip install '{PACKAGES[provider]}{'[cuda,cudnn]' if provider == 'cuda' else ''}'"
    command = f"pip uninstall {' '.join(installed)} && {install}" if installed else install
    cause = f"{' and '.join(installed)} have overwritten each other's files; " if len(installed) > 1 else ""
    return f"{cause}run `{command}`"


def open_session(
    model: str | os.PathLike[str] | bytes,
    provider: str,
    options: Mapping[str, Any] | None = None,
    *,
    optimise: bool = True,
) -> Any:
    """An InferenceSession that is on this provider and stays there."""
    runtime = import_runtime()
    settings = runtime.SessionOptions()
    settings.log_severity_level = 4  # Each failure is raised too.
    if not optimise:
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    name = PROVIDERS[provider]
    try:
        session = runtime.InferenceSession(model, settings, [(name, dict(options or {}))], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        raise CannotRunError(f"{name} cannot load the model: {one_line(error)}") from error
    if name not in session.get_providers():
        raise CannotRunError(f"ONNX Runtime left out {name}: check its libraries and the provider options")
    session.disable_fallback()  # Older versions ignore the keyword.
    return session


@cache
def start_failure(provider: str) -> str | None:
    """Why a GPU provider does not start on this machine, or None if it does."""
    if provider == "cuda":
        # This finds the CUDA and cuDNN that pip installed. It prints its failures; the trial below raises them.
        with redirect_stdout(io.StringIO()):
            import_runtime().preload_dlls()
    trial = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y=Neg(x)}')
    try:
        open_session(trial.SerializeToString(), provider)
    except CannotRunError as error:
        detail = f" ({one_line(error.__cause__)})" if error.__cause__ else ""
        libraries = "CUDA and cuDNN (`pip install 'onnxruntime-gpu[cuda,cudnn]'`)" if provider == "cuda" else "ROCm"
        return f"{PROVIDERS[provider]} does not start{detail}: it needs a GPU, its driver, and {libraries}"
    return None


def choose(provider: str | None) -> tuple[str, list[str]]:
    """The provider to use, and notices about the better ones that are installed but do not work."""
    notices = []
    for name in candidates(provider):
        failure = None if name == "cpu" else start_failure(name)
        if failure is None:
            break
        if provider is not None:
            raise CannotRunError(failure)
        notices.append(failure)
    installed = installed_packages()
    if provider is None and name == "cpu" and len(installed) > 1:
        notices.append(remedy(next(each for each, package in PACKAGES.items() if package in installed)))
    return name, notices
