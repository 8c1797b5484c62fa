"""The target's big ops, made last and only where the whole region already has the 16-bit type."""

from collections.abc import Collection
from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

import onnx_ir as ir

from ...analysis.assumptions import assuming_shapes, record_assumptions
from ...analysis.caches import caches_of
from ...analysis.shapes import Shapes, Symbolic
from ...analysis.shapes.dims import terms, unknowns
from ...graph.edit import Editor
from ...graph.metadata import PADDING, SHARED_CACHE, SizeLimit, Term
from ...graph.nodes import op, walk
from ...targets import Target
from ..driver import Context, Instance, NearMiss, Outcome, apply
from .attention.kernels import suit_kernels
from .attention.match import mask_steps
from .base import FUSIONS, FusionBuilder
from .shared_cache import SharedAttention, guard, require_possible, shared_form
from .sizes import EarlyShape

for _module in iter_modules(__path__):  # Importing a fusion registers it.
    import_module(f".{_module.name}", __name__)


class Fusions(NamedTuple):
    outcomes: tuple[Outcome, ...] = ()
    """Those that were made, and the near misses with their reasons."""
    limits: tuple[SizeLimit, ...] = ()
    unshared: str = ""
    """Why past and present cannot be one buffer, if that was asked for."""


def kinds(target: Target) -> tuple[str, ...]:
    return (EarlyShape.kind, *target.fusions)


def fuse(
    model: ir.Model, target: Target, dtype: ir.DataType, left_out: Collection[Instance] = (), *, share: bool = False
) -> Fusions:
    """With `share`, it raises NearMiss unless the cache can be shared, and then leaves the model half done."""
    if share:
        if SharedAttention.kind not in target.fusions:
            raise NearMiss(f"the {target.name} target has no attention op that appends to a cache")
        require_possible(model, caches_of(model))
    softmaxes = [node for node in walk(model.graph) if op(node) == "Softmax"]
    editor, masked = Editor(model), dict(step for node in softmaxes for step in mask_steps(node))
    shapes = Shapes(model) if target.spares_cpu else assuming_shapes(model, masked)
    chosen = [each for kind in kinds(target) for each in FUSIONS if each.kind == kind]
    chosen = [each for each in chosen if share or not each.needs_shared_cache]
    outcomes, sharing = [], []
    for phase in sorted({each.phase for each in chosen}):
        context = Context(FusionBuilder(editor, shapes, target, dtype), target, shapes)
        patterns = [each(context) for each in chosen if each.phase == phase]
        sharing += [each for each in patterns if isinstance(each, SharedAttention)]
        outcomes += apply(patterns, left_out)
    extras = suit_kernels(FusionBuilder(editor, shapes, target, dtype))
    PADDING.set(model, [*PADDING.of(model), *(each.name for each in extras)])
    record_assumptions(shapes)
    for fusion in sharing:
        form = shared_form(model, fusion, outcomes)
        guard(model, form, fusion.caches.growing)
        SHARED_CACHE.set(model, form, refuses=form.refuses)
    for outer in (each for each in chosen if each.absorbs):
        inside = {name for each in outcomes if each.kind == outer.kind and each.op for name in each.nodes}
        outcomes = [each for each in outcomes if each.kind != outer.absorbs or inside.isdisjoint(each.nodes)]
    return Fusions(tuple(outcomes), batch_limits(shapes, target))


def batch_limits(shapes: Shapes, target: Target) -> tuple[SizeLimit, ...]:
    found: dict[SizeLimit, None] = {}
    for node in shapes.nodes():
        for limit in target.limits_of(op(node), node):
            if (dims := shapes[node.outputs[0]]) and isinstance(dims[0], Symbolic):
                found[SizeLimit(limit.most, _by_input_axes(dims[0], shapes), limit.below_sm)] = None
    return tuple(found)


def _by_input_axes(dim: Symbolic, shapes: Shapes) -> tuple[Term, ...]:
    if not shapes.input_axes.keys() >= set(unknowns(dim)):
        return ()
    return tuple((factor, tuple(shapes.input_axes[each] for each in numbers)) for numbers, factor in terms(dim))
