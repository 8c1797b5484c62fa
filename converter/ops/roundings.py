"""Where the 16-bit kernels of standard ops round inside. A target's table says which of these models apply to it."""

from collections.abc import Sequence
from itertools import combinations
from math import prod

import numpy as np
import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, INT64, array, attributes, op, operands, other_operand, producer, rank, sole_reader
from .activations import coarse_sigmoid, coarse_softplus, coarse_swish, plain_gelu
from .base import END, Decomposer, define, rounded_factors

_USUAL_SIZE = 64  # Of an axis that is not fixed.
_DEEP, _NARROW, _PARTS = 512, 4, 8


def _product_in_parts(g: Decomposer) -> list[ir.Value]:
    """cuBLAS may cut a deep sum into parts to fill the GPU, and ONNX Runtime lets it join them in 16 bits.

    That adds to the error of the operands only if a part's terms share a sign and the parts cancel, as in a difference
    of two means. Such a product has few columns, and the others are left whole, which keeps the check fast.
    """
    rounded_factors(g)
    (a, b, bias), settings = g.inputs(3), attributes(g.node)
    left, right = (-2 if settings.get("transA") else -1), (-1 if settings.get("transB") else -2)
    sizes = [*(b.shape or ()), 1] if rank(b) == 1 else list(b.shape or (None, None))
    depth, width = sizes[right], sizes[-3 - right]
    if not isinstance(depth, int) or not isinstance(width, int) or depth < _DEEP or depth <= _NARROW * width:
        return []
    lengths = [(depth + part) // _PARTS for part in range(_PARTS)]
    sides = ((a, left), (b, 0 if rank(b) == 1 else right))
    cuts = (g.add("Split", each, axis=axis, split=lengths, outputs=_PARTS) for each, axis in sides)
    zero = [g.constant([0], FLOAT)] if op(g.node) == "Gemm" else []  # Before opset 11 it needs a bias.
    pairs = zip(*(producer(each).outputs for each in cuts), strict=True)
    total = g.plus(*(g.stored(g.add(op(g.node), *pair, *zero, **settings)) for pair in pairs))
    return [total if bias is None else g.add("Add", total, g.times(bias, settings.get("beta", 1)))]


def _sum_first(g: Decomposer) -> list[ir.Value]:
    """The sum is stored before it is divided or its log is taken, and a mean's divisor has 16 bits too."""
    total = g.watched(g.add("ReduceSum", *g.node.inputs, **attributes(g.node)), "sum")
    if op(g.node) == "ReduceMean":
        whole, results = (g.cast(g.add("Size", each), FLOAT) for each in (g.x, total))
        g.watched(g.add("Div", whole, g.add("Max", results, 1)), "count")
    return []


def as_folded(g: Decomposer, kernel: ir.Value) -> ir.Value:
    """The runtime folds a constant factor after a Conv into its 16-bit weights, which may underflow or overflow."""
    result, axes = g.node.outputs[0], rank(kernel)
    if not axes or (product := sole_reader(result)) is None or op(product) != "Mul":
        return kernel
    factor, by_channel = array(other_operand(product, result)), (*list(kernel.shape or ())[:1], *[1] * (axes - 2))
    if factor is None or (factor.size != 1 and factor.shape not in (by_channel, (1, *by_channel))):
        return kernel
    each = g.constant(np.where(factor == 0, 1, factor).reshape(-1, *[1] * (axes - 1)), FLOAT)
    return g.add("Div", g.stored(g.add("Mul", kernel, each)), each, shape=kernel.shape)


def _convolution(g: Decomposer) -> list[ir.Value]:
    x, weights, bias = g.inputs(3)
    kernel = as_folded(g, weights) if op(g.node) == "Conv" else weights
    return [] if bias is None and kernel is weights else [convolve(g, op(g.node), x, kernel, bias)]


def convolve(g: Decomposer, name: str, x: ir.Value, weights: ir.Value, bias: ir.Value | None) -> ir.Value:
    """cuDNN adds the bias in a kernel of its own, so a sum that the bias cancels has been rounded already."""
    count = rank(weights) or rank(x) or rank(g.node.outputs[0])
    if bias is None or g.stores is None or count is None:
        return g.add(name, x, weights, *filter(None, [bias]), **attributes(g.node))
    return _biased(g, g.add(name, x, weights, **attributes(g.node)), bias, count)


def _biased(g: Decomposer, total: ir.Value, bias: ir.Value, axes: int) -> ir.Value:
    return g.add("Add", g.stored(total), g.add("Reshape", bias, [-1, *[1] * (axes - 2)]))


def _deformable_convolution(g: Decomposer) -> list[ir.Value]:
    """It adds its bias as cuDNN does. Its kernel takes only images."""
    x, weights, offsets, bias, mask = g.inputs(5)
    return [] if bias is None else [_biased(g, g.copy(g.node, x, weights, offsets, None, mask), bias, 4)]


def _upsample(g: Decomposer) -> list[ir.Value]:
    """The step between two neighbours is multiplied by a distance in new pixels, before the scale divides it."""
    if g.setting("mode") != "nearest":
        scales = g.inputs(2)[1] or g.constant(g.setting("scales"), FLOAT)
        step = g.add("Sub", g.add("ReduceMax", g.x, keepdims=0), g.add("ReduceMin", g.x, keepdims=0))
        g.watched(g.add("Mul", step, g.add("ReduceMax", scales, keepdims=0)), "step")
    return []


def _elu(g: Decomposer) -> list[ir.Value]:
    """For Selu and Celu too. The exponential is stored before 1 is taken from it."""
    alpha, negative = g.setting("alpha"), g.add("Neg", g.add("Relu", g.add("Neg", g.x)))
    exponential = g.stored(g.add("Exp", g.times(negative, 1 / alpha if op(g.node) == "Celu" else 1)))
    result = g.add("Add", g.add("Relu", g.x), g.times(g.add("Sub", exponential, 1), alpha))
    return [g.times(result, g.setting("gamma", 1))]


def unrounded_maker(value: ir.Value) -> ir.Node | None:
    """Behind the Casts that round it."""
    while (node := value.producer()) is not None and op(node) == "Cast":
        value = operands(node)[0]
    return node


def is_swish(sigmoid: ir.Node) -> bool:
    """Whether it is that of x * Sigmoid(x) or x * Sigmoid(alpha * x), which the runtime makes a QuickGelu."""
    x, result = operands(sigmoid)[0], sigmoid.outputs[0]
    if (product := sole_reader(result)) is None or op(product) != "Mul":
        return False
    factors = operands(scaling) if (scaling := unrounded_maker(x)) is not None and op(scaling) == "Mul" else []
    return other_operand(product, result) in (x, *factors)


def _sigmoid(g: Decomposer) -> list[ir.Value]:
    """Only fp16 has a kernel that is fp32 inside."""
    return [coarse_sigmoid(g, g.x)] if g.stores == ir.DataType.BFLOAT16 or is_swish(g.node) else []


def _instance_norm(g: Decomposer) -> list[ir.Value]:
    """One image goes to cuDNN. For more, the mean, the variance and epsilon are stored, and so is each step after."""
    if list(g.x.shape or ())[:1] == [1]:
        return []
    g.require_opset(9)
    x, (scale, bias) = g.add("Reshape", g.x, [0, 0, -1]), (g.add("Reshape", each, [-1, 1]) for each in g.inputs(3)[1:])
    mean = g.add("ReduceMean", x, axes=[2])
    centred = g.add("Sub", x, mean)
    variance = g.stored(g.add("ReduceMean", g.add("Mul", centred, centred), axes=[2]))
    root = g.stored(g.add("Sqrt", g.stored(g.add("Add", variance, g.rounded(g.setting("epsilon"))))))
    scaled = g.stored(g.add("Mul", scale, g.stored(g.add("Sub", x, g.stored(mean)))))
    result = g.add("Reshape", g.add("Add", g.stored(g.add("Div", scaled, root)), bias), g.add("Shape", g.x))
    return [g.add("Where", g.add("Greater", g.size(g.x, 0), 1), result, g.copy(g.node, *g.node.inputs))]


def einsum_in_pairs(g: Decomposer, shapes: Sequence[Sequence[object]] = ()) -> ir.Value:
    """As Einsums of two operands: from the left, or, given the shapes, the pair with the smallest product first."""
    # A dot stands for the axes of an ellipsis.
    given, arrow, result = g.setting("equation").replace(" ", "").replace("...", ".").partition("->")
    terms, values = given.split(","), operands(g.node)
    if not arrow:
        result = "." * ("." in given) + "".join(sorted(filter(lambda x: x.isalpha() and given.count(x) == 1, given)))
    sizes = {
        letter: size
        for term, dims in zip(terms, shapes, strict=False)
        for letter, size in zip(term.replace(".", "." * (len(dims) - len(term) + 1)), dims, strict=False)
        if isinstance(size, int) and size > 1
    }

    def product_of(pair: Sequence[int]) -> str:
        needed = "." + result + "".join(term for index, term in enumerate(terms) if index not in pair)
        return "".join(dict.fromkeys(letter for index in pair for letter in terms[index] if letter in needed))

    def einsum(indices: Sequence[int], made: str) -> ir.Value:
        equation = f"{','.join(terms[index] for index in indices)}->{made}".replace(".", "...")
        return g.add("Einsum", *(values[index] for index in indices), equation=equation)

    while len(terms) > 2:
        pairs = list(combinations(range(len(terms)), 2)) if shapes else [(0, 1)]
        first, second = min(pairs, key=lambda pair: prod(sizes.get(each, _USUAL_SIZE) for each in product_of(pair)))
        made = product_of((first, second))
        values[first], terms[first] = g.stored(einsum((first, second), made)), made
        del values[second], terms[second]
    # An axis that only one operand has is summed before the product is taken.
    for index, term in enumerate(terms if g.stores and len(terms) > 1 else ()):
        if set(made := product_of([index])) != set(term):
            values[index], terms[index] = g.stored(einsum([index], made)), made
    return einsum(range(len(terms)), result)


def _scatter(g: Decomposer) -> list[ir.Value]:
    """Each update is an atomic operation in 16 bits. Round n of the loop applies the nth update of every element."""
    if (reduction := g.setting("reduction")) not in ("add", "mul"):
        return []
    data, indices, updates = g.inputs(3)
    flat, shape = g.add("Reshape", data, [-1]), g.add("Shape", data)
    numbered = g.add("Reshape", g.add("Range", 0, g.size(flat, 0), 1), shape)
    if op(g.node) == "ScatterND":
        places = g.add("GatherND", numbered, indices)
    else:
        places = g.add("GatherElements", numbered, indices, axis=g.setting("axis"))
    places, updates = (g.add("Reshape", each, [-1]) for each in (places, updates))
    zeros, ones = (g.add("Expand", g.constant(n), g.add("Shape", like)) for n, like in ((0, flat), (1, places)))
    counts = g.add("ScatterElements", zeros, places, ones, reduction="add")
    starts = g.add("CumSum", counts, 0, exclusive=1)
    sorting = producer(g.add("TopK", places, g.add("Shape", places), largest=0, outputs=2))
    # The last entry changes nothing, and is for the elements that have had all their updates.
    neutral = g.constant([reduction == "mul"], FLOAT)
    ordered = g.add("Concat", g.add("Gather", updates, sorting.outputs[1]), neutral, axis=0)

    def step(b: Decomposer, number: ir.Value, total: ir.Value) -> list[ir.Value]:
        picked = b.add("Where", b.add("Less", number, counts), b.add("Add", starts, number), -1)
        return [b.stored(b.add(reduction.title(), total, b.add("Gather", ordered, picked)))]

    most = g.add("ReduceMax", g.add("Concat", counts, [0], axis=0), keepdims=0)
    return [g.add("Reshape", g.loop(most, [flat], step)[0], shape)]


def _recurrence(g: Decomposer) -> list[ir.Value]:
    """cuDNN is asked for 16-bit arithmetic, so the gates and the state are stored at each step."""
    name, (x, weights, recurrent, bias, lengths, *initial) = op(g.node), g.inputs(7)
    g.refuse("activation_alpha", "activation_beta", "clip", "input_forget", "layout")
    g.require_opset(11)
    usual = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}[name]
    if list(attributes(g.node).get("activations", usual)) not in (usual, usual * 2):
        raise NearMiss("it has unusual activations")
    if name == "GRU" and not g.setting("linear_before_reset"):
        raise NearMiss("cuDNN has no such GRU")
    steps, size = g.size(x, 0), g.add("Concat", g.size(x, [1]), g.size(recurrent, [2]), axis=0)
    zeros = g.add("Expand", g.constant(0, FLOAT), size)
    ends = steps if lengths is None else g.add("Reshape", g.cast(lengths, INT64), [-1, 1])

    def one_way(index: int, is_reversed: bool) -> list[ir.Value]:
        w, r = (g.add("Transpose", g.add("Gather", each, index)) for each in (weights, recurrent))
        biases = g.parts(g.add("Gather", bias, index), 2) if bias else [None, None]
        given = initial[: 2 if name == "LSTM" else 1]
        states = [g.add("Gather", each, index) if each else zeros for each in given]

        def step(b: Decomposer, number: ir.Value, *old: ir.Value) -> list[ir.Value]:
            time = b.add("Sub", b.add("Sub", steps, 1), number) if is_reversed else number
            products = (b.stored(b.add("MatMul", *each)) for each in ((b.add("Gather", x, time), w), (old[0], r)))
            fed, kept = map(b.plus, products, biases)
            new, is_real = _cell(b, name, fed, kept, old), b.add("Less", time, ends)
            states = [b.add("Where", is_real, *each) for each in zip(new, old, strict=True)]
            return [*states, b.add("Where", is_real, new[0], 0)]

        *last, history = g.loop(steps, states, step)
        if is_reversed:
            history = g.add("Slice", history, [-1], [-END], [0], [-1])
        return [g.add("Unsqueeze", history, axes=[1]), *(g.add("Unsqueeze", each, axes=[0]) for each in last)]

    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[g.setting("direction")]
    results = zip(*(one_way(*each) for each in enumerate(directions)), strict=True)
    return [g.add("Concat", *each, axis=0 if place else 1) for place, each in enumerate(results)]


