"""Strongly typed TensorRT and TensorRT-RTX. They compile the graph, and fuse attention best where it is decomposed."""

from .base import Provider, Target, exact, has_input
from .cuda import ASSUMED_ARITHMETIC, HAZARDS

TARGET = Target(
    "tensorrt",
    Provider(
        "tensorrt",
        "TensorrtExecutionProvider",
        "onnxruntime-gpu",
        rank=30,
        extras="[cuda,cudnn]",
        libraries="CUDA, cuDNN and TensorRT on the library path",
        preloads=True,
        takes_gpu_tensors=True,
        builds_engines=True,
        leaves_to="CUDAExecutionProvider",
        cache_folder="trt_engine_cache_path",
        cache_options={"trt_engine_cache_enable": True},
    ),
    other_providers=(
        Provider(
            "tensorrt-rtx",
            "NvTensorRTRTXExecutionProvider",
            "onnxruntime-ep-nv-tensorrt-rtx",
            rank=31,
            libraries="an RTX card of sm80 or later",
            builds_engines=True,
            plugin="onnxruntime_ep_nv_tensorrt_rtx",
            cache_folder="nv_runtime_cache_path",
            # Its own captures would not wait for other threads, as Session's do.
            fixed_options={"enable_cuda_graph": 0},
        ),
    ),
    builds_engine=True,
    decomposes=True,
    raises_opset=True,
    raises_opset_for=("DequantizeLinear",),
    fuses_casts=True,
    arithmetic=ASSUMED_ARITHMETIC | exact("a norm's compute precision is fp32 by default", "InstanceNormalization"),
    hazards={name: each for name, each in HAZARDS.items() if name != "Gemm"},  # The fp32 sums take in its factors.
    legalizations=("late NaN guard",),
    fusions=("padded matrix",),
    steps=("fp32 sums", "recurrence barrier"),
    # Given the lengths of its sequences, the parser masks a recurrence with fp32 zeros.
    refuses=dict.fromkeys(("GRU", "LSTM", "RNN"), lambda node: has_input(node, 4)),
    notices={
        "bf16": "bf16 needs a card of sm80 or later, such as an A100 or an L4. For a T4, use fp16.",
        "tf32": "Some fp32 products need all their digits. Build with --noTF32, or set NVIDIA_TF32_OVERRIDE=0.",
        "RMSNormalization": "RMSNormalization needs TensorRT 10.15 or later. For an older one, give --opset 20.",
    },
)
