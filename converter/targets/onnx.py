"""Standard ops only, for any runtime. Some add up in 16 bits, as WebGPU's does, so the check takes it that all do."""

from .base import AttentionForm, Target
from .cuda import AGAINST_REWRITES, ASSUMED_ARITHMETIC, HAZARDS
from .webgpu import NARROW_INTEGERS, STEPWISE, SUMS

TARGET = Target(
    "onnx",
    arithmetic=ASSUMED_ARITHMETIC | SUMS | STEPWISE,
    hazards=HAZARDS | NARROW_INTEGERS,
    legalizations=("Einsum in pairs", "lowest mask"),
    fusions=("rotary embedding", "tied weight", "attention", "16-bit weights"),
    attention=(AttentionForm("Attention"),),
    oldest_runtime={"Attention": "1.23", "RotaryEmbedding": "1.23"},
    # The runtime may well be ONNX Runtime.
    steps=("one epsilon", "least epsilon", *AGAINST_REWRITES),
    notices={
        "fp16": "At the sizes tried, the check allows for a runtime that adds up products, pools and Softmax in fp16.",
        "bf16": "The check takes it that the runtime adds up bf16 numbers in fp32.",
    },
)
