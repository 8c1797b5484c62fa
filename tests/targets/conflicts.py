"""The cases that launch more than their originals on CUDA and on ROCm, and by how much."""

import tomllib
from itertools import combinations

import onnx

from helpers import CASES, convert, op_counts

# Each one's line asks for 16-bit layers on both sides of an op that is right only in fp32, and so for this many Casts.
CONFLICTS = {
    "elu_quiet_audio": 4,
    "lstm_slow_cell": 2,
    "scatter_add_high_degree_node": 1,
    "scatter_add_on_cpu_provider": 1,
}
# These have an fp32 part between 16-bit layers, which stay 16-bit since they may gain at a larger size or were repaired.
AROUND_FP32 = {
    "integers_taken_for_a_mask": 2,
    "scatter_add_hub_node": 1,
    "scores_beside_boxes": 1,
    "stale_size_after_contrib_op": 2,
    "stored_alibi_table": 2,
    "streaming_gate_near_one": 1,
}
# Their image is centred before its instance norm, which would magnify the rounding of a pale one.
CENTRED = {"instance_norm_batch_blank_image": 2, "instance_norm_batch_wide_spread": 2}
# The original copies a size from the host, which counts as no launch but rules out CUDA graphs. Two launches replace it.
COPIES_A_SIZE = {"product_over_dynamic_axis": 2}


def float_ends(model):
    ends = (*model.graph.input, *model.graph.output)
    return sum(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for value in ends)


def fewest_inner_casts(name, target):
    """Past one for each float input and output, over every choice of as many 16-bit layers as the line asks for."""
    path = next(CASES.glob(f"*/{name}.onnxtxt"))
    model = onnx.parser.parse_model(path.read_text())
    layers = [node.output[0] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    asked = tomllib.loads(path.with_name("expect.toml").read_text())[name]["low"]
    asked = len(layers) if asked == "all" else asked
    choices = (each for count in range(len(layers) - asked + 1) for each in combinations(layers, count))
    results = (convert(model, target=target, exclude=list(each)).model for each in choices)
    return min(op_counts(each)["Cast"] for each in results) - float_ends(model)
