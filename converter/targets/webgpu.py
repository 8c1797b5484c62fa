"""ONNX Runtime's WebGPU provider, which onnxruntime-web and transformers.js run in the browser."""

from .base import Provider, Target
from .cuda import ASSUMED_ARITHMETIC, HAZARDS

TARGET = Target(
    "webgpu",
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        "onnxruntime-ep-webgpu",
        rank=40,
        libraries="a driver for Vulkan, Metal or Direct3D 12",
        plugin="onnxruntime_ep_webgpu",
    ),
    arithmetic=ASSUMED_ARITHMETIC,
    hazards=HAZARDS,
    legalizations=("Einsum in pairs",),
    steps=("norm barrier", "cast order"),
)
