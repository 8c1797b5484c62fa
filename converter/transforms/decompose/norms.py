"""LayerNorm and RMSNorm, with the residual or the embeddings that come before."""

import onnx_ir as ir

from ..driver import NearMiss
from .writer import INT64, Spelling, Writer


def _norm(add: Writer, name: str, x: ir.Value, *parameters: ir.Value | None, axis: int = -1) -> ir.Value:
    if any(each is not None and each.dtype != add.dtype for each in (x, *parameters)):
        raise NearMiss("its inputs differ in type")
    return add.unit(name, x, *parameters, axis=axis, epsilon=add.setting("epsilon"))


def _plain(name: str) -> Spelling:
    def spell(add: Writer) -> list[ir.Value]:
        axis = add.setting("axis")
        return [_norm(add, name, *add.inputs(3), axis=axis if axis < 0 else axis - len(add.dims(add.x)))]

    return spell


def _skip(add: Writer) -> list[ir.Value | None]:
    x, skip, scale, shift, bias = add.inputs(5)
    total = add.plus(x, bias, skip)
    return [_norm(add, "LayerNormalization", total, scale, shift), None, None, total]


def _skip_simplified(add: Writer) -> list[ir.Value | None]:
    x, skip, scale, bias = add.inputs(4)
    total = add.plus(x, bias, skip)
    return [_norm(add, "RMSNormalization", total, scale), None, None, total]


def _embedding(add: Writer) -> list[ir.Value | None]:
    ids, segments, words, places, kinds, scale, shift, mask, positions = add.inputs(9)
    positions = positions or add.count(add.size(ids, 1))
    tables = ((words, ids), (places, positions), (kinds, segments))
    total = add.plus(*(add("Gather", table, rows) for table, rows in tables if rows is not None))
    lengths = None
    if mask is not None:
        is_real = add("Equal", add.cast(mask, INT64), add.editor.integers(1), dtype=ir.DataType.BOOL)
        lengths = add.reduce("ReduceSum", add.cast(is_real, ir.DataType.INT32), [1], keepdims=0)
    return [_norm(add, "LayerNormalization", total, scale, shift), lengths, total]


SPELLINGS: dict[str, Spelling] = {
    "LayerNormalization": _plain("LayerNormalization"),
    "SimplifiedLayerNormalization": _plain("RMSNormalization"),
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.SkipLayerNormalization": _skip,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified,
}
