"""The keys that a graph looks an input up by: a category's names or numbers, or the words of a vocabulary."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

import numpy as np
import onnx_ir as ir

from ..graph.nodes import array, attribute, is_tensor, op, operand, other_operand, weight
from ..ops import MOVEMENT
from ..ops.norms import EMBED_LAYER_NORM

Key = str | float
Keys = tuple[tuple[Key, ...], ...]
"""For each column, which is an entry along the last axis. Just one tuple if that axis is dynamic."""

_STRING = ir.DataType.STRING
_ML = "ai.onnx.ml."
_TEXT_LISTS = ("cats_strings", "classes_strings", "keys_strings", "pool_strings")
_NUMBER_LISTS = ("cats_int64s", "keys_floats", "keys_int64s")
_NUMERALS = ("1", "0", "2", "7", "30")
_MOST_COLUMNS = 4096
_NARROW = 8  # The columns of such a table are likely to be quantities with units of their own.
_OUTLIER = 4  # Times the median row. Calibration leaves that much room.


def keys_of(value: ir.Value) -> Keys:
    """Empty if no table reads it. Each table's keys are in the order in which to try them."""
    return _by_column(value, _table)


def extreme_keys(value: ir.Value, *, only_outliers: bool) -> Keys:
    """Those that pick the largest and the faintest rows of a table of weights. This reads the tables."""
    return _keys_of_rows(value, lambda table: _extreme_rows(table, only_outliers))


def aligned_keys(value: ir.Value, directions: Sequence[np.ndarray], count: int) -> Keys:
    """Those that pick the largest rows, and then the rows that point most nearly along one of these directions."""

    def ranked(table: np.ndarray) -> list[Key]:
        rows, scores = table.reshape(len(table), -1), np.zeros(len(table))
        if fitting := [each / np.linalg.norm(each) for each in directions if each.shape == rows.shape[1:]]:
            scores = np.abs(rows @ np.array(fitting, np.float32).T).max(1)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float32))
        # A norm may come between, and then only the angle counts.
        orders = (np.argsort(-each)[:count].tolist() for each in (scores, scores / np.maximum(lengths, 1e-30)))
        return list(dict.fromkeys(chain(_extreme_rows(table, False), *zip(*orders, strict=True))))[:count]

    return _keys_of_rows(value, ranked)


def _keys_of_rows(value: ir.Value, choose: Callable[[np.ndarray], list[Key]]) -> Keys:
    def extremes(node: ir.Node, looked_up: ir.Value) -> Sequence[Key]:
        if (table := _rows(node, looked_up)) is not None:
            return choose(table)
        if op(node) not in (_ML + "CategoryMapper", _ML + "LabelEncoder"):
            return ()
        keys = _keys(node, looked_up)
        results = _first_list(node, "values_tensor", "values_floats", "values_int64s", "cats_int64s")
        key_of = dict(zip(results, keys, strict=False))
        rows = dict.fromkeys(chain.from_iterable(_by_column(node.outputs[0], extremes)))
        return [key_of[row] for row in rows if row in key_of]

    return _by_column(value, extremes)


def _rows(node: ir.Node, ids: ir.Value) -> np.ndarray | None:
    """The constant in which the node looks the ids up, with that axis first."""
    place, table = node.inputs.index(ids), None
    if op(node) == "Gather" and place == 1:
        table = node.inputs[0]
    elif op(node) == EMBED_LAYER_NORM and place < 2:
        table = node.inputs[2 + 2 * place]
    while table is not None and (maker := table.producer()) is not None and op(maker) in ("Cast", "Identity"):
        table = maker.inputs[0]
    if (tensor := weight(table)) is None or not tensor.size or tensor.dtype.numpy().kind not in "fiu":
        return None
    return np.moveaxis(tensor.numpy(), attribute(node, "axis", 0), 0)


def _extreme_rows(table: np.ndarray, only_outliers: bool) -> list[Key]:
    table = table.reshape(len(table), -1)
    highs, lows = table.max(1).astype(np.float64), table.min(1).astype(np.float64)
    peaks = np.nan_to_num(np.maximum(highs, -lows), posinf=0)
    if not peaks.any():
        return []
    if only_outliers:
        return [int(peaks.argmax())] if peaks.max() > _OUTLIER * np.median(peaks[peaks > 0]) else []
    rows = [peaks.argmax(), highs.argmax(), lows.argmin(), np.where(peaks > 0, peaks, np.inf).argmin()]
    if table.shape[1] <= _NARROW:
        rows += list(np.abs(table).argmax(0))
    return list(dict.fromkeys(map(int, rows)))


