"""A model that is 16-bit already, as the fp32 model that it was rounded from. That is then converted like any other."""

import math
from collections.abc import Callable, Collection, Container, Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from amp_lists import OpLists

from ..analysis.types import signature_of, type_parameters, type_string
from ..graph.builder import Builder
from ..graph.edit import Editor, as_type
from ..graph.nodes import (
    FLOAT,
    attribute,
    bodies,
    graphs_in,
    is_low,
    key,
    op,
    operand,
    operands,
    scalar,
    values_of,
    walk,
    weight,
)
from ..graph.notes import INFERENCE_FAILURE, ORIGINS, Note
from ..ops import FUSED
from ..options import LOW_TYPES
from .normalise import normalise

# On the main graph.
WAS_16_BIT: Note[bool] = Note("was_16_bit", False)
# The inputs and outputs that were 16-bit, and are to be so again.
LOW_INTERFACE: Note[tuple[tuple[str, ir.DataType], ...]] = Note("low_interface", ())
# Those that stay fp32, for its range.
WIDE_INTERFACE: Note[tuple[str, ...]] = Note("wide_interface", ())

_LOW = tuple(LOW_TYPES.values())
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
# GELU and HardSigmoid are recognised by these numbers, of which 16 bits keep too few digits.
_WELL_KNOWN = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1 / 6)
# Buckets of relative positions are the floor of log(x) / log(base), which must be exact at the powers of the base.
_LOGS_OF_BASES = tuple(math.log(base) for base in (*(2**power for power in range(1, 13)), 10))
_FP16_LIMIT, _NEAR_FP16_LIMIT = 65504, 64000
_FILL = 1e9  # Several of these add up to a finite number.


def widen(model: ir.Model, low: ir.DataType) -> None:
    """Make a normalised model's 16-bit tensors fp32, unless `_can_widen` says no. No weight is read until it is needed.

    `low` is the type that it will be converted to. Every runtime takes fp16 inputs and outputs, so those are noted to
    come back in any case, and bf16 ones only for bf16.
    """
    graph, nodes, listed = model.graph, list(walk(model.graph)), OpLists.preset()
    narrow = {value: value.dtype for value in values_of(*graphs_in(model.graph)) if value.name and value.dtype in _LOW}
    touched = (node for node in nodes if any(value in narrow for value in (*node.inputs, *node.outputs)))
    fixed = {node for node in touched if _needs_its_types(node, model, listed)}
    if not _can_widen(narrow, fixed, graph):
        return
    casts = [node for node in nodes if op(node) == "Cast" and any(v in narrow for v in (*node.inputs, *node.outputs))]
    builder = Builder(editor := Editor(model))
    for value in narrow:
        _widen_value(value, fixed, builder)
    ends = (value for value in (*graph.inputs, *graph.outputs) if value in narrow and value.dtype == FLOAT)
    interface = {str(value.name): narrow[value] for value in ends}
    WAS_16_BIT.set(graph, True)
    LOW_INTERFACE.set(graph, tuple(interface.items()))
    leave_wide(model, [name for name, dtype in interface.items() if dtype not in (ir.DataType.FLOAT16, low)])
    for node in (node for node in nodes if node not in fixed):
        widen_attributes(node)
        if op(node) == "Clip" and _is_overflow_clamp(node):
            _bypass(node, editor)
    for node in casts:
        if node.outputs[0].dtype == FLOAT:
            node.attributes.add(ir.AttrInt64("to", FLOAT))
        if operands(node)[0].dtype == node.outputs[0].dtype == FLOAT:
            _bypass(node, editor)
    for value, dtype in narrow.items():
        _restore_digits(value, dtype)
    INFERENCE_FAILURE.set(graph, "")  # Types that did not match may have been its cause.
    normalise(model)


