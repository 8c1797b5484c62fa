"""Write the tables in amp_lists/: ONNX Runtime's own schemas, and the kernels of each target.

Give only the sources that changed. A registry is what `cuda-dry-run --registry` or `webgpu-device --registry` writes;
for ROCm, call `write_registry` of tools/cuda_dry_run/probe.py with that provider's name. An op list is what
`migraphx-placement --ops` writes. `--schemas` reads the installed onnxruntime.

A table's `max_opset` and `computes_in_fp32` are written by hand, and kept.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from amp_lists.signatures import read_table, signature, versions

FOLDER = Path(__file__).parent.parent / "amp_lists"
FLOATS = ("tensor(float)", "tensor(float16)", "tensor(bfloat16)")

# Function ops that ONNX Runtime expands at load if no kernel takes them, with the ops that then do the float work.
# AffineGrid and Range are left out: their expansions branch or loop, and copy to the host.
EXPANDED = {
    "Bernoulli": "RandomUniformLike Greater",
    "CastLike": "Cast",
    "CenterCropPad": "Pad Slice",
    "DepthToSpace": "Reshape Transpose",
    "GroupNormalization": "Cast Mul Add",
    "HardSwish": "HardSigmoid Mul",
    "Mish": "Softplus Tanh Mul",
    "NegativeLogLikelihoodLoss": "GatherElements Neg ReduceMean ReduceSum",
    "ReduceL1": "Abs ReduceSum",
    "ReduceL2": "Mul ReduceSum",
    "ReduceLogSum": "ReduceSum Log",
    "ReduceLogSumExp": "Cast",
    "ReduceSumSquare": "Mul ReduceSum",
    "SoftmaxCrossEntropyLoss": "LogSoftmax GatherElements Neg ReduceMean ReduceSum",
    "SpaceToDepth": "Reshape Transpose",
    "Swish": "Sigmoid Mul",
}

# MIGraphX's operator support matrix gives these no fp16. bf16 is taken to be wherever fp16 is.
MIGRAPHX_FP32_ONLY = {"Celu", "QLinearMatMul"}

# The WebGPU provider registers these for any type of parameters, but its shader needs them in the data's type.
WEBGPU_ONE_TYPE = ("BatchNormalization",)

Kernel = dict[str, frozenset[str]]
Kernels = dict[str, dict[int, list[Kernel]]]


def pack(types: Iterable[str]) -> str:
    return " ".join(sorted(re.sub(r"^tensor\((\w+)\)$", r"\1", each).replace(" ", "") for each in types))


def entries(table: dict[str, Any]) -> str:
    """A JSON object with one op a line, so that a new runtime gives a readable diff."""
    lines = [f"{json.dumps(op)}:{json.dumps(table[op], separators=(',', ':'))}" for op in sorted(table)]
    return "{\n" + ",\n".join(lines) + "\n}"


def describe_attribute(attribute: Any) -> list[Any]:
    default = onnx.helper.get_attribute_value(onnx.AttributeProto.FromString(attribute._default_value))
    default = json.loads(json.dumps(default, default=lambda each: each.decode() if isinstance(each, bytes) else None))
    return [attribute.type.name] if default is None else [attribute.type.name, default]


def runtime_schemas() -> dict[str, list[dict[str, Any]]]:
    """The com.microsoft ops, and the ops that ONNX Runtime adds to the default domain."""
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    standard = {(each.name, each.since_version) for each in onnx.defs.get_all_schemas_with_history()}
    table = defaultdict(list)
    for schema in sorted(get_all_operator_schema(), key=lambda each: each.since_version):
        is_extra = not schema.domain and (schema.name, schema.since_version) not in standard
        is_internal = schema.name.startswith("Memcpy") or schema.name.endswith("_TRT")
        if (schema.domain == "com.microsoft" or is_extra) and not schema.deprecated and not is_internal:
            table[f"{schema.domain}.{schema.name}".lstrip(".")].append(
                {
                    "since": schema.since_version,
                    "inputs": {each.name: each.typeStr for each in schema.inputs},
                    "outputs": [each.typeStr for each in schema.outputs],
                    "types": {each.type_param_str: pack(each.allowed_type_strs) for each in schema.type_constraints},
                    "attributes": {name: describe_attribute(each) for name, each in sorted(schema.attributes.items())},
                }
            )
    return table


def from_registry(rows: list[dict[str, Any]], max_opset: int) -> Kernels:
    kernels: Kernels = defaultdict(lambda: defaultdict(list))
    for row in rows:
        op = f"{row['domain']}.{row['op']}".lstrip(".")
        first, last = row["versions"]
        for schema in versions(op):
            # A range with no end matches only the schema version that it starts at.
            if first <= schema.since <= (last or first):
                # A kernel may name an input in place of its type parameter.
                params = dict(zip(schema.input_names, schema.input_params, strict=True))
                params |= {param: param for param in schema.allowed}
                kernel = {params[name]: frozenset(types) for name, types in row["types"].items() if name in params}
                kernels[op][schema.since].append(kernel)
    add_expanded(kernels, max_opset)
    return kernels


def takes(kernels: Kernels, op: str, opset: int, dtype: str) -> bool:
    schema = signature(op, opset)
    if schema is None:
        return False
    param = schema.float_params[0]
    rows = kernels.get(op, {}).get(schema.since, [])
    return dtype in schema.allowed[param] and any(dtype in row.get(param, FLOATS) for row in rows)


def add_expanded(kernels: Kernels, max_opset: int) -> None:
    """Add a kernel where every op of the expansion has one, at each opset that the schema version spans."""
    for schema in versions("Constant"):  # It becomes an initializer.
        kernels["Constant"][schema.since].append({})
    for op, parts in EXPANDED.items():
        for schema in versions(op):
            formal = onnx.defs.get_schema(op, schema.since)
            if formal.deprecated or not (formal.has_function or formal.has_context_dependent_function):
                continue
            opsets = [opset for opset in range(1, max_opset + 1) if signature(op, opset) is schema]
            types = frozenset(
                dtype
                for dtype in FLOATS
                if all(takes(kernels, part, opset, dtype) for part in parts.split() for opset in opsets)
            )
            if opsets and types:
                kernels[op][schema.since].append({} if op == "CastLike" else {schema.float_params[0]: types})


def from_op_list(taken: list[str], fp32_only: set[str]) -> Kernels:
    """For a provider that compiles its kernels, so that one entry covers every version of an op.

    Function ops do not count: with one that it lacks, it may take no node before the runtime expands that one.
    """
    kernels: Kernels = defaultdict(lambda: defaultdict(list))
    for op in taken:
        lacking = frozenset(FLOATS[1:] if op in fp32_only else ())
        for schema in versions(op):
            kernels[op][schema.since].append({param: schema.allowed[param] - lacking for param in schema.float_params})
    return kernels


def with_one_type(kernels: Kernels, ops: Iterable[str]) -> Kernels:
    for op in ops:
        for schema in versions(op):
            types = [each for row in kernels[op][schema.since] for each in sorted(row[schema.float_params[0]])]
            kernels[op][schema.since] = [dict.fromkeys(schema.float_params, frozenset([each])) for each in types]
    return kernels


def compact(op: str, since: int, rows: list[Kernel]) -> list[dict[str, str]]:
    """Join kernels that differ in one parameter, and leave out what the schema says already."""
    schema = signature(op, since)
    assert schema is not None
    joined: list[Kernel] = []
    for row in rows:
        row = {param: row.get(param, allowed) & allowed for param, allowed in schema.allowed.items()}
        if not all(row.values()):
            continue
        twin = next((each for each in joined if sum(each[param] != row[param] for param in row) <= 1), None)
        if twin is None:
            joined.append(row)
        else:
            twin.update({param: twin[param] | row[param] for param in row})
    return [{param: pack(types) for param, types in row.items() if types != schema.allowed[param]} for row in joined]


def write_kernels(name: str, kernels: Kernels) -> None:
    table = {
        op: {since: rows for since in sorted(by_version) if (rows := compact(op, since, by_version[since]))}
        for op, by_version in kernels.items()
    }
    kept = {key: each for key, each in read_table(f"kernels/{name}").items() if key != "kernels"}
    lines = [f"{json.dumps(key)}:{json.dumps(each, separators=(',', ':'))}" for key, each in kept.items()]
    lines.append(f'"kernels":{entries({op: rows for op, rows in table.items() if rows})}')
    (FOLDER / "kernels" / f"{name}.json").write_text("{" + ",\n".join(lines) + "}\n")


def max_opset_of(name: str) -> int:
    return read_table(f"kernels/{name}")["max_opset"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", action="store_true")
    parser.add_argument("--cuda", type=Path, metavar="REGISTRY.json")
    parser.add_argument("--rocm", type=Path, metavar="REGISTRY.json")
    parser.add_argument("--webgpu", type=Path, metavar="REGISTRY.json")
    parser.add_argument("--migraphx", type=Path, metavar="OPS.json")
    args = parser.parse_args()
    if not any(vars(args).values()):
        parser.error("give at least one source")
    if args.schemas:
        (FOLDER / "schemas.json").write_text(entries(runtime_schemas()) + "\n")
    for name in ("cuda", "rocm"):
        if path := getattr(args, name):
            write_kernels(name, from_registry(json.loads(path.read_bytes()), max_opset_of(name)))
    if args.webgpu:
        registered = from_registry(json.loads(args.webgpu.read_bytes()), max_opset_of("webgpu"))
        write_kernels("webgpu", with_one_type(registered, WEBGPU_ONE_TYPE))
    if args.migraphx:
        taken = json.loads(args.migraphx.read_bytes())["takes"]
        write_kernels("migraphx", from_op_list(taken, MIGRAPHX_FP32_ONLY))


if __name__ == "__main__":
    main()
