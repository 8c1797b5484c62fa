"""The keys that a graph looks an input up by: a category's names or numbers, or the words of a vocabulary."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, takewhile, zip_longest
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import array, attribute, is_integer, is_tensor, op, operand, operands, other_operand, scalar, weight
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
_MOST_WORK = 1 << 33  # Multiplications.
_NARROW = 8  # The columns of such a table are likely to be quantities with units of their own.
_OUTLIER = 4  # Times the median row. Calibration leaves that much room.
_SOME_ROWS, _MOST_STEPS = 256, 8
_ARITHMETIC: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "Add": np.add,
    "Div": np.floor_divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Sub": np.subtract,
}
_Steps = tuple[tuple[str, int], ...]
"""The arithmetic that is done with ids, such as adding the offset of their part of a shared table."""


class _Column(NamedTuple):
    """One of the input's, on its way to a table."""

    number: int
    """-1 for one that comes from elsewhere."""
    steps: _Steps = ()


_Columns = tuple[_Column, ...]
_Choice = Callable[[ir.TensorProtocol, int, np.ndarray], Sequence[int]]
"""From a table of weights, an axis and some rows along it, to the places among those rows that are worth trying."""


def keys_of(value: ir.Value) -> Keys:
    """Empty if no table reads it. Each table's keys are in the order in which to try them."""
    return _by_column(value, _table, _some_rows)


def _some_rows(_: ir.TensorProtocol, __: int, rows: np.ndarray) -> Sequence[int]:
    """Evenly spaced. The table is not read."""
    places = np.unique(np.linspace(0, len(rows) - 1, _SOME_ROWS).astype(int)).tolist()
    return list(map(int, _from_both_ends(places)))


def extreme_keys(value: ir.Value, *, only_outliers: bool) -> Keys:
    """Those that pick the largest and the faintest rows of a table of weights. This reads the tables."""
    return _keys_of_rows(value, lambda table: _extreme_rows(table, only_outliers))