def restore_fills(masks: Iterable[ir.Value]) -> None:
    """A mask's fill of -65504 swallows the scores in fp16, as a larger one did in fp32. Let it do so again."""

    def restored(contents: np.ndarray) -> np.ndarray:
        return np.where(np.abs(contents) == _FP16_LIMIT, np.sign(contents) * _FILL, contents).astype(np.float32)

    for value in masks:
        if (tensor := weight(value)) is not None:
            _recompute(value, tensor, restored, FLOAT)
        elif (maker := value.producer()) is not None and op(maker) == "ConstantOfShape":
            maker.attributes.add(ir.AttrTensor("value", ir.tensor(restored(attribute(maker, "value").numpy()))))


def leave_wide(model: ir.Model, names: Collection[str]) -> None:
    """Do not make these inputs or outputs 16-bit again."""
    graph = model.graph
    LOW_INTERFACE.set(graph, tuple(each for each in LOW_INTERFACE.of(graph) if each[0] not in names))
    WIDE_INTERFACE.set(graph, (*WIDE_INTERFACE.of(graph), *names))


def low_before(model: ir.Model, low: ir.DataType) -> set[ir.Value]:
    """The inputs and outputs that had this type before the model was widened."""
    before, graph = dict(LOW_INTERFACE.of(model.graph)), model.graph
    return {value for value in (*graph.inputs, *graph.outputs) if before.get(str(value.name)) == low}


def restore_interface(model: ir.Model) -> None:
    """Cast the inputs and outputs that are to be 16-bit again, where the plan has left them fp32."""
    graph, wanted = model.graph, dict(LOW_INTERFACE.of(model.graph))
    builder = Builder(Editor(model))
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if value.name not in wanted or value.dtype != FLOAT:
            continue
        if value.producer() is not None:
            _return_through_cast(value, wanted[value.name], builder)
            continue
        retype(value, wanted[value.name])
        if uses := value.uses():
            wide = builder.after(value).add("Cast", value, name=f"{value.name}_fp32", shape=value.shape, to=FLOAT)
            for node, index in uses:
                node.replace_input_with(index, wide)


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    """Change a value's element type, and that of its stored contents if it has any."""
    value.type = with_elements(value.type, dtype)
    if (tensor := value.const_value) is not None:
        _recompute(value, tensor, partial(as_type, dtype=dtype.numpy()), dtype)


def _recompute(
    value: ir.Value, tensor: ir.TensorProtocol, function: Callable[[np.ndarray], np.ndarray], dtype: ir.DataType
) -> None:
    shape = ir.Shape(tensor.shape.numpy())
    value.const_value = ir.LazyTensor(lambda: ir.Tensor(function(tensor.numpy()), dtype), dtype, shape, name=value.name)


