"""Finding ONNX Runtime, and choosing among its execution providers."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from ..errors import CannotRunError, InputError, one_line
from ..targets import CPU, PROVIDERS, Provider
from .execute import require_distinct_domains
from .settings import Settings, small_model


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


def runtime_is_before(release: str) -> bool:
    ours, theirs = ([*map(int, re.findall(r"\d+", each))] for each in (import_runtime().__version__, release))
    return ours < theirs


def named(provider: str) -> Provider:
    """The provider that is called `cuda`, `CUDA` or `CUDAExecutionProvider`."""
    for each in PROVIDERS.values():
        if str(provider).lower() in (each.name, each.full_name.lower()):
            return each
    raise InputError(f"unknown provider {provider!r}: choose from {', '.join(PROVIDERS)}")


def candidates(name: str | None) -> list[Provider]:
    """The providers to try, best first. A GPU build lists its provider even where it cannot start."""
    built_in = import_runtime().get_available_providers()
    available = [each for each in PROVIDERS.values() if each.full_name in built_in]
    if name is None:
        # A plugin is listed once anything in the process has registered it, which must not change the default.
        return [each for each in available if not each.builds_engines and not each.plugin]
    if (provider := named(name)) not in available and not _is_plugged_in(provider):
        raise CannotRunError(f"this ONNX Runtime has no {provider.full_name}: {remedy(provider)}")
    return [provider]


def _is_plugged_in(provider: Provider) -> bool:
    return bool(provider.plugin and find_spec(provider.plugin))


@cache
def _plugin_devices(provider: Provider) -> list[Any]:
    """A library is registered once in a process, and the caller may have done it."""
    runtime = import_runtime()

    def devices() -> list[Any]:
        return [each for each in runtime.get_ep_devices() if each.ep_name == provider.full_name]

    if not devices():
        library = import_module(provider.plugin).get_library_path()
        runtime.register_execution_provider_library(provider.full_name, library)
    return devices()


def _ask_for(provider: Provider, options: dict[str, Any], settings: Any) -> list[tuple[str, dict[str, Any]]] | None:
    """The providers to give a session. A plugin goes into its settings instead."""
    number = int(options.get("device_id", 0))
    if not _is_plugged_in(provider):
        fallback = [(provider.leaves_to, device_options(number))] if provider.leaves_to else []
        return [(provider.full_name, options), *fallback]
    # The list leaves out the GPUs that are too old for it.
    numbered = ((each.ep_options.get("device_id", place), each) for place, each in enumerate(_plugin_devices(provider)))
    if not (devices := [each for place, each in numbered if int(place) == number]):
        raise LookupError("its plugin finds no such GPU")
    settings.add_provider_for_devices(devices, {name: str(each) for name, each in options.items()})
    return None


def installed_packages() -> list[str]:
    """The builds of ONNX Runtime that pip believes are installed. They share a folder, so only one can be whole."""
    packages = dict.fromkeys(each.package for each in PROVIDERS.values() if not each.plugin)
    return [package for package in packages if any(metadata.distributions(name=package))]


def remedy(provider: Provider) -> str:
    installed = [] if provider.plugin else installed_packages()
    install = f"pip install '{provider.package}{provider.extras}'"
    command = f"pip uninstall {' '.join(installed)} && {install}" if installed else install
    cause = f"{' and '.join(installed)} have overwritten each other's files; " if len(installed) > 1 else ""
    better = f", or better, install its maker's own wheel from {provider.wheels}" if provider.wheels else ""
    return f"{cause}run `{command}`{better}"


def open_session(
    model: str | os.PathLike[str] | bytes,
    provider: Provider,
    options: Mapping[str, Any] | None = None,
    *,
    optimise: bool = True,
    settings: Settings | None = None,
) -> Any:
    """An InferenceSession that is on this provider and stays there."""
    runtime, settings, name = import_runtime(), settings or Settings(), provider.full_name
    if settings.is_fixed and _is_plugged_in(provider):
        raise InputError(f"{name} cannot be added to these session_options without changing them: leave them out")
    made = settings.make(runtime, optimise=optimise and not provider.builds_engines)
    try:
        wanted = _ask_for(provider, {**provider.fixed_options, **(options or {})}, made)
        session = runtime.InferenceSession(model, made, wanted, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        require_distinct_domains(error)
        raise CannotRunError(f"{name} cannot load the model: {one_line(error)}") from error
    if name not in session.get_providers():
        raise CannotRunError(f"ONNX Runtime left out {name}: check its libraries and the provider options")
    session.disable_fallback()  # Older versions ignore the keyword.
    return session


def device_options(device: int) -> dict[str, int]:
    return {"device_id": device} if device else {}  # Naming a device makes the runtime log a warning.


@cache
def start_failure(provider: Provider, device: int) -> str | None:
    """Why a GPU provider does not start on this GPU, or None if it does."""
    if provider.preloads:
        # This finds the libraries that pip installed. It prints its failures; the trial below raises them.
        with redirect_stdout(io.StringIO()):
            import_runtime().preload_dlls()
    try:
        open_session(small_model("g (float[1] x) => (float[1] y) { y = Neg(x) }"), provider, device_options(device))
    except CannotRunError as error:
        detail = f" ({one_line(error.__cause__)})" if error.__cause__ else ""
        gpu = f"a GPU with device_id {device}" if device else "a GPU"
        return f"{provider.full_name} does not start{detail}: it needs {gpu}, its driver, and {provider.libraries}"
    return None


def choose(name: str | None, device: int = 0) -> tuple[Provider, list[str]]:
    """The provider to use, and notices about the better ones that are installed but do not work."""
    notices = []
    for provider in candidates(name):
        failure = None if provider is CPU else start_failure(provider, device)
        if failure is None:
            break
        if name is not None:
            raise CannotRunError(failure)
        notices.append(failure)
    installed = installed_packages()
    if name is None and provider is CPU and len(installed) > 1:
        notices.append(remedy(next(each for each in PROVIDERS.values() if each.package in installed)))
    return provider, notices
