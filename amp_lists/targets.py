"""What each target can run: its kernels by op, opset and type, and which of them compute in fp32 inside."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

import onnx

from .names import dtype_name, pick
from .signatures import Signature, read_table, signature, unpack_types

_TENSOR_TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}


@dataclass(frozen=True)
class KernelTable:
    name: str
    max_opset: int  # The newest standard opset that the target's runtime loads.
    _computes_in_fp32: frozenset[str] = field(repr=False, compare=False)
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
        return op in self._computes_in_fp32

    def _rows(self, op: str, schema: Signature) -> list[dict[str, str]]:
        if self._kernels is None:
            return [{}] if schema.standard else []
        return self._kernels.get(op, {}).get(str(schema.since), [])


@cache
def target(name: str) -> KernelTable:
    """The table in `kernels/` of that name. One that lists no kernels has whatever the standard allows."""
    names = (file.name.removesuffix(".json") for file in (resources.files(__package__) / "kernels").iterdir())
    table = read_table(f"kernels/{(name := pick(name, names, 'target'))}")
    max_opset = table["max_opset"] or onnx.defs.onnx_opset_version()
    return KernelTable(name, max_opset, frozenset(table["computes_in_fp32"]), table["kernels"])