def _cell(g: Decomposer, name: str, fed: ir.Value, kept: ir.Value, old: Sequence[ir.Value]) -> list[ir.Value]:
    """The new state, from the products with the input and with the old state."""

    def stored(kind: str, *inputs: ir.Value | float) -> ir.Value:
        return g.stored(g.add(kind, *inputs))

    if name == "RNN":
        return [stored("Tanh", g.plus(fed, kept))]
    if name == "GRU":
        pairs = list(zip(g.parts(fed, 3), g.parts(kept, 3), strict=True))
        update, reset = (stored("Sigmoid", g.plus(*each)) for each in pairs[:2])
        candidate = stored("Tanh", g.plus(pairs[2][0], g.add("Mul", reset, pairs[2][1])))
        return [g.plus(g.add("Mul", update, old[0]), g.add("Mul", g.add("Sub", 1, update), candidate))]
    *gates, candidate = g.parts(g.plus(fed, kept), 4)
    entering, leaving, remaining = (stored("Sigmoid", each) for each in gates)
    cell = g.plus(g.add("Mul", remaining, old[1]), g.add("Mul", entering, stored("Tanh", candidate)))
    return [stored("Mul", leaving, stored("Tanh", cell)), cell]


for _names, _model in {
    "Celu Elu Selu": _elu,
    "Conv ConvTranspose": _convolution,
    "DeformConv": _deformable_convolution,
    "Einsum": lambda g: [einsum_in_pairs(g)],
    "GRU LSTM RNN": _recurrence,
    "Gelu": lambda g: [plain_gelu(g, g.x, g.setting("approximate"))],
    "Gemm MatMul": _product_in_parts,
    "HardSigmoid LeakyRelu ThresholdedRelu com.microsoft.TransposeMatMul": rounded_factors,
    "InstanceNormalization": _instance_norm,
    "Mean": lambda g: [g.times(g.plus(*operands(g.node)), 1 / len(g.node.inputs))],
    "ReduceLogSum ReduceMean": _sum_first,
    "ScatterElements ScatterND": _scatter,
    "Sigmoid": _sigmoid,
    "Softplus": lambda g: [coarse_softplus(g)],
    "Sum": lambda g: [g.plus(*operands(g.node))] if len(g.node.inputs) > 2 else [],
    "Swish": coarse_swish,
    "Upsample": _upsample,
}.items():
    for _name in _names.split():
        define(_name, is_fused=False, emulate=_model)
