"""Fitting a model into memory: how much there is, and cutting a large model into pieces that run one at a time."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import psutil

from ..errors import CannotRunError
from ..files.save import saved_size
from ..graph.edit import sweep
from ..graph.nodes import bodies, is_tensor, operands, walk
from .traits import weight_bytes

PIECE_BYTES = 1 << 30
# What can be handed on as a numpy array.
PLAIN_TYPES = tuple(
    ir.DataType[name] for name in ("BOOL", "DOUBLE", "FLOAT", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16")
)
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WORKING_BYTES = 256 << 20


def _reads(node: ir.Node) -> set[ir.Value]:
    return {value for each in (node, *(n for body in bodies(node) for n in walk(body))) for value in operands(each)}


def _bytes(values: set[ir.Value]) -> int:
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def _largest_piece(model: ir.Model) -> int:
    """About how many bytes of weights are in memory at once. An If or a Loop is never cut."""
    whole = weight_bytes(model)
    return whole if whole <= PIECE_BYTES else max(PIECE_BYTES, *(_bytes(_reads(node)) for node in model.graph))


def pieces(model: ir.Model) -> Iterator[ir.Model]:
    """Each takes some of the model's inputs and of the earlier ones' outputs. Together they give its outputs."""
    cuts = _cuts(model.graph) if weight_bytes(model) > PIECE_BYTES else []
    if not cuts:
        yield model
        return
    for start, end in zip([0, *cuts], [*cuts, len(model.graph)], strict=True):
        piece = model.clone()
        graph, nodes = piece.graph, list(piece.graph)
        needed_later = {*graph.outputs, *(value for node in nodes[end:] for value in _reads(node))}
        passed = [value for value in graph.outputs if value.producer() is None and not start]
        graph.outputs.clear()
        graph.outputs.extend(passed + [v for node in nodes[start:end] for v in node.outputs if v in needed_later])
        read = {value for node in nodes[start:end] for value in _reads(node)}
        for value in (value for node in nodes[:start] for value in node.outputs if value in read):
            graph.inputs.append(handed := ir.Value(name=value.name, type=value.type))
            value.replace_all_uses_with(handed)
        sweep(piece)
        yield piece


def _cuts(graph: ir.Graph) -> list[int]:
    """The places, a piece's worth of weights apart, across which only plain tensors are live."""
    reads = [_reads(node) for node in graph]
    last_read = {value: index for index, values in enumerate(reads) for value in values}
    cuts, blocked_until, size = [], -1, 0
    for index, node in enumerate(graph):
        if size and size + _bytes(reads[index]) > PIECE_BYTES and index > blocked_until:
            cuts.append(index)
            size = 0
        size += _bytes(reads[index])
        awkward = (last_read.get(value, -1) for value in node.outputs if not is_tensor(value, *PLAIN_TYPES))
        blocked_until = max([blocked_until, *awkward])
    return cuts


def available_memory() -> int:
    """A container's limit may be far below what the host has free."""
    texts = [path.read_text().strip() for path in map(Path, _GROUP_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().available, *(int(text) for text in texts if text.isdigit())])


def require_room(model: ir.Model, folder: Path) -> None:
    """The runtime maps the weights of one piece of the model. The scratch folder holds them all, and their copies."""
    if (needed := _largest_piece(model) + _WORKING_BYTES) > (free := available_memory()):
        raise CannotRunError(
            f"the check needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free; free some"
        )
    if (needed := 2 * saved_size(model)) > (free := shutil.disk_usage(folder).free):
        raise CannotRunError(
            f"the check needs {needed / 1e9:.1f} GB on disk, and {free / 1e9:.1f} GB are free; set TMPDIR"
        )
