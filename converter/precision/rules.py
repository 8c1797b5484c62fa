"""Safety rules that need no data. A rule takes the model and yields each node that must stay fp32, with a reason."""

from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream, float_sources, is_plain, learned, sources, upstream
from ..analysis.shapes import shapes_of
from ..graph.nodes import (
    FLOAT,
    array,
    attribute,
    is_integer,
    is_tensor,
    op,
    operand,
    operands,
    readers,
    scalar,
    size,
    walk,
    weight,
)
from ..ops import HEAVY, MOVEMENT
from ..transforms.canonicalize.centred_image import is_instance_norm
from ..transforms.canonicalize.layer import is_padded
from ..transforms.canonicalize.snake import is_snake
from ..transforms.fuse.attention.empty_rows import under_mixed_fills
from .first_layers import unscaled_features

Rule = Callable[[ir.Model], Iterable[tuple[ir.Node, str]]]

SMALL_TYPES = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_SELECTING = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")
SUMS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"})
_STEEP_AT_ZERO = ("Div", "Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt")
_SMALLEST_NORMAL_FP16 = 2.0**-14
_POINT_SIZES = (2, 3, 4, 6, 9, 12)  # Of a point, and of a flattened 2x3, 3x3 or 3x4 transform.
_SQUASHING = ("Sigmoid", "Tanh")
_PERIODIC = ("Sin", "Cos", "Tan", "Atan")
_COORDINATE_INPUTS = {
    "AffineGrid": (0,),
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Upsample": (1,),
    "com.microsoft.CropAndResize": (1,),
    "com.microsoft.GridSample": (1,),
}
_MAGNITUDES = ("Abs", "ReduceL2", "ReduceSumSquare")
# What an audio front end is made of, besides those.
_SPECTRUM_OPS = MOVEMENT | {
    *("Add", "AveragePool", "Cast", "Clip", "Conv", "DFT", "Div", "Einsum", "Gemm", "Loop", "MatMul", "Max", "Mul"),
    *("Neg", "Pow", "ReduceMean", "ReduceSum", "STFT", "Scan", "ScatterElements", "Sqrt", "Sub", "Sum", *_MAGNITUDES),
    "LpNormalization",
}
_LARGEST_BANK, _HIGH_FLOOR = 1 << 22, 1e-2
_LARGE_BIAS = 128
_BIAS_LEVELS = 8  # A mask has one or two large values. A bias has a slope.
_LARGEST_BIAS_TABLE = 1 << 26
_NO_LIMIT = 2**31 - 1  # Exporters write a while loop with the largest count.


