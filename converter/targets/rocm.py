"""ONNX Runtime's ROCm provider, as of 1.22, its last release."""

from .base import AttentionForm, Provider, Target, is_set
from .cuda import AGAINST_REWRITES, ARITHMETIC, CANONICALIZATIONS, HAZARDS

_UNREAD = ("com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")

TARGET = Target(
    "rocm",
    Provider(
        "rocm",
        "ROCMExecutionProvider",
        "onnxruntime-rocm",
        rank=20,
        libraries="ROCm",
        takes_gpu_tensors=True,
        wheels="https://repo.radeon.com/rocm/manylinux/",
    ),
    raises_opset_for=("Clip", "DequantizeLinear", "HardSwish"),
    canonicalizations=CANONICALIZATIONS,
    # Its kernels are CUDA's, translated when it is built. Of its own attention kernels, only one was read.
    arithmetic={name: each for name, each in ARITHMETIC.items() if name not in _UNREAD},
    hazards=HAZARDS,
    legalizations=("Einsum in pairs",),
    fusions=(
        "flattened Gemm",
        "tied weight",
        "attention",
        "residual and norm",
        "bias and GELU",
        "SiLU",
        "hard swish",
        "shared bias",
        "adaptive instance norm",
        "BatchNorm as arithmetic",
        "padded matrix",
        "inverse root",
        "sizes on the device",
    ),
    # Its MultiHeadAttention throws unless TunableOp is on. A bias that is not whole is read out of bounds.
    attention=(
        AttentionForm(
            "com.microsoft.Attention",
            reads_scale=False,
            longest_causal=1024,
            broadcasts_bias=False,
            rounds_biased_scores=True,
        ),
    ),
    steps=("norm rows", "constant work", *AGAINST_REWRITES),
    refuses={"ArgMax": is_set("select_last_index"), "ArgMin": is_set("select_last_index")},
    skip_broadcasts=False,
)
