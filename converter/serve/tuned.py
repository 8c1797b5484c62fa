"""Which of the settings that tuning tries are safe for a model, and which of them a Session takes from its metadata."""

import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ..errors import InputError
from ..graph.metadata import ATTENTION_KERNELS, GEMM_TUNING, TUNED_GPU, TUNED_SETTINGS, parse_settings
from ..graph.nodes import op, operand
from ..ops import BIAS_INPUT
from ..runtime import traits
from ..runtime.device import Device
from ..runtime.providers import import_runtime
from ..runtime.settings import Settings
from .loaded import log, notify

_SEPARATE, _GROUPED = "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention"
_OFF = ("0", "false")
_NO_PREPACKING = "session.disable_prepacking"


def hazard(setting: str, model: ir.Model, device: Device) -> str:
    """Why `name=value` may fail or give wrong results, at some size if not at those that were timed."""
    (name, _, value), nodes = setting.partition("="), traits.all_nodes(model)
    is_old = [int(each) for each in re.findall(r"\d+", import_runtime().__version__)] < [1, 32]
    if name == "fuse_conv_bias" and value.lower() not in _OFF:
        if is_old:
            return "before ONNX Runtime 1.32 it may add a stale buffer to the results"
        if any(op(node) == "ConvTranspose" and operand(node, 2) is not None for node in nodes):
            return "a ConvTranspose with a bias fails with it"
    if name == GEMM_TUNING and is_old:
        return "it is known only from ONNX Runtime 1.32 on"
    if name == "prefer_nhwc" and value.lower() not in _OFF and not traits.has_constant_kernels(model):
        return "a convolution's kernel is not a constant"
    if name == "sdpa_kernel":
        if is_old and any(op(node) == _GROUPED for node in nodes):
            return "before ONNX Runtime 1.32, GroupQueryAttention may have no other kernel to fall back on"
        has_bias = any(op(node) == _SEPARATE and operand(node, BIAS_INPUT[_SEPARATE]) is not None for node in nodes)
        if has_bias and value != ATTENTION_KERNELS["cuDNN"] and device.capability >= 90:
            return "without cuDNN, MultiHeadAttention with a bias fails at some numbers of keys"
    return ""


def require_safe(options: Mapping[str, Any], settings: Settings, model: ir.Model, device: Device) -> None:
    """Of the caller's own options, only those that can be wrong with no error."""
    is_unpacked = device.provider.has_graphs and settings.is_set(_NO_PREPACKING)
    if is_unpacked and "com.microsoft.NhwcConv" in map(op, traits.all_nodes(model)):
        raise InputError(f"session_options has {_NO_PREPACKING}, but then NhwcConv misreads its weights: leave it out")
    setting = f"fuse_conv_bias={options.get('fuse_conv_bias', 0)}"
    if device.provider.has_graphs and (why := hazard(setting, model, device)):
        raise InputError(f"provider_options has {setting}, but {why}: leave it out")


def tuned_settings(model: ir.Model, device: Device) -> dict[str, str]:
    if not (card := TUNED_GPU.of(model)) or not device.provider.has_graphs:
        return {}
    if card != device.name:
        log.info("no tuned settings: they are for %r, and this is %r", card[:80], device.name)
        return {}
    accepted, others = parse_settings(TUNED_SETTINGS.of(model).split())
    if others:
        notify(
            f"the model's metadata asks for {others[0][:80]!r}, which Session does not take from a model: it is ignored"
        )
    for name, value in list(accepted.items()):
        if why := hazard(f"{name}={value}", model, device):
            notify(f"the model's metadata asks for {name}={value}, but {why}: it is ignored")
            del accepted[name]
    return accepted