def log_of_probabilities(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """In 16 bits a probability rounds to 0 or 1, and its logarithm to infinity."""
    nodes = list(walk(model.graph))
    made: set[ir.Node | None] = set()
    for node in nodes:
        inputs = [
            value.producer() in made for value in float_sources(node) if value.producer() and weight(value) is None
        ]
        # A gate, as in x * Sigmoid(x), is no probability.
        if op(node) in ("Sigmoid", "Softmax") or (
            is_plain(node) and any(inputs) and (op(node) != "Mul" or all(inputs))
        ):
            made.add(node)

    def follow(node: ir.Node) -> list[ir.Value]:
        return [] if op(node) in ("Sigmoid", "Softmax") else float_sources(node)

    reason = "takes probabilities to a Log; the logits form (LogSoftmax, or a loss on logits) is safer and faster"
    for node in upstream((node.outputs[0] for node in nodes if op(node) == "Log"), made.__contains__, follow):
        yield node, reason


def angles(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A large angle keeps too few digits in 16 bits: at position 4000, fp16 is off by a radian."""
    nodes = list(walk(model.graph))
    ends = [node.outputs[0] for node in nodes if op(node) in _PERIODIC and not is_snake(node)]
    if not ends:
        return
    features = learned(model)

    def makes_angles(node: ir.Node) -> bool:
        """A product counts if it takes raw positions, or is an outer product. A layer's features are no positions."""
        if op(node) not in ("MatMul", "Gemm", "Einsum"):
            return is_plain(node)
        left = node.inputs[0]
        return node not in features or (left is not None and bool(left.shape) and list(left.shape or ())[-1] == 1)

    for node in upstream(ends, makes_angles):
        yield node, "computes an angle for Sin, Cos, Tan or Atan"


def coordinates(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Coordinates need more digits than 16 bits have: from 1024 on, fp16 knows only whole pixels."""
    users = [node for node in walk(model.graph) if op(node) in _COORDINATE_INPUTS]
    for node in users:
        # Resize's coordinates have a type of their own. The others' share the data's type.
        if op(node) not in ("Resize", "Upsample"):
            yield node, "takes boxes or a sampling grid"
    starts = (operand(node, index) for node in users for index in _COORDINATE_INPUTS[op(node)])
    for node in _making_coordinates(starts):
        yield node, "computes boxes, scales or a sampling grid"


def _making_coordinates(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    """The arithmetic back to the layers, through the products that transform points. Logits are no points."""
    values = list(values)
    geometry = upstream(values, lambda node: _moves_points(node) or (is_plain(node) and op(node) not in _SQUASHING))
    return [*upstream(values, is_plain), *geometry]


def _moves_points(node: ir.Node) -> bool:
    """Whether it is a product of two computed tensors, or one that takes or gives only a point or a transform.

    A Conv counts if it both takes and gives points, as one that smooths a field of flow does.
    """
    if op(node) in ("Conv", "ConvTranspose"):
        channels = [*list(operands(node)[1].shape or [0])[:2], attribute(node, "group", 1)]
        return all(each in (1, 2, 3) for each in channels)
    if op(node) not in ("Einsum", "Gemm", "MatMul"):
        return False
    matrices = operands(node) if op(node) == "Einsum" else operands(node)[1:2]
    sizes = (each for matrix in matrices for each in list(matrix.shape or ())[-2:])
    return not any(map(weight, node.inputs)) or any(each in _POINT_SIZES for each in sizes)


def _rounds(node: ir.Node) -> bool:
    makes_integers = op(node) in ("Ceil", "Floor", "Round") or (op(node) == "Cast" and is_integer(node.outputs[0]))
    return makes_integers and is_tensor(node.inputs[0], FLOAT)


def indices(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Floats that become integers: fp16 is exact only up to 2048, and bf16 up to 256."""
    ends = (node.outputs[0] for node in walk(model.graph) if _rounds(node) or op(node) in ("Mod", "Range"))
    for node in _making_coordinates(ends):
        yield node, "computes a shape, an index or an integer"


def lengths(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A speech model rounds a duration for each token. In 16 bits one of so many flips, and the shape changes."""
    sizes = (operand(node, index) for node in walk(model.graph) for index in _SIZE_INPUTS.get(op(node), ()))
    arithmetic = upstream(sizes, lambda node: is_plain(node) and op(node) not in _SELECTING, sources)
    durations = (node.outputs[0] for node in arithmetic if _rounds(node) and not _is_count(node.outputs[0]))
    for node in upstream(durations, lambda _: True, sources):
        yield node, "predicts a length, which the least error could round the other way"


def _is_count(value: ir.Value) -> bool:
    """Whether it is one number for each row of the batch. That flips as seldom as any other decision."""
    is_column = value.shape is not None and all(each == 1 for each in list(value.shape)[1:])
    return size(value) == 1 or (
        is_column and any(op(node).startswith("Reduce") for node in upstream([value], is_plain))
    )


def large_integers(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Elsewhere such integers stay fp32 by themselves, as the widest input. Only a heavy op would cast them down."""
    small: set[ir.Value] = set()
    large = []
    for node in walk(model.graph):
        source, result = operand(node, 0), node.outputs[0]
        is_small = source is not None and (source.dtype in SMALL_TYPES or source in small)
        if op(node) == "OneHot" or (
            is_small and op(node) in MOVEMENT | {"Cast"} and op(node) not in ("Concat", "Where")
        ):
            small.add(result)
        elif op(node) == "Cast" and is_integer(operands(node)[0]) and result.dtype == FLOAT:
            large.append(result)
    moved = [value for node in downstream(large, lambda node: op(node) in MOVEMENT) for value in node.outputs]
    for value in (*large, *moved):
        for node in readers(value):
            if op(node) in HEAVY:
                yield node, "reads integers that may be too large for 16 bits"


def is_square(node: ir.Node) -> bool:
    return op(node) == "Pow" or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])


def sums(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Sums and squares overflow fp16 long before their terms do.

    What follows a sum stays fp32 by itself, as the widest input of each op, up to the division that brings it back.
    """
    ends = []
    for node in walk(model.graph):
        if op(node) in SUMS:
            yield node, "sums many values"
        if op(node) in SUMS or op(node) in ("Sqrt", "Log", "Div", "Reciprocal", "GlobalAveragePool", "AveragePool"):
            ends.append(operands(node)[op(node) == "Div"])

    def follow(node: ir.Node) -> list[ir.Value]:
        return [] if is_square(node) else operands(node)

    for node in upstream(ends, lambda node: is_square(node) or op(node) in MOVEMENT | {"Add", "Sub", "Sum"}, follow):
        if is_square(node):
            yield node, "squares values on their way into a sum or a root"


def epsilons(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A small number that is added is an epsilon only if something divides by the sum, or takes its root or log."""
    nodes = list(walk(model.graph))
    guarded = upstream((operands(node)[op(node) == "Div"] for node in nodes if op(node) in _STEEP_AT_ZERO), is_plain)
    for node in nodes:
        is_guard = op(node) in ("Max", "Clip") or (op(node) == "Add" and node in guarded)
        numbers = map(scalar, operands(node)) if is_guard else ()
        if any(number and abs(number) < _SMALLEST_NORMAL_FP16 for number in numbers):
            yield node, "applies a small epsilon"


def spectra(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """The power of a pause lies far below fp16's least value, and a Log makes a large error of it.

    All from the signal to the Log stays fp32. Behind other layers, only what comes from the magnitude on.
    """
    nodes = list(walk(model.graph))
    if not (logs := [node for node in nodes if op(node) == "Log"]):
        return
    region = upstream((node.inputs[0] for node in logs), lambda node: op(node) in _SPECTRUM_OPS)
    magnitudes = [node for node in region if is_square(node) or op(node) in _MAGNITUDES]
    layered = downstream((node.outputs[0] for node in learned(model) if node not in region), region.__contains__)
    held = [*magnitudes, *downstream((node.outputs[0] for node in magnitudes), region.__contains__)]
    held += upstream((node.outputs[0] for node in magnitudes if node not in layered), region.__contains__)
    for bank in (node for node in region if _filters_fed_power(node, region)):
        held += upstream(bank.outputs, region.__contains__)
    for node in held if any(op(node) in (*HEAVY, "DFT", "STFT") for node in held) else ():
        yield node, "computes a spectrum on its way into a Log"


def _filters_fed_power(node: ir.Node, region: Container[ir.Node]) -> bool:
    """A layer with no negative weight on an input, with no floor before the Log that would hide faint values."""
    matrices = (array(each, _LARGEST_BANK) for each in operands(node)[:2] if op(node) in HEAVY)
    if not any(each is not None and each.min(initial=0) >= 0 for each in matrices):
        return False
    read = (each for step in upstream(node.outputs, region.__contains__) for each in float_sources(step))
    floors = (each for each in downstream(node.outputs, region.__contains__) if op(each) in ("Add", "Clip", "Max"))
    has_floor = any((scalar(value) or 0) >= _HIGH_FLOOR for each in floors for value in each.inputs[:2])
    return not has_floor and any(each.is_graph_input() and weight(each) is None for each in read)


def flat_images(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """In 16 bits, the weights of an interpolation do not sum to 1. That leaves a ripple on a blank image.

    An instance norm magnifies it, unless padding with zeros has given the image a contrast of its own.
    """

    def keeps_ripple(node: ir.Node) -> bool:
        return is_plain(node) or (op(node) == "Conv" and not is_padded(node))

    nodes = list(walk(model.graph))
    resizes = (node for node in nodes if op(node) in ("Resize", "Upsample"))
    if not (blends := [node for node in resizes if attribute(node, "mode", "nearest") != "nearest"]):
        return
    shapes = shapes_of(model)
    magnified = upstream((node.inputs[0] for node in nodes if is_instance_norm(node, shapes)), keeps_ripple)
    framed = downstream(node.outputs[0] for node in nodes if op(node) == "Conv" and is_padded(node))
    for node in blends:
        if node in magnified and node not in framed:
            yield node, "would leave a ripple on a blank image, which the instance norm after it magnifies"


def stored_biases(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A stored bias such as ALiBi's grows with the distance. At 1000, fp16 rounds a score by a quarter."""

    def carries(node: ir.Node) -> bool:
        is_scaling = op(node) in ("Div", "Mul") and any(scalar(value) for value in node.inputs)
        return is_scaling or op(node) in MOVEMENT | {"Add", "Cast", "Max", "Softmax", "Sub"}

    softmaxes = dict.fromkeys(node for node in walk(model.graph) if op(node) == "Softmax")
    region = upstream((node.inputs[0] for node in softmaxes), lambda node: node not in softmaxes and carries(node))
    tables = dict.fromkeys(value for node in region for value in float_sources(node))
    for node in downstream(filter(_has_slope, tables), lambda node: node in region or node in softmaxes):
        yield node, "adds a large stored bias to attention scores"


def _has_slope(value: ir.Value) -> bool:
    contents = array(value, _LARGEST_BIAS_TABLE)
    return contents is not None and len(np.unique(contents[np.abs(contents) >= _LARGE_BIAS])) >= _BIAS_LEVELS


def convergence(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A loop that runs until its steps are small may never get there in 16 bits. No sample shows that it does.

    With a limit on its steps it ends all the same, but a result for each step would then have another shape.
    """
    for loop in (node for node in walk(model.graph) if op(node) == "Loop"):
        body = attribute(loop, "body")
        shows_steps = any(each.uses() or each.is_graph_output() for each in loop.outputs[len(body.inputs) - 2 :])
        if loop.inputs[0] is not None and (scalar(loop.inputs[0]) or 0) < _NO_LIMIT and not shows_steps:
            continue
        inside = set(walk(body))
        # A loop that ends on a chosen token compares no floats.
        passable = {node for node in inside if op(node) not in ("ArgMax", "ArgMin", "Multinomial", "TopK")}
        tests = upstream(body.outputs[:1], passable.__contains__, sources)
        if any(value.dtype == ir.DataType.FLOAT for node in tests for value in sources(node)):
            for node in upstream(body.outputs[: len(body.inputs) - 1], inside.__contains__, sources):
                yield node, "decides when a loop ends, which rounding could put off"


# These guard the range of a computation. The others guard its digits, and so those of an input that it reads too.
RANGE_RULES: tuple[Rule, ...] = (sums, epsilons, unscaled_features)


def mixed_fills(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    for node in under_mixed_fills(model):
        yield node, "applies masks of unequal fills, which 16 bits cannot tell apart in a row that keeps no key"


# Where two rules name a node, the first gives its reason.
RULES: tuple[Rule, ...] = (
    *(log_of_probabilities, angles, coordinates, indices, large_integers, spectra, stored_biases, mixed_fills),
    *(*RANGE_RULES, lengths, convergence, flat_images),
)