def aligned_keys(value: ir.Value, directions: Sequence[np.ndarray], count: int) -> Keys:
    """Those that pick the largest rows, and then the rows that point most nearly along one of these directions."""

    def ranked(table: np.ndarray) -> list[Key]:
        rows, scores = table.reshape(len(table), -1), np.zeros(len(table))
        if fitting := [each / np.linalg.norm(each) for each in directions if each.shape == rows.shape[1:]]:
            matrix = np.array(fitting[: max(_MOST_WORK // rows.size, 1)], np.float32).T
            blocks = np.array_split(rows, -(-len(rows) // _MOST_COLUMNS))
            scores = np.concatenate([np.abs(each @ matrix).max(1) for each in blocks])
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float32))
        # A norm may come between, and then only the angle counts.
        orders = (np.argsort(-each)[:count].tolist() for each in (scores, scores / np.maximum(lengths, 1e-30)))
        return list(dict.fromkeys(chain(_extreme_rows(table, False), *zip(*orders, strict=True))))[:count]

    return _keys_of_rows(value, ranked)


def _keys_of_rows(value: ir.Value, choose: Callable[[np.ndarray], list[Key]]) -> Keys:
    def chosen(table: ir.TensorProtocol, axis: int, rows: np.ndarray) -> Sequence[int]:
        part = np.moveaxis(table.numpy(), axis, 0)[rows[0] : rows[-1] + 1]
        return list(map(int, choose(part if len(part) == len(rows) else part[rows - rows[0]])))  # Indexing copies.

    def encoded(node: ir.Node, looked_up: ir.Value) -> Sequence[Key]:
        if op(node) not in (_ML + "CategoryMapper", _ML + "LabelEncoder"):
            return ()
        keys = _keys(node, looked_up)
        results = _first_list(node, "values_tensor", "values_floats", "values_int64s", "cats_int64s")
        key_of = dict(zip(results, keys, strict=False))
        rows = dict.fromkeys(chain.from_iterable(_by_column(node.outputs[0], encoded, chosen)))
        return [key_of[row] for row in rows if row in key_of]

    return _by_column(value, encoded, chosen)


def id_shift(node: ir.Node, ids: ir.Value) -> int | None:
    """What the node adds to a valid id, if it only shifts ids or keeps them within a table. Otherwise None."""
    others = [scalar(each) for each in operands(node) if each is not ids]
    if not is_integer(ids) or None in others:
        return None
    if op(node) == "Add" and others and (others[0] or 0) >= 0:
        return int(others[0] or 0)
    return 0 if op(node) in ("Clip", "Max", "Min", "Mod") and node.inputs[0] is ids else None


def _weights(node: ir.Node, ids: ir.Value) -> ir.TensorProtocol | None:
    """The constant in which the node looks the ids up."""
    place, table = node.inputs.index(ids), None
    if op(node) == "Gather" and place == 1:
        table = node.inputs[0]
    elif op(node) == EMBED_LAYER_NORM and place < 2:
        table = node.inputs[2 + 2 * place]
    while table is not None and (maker := table.producer()) is not None and op(maker) in ("Cast", "Identity"):
        table = maker.inputs[0]
    if (tensor := weight(table)) is None or not tensor.size or tensor.dtype.numpy().kind not in "fiu":
        return None
    return tensor


def _ids_of_rows(table: ir.TensorProtocol, axis: int, columns: _Columns, choose: _Choice) -> dict[_Steps, list[Key]]:
    """By the steps of the columns. A column's part of the table ends where another's begins."""
    count, found = table.shape.numpy()[axis], {}
    starts = {each.steps: int(_computed(each.steps, np.zeros(1, np.int64))[0]) for each in columns}
    ends = np.unique([*starts.values(), count])
    for steps in dict.fromkeys(each.steps for each in columns if each.number >= 0 and starts[each.steps] < count):
        length = next((end for end in ends if end >= starts[steps] + _stride(steps)), count) - starts[steps]
        rows = _computed(steps, np.arange(min(length, 2 * count)))
        ids = np.flatnonzero((rows >= 0) & (rows < (count if _stride(steps) == 1 else starts[steps] + length)))
        rows, firsts = np.unique(rows[ids], return_index=True)
        found[steps] = ids[firsts[list(choose(table, axis, rows))]].tolist() if rows.size else []
    return found


def _stride(steps: _Steps) -> int:
    """How far apart a column's rows are. Columns that begin within one stride take turns in the table."""
    last = takewhile(lambda step: step[0] not in ("Div", "Mod"), reversed(steps))
    return max(math.prod(number for name, number in last if name == "Mul"), 1)


def _computed(steps: _Steps, ids: np.ndarray) -> np.ndarray:
    for name, number in steps:
        ids = _ARITHMETIC[name](ids, number)
    return ids


def _after_arithmetic(node: ir.Node, ids: ir.Value, columns: _Columns) -> _Columns:
    """Empty unless the node computes with integers: these ids, and constants that are at most one for each column."""
    is_first = node.inputs[0] is ids or op(node) in ("Add", "Max", "Min", "Mul")
    if op(node) not in (*_ARITHMETIC, "Clip") or not is_integer(ids) or not is_first:
        return ()
    for place, other in enumerate(node.inputs):
        if other is None or other is ids:
            continue
        name, numbers = ("Max", "Min")[place - 1] if op(node) == "Clip" else op(node), array(other)
        if numbers is None or (name in ("Div", "Mod") and not numbers.all()):
            return ()
        if numbers.size != 1 and not numbers.size == numbers.shape[-1] == len(columns):
            return ()
        pairs = zip(columns, np.resize(numbers, len(columns)).tolist(), strict=True)
        columns = tuple(each._replace(steps=(*each.steps, (name, number))) for each, number in pairs)
    return columns if max(len(each.steps) for each in columns) <= _MOST_STEPS else ()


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


def _by_column(value: ir.Value, listed_by: Callable[[ir.Node, ir.Value], Sequence[Key]], choose: _Choice) -> Keys:
    """`listed_by` gives the keys of a node that lists them, and `choose` picks from a table of weights."""
    last = value.shape[-1] if value.shape else None
    width = last if isinstance(last, int) and 0 < last <= _MOST_COLUMNS else 1
    found: list[dict[Key, None]] = [{} for _ in range(width)]
    pending, seen = [(value, tuple(map(_Column, range(width))))], set()
    for each, columns in pending:
        for node, index in each.uses():
            if (node, index, columns) in seen or all(column.number < 0 for column in columns):
                continue
            seen.add((node, index, columns))
            lists: Mapping[_Steps, Sequence[Key]] = {}
            if (table := _weights(node, each)) is not None:
                lists = _ids_of_rows(table, attribute(node, "axis", 0), columns, choose)
            elif keys := listed_by(node, each):
                lists = {(): keys}
            elif computed := _after_arithmetic(node, each, columns):
                pending.append((node.outputs[0], computed))
            elif _hands_on(node, index):
                pending += zip(node.outputs, _picked(node, index, columns), strict=False)
            suited = {steps: dict.fromkeys(key for key in keys if _suits(key, value)) for steps, keys in lists.items()}
            for column in (column for column in columns if column.number >= 0):
                found[column.number] |= suited.get(column.steps, {})
    return tuple(map(tuple, found)) if any(found) else ()


def _suits(key: Key, value: ir.Value) -> bool:
    if value.dtype is None or isinstance(key, str):
        return value.dtype == _STRING
    return not value.dtype.is_integer() or bool(value.dtype.min <= key <= value.dtype.max)


def _hands_on(node: ir.Node, index: int) -> bool:
    if is_tensor(node.inputs[index], _STRING) and is_tensor(node.outputs[0], _STRING):
        return True
    if op(node) == "Where":  # As where unknown ids are replaced.
        return index > 0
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


def _picked(node: ir.Node, index: int, columns: _Columns) -> list[_Columns]:
    """The input's columns that each of the node's results holds. All of them, where that is not clear."""
    shape, places = node.inputs[0].shape if node.inputs[0] else None, np.arange(len(columns))
    if op(node) == "Concat" and shape and attribute(node, "axis") in (-1, len(shape) - 1):
        widths = [width for each in operands(node) if each.shape and isinstance(width := each.shape[-1], int)]
        if len(widths) == len(node.inputs) and widths[index] == len(columns) and sum(widths) <= _MOST_COLUMNS:
            before, after = ((_Column(-1),) * sum(each) for each in (widths[:index], widths[index + 1 :]))
            return [(*before, *columns, *after)]
    if shape and shape[-1] == len(columns) > 1:
        last, indices = (-1, len(shape) - 1), array(operand(node, 1))
        is_last = attribute(node, "axis", 0) in last or op(node) == _ML + "ArrayFeatureExtractor"
        if op(node) in ("Gather", _ML + "ArrayFeatureExtractor") and is_last and indices is not None:
            return [tuple(columns[each] for each in places.take(indices.ravel(), mode="wrap"))]
        if op(node) == "Split" and is_last:
            sizes = attribute(node, "split", indices)
            parts = np.array_split(places, len(node.outputs) if sizes is None else np.cumsum(sizes)[:-1])
            return [tuple(columns[each] for each in part) for part in parts]
        ends, axes = array(operand(node, 2)), array(operand(node, 3))
        if op(node) == "Slice" and indices is not None and ends is not None:
            cuts = zip(range(len(indices)) if axes is None else axes, indices, ends, strict=False)
            return [next((columns[start:end] for axis, start, end in cuts if axis in last), columns)]
    return [columns] * len(node.outputs)
