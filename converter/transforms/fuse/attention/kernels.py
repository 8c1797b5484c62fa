"""The last touches by which each attention op gets a fused kernel on every card, and builds no plan for a new size.

From sm90, ONNX Runtime gives its own attention ops to cuDNN, which builds a plan for each new batch and length. It does
not if they are told where each row's tokens begin. Where that cannot be said, the lengths are padded to few sizes.
"""

from collections import defaultdict

import onnx_ir as ir

from ....analysis.attention import AttentionSite, attention_site, has_row_offsets
from ....analysis.shapes import Dim, divide, shapes_of
from ....graph.edit import sweep
from ....graph.nodes import INT32, TYPE_NAMES, attribute, op, walk
from ....graph.notes import PINNED
from ....ops import OFFSETS_INPUT
from ....targets import AttentionForm, Target
from ..base import FusionBuilder
from .alignment import FIRST_OPSET, MULTIPLE, Need, align, is_dynamic
from .row_guards import guard_fused
from .widths import state_widths

ANY_SIZE = "attention at any size"


def suit_kernels(builder: FusionBuilder) -> list[ir.Value]:
    """Returns the tensors that say how many tokens are added to a dynamic length."""
    forms = {form.op: form for form in builder.target.attention if form.needs_alignment}
    needs, with_offsets, extras = defaultdict(list), [], []
    for node in builder.shapes.nodes() if builder.opset >= FIRST_OPSET else ():
        site = attention_site(node, builder.shapes) if op(node) in forms and not PINNED.of(node) else None
        if site is None or site.mask is not None or node.outputs[0].dtype != builder.dtype:
            continue
        form, sizes = forms[op(node)], (site.batch, site.rows, site.keys)
        if builder.at(node).sources(sizes) is None or not _has_fast_heads(site, builder):
            continue
        avoids_plans = form.builds_plans and ANY_SIZE in builder.target.fusions and is_dynamic(*sizes)
        takes_offsets = avoids_plans and can_take_offsets(form, builder) and _is_self_attention(site)
        if takes_offsets:
            with_offsets.append(site)
        needs[node.graph].append(Need(site, form, in_buckets=avoids_plans and not takes_offsets))
    guard_fused(builder)
    for graph, each in needs.items():
        builder.shapes.unknowns.enter(graph)
        extras += align(each, builder)
    for site in with_offsets:
        builder.shapes.unknowns.enter(site.node.graph)
        _give_offsets(site, builder.at(site.node))
    state_widths(builder.editor, builder.shapes)
    sweep(builder.editor.model)
    return extras


def with_slow_masks(model: ir.Model, target: Target) -> set[ir.Node]:
    """A model's own ops run unfused with a flag for each key."""
    names = {form.op for form in target.attention if form.builds_plans and ANY_SIZE in target.fusions}
    nodes = [node for node in walk(model.graph) if op(node) in names and not has_row_offsets(node)]
    sites = (attention_site(node, shapes_of(model)) for node in nodes)
    return {site.node for site in sites if site and site.mask and not site.bias}


def can_take_offsets(form: AttentionForm, builder: FusionBuilder) -> bool:
    return TYPE_NAMES[builder.dtype] not in form.unfused_types and builder.opset >= FIRST_OPSET


def _is_self_attention(site: AttentionSite) -> bool:
    """The unfused kernel takes a row's offset for its first key. It ignores one past the keys, as all are here."""
    return site.rows == site.keys and set(site.key_axes.values()) == {1}


def _has_fast_heads(site: AttentionSite, builder: FusionBuilder) -> bool:
    """With other head sizes, only the unfused kernel is left, which takes any length and builds no plan."""
    heads = attribute(site.node, "num_heads") or attribute(site.node, "q_num_heads")
    dims = builder.shapes[site.node.outputs[0]] or (1,)
    return divide(dims[-1], MULTIPLE * (heads if len(dims) == 3 else 1)) is not None


def _give_offsets(site: AttentionSite, builder: FusionBuilder) -> None:
    """Each row's number of keys, where each row's queries begin and end, and the same for its keys."""
    node = site.node
    batch, length = builder.dims(node.inputs[0])[:2]  # They may have been padded since the site was found.

    sizes = [length, length + 1, (batch + 1) * length]
    narrow = builder.add("Cast", builder.vector(sizes), to=INT32)

    def number(size: Dim) -> ir.Value:
        if isinstance(size, int):
            return builder.constant(size, INT32)
        return builder.add("Gather", narrow, sizes.index(size))

    # A Range reads its bounds on the host and writes on the GPU, so no copy node bars CUDA graphs.
    starts = builder.add("Range", number(0), number(sizes[2]), number(length))
    count = number(length)
    if not isinstance(length, int):
        count = builder.add("Range", count, number(length + 1), number(1))
    counts = builder.add("Expand", count, builder.vector([batch]))
    site.set_input(OFFSETS_INPUT[op(node)], builder.add("Concat", counts, starts, starts, axis=0))
