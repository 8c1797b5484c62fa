"""What a user might not expect of a converted model."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from ..analysis.caches import caches_of
from ..analysis.flow import downstream
from ..analysis.roles import roles_of
from ..graph.metadata import DTYPE, TF32, SizeLimit, describe, marked_shared_cache
from ..graph.nodes import (
    FLOAT,
    bodies,
    is_low,
    is_tensor,
    key,
    op,
    operand,
    operands,
    opset_of,
    rank,
    size,
    walk,
    weight,
)
from ..graph.notes import INFERENCE_FAILURE
from ..ops import DEQUANTISERS, HEAVY, OFFSETS_INPUT, RANDOM, without_cpu_kernel
from ..pipeline.job import Job
from ..precision.cost import CASTS_COST_MORE
from ..precision.quantised import is_weight_only
from ..targets import TARGETS, Target
from ..transforms.driver import LEFT_OUT
from ..transforms.fuse.attention.kernels import ANY_SIZE
from ..transforms.fuse.low_weights import LowWeights
from ..transforms.opset import first_with_kernel
from .storage import on_16_bit_input

_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits")
_LARGEST_BATCH = 32768  # Of texts, pictures or recordings: more than anyone runs at once.


def remarks(job: Job) -> Iterator[str]:
    original, converted, options = job.original, job.model, job.options
    if DTYPE.of(original):
        return
    decisions = job.plan.decisions.values()
    if not any(each.is_low for each in decisions):
        verb = "gains from being" if any(each.rule == CASTS_COST_MORE.rule for each in decisions) else "can be"
        is_smaller = any(each.op and each.kind == LowWeights.kind for each in job.fusions.outcomes)
        subject = "Only the weights of this model are" if is_smaller else f"Nothing in this model {verb}"
        yield f"{subject} 16-bit, so it is no faster than its original."
    elif job.plan.is_too_small:
        yield "The model is too small to repay its Casts, so the result may be no faster than its original."
    before, after = original.opset_imports.get("", 0), converted.opset_imports.get("", 0)
    if before != after:
        version = (
            f", and the IR version to {converted.ir_version}" if original.ir_version != converted.ir_version else ""
        )
        yield f"The opset was raised from {before} to {after}{version}."
    if "com.microsoft" in converted.opset_imports.keys() - original.opset_imports.keys():
        yield "The model now uses com.microsoft ops. For TensorRT use --target tensorrt; elsewhere, --target onnx."
    if names := sorted({node.op_type for node in without_cpu_kernel(converted)}):
        yield (
            f"The CPU provider has no {', '.join(names)}, so the model does not load there. "
            "Session emulates it, and --no-fuse gives one that loads."
        )
    yield from _later_opset(job)
    graph, nodes = original.graph, list(walk(original.graph))
    if any(word in op(node) for node in nodes for word in _QUANTISED):
        yield "The model is quantised. Only its float32 parts were converted."
    yield from on_16_bit_input(job)
    if original.ir_version >= 4 and any(each.is_initializer() and not is_low(each) for each in converted.graph.inputs):
        yield "Weights that are listed as inputs can be overridden, so they stay fp32 and are cast at run time."
    fed = [
        str(value.name) for value in converted.graph.inputs if is_tensor(value, FLOAT) and not value.is_initializer()
    ]
    if options.io_dtype == "low" and fed:
        yield f"These inputs stay fp32, since a safety rule protects what reads them: {', '.join(map(repr, fed))}."
    if failure := INFERENCE_FAILURE.of(graph):
        yield f"onnx could not infer the model's shapes, so some fusions may be missed: {failure}"
    if left_out := Counter(each.kind for each in job.fusions.outcomes if each.why == LEFT_OUT):
        counts = ", ".join(f"{count} {kind}" for kind, count in left_out.items())
        yield f"Fusions were left out, since the model did not pass its check with them: {counts}."
    for why, count in Counter(each.unfused for each in job.fusions.outcomes if each.unfused).items():
        yield f"{count} attention ops run ONNX Runtime's unfused kernel on some cards: {why}."
    target = TARGETS[options.target]
    if count := _attention_with_plans(job):
        yield (
            f"From sm90, {count} attention ops build a cuDNN plan for each new batch, and for a few lengths to an "
            f"octave. The op that builds none needs opset 23, and this model has to stay at {after}."
        )
    yield from _on_the_cache(job)
    present = {options.dtype, *map(op, walk(converted.graph)), *(["tf32"] if TF32.of(converted) else [])}
    yield from (text for name, text in target.notices.items() if name in present and not options.weights_only)
    yield from filter(None, [_cpu_notice(converted, target)])
    if limits := [each for each in job.fusions.limits if _can_be_reached(each, original)]:
        yield f"On the GPU, {describe(*limits)}. --no-fuse lifts that."


def _can_be_reached(limit: SizeLimit, model: ir.Model) -> bool:
    """Not if it is a huge number of whole texts, pictures or recordings. Windows or rows of features do add up."""
    batches = [
        ((1, ((value.name, 0),)),)
        for value, role in roles_of(model).items()
        if role.kind in ("audio", "ids", "image", "mask") and role.has_batch and (rank(value) or 0) > 1
    ]
    return limit.most < _LARGEST_BATCH or limit.terms not in batches


def _attention_with_plans(job: Job) -> int:
    options, graph = job.options, job.model.graph
    names = {form.op for form in TARGETS[options.target].attention if form.builds_plans}
    is_made = any(each.op in names for each in job.fusions.outcomes)
    if not is_made or ANY_SIZE in options.without or all(size(value) is not None for value in graph.inputs):
        return 0
    nodes = (node for node in walk(graph) if op(node) in names and size(node.outputs[0]) is None)
    return sum(operand(node, OFFSETS_INPUT[op(node)]) is None for node in nodes)


def _on_the_cache(job: Job) -> Iterator[str]:
    caches, wish = caches_of(job.model), job.options.cache
    if (form := marked_shared_cache(job.model)) is not None:
        yield f"Past and present may be one buffer. This form cannot take {form.refuses}; --cache low can."
    elif not caches.values:
        if wish != "keep":
            yield "No cache was found among the inputs and outputs, so --cache changed nothing."
    elif job.fusions.unshared:
        yield f"The cache is 16-bit but cannot be shared: {job.fusions.unshared}."
    elif any(is_tensor(value, FLOAT) and "Cast" in map(op, value.consumers()) for value in caches.pasts):
        yield "The whole cache is cast at every step. --cache low stops that, by making past and present 16-bit."


def _later_opset(job: Job) -> Iterator[str]:
    options, current = job.options, job.model.opset_imports.get("", 0)
    quantised = {key(n) for n in walk(job.prepared.graph) if op(n) in DEQUANTISERS and not is_weight_only(n)}
    held = Counter(
        each.op
        for name, each in job.plan.decisions.items()
        if each.rule == "kernel" and "." not in each.op and name not in quantised
    )
    firsts = {name: first_with_kernel(job.model, name, options.kernels, options.dtype) or 0 for name in held}
    # For a heavy op the opset is raised where it can be, and a notice says where it cannot.
    if later := {name: first for name, first in firsts.items() if first > current and name not in HEAVY}:
        counts = ", ".join(f"{held[name]} {name}" for name in later)
        yield f"Only the opset keeps {counts} in fp32. --opset {max(later.values())} lifts that."


def refused_nodes(model: ir.Model, target: Target) -> list[ir.Node]:
    """Of the main graph: such a provider takes an If or a Loop without looking into it."""
    fed = [value for value in model.graph.inputs if not value.is_initializer()]
    varying = {*fed, *(value for node in downstream(fed) for value in node.outputs)}
    # The runtime computes these when it loads the model.
    folded: set[ir.Value] = set()
    for node in model.graph:
        is_pure = not (op(node) in RANDOM or any(bodies(node)))
        if is_pure and all(value in folded or weight(value) for value in operands(node)):
            folded.update(node.outputs)

    def is_refused(node: ir.Node) -> bool:
        return (
            not target.kernels.has_kernel(op(node), opset_of(node, model), {})
            or target.refuses_form(op(node), node)
            or any(operand(node, index) in varying for index in target.shape_inputs.get(op(node), ()))
        )

    return [node for node in model.graph if folded.isdisjoint(node.outputs) and is_refused(node)]


def _cpu_notice(model: ir.Model, target: Target) -> str | None:
    """On the nodes that a compiling provider leaves to the CPU. A few of them can cost it the whole model."""
    if target.most_refused is None or not (nodes := refused_nodes(model, target)):
        return None
    ops = ", ".join(f"{count} {name}" for name, count in Counter(map(op, nodes)).most_common())
    if len(nodes) > target.most_refused:
        outcome = f"With more than {target.most_refused} such nodes it takes none, so the whole model runs on the CPU"
    else:
        outcome = "Those run on the CPU, and the provider may then leave the rest of the model there too"
    return f"{target.name} does not take {ops}. {outcome}."
