"""The options that a GPU provider is opened with: tuned ones and their hazards, the engine cache, and NHWC."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import CannotRunError, InputError
from ..files.load import load
from ..files.save import Scratch
from ..graph.metadata import ATTENTION_KERNELS, GEMM_TUNING, TF32, TUNED_GPU, TUNED_SETTINGS, parse_settings
from ..graph.nodes import op, operand, walk
from ..ops import BIAS_INPUT
from ..ops.attention import GROUP_QUERY_ATTENTION, MULTI_HEAD_ATTENTION
from ..ops.layers import NHWC_CONV
from ..runtime import traits
from ..runtime.device import Device
from ..runtime.nhwc import nhwc_obstacle
from ..runtime.providers import import_runtime, open_session, runtime_is_before
from ..runtime.settings import Settings
from ..spelling import warn
from ..targets import Provider
from .validation import log

_NO_PREPACKING = "session.disable_prepacking"
_LARGE = 4096  # Bytes.


def is_on(option: object) -> bool:
    return str(option).lower() not in ("0", "false")


def hazard(setting: str, model: ir.Model, device: Device) -> str:
    """Why `name=value` may fail or give wrong results, at some size if not at those that were timed."""
    (name, _, value), nodes = setting.partition("="), traits.all_nodes(model)
    is_old = runtime_is_before("1.32")
    if name == "fuse_conv_bias" and is_on(value):
        if is_old:
            return "before ONNX Runtime 1.32 it may add a stale buffer to the results"
        if any(op(node) == "ConvTranspose" and operand(node, 2) is not None for node in nodes):
            return "a ConvTranspose with a bias fails with it"
    if name == GEMM_TUNING and is_old:
        return "it is known only from ONNX Runtime 1.32 on"
    if name == "prefer_nhwc" and is_on(value):
        return nhwc_obstacle(model)
    if name == "sdpa_kernel":
        if is_old and any(op(node) == GROUP_QUERY_ATTENTION for node in nodes):
            return "before ONNX Runtime 1.32, GroupQueryAttention may have no other kernel to fall back on"
        has_bias = any(op(node) == MULTI_HEAD_ATTENTION and operand(node, BIAS_INPUT[op(node)]) for node in nodes)
        if has_bias and value != ATTENTION_KERNELS["cuDNN"] and device.capability >= 90:
            return "without cuDNN, MultiHeadAttention with a bias fails at some numbers of keys"
    return ""


def require_safe(options: Mapping[str, Any], settings: Settings, model: ir.Model, device: Device) -> None:
    """Of the caller's own options, only those that can be wrong with no error."""
    is_unpacked = device.provider.has_graphs and settings.given_entry(_NO_PREPACKING) == "1"
    if is_unpacked and NHWC_CONV in map(op, traits.all_nodes(model)):
        raise InputError(f"session_options has {_NO_PREPACKING}, but then NhwcConv misreads its weights: leave it out")
    setting = f"fuse_conv_bias={options.get('fuse_conv_bias', 0)}"
    if device.provider.has_graphs and (why := hazard(setting, model, device)):
        raise InputError(f"provider_options has {setting}, but {why}: leave it out")


def tuned_settings(model: ir.Model, device: Device) -> dict[str, str]:
    """Those that `tune` stored in the model's metadata for this GPU, and that are safe here."""
    if not (gpu := TUNED_GPU.of(model)) or not device.provider.has_graphs:
        return {}
    if gpu != device.name:
        log.info("no tuned settings: they are for %r, and this is %r", gpu[:80], device.name)
        return {}
    accepted, others = parse_settings(TUNED_SETTINGS.of(model).split())
    if others:
        warn(
            f"the model's metadata asks for {others[0][:80]!r}, which Session does not take from a model: it is ignored"
        )
    for name, value in list(accepted.items()):
        if why := hazard(f"{name}={value}", model, device):
            warn(f"the model's metadata asks for {name}={value}, but {why}: it is ignored")
            del accepted[name]
    return accepted


def precision_options(model: ir.Model, device: Device) -> Mapping[str, int]:
    """From sm80, an fp32 product has only fp16's digits, unless TF32 is turned off.

    That also keeps cuDNN's 16-bit convolutions off the tensor cores, so it is not done on a GPU that has no TF32.
    """
    options = device.provider.without_tf32
    return options if options and TF32.of(model) == "off" and not 0 < device.capability < 80 else {}


def with_engine_cache(options: Mapping[str, Any], provider: Provider, files: Iterable[Path]) -> dict[str, Any]:
    """Add a folder where a provider that compiles keeps its engine. The caller's options win.

    ONNX Runtime knows a cached engine by the model's file name and tensor names, and so would run one with other
    weights. So the folder is named by a digest of the files, and of any option that shapes an engine.
    """
    options = {**provider.cache_options, **options}
    # The runtime takes these only as True or False.
    options |= {name: is_on(options[name]) for name in provider.cache_options}
    is_off = not all(options[name] for name in provider.cache_options)
    if not provider.cache_folder or provider.cache_folder in options or is_off:
        return options
    settings = sorted((name, str(each)) for name, each in options.items() if "compute_stream" not in name)
    digest = hashlib.sha256(repr((import_runtime().__version__, settings)).encode())
    try:
        for path in files:
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := root / "amp-convert" / provider.name / digest.hexdigest()[:32]).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        remedy = f"set XDG_CACHE_HOME, or the provider option {provider.cache_folder}, to a folder that can be written"
        raise CannotRunError(f"there is no place for the engine cache ({error}): {remedy}") from error
    return options | {provider.cache_folder: str(folder)}


def added_copies(model: ir.Model, provider: Provider, options: Mapping[str, Any], libraries: tuple[str, ...]) -> int:
    """How many more copies through the host there are with the provider's channels-last layout than without.

    The runtime moves Transposes past Shape nodes, and gives the nodes that it adds there to the GPU. Only its optimised
    graph shows that, so a model with no large weights is loaded both ways.
    """

    def copies(path: Path, options: Mapping[str, Any]) -> int:
        given = Settings(libraries=libraries, has_threads=False).make(import_runtime(), optimise=True)
        given.optimized_model_filepath = str(optimised := path.with_name("optimised.onnx"))
        open_session(path, provider, options, settings=Settings(given, is_fixed=True))
        return sum(op(node).startswith("Memcpy") for node in walk(load(optimised).graph))

    with Scratch() as scratch:
        path = scratch.write(_without_weights(model))
        count = copies(path, {**options, **provider.channels_last})
        return count and max(count - copies(path, options), 0)


def _without_weights(model: ir.Model) -> ir.Model:
    """The large ones are inputs, but for a ConvTranspose's, without which it would be left to the CPU."""
    model.graph.sort()
    model = model.clone()
    transposed = [node for node in walk(model.graph) if op(node) == "ConvTranspose"]
    kept = traits.made_from([each for node in transposed for each in node.inputs[1:]])
    for name, value in [each for each in model.graph.initializers.items() if each[1] not in kept]:
        if (tensor := value.const_value) is not None and tensor.nbytes > _LARGE and tensor.dtype.is_floating_point():
            model.graph.initializers.pop(name).const_value = None
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model
