"""What each target can run: its kernels by op, opset and type, and which of them compute in fp32 inside."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import onnx

from .defaults import ops
from .names import dtype_name, pick
from .signatures import Signature, read_table, signature, unpack_types

_TENSOR_TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}

# The standard has these norms compute in their stash_type, fp32 by default. It makes no such promise for Softmax,
# but there the largest value is subtracted first, so no term exceeds 1 in any runtime.
_EVERYWHERE = "GroupNormalization LayerNormalization LogSoftmax RMSNormalization Softmax"
_GPU = "BatchNormalization Conv Gemm InstanceNormalization MatMul SimplifiedLayerNormalization ms.BiasSoftmax"
_COMPUTES_IN_FP32 = {
    # The Skip norms do so from ONNX Runtime 1.27, which is after the last ROCm build.
    "cuda": ops(
        _EVERYWHERE, _GPU, "ms.GroupNorm ms.SkipGroupNorm ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization"
    ),
    "rocm": ops(_EVERYWHERE, _GPU),
    "migraphx": ops(_EVERYWHERE, "Conv Gemm MatMul") - {"GroupNormalization"},  # Its parser ignores stash_type.
    "onnx": ops(_EVERYWHERE),
}


@dataclass(frozen=True)
class Target:
    name: str
    max_opset: int  # The newest standard opset that the target's runtime loads.
    # Op -> schema version -> kernels. A kernel takes what the schema allows for each parameter that it leaves out.
    _kernels: Mapping[str, Mapping[str, list[dict[str, str]]]] | None = field(repr=False, compare=False)

    def has_kernel(self, op: str, opset: int, types: Mapping[str, str]) -> bool:
        """Whether one kernel takes all these types, given by type parameter: `{"T": "tensor(float16)"}`."""
        schema = signature(op, opset)
        if schema is None or any(each not in schema.allowed.get(param, ()) for param, each in types.items()):
            return False
        return any(
            all(param not in kernel or each in unpack_types(kernel[param]) for param, each in types.items())
            for kernel in self._rows(op, schema)
        )

    def supports(self, op: str, opset: int, dtype: str) -> bool:
        """Whether a kernel's first float parameter can be `fp32`, `fp16` or `bf16`, alone or in a container."""
        wanted = _TENSOR_TYPES.get(dtype) or _TENSOR_TYPES[dtype_name(dtype)]
        schema = signature(op, opset)
        if schema is None or not (params := schema.float_params):
            return False
        allowed = schema.allowed[params[0]]
        forms = [wanted] if wanted in allowed else [each for each in allowed if wanted in each]
        return any(self.has_kernel(op, opset, {params[0]: each}) for each in forms)

    def computes_in_fp32(self, op: str) -> bool:
        """Whether the op's kernel does its arithmetic in fp32 when it is given 16-bit tensors."""
        return op in _COMPUTES_IN_FP32[self.name]

    def _rows(self, op: str, schema: Signature) -> list[dict[str, str]]:
        if self._kernels is None:
            return [{}] if schema.standard else []
        return self._kernels.get(op, {}).get(str(schema.since), [])


@cache
def target(name: str) -> Target:
    """`cuda`, `rocm`, `migraphx`, or `onnx` for whatever the standard allows."""
    name = pick(name, _COMPUTES_IN_FP32, "target")
    if name == "onnx":
        return Target(name, onnx.defs.onnx_opset_version(), None)
    table = read_table(name)
    return Target(name, table["max_opset"], table["kernels"])
