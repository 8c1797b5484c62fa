"""Raising a model's opset: when the user asks, or when bf16 needs it and no node loses its kernel."""

from collections.abc import Iterable

import onnx
import onnx.version_converter
import onnx_ir as ir

from amp_lists.targets import KernelTable

from ..analysis.shapes import Shapes
from ..errors import InputError
from ..files.protos import hide_maps, scopes
from ..files.save import skeleton
from ..graph.builder import Builder
from ..graph.edit import Editor, sweep
from ..graph.nodes import array, attribute, attributes, key, label, op, operands, stands_for, walk
from ..graph.notes import ORIGINS
from ..ops import HEAVY, RANDOM
from .normalise import normalise

# ONNX Runtime's CPU provider, on which the check runs, has no later kernel for these.
_LAST_ON_THE_CPU = dict.fromkeys((*RANDOM, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 21)
# ONNX Runtime's own ops that it has only up to opset 9, or that ONNX took up there with another meaning.
_EXPERIMENTAL = (
    *("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "MeanVarianceNormalization"),
    *("ParametricSoftplus", "Scale", "ScaledTanh"),
)
_ASIDE = "amp_convert.aside"


def raise_opset(model: ir.Model, opset: int) -> None:
    """Rewrite a normalised model for a later opset."""
    current = model.opset_imports.get("", opset)
    if opset == current:
        return
    if not current < opset <= onnx.defs.onnx_opset_version():
        newest = onnx.defs.onnx_opset_version()
        raise InputError(f"--opset {opset} is out of range for this model. Choose from {current} to {newest}.")
    for node in (node for node in walk(model.graph) if _is_bound_to(node, current, opset)):
        raise InputError(f"{label(node)} is not the same op at opset {opset}. Export the model at that opset.")
    proto = skeleton(model)
    # ONNX Runtime has ops of its own in the default domain. The converter leaves those of another domain alone.
    own = [
        node
        for scope in scopes(proto)
        for node in scope.node
        if not (node.domain or onnx.defs.has(node.op_type, current))
    ]
    for node in own:
        node.domain = _ASIDE
    proto.opset_import.add(domain=_ASIDE, version=1)
    try:
        proto = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[-1].rpartition("failed: ")[2]
        raise InputError(
            f"ONNX cannot raise this model to opset {opset} ({cause}). Export it at that opset."
        ) from error
    for node in (node for scope in scopes(proto) for node in scope.node if node.domain == _ASIDE):
        node.domain = ""
    hide_maps(proto)
    raised = ir.serde.deserialize_model(proto).graph
    _carry_over(model.graph, raised)
    model.graph = raised
    model.opset_imports[""] = opset
    model.opset_imports.pop(_ASIDE, None)
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    normalise(model)
    if current == 10:
        _round_up_where_resizes_shrink(model)
    if current < 21 <= opset:
        _repeat_group_parameters(model)


def _is_bound_to(node: ir.Node, current: int, opset: int) -> bool:
    """Whether it cannot be raised from the current opset. From opset 12, the runtime fills a Dropout's mask."""
    if op(node) == "Dropout":
        return current < 12 <= opset and any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
    return op(node) in _EXPERIMENTAL and not onnx.defs.has(node.op_type, current)


def _repeat_group_parameters(model: ir.Model) -> None:
    """From opset 21, GroupNormalization takes a scale and a bias for each channel. The version converter misses it."""
    norms = [node for node in walk(model.graph) if op(node) == "GroupNormalization"]
    if not norms:
        return
    builder, shapes = Builder(Editor(model)), Shapes(model)
    for node in norms:
        at, (x, *parameters), groups = builder.at(node), operands(node), attribute(node, "num_groups")
        channels = (shapes[x] or (None, None))[1]
        for index, value in enumerate(parameters, 1):
            if isinstance(channels, int) and (known := array(value)) is not None:
                repeated = at.editor.constant(known.repeat(channels // groups), str(value.name))
            else:
                sizes = at.add("Concat", [groups], at.add("Div", at.size(x, [1]), groups), axis=0)
                repeated = at.add("Reshape", at.add("Expand", at.add("Unsqueeze", value, axes=[1]), sizes), [-1])
            node.replace_input_with(index, repeated)
    sweep(model)


def _round_up_where_resizes_shrink(model: ir.Model) -> None:
    """At opset 10, the nearest entry is the later one along an axis that shrinks. The version converter rounds down."""
    builder = Builder(Editor(model))
    for node in [each for each in walk(model.graph) if op(each) == "Resize"]:
        x, roi, scales = node.inputs[:3]
        known = array(scales)
        if attribute(node, "mode", "nearest") != "nearest" or (known is not None and known.min() >= 1):
            continue
        if known is not None and known.max() <= 1:
            node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
            continue
        at, settings = builder.at(node), attributes(node)
        settings["nearest_mode"] = "ceil"
        node.replace_input_with(0, at.add("Resize", x, roi, at.add("Min", scales, 1), **settings))
        node.replace_input_with(2, at.add("Max", scales, 1))


def _carry_over(old: ir.Graph, new: ir.Graph) -> None:
    """The version converter saw no weights, drops metadata and renames dynamic axes."""
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)
    for name, value in old.initializers.items():
        if name in new.initializers:
            new.initializers[name].const_value = value.const_value
    for before, after in zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True):
        after.type, after.shape, after.doc_string = before.type, before.shape, before.doc_string
        after.metadata_props.update(before.metadata_props)
    nodes = {key(node): node for node in walk(old)}
    for node in walk(new):
        if (source := nodes.get(key(node))) is not None:
            node.meta.update(source.meta)
            node.metadata_props.update(source.metadata_props)
            for name, body in node.attributes.items():
                if body.type == ir.AttributeType.GRAPH:
                    body.value.meta.update(source.attributes[name].value.meta)


def raise_for_type(model: ir.Model, target: KernelTable, dtype: str) -> list[str]:
    """Raise the opset as far as the heavy ops need for `dtype` and every node allows. Says what held it back."""
    current = model.opset_imports.get("", 1)
    used = {op(node) for node in walk(model.graph) if not node.domain}

    def served(opset: int) -> set[str]:
        return {
            name
            for name in used & HEAVY
            if target.supports(name, opset, dtype) and target.supports("Cast", opset, dtype)
        }

    steps = [opset for opset in range(current + 1, target.max_opset + 1) if served(opset) > served(opset - 1)]
    notices = []
    for opset in reversed(steps):
        needy = ", ".join(sorted(served(opset) - served(opset - 1)))
        if not (obstacle := _try_opset(model, opset, target)):
            break
        notices.append(f"{needy} stays fp32: {dtype} needs opset {opset}{obstacle}")
    return notices


def first_with_kernel(model: ir.Model, name: str, target: KernelTable, dtype: str) -> int | None:
    """The first opset, from the model's own on, at which the target has that op in that type."""
    opsets = range(model.opset_imports.get("", 1), target.max_opset + 1)
    return next((each for each in opsets if target.supports(name, each, dtype)), None)


def raise_if_possible(model: ir.Model, target: KernelTable, opsets: Iterable[int]) -> None:
    """To the latest of these that ONNX can rewrite the model for, and that costs no node its kernel or its check."""
    most = min((_LAST_ON_THE_CPU.get(op(node), target.max_opset) for node in walk(model.graph)), default=0)
    for opset in sorted((each for each in opsets if model.opset_imports.get("", each) < each <= most), reverse=True):
        if not _try_opset(model, opset, target):
            return


def _try_opset(model: ir.Model, opset: int, target: KernelTable) -> str:
    """Raise the model, or leave it as it is and return the end of a sentence that says why."""

    def kernelless(each: ir.Model) -> set[str]:
        used = {op(node) for node in walk(each.graph) if not node.domain}
        return {name for name in used if not target.has_kernel(name, each.opset_imports.get("", 1), {})}

    try:
        raise_opset(trial := model.clone(), opset)
    except InputError as error:
        return f". {error}"
    if lost := sorted(kernelless(trial) - kernelless(model)):
        return f", where {target.name} has no {', '.join(lost)}."
    _adopt_new_nodes(model, trial)
    model.graph, model.ir_version = trial.graph, trial.ir_version
    return ""


def _adopt_new_nodes(before: ir.Model, after: ir.Model) -> None:
    """Where one node became several, each stands for it, and shares the user's choice about it."""
    old = {key(node): node for node in walk(before.graph)}
    for node in reversed(list(walk(after.graph))):
        reader = next((each for value in node.outputs for each in value.consumers()), None)
        if (source := old.get(key(node))) is None and reader is not None:
            node.meta.update(reader.meta)
        if (source := source or reader) is not None:
            ORIGINS.set(node, stands_for(source))
