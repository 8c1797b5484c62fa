"""Standard ops only, for any runtime. Some add up in 16 bits, as WebGPU's does, so the check takes it that all do."""

from .base import AttentionForm, Target
from .cuda import ASSUMED_ARITHMETIC, HAZARDS
from .webgpu import SUMS

TARGET = Target(
    "onnx",
    arithmetic=ASSUMED_ARITHMETIC | SUMS,
    hazards=HAZARDS,
    legalizations=("Einsum in pairs",),
    fusions=("rotary embedding", "tied weight", "attention"),
    attention=(AttentionForm("Attention"),),
    oldest_runtime={"Attention": "1.23", "RotaryEmbedding": "1.23"},
    steps=("norm barrier", "cast order"),  # The runtime may well be ONNX Runtime.
    notices={
        "fp16": "The check allows for a runtime that adds up products, pools and Softmax in fp16, at the samples' sizes.",
        "bf16": "The check takes it that the runtime adds up bf16 numbers in fp32.",
    },
)