def _by_column(value: ir.Value, listed_by: Callable[[ir.Node, ir.Value], Sequence[Key]]) -> Keys:
    last = value.shape[-1] if value.shape else None
    width = last if isinstance(last, int) and 0 < last <= _MOST_COLUMNS else 1
    found: list[dict[Key, None]] = [{} for _ in range(width)]
    pending, seen = [(value, tuple(range(width)))], set()
    for each, columns in pending:
        for node, index in each.uses():
            if (node, columns) in seen:
                continue
            seen.add((node, columns))
            if keys := listed_by(node, each):
                suited = dict.fromkeys(key for key in keys if _suits(key, value))
                for column in columns:
                    found[column] |= suited
            elif _hands_on(node, index):
                pending += zip(node.outputs, _picked(node, columns), strict=False)
    return tuple(map(tuple, found)) if any(found) else ()


def _suits(key: Key, value: ir.Value) -> bool:
    if value.dtype is None or isinstance(key, str):
        return value.dtype == _STRING
    return not value.dtype.is_integer() or bool(value.dtype.min <= key <= value.dtype.max)


def _hands_on(node: ir.Node, index: int) -> bool:
    if is_tensor(node.inputs[index], _STRING) and is_tensor(node.outputs[0], _STRING):
        return True
    return op(node) == "Concat" or (not index and op(node) in MOVEMENT | {"Cast", _ML + "ArrayFeatureExtractor"})


def _table(node: ir.Node, looked_up: ir.Value) -> Sequence[Key]:
    is_text = is_tensor(looked_up, _STRING)
    if is_text and op(node) == "Cast" and not is_tensor(node.outputs[0], _STRING):
        return _NUMERALS
    if is_text and op(node) == "Equal":
        return _listed(array(other_operand(node, looked_up)))
    if op(node) == "TfIdfVectorizer":
        return _listed(attribute(node, "pool_strings" if is_text else "pool_int64s"))
    if op(node) == "OneHot" and node.inputs[0] is looked_up and (depth := array(node.inputs[1], 1)) is not None:
        return _from_both_ends(range(min(int(depth.item()), _MOST_COLUMNS)))
    if op(node) not in (_ML + "CategoryMapper", _ML + "LabelEncoder", _ML + "OneHotEncoder"):
        return ()
    keys = _keys(node, looked_up)
    results = _first_list(node, "values_tensor", "values_floats", "values_int64s")
    if len(results) != len(keys) or isinstance(next(iter(results), ""), str):
        return _from_both_ends(keys)
    # The largest and the smallest results are the likeliest to leave the range of 16 bits.
    return _from_both_ends([keys[index] for index in np.argsort(np.abs(np.array(results)))])


def _keys(encoder: ir.Node, looked_up: ir.Value) -> list[Key]:
    return _first_list(encoder, "keys_tensor", *(_TEXT_LISTS if is_tensor(looked_up, _STRING) else _NUMBER_LISTS))


def _first_list(node: ir.Node, *names: str) -> list[Key]:
    return next(filter(None, (_listed(attribute(node, name)) for name in names)), [])


def _listed(contents: object) -> list[Key]:
    if contents is None:
        return []
    entries = np.ravel(contents.numpy() if isinstance(contents, ir.TensorProtocol) else np.array(contents, object))
    keys = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in entries.tolist())
    return [each for each in keys if isinstance(each, str) or np.isfinite(each)]


def _from_both_ends(keys: Sequence[Key]) -> list[Key]:
    return list(chain.from_iterable(zip_longest(reversed(keys), keys)))[: len(keys)]


def _picked(node: ir.Node, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The input's columns that each of the node's results holds. All of them, where that is not clear."""
    shape, table = node.inputs[0].shape if node.inputs[0] else None, np.array(columns)
    if shape and shape[-1] == len(columns) > 1:
        last, indices = (-1, len(shape) - 1), array(operand(node, 1))
        is_last = attribute(node, "axis", 0) in last or op(node) == _ML + "ArrayFeatureExtractor"
        if op(node) in ("Gather", _ML + "ArrayFeatureExtractor") and is_last and indices is not None:
            return [tuple(table.take(indices.ravel(), mode="wrap").tolist())]
        if op(node) == "Split" and is_last:
            sizes = attribute(node, "split", indices)
            parts = np.array_split(table, len(node.outputs) if sizes is None else np.cumsum(sizes)[:-1])
            return [tuple(each.tolist()) for each in parts]
        ends, axes = array(operand(node, 2)), array(operand(node, 3))
        if op(node) == "Slice" and indices is not None and ends is not None:
            cuts = zip(range(len(indices)) if axes is None else axes, indices, ends, strict=False)
            return [next((columns[start:end] for axis, start, end in cuts if axis in last), columns)]
    return [columns] * len(node.outputs)
