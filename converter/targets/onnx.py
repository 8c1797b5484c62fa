"""Standard ops only, for any runtime."""

from .base import AttentionForm, Target
from .cuda import ASSUMED_ARITHMETIC, HAZARDS

TARGET = Target(
    "onnx",
    arithmetic=ASSUMED_ARITHMETIC,
    hazards=HAZARDS,
    legalizations=("Einsum in pairs",),
    fusions=("rotary embedding", "tied weight", "attention"),
    attention=(AttentionForm("Attention"),),
    oldest_runtime={"Attention": "1.23", "RotaryEmbedding": "1.23"},
    steps=("norm barrier", "cast order"),  # The runtime may well be ONNX Runtime.
)
