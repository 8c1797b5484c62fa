"""Standard ops only, for any runtime."""

from .base import AttentionForm, Target

TARGET = Target(
    "onnx",
    fusions=("rotary embedding", "tied weight", "attention"),
    attention=(AttentionForm("Attention"),),
    oldest_runtime={"Attention": "1.23", "RotaryEmbedding": "1.23"},
    steps=("norm barrier", "cast order"),  # The runtime may well be ONNX Runtime.
)