def with_elements(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(with_elements(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def widen_attributes(node: ir.Node) -> None:
    """Those that name or hold a 16-bit type, but for that of a Cast."""
    for name in _TYPE_ATTRIBUTES:
        if attribute(node, name) in _LOW:
            node.attributes.add(ir.AttrInt64(name, FLOAT))
    if op(node) == "ConstantOfShape" and (fill := attribute(node, "value")) is not None and fill.dtype in _LOW:
        node.attributes.add(ir.AttrTensor("value", ir.tensor(fill.numpy().astype(np.float32))))
    if op(node) == "Optional" and (held := attribute(node, "type")) is not None and held.type.dtype in _LOW:
        node.attributes.add(ir.AttrTypeProto("type", ir.TypeAndShape(with_elements(held.type, FLOAT), held.shape)))


def _needs_its_types(node: ir.Node, model: ir.Model, listed: OpLists) -> bool:
    """Whether too little is known of it to say that it would do the same, and as fast, after a conversion."""
    formal, name = signature_of(node, model), op(node)
    if formal is None or name == "BitCast" or (node.domain and name not in FUSED and listed.kind(name) is None):
        return True
    slots = type_parameters(node, formal)
    if name != "Cast" and not list(bodies(node)) and any(value.type is None for value, _ in slots):
        return True
    return any(is_low(value) and type_string(FLOAT) not in formal.allowed.get(param, ()) for value, param in slots)


def _can_widen(narrow: Collection[ir.Value], fixed: Collection[ir.Node], graph: ir.Graph) -> bool:
    edges = {*graph.inputs, *graph.outputs, *(value for node in fixed for value in (*node.inputs, *node.outputs))}
    # An fp32 model that only casts down and up again rounds on purpose.
    is_16_bit = any(
        value in edges or any(op(node) != "Cast" for node in (value.producer(), *value.consumers())) for value in narrow
    )
    # The planner gives quantised activations fp32 neighbours, which would be slower than those that they have.
    is_quantised = any(
        op(node).endswith("QuantizeLinear") and weight(node.inputs[0]) is None
        for value in narrow
        for node in value.consumers()
    )
    # No Cast takes a sequence or an optional, or reaches into the body of an unknown op.
    can_cast = all(is_low(value) for value in narrow if value in edges)
    has_body = any(list(bodies(node)) for node in fixed)
    return is_16_bit and can_cast and not has_body and not is_quantised


def _restore_digits(value: ir.Value, dtype: ir.DataType) -> None:
    """A number that is the rounding of a well-known one becomes that one again."""
    if (tensor := weight(value)) is None or tensor.size != 1 or tensor.dtype != FLOAT:
        return
    if any(op(node) == "Equal" for node in value.consumers()):
        return
    divides_log = any(op(node) == "Div" and op(operands(node)[0].producer()) == "Log" for node in value.consumers())
    for exact in _LOGS_OF_BASES if divides_log else _WELL_KNOWN:
        if float(np.array(exact, dtype.numpy())) == scalar(value):
            value.const_value = ir.tensor(np.full(tensor.shape.numpy(), exact, np.float32), name=value.name)


def _widen_value(value: ir.Value, fixed: Container[ir.Node], builder: Builder) -> None:
    """A node that needs its types goes on reading and making 16 bits, through a Cast where its neighbour does not."""
    dtype, uses = value.dtype, value.uses()
    assert dtype is not None
    stays = value.producer() in fixed or (weight(value) is not None and any(node in fixed for node, _ in uses))
    if not stays:
        retype(value, FLOAT)
    others = [(node, index) for node, index in uses if (node in fixed) != stays]
    is_returned = stays and value.is_graph_output() and value.graph is not builder.editor.model.graph
    if not others and not is_returned:
        return
    cast = builder.after(value).cast(value, FLOAT if stays else dtype)
    for node, index in others:
        node.replace_input_with(index, cast)
    if is_returned:
        _replace_output(value, cast)


def _replace_output(old: ir.Value, new: ir.Value) -> None:
    assert old.graph is not None
    for index, output in enumerate(outputs := old.graph.outputs):
        if output is old:
            outputs[index] = new


def _return_through_cast(value: ir.Value, dtype: ir.DataType, builder: Builder) -> None:
    cast = builder.after(value).cast(value, dtype)
    cast.name, value.name = value.name, builder.editor.name(f"{value.name}_fp32")
    cast.doc_string = value.doc_string
    _replace_output(value, cast)


def _is_overflow_clamp(node: ir.Node) -> bool:
    """As in T5: a Clip to fp16's range, or a little less once something has overflowed. fp32 needs none."""

    def choices(value: ir.Value | None) -> list[float]:
        maker = None if value is None else value.producer()
        while maker is not None and op(maker) in ("Cast", "Identity", "Neg"):
            maker = operands(maker)[0].producer()
        if maker is None or op(maker) != "Where":
            return [0]
        return [scalar(each) or 0 for each in maker.inputs[1:]]

    bounds = [choices(operand(node, index)) for index in (1, 2)]
    return all(_NEAR_FP16_LIMIT < abs(number) <= _FP16_LIMIT for each in bounds for number in each)


def _bypass(node: ir.Node, editor: Editor) -> None:
    """Let the node's readers read its first input. An output keeps its name."""
    source, result = operands(node)[0], node.outputs[0]
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    elif (maker := source.producer()) is not None and maker.graph is node.graph and not source.is_graph_output():
        before = key(maker)
        editor.replace(result, source)
        renamed = (each._replace(output=key(maker)) if each.output == before else each for each in ORIGINS.of(maker))
        ORIGINS.set(maker, tuple(renamed))
    else:
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
