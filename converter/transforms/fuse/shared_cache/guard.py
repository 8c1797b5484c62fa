"""Making a model with a shared cache fail on the calls that it would get wrong.

`SharedCache.refusal` lists them. GroupQueryAttention itself refuses several new tokens on a past in a batch. In a
shared buffer, the past is at least as long as the mask, and the mask's ones say how much of it is filled.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ....analysis.flow import downstream
from ....analysis.shapes.grids import INTEGERS
from ....graph.builder import Builder
from ....graph.edit import Editor
from ....graph.guards import joined, one_if_zero, require_zeros
from ....graph.metadata import SharedCache
from ....graph.nodes import BOOL, FLOAT, INT64, op, operands, producer, rank
from ....graph.notes import EQUAL_AXES, EqualAxes
from ....ops.attention import GROUP_QUERY_ATTENTION

_LENGTHS_INPUT = 5


def guard(model: ir.Model, form: SharedCache, pasts: Sequence[ir.Value]) -> None:
    graph, inputs = model.graph, {value.name: value for value in model.graph.inputs}
    equal = [((str(each.name), 2), (form.past, 2)) for each in pasts if each.name != form.past]
    equal += [((name, (rank(inputs[name]) or 0) - 1), (form.tokens, 1)) for name in form.positions]
    EQUAL_AXES.set(graph, tuple(dict.fromkeys((*EQUAL_AXES.of(graph), *(EqualAxes(*each, False) for each in equal)))))

    layers = [node for node in graph if op(node) == GROUP_QUERY_ATTENTION]
    builder = Builder(Editor(model), layers[0])
    faults = _faults(builder, form, layers[0])
    dtype = layers[0].outputs[0].dtype or FLOAT
    divisor = one_if_zero(builder, faults, dtype, "shared_cache_needs_right_padding_and_positions_from_0")
    later = downstream(node.outputs[0] for node in layers)
    for node in (each for each in layers if each not in later):
        result = node.outputs[0]
        uses = list(result.uses())
        guarded = builder.after(result).add("Div", result, divisor, shape=result.shape)
        for reader, index in uses:
            reader.replace_input_with(index, guarded)
        if result.is_graph_output():
            result.name, guarded.name = guarded.name, result.name
            graph.outputs[list(graph.outputs).index(result)] = guarded


def _faults(builder: Builder, form: SharedCache, layer: ir.Node) -> ir.Value:
    """0 if the mask and the positions are those that the layer takes them to be, and else at least 1."""
    inputs = {value.name: value for value in builder.editor.model.graph.inputs}
    add, places = builder.add, ((form.mask, 1), (form.tokens, 1), (form.past, 2))
    total, new, past = (builder.size(inputs[name], [axis]) for name, axis in places)

    def excess(size: ir.Value, most: ir.Value | int) -> ir.Value:
        """Above 0 if there is any. Opset 11 has no Max of integers."""
        gap = add("Sub", size, most)
        return add("Add", gap, add("Abs", gap))

    def ramp(start: ir.Value, count: ir.Value) -> ir.Value:
        """A Range reads its bounds on the host and writes on the GPU, so no copy bars CUDA graphs."""
        bounds = (add("Squeeze", each, axes=[0]) for each in (start, add("Add", start, count)))
        return add("Range", *bounds, 1)

    # The nodes that the layer counts each row's tokens with.
    last = operands(producer(layer.inputs[_LENGTHS_INPUT]))[0]
    flags = last
    while op(flags.producer()) != "Cast":
        flags = operands(producer(flags))[0]
    unshared = excess(total, past)
    gaps = [add("Mul", unshared, add("Sub", add("Sub", total, past), new)), excess(total, form.longest)]
    flags = require_zeros(builder, flags, gaps, f"mask_must_cover_past_and_new_tokens_up_to_{form.longest}")

    # On a past of its own, no row may be padded. The ramp then starts so low that all of it counts as real.
    last = add("Unsqueeze", add("Cast", last, to=INT64), axes=[1])
    is_later = add("Cast", add("Mul", unshared, past), to=BOOL)
    start = add("Mul", add("Cast", is_later, to=INT64), add("Neg", total))
    is_padding = add("Greater", ramp(start, total), last)
    parts = [add("Sub", add("Where", is_padding, builder.constant(0, FLOAT), 1), flags)]
    if form.positions:
        counted = ramp(builder.constant([0]), new)
        at_end = add("Add", last, ramp(add("Sub", [1], new), new))
        # In a first step that is padded, a row's tokens end before the last place.
        if builder.opset >= 12:
            expected = add("Max", at_end, counted)
        else:
            expected = add("Where", add("Greater", at_end, counted), at_end, counted)
        is_padding = add("Greater", counted, last)
    for name in form.positions:
        gap = add("Where", is_padding, 0, add("Sub", builder.cast(inputs[name], INT64), expected))
        gap = add("Cast", gap, to=FLOAT)
        if (outer := (rank(inputs[name]) or 0) - 2) > 0:
            gap = add("ReduceSum", add("Abs", gap), axes=list(range(outer)), keepdims=0)
        parts.append(gap)
    faults = add("ReduceSum", add("Abs", joined(builder, parts, axis=1)), keepdims=0)
    return add("Ceil", faults) if inputs[form.mask].dtype not in (BOOL, *INTEGERS) else faults
