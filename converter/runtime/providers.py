"""Finding ONNX Runtime, and choosing among its execution providers."""

from importlib import metadata
from typing import Any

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
