"""The cuda table against the real provider. `python tests/lists/test_cuda_table.py` sweeps every op and version."""

import sys
import tempfile
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

sys.path.append(str(Path(__file__).parent.parent))  # For the sweep, which runs without pytest.

from amp_lists import OpLists
from amp_lists.signatures import known_ops, signature, versions
from amp_lists.targets import target
from helpers import dry_run

TYPES = {"fp32": "tensor(float)", "fp16": "tensor(float16)", "bf16": "tensor(bfloat16)"}
REQUIRED = {"axis": 0, "equation": "abcd->abdc", "kernel_shape": [1, 1], "pooled_shape": [1, 1], "to": 1}
REQUIRED |= {"pads": [0] * 8, "scales": [1.0] * 4, "shape": [2], "starts": [0], "ends": [1], "axes": [0]}
RANKS = {
    "BatchNormalization": [4, 1, 1, 1, 1],
    "GroupNormalization": [4, 1, 1],
    "InstanceNormalization": [4, 1, 1],
    "LayerNormalization": [4, 1],
    "Attention": [4, 4, 4],
    "Gemm": [2, 2, 2],
    "RotaryEmbedding": [4, 3, 3],
}


def single_op(op, opset, dtype):
    """A model of one node with its required inputs and attributes, all floats of one type."""
    schema, params = onnx.defs.get_schema(op, opset), signature(op, opset)
    fp32_params = OpLists.preset().fp32_params.get(op, ()) if op != "BatchNormalization" else ()
    inputs = []
    for index, formal in enumerate(schema.inputs):
        if formal.option.name == "Optional" and formal.name not in ("scales", "min", "max"):
            inputs.append(None)
            continue
        wanted = [TYPES[dtype]] * (formal.name not in fp32_params) + ["tensor(int64)", "tensor(float)"]
        wanted += [f"seq({TYPES[dtype]})", "tensor(int8)"]
        allowed = params.allowed[formal.type_str]
        name = next(each for each in wanted + sorted(allowed) if each in allowed)
        element = getattr(TensorProto, name.rpartition("(")[2].rstrip(")").upper())
        rank = RANKS[op][index] if op in RANKS else None
        make = helper.make_tensor_sequence_value_info if "seq" in name else helper.make_tensor_value_info
        inputs.append(make(f"x{index}", element, rank and [2] * rank))
    while inputs and inputs[-1] is None:  # ONNX Runtime crashes on a LayerNormalization whose bias is "".
        inputs.pop()
    attributes = {name: REQUIRED.get(name, 1) for name, each in schema.attributes.items() if each.required}
    # cuDNN has only the GRU with linear_before_reset.
    attributes |= {name: 1 for name in ("hidden_size", "linear_before_reset") if name in schema.attributes}
    outputs = [f"y{index}" for index in range(max(schema.min_output, 1))]
    node = helper.make_node(op, [each.name if each else "" for each in inputs], outputs, **attributes)
    graph = helper.make_graph([node], "g", list(filter(None, inputs)), [onnx.ValueInfoProto(name=y) for y in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def disagreements(cases, folder):
    paths = [folder / "{}-{}-{}.onnx".format(*case) for case in cases]
    for case, path in zip(cases, paths, strict=True):
        onnx.save(single_op(*case), path)
    for case, result in zip(cases, dry_run(*paths), strict=True):
        on_gpu = result["loads"] and not result["cpu_float"]
        if on_gpu != target("cuda").supports(*case):
            yield case, on_gpu, result.get("error", "")[-170:] or (result["ops"], result["cpu_float"])


@pytest.mark.dry_run
def test_table_agrees_with_the_provider(tmp_path):
    ops = [("Conv", 17), ("Conv", 22), ("MaxPool", 21), ("MaxPool", 22), ("Mish", 18), ("HardSwish", 14)]
    ops += [("GroupNormalization", 21), ("Mean", 13), ("CastLike", 19), ("GridSample", 16), ("Resize", 18)]
    cases = [(op, opset, dtype) for op, opset in ops for dtype in TYPES if target("onnx").supports(op, opset, dtype)]
    assert list(disagreements(cases, tmp_path)) == []


def every_case():
    # Expansions that copy to the host count as no kernel. The other two are typed by an input that holds no data.
    left_out = {"AffineGrid", "Range", "OneHot", "OptionalHasElement"}
    for op in sorted(op for op in known_ops() - left_out if "." not in op):
        for schema in versions(op):
            opset = max(schema.since, 7)
            is_current = schema.standard and signature(op, opset) is schema and opset <= target("cuda").max_opset
            has_body = any(each.type == "GRAPH" for each in schema.attributes.values())
            if is_current and not has_body and schema.input_params and schema.float_params:
                allowed = " ".join(schema.allowed[schema.float_params[0]])
                if schema.float_params[0] in schema.input_params and not onnx.defs.get_schema(op, opset).deprecated:
                    yield from ((op, opset, dtype) for dtype, name in TYPES.items() if name in allowed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        all_cases = list(every_case())
        for found in disagreements(all_cases, Path(scratch)):
            print(*found)
        print(len(all_cases), "cases")
