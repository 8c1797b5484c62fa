"""What the schema and the target allow: which of a node's float32 inputs and outputs can be 16-bit together."""

from typing import NamedTuple

import onnx_ir as ir

from ..analysis.types import signature_of, type_string
from ..graph.nodes import COMPOSITE_DOMAIN, FLOAT, SHAPE_READERS, bodies, is_tensor, op, operands, opset_of
from ..graph.notes import PARAMETERS_FOLDED
from ..ops import DEQUANTISERS, FUSED, RANDOM
from ..options import Options
from ..targets import TARGETS
from ..transforms.widen import WAS_16_BIT
from .plan import Refusal

# These take any float type, so no Cast ever goes in front of them.
ANY_INPUT = SHAPE_READERS | {"Cast"}
ROUNDS_INSIDE = "rounds-inside"  # The rule for a kernel that is not known to be safe.


class Slots(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def low_slots(node: ir.Node, model: ir.Model, options: Options) -> Slots | Refusal:
    """For a node that has float32 data. Only the user's own choice makes it 16-bit where the kernel is not safe."""
    name, slots = op(node), _possible_slots(node, model, options)
    is_left_to_lists = options.lists_only or name in options.lists.chosen or options.lists.kind(name) is None
    if isinstance(slots, Refusal) or is_left_to_lists or node.domain == COMPOSITE_DOMAIN:
        return slots
    why = TARGETS[options.target].why_unsafe(name, node, options.dtype, was_16_bit=WAS_16_BIT.of(model.graph))
    return Refusal(ROUNDS_INSIDE, why) if why else slots


def _possible_slots(node: ir.Node, model: ir.Model, options: Options) -> Slots | Refusal:
    name, opset, target = op(node), opset_of(node, model), options.kernels
    inputs = tuple(index for index, value in enumerate(node.inputs) if is_tensor(value, FLOAT))
    outputs = tuple(index for index, value in enumerate(node.outputs) if value.name and is_tensor(value, FLOAT))
    values = [*operands(node), *(value for value in node.outputs if value.name)]
    no_kernel = Refusal("kernel", f"{target.name} has no {options.dtype} kernel for it at opset {opset}")
    if (formal := signature_of(node, model)) is None:
        return Refusal("schema", "an unknown op keeps its types")
    if any(not isinstance(value.type, ir.TensorType) for value in values):
        return Refusal("schema", "sequences, optionals and values of unknown type cannot be cast")
    if not target.supports("Cast", model.opset_imports.get("", 0), options.dtype):
        return no_kernel
    if name in ANY_INPUT or name == "If":
        return Slots((), outputs) if target.supports(name, opset, options.dtype) or name == "Cast" else no_kernel
    if any(bodies(node)):
        return Refusal("schema", "state that is carried from one iteration to the next keeps its type")
    if name in RANDOM:
        return Refusal("schema", "random numbers are drawn in fp32")
    if TARGETS[options.target].refuses_form(name, node):
        return Refusal("kernel", f"{target.name} has no {options.dtype} kernel for this form of it")
    if node.domain == COMPOSITE_DOMAIN:
        return Slots(inputs, outputs)

    params = list(dict.fromkeys(formal.input_param(index) for index in inputs))
    if name == "ConstantOfShape":
        params = [formal.output_param(0)]
    if name in DEQUANTISERS and inputs == (1,):  # Its result has the type of its scale, or is told to.
        types = dict.fromkeys((formal.input_param(1), formal.output_param(0)), type_string(options.low))
        types[formal.input_param(0)] = type_string(values[0].dtype or FLOAT)
        return Slots(inputs, outputs) if target.has_kernel(name, opset, types) else no_kernel
    if not params or (0 in outputs and formal.output_param(0) not in params):
        return Refusal("schema", "the type of its result does not follow its inputs")
    named = () if PARAMETERS_FOLDED.of(node) else options.lists.fp32_params.get(name, ())
    kept = {
        formal.input_param(index)
        for index in inputs
        if formal.input_names[min(index, len(formal.input_names) - 1)] in named
    }
    mixed = Refusal("fp32-params", f"its parameters keep fp32 values, and {target.name} has no kernel for that mix")
    if params[0] in kept:
        return mixed
    low = type_string(options.low)
    free = [param for param in params if param not in kept and low in formal.allowed.get(param, ())]
    for lowered in (free, free[:1]) if params[0] in free else ():
        if target.has_kernel(name, opset, {param: low if param in lowered else type_string(FLOAT) for param in params}):
            # A fused op gives a result whose type no input settles, such as a first cache, the type of its data.
            unbound = {formal.output_param(index) for index in outputs if name in FUSED} - set(params)
            follow = {*lowered, *(param for param in unbound if "tensor(float16)" in formal.allowed.get(param, ()))}
            return Slots(
                tuple(index for index in inputs if formal.input_param(index) in lowered),
                tuple(index for index in outputs if formal.output_param(index) in follow),
            )
    return mixed if kept and target.supports(name, opset, options.dtype) else no_kernel
