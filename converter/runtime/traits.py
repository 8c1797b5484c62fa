"""What a model's graph says about how it should be run."""

import onnx_ir as ir

from ..analysis.flow import downstream, upstream
from ..analysis.roles import roles_of
from ..errors import InputError
from ..graph.nodes import attribute, bodies, op, operand, operands, rank, scalar, size
from ..ops import FUSED, RANDOM
from ..transforms.normalise import normalised_copy

# A replay repeats a run's GPU work and nothing else. These ops decide something on the host in each run.
NEVER_REPLAYED = RANDOM | {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# fmt: off
# For each op, the index from which the host reads its inputs.
HOST_OPERANDS = {
    "AffineGrid": 1, "CenterCropPad": 1, "Col2Im": 1, "ConstantOfShape": 0, "CumSum": 1, "DFT": 1, "Expand": 1,
    "GRU": 4, "LSTM": 4, "MaxUnpool": 2, "OneHot": 1, "Pad": 1, "RNN": 4, "Range": 0, "Reshape": 1, "Resize": 1,
    "STFT": 1, "Slice": 1, "Split": 1, "Squeeze": 1, "Tile": 1, "TopK": 1, "Trilu": 1, "Unsqueeze": 1, "Upsample": 1,
}
# fmt: on


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return [*model.graph.all_nodes(), *(node for each in model.functions.values() for node in each.all_nodes())]


def uses(model: ir.Model, dtype: ir.DataType) -> bool:
    """Whether a node reads or makes this type. The values between nodes need not be typed."""
    return any(
        dtype in (attribute(node, "to"), attribute(node, "dtype"))
        or any(value is not None and value.dtype == dtype for value in (*node.inputs, *node.outputs))
        for node in all_nodes(model)
    )


def has_custom_ops(model: ir.Model) -> bool:
    own = {"", "ai.onnx.ml", "com.microsoft"}
    return any(node.domain not in own and node.op_identifier() not in model.functions for node in all_nodes(model))


def caches(model: ir.Model) -> dict[str, str]:
    """Each input that is a cache, and the output that is fed back to it."""
    if not any((rank(value) or 0) >= 3 and size(value) is None for value in model.graph.inputs):
        return {}
    try:
        roles = roles_of(normalised_copy(model))
    except InputError:  # The runtime takes some models that the converter does not.
        return {}
    return {str(value.name): role.present for value, role in roles.items() if role.present}


def made_from(values: list[ir.Value | None]) -> set[ir.Value | None]:
    """These, and all that they are computed from."""
    return {*values, *(each for node in upstream(values, lambda _: True, operands) for each in operands(node))}


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def replay_obstacle(model: ir.Model) -> str | None:
    """Why one run of the model cannot stand for every run with the same input shapes, or None if it can."""
    graph = model.graph
    if not all(isinstance(value.type, ir.TensorType) for value in (*graph.inputs, *graph.outputs)):
        return "an input or an output is not a tensor"
    for node in graph:
        name = op(node)
        is_training = name == "Dropout" and operand(node, 2) is not None and scalar(operand(node, 2)) != 0
        is_unknown = bool(node.domain) and name not in FUSED  # It may keep state or draw random numbers.
        if name in NEVER_REPLAYED or is_training or is_unknown or any(True for _ in bodies(node)):
            return f"{name} may do different work in each run"

    # Follow the inputs' values, but not their shapes.
    fed = [value for value in graph.inputs if not value.is_initializer()]
    for value in (*fed, *(each for node in downstream(fed, lambda _: True) for each in node.outputs)):
        for node, index in value.uses():
            name = op(node)
            if index >= (1 if name.startswith("Reduce") else HOST_OPERANDS.get(name, len(node.inputs))):
                return f"the work of a {name} depends on input values"
    return None
