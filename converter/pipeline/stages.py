"""Each stage, as a function that changes a job."""

import math
from dataclasses import replace
from typing import NoReturn

import onnx_ir as ir

from amp_lists import OpLists

from ..check.probes import merged
from ..errors import CannotRunError, InputError
from ..graph import metadata
from ..graph.nodes import COMPOSITE_DOMAIN, FLOAT, is_tensor, key, op, operands, stands_for, walk
from ..graph.notes import EXCLUDED, PINNED, WIDENED
from ..ops import DEQUANTISERS
from ..ops.composites import STANDARD_SINCE
from ..ops.layers import BLOCKS_SINCE, MATMUL_N_BITS
from ..precision import selection
from ..precision.cast import rewrite
from ..precision.long_sums import with_pooled_sums
from ..precision.planner import Planner
from ..precision.quantised import is_weight_only
from ..precision.rescale import apply_scales, inexact_at, scales_for_samples
from ..precision.rules import RULES
from ..precision.tf32 import needs_all_digits
from ..transforms import canonicalize as canonicalization
from ..transforms import finalize as finalization
from ..transforms import fuse as fusions
from ..transforms import legalize as legalization
from ..transforms import normalise as normalisation
from ..transforms import opset
from ..transforms import simplify as simplifications
from ..transforms.driver import Instance, NearMiss, apply_in_turn
from ..transforms.finalize.norm_rows import NormRows
from ..transforms.finalize.shared_weights import share_weights
from ..transforms.fuse.activation import hard_swish_gate
from ..transforms.fuse.attention.alignment import FIRST_OPSET
from ..transforms.fuse.attention.kernels import ANY_SIZE
from ..transforms.fuse.attention.row_guards import guard_softmaxes
from ..transforms.legalize import decompose as decomposition
from ..version import __version__
from .job import Job
from .plan_file import digest
from .widening import try_loading

# As a constraint: the fusions keep to the model's own opset, since the runtime at hand does not load a later one.
LATER_OPSET = Instance("later opset")
# The newest opset and IR version that a release of ONNX Runtime loads. Newer ones are known to load on the last.
_RELEASES = (("1.22", 22, 10), ("1.23", 23, 11), ("1.32", math.inf, math.inf))


def normalise(job: Job) -> None:
    try_loading(job)
    normalisation.normalise(job.original)


def copy_original(job: Job) -> None:
    job.model = job.original.clone()


def raise_opset(job: Job) -> None:
    options, kernels = job.options, job.target.kernels
    if not kernels.supports("MatMul", kernels.max_opset, options.dtype):
        raise InputError(f"{options.target} has no {options.dtype} kernels; give --dtype fp16")
    if options.opset is not None:
        if options.opset > (newest := kernels.max_opset):
            raise InputError(f"--opset {options.opset} is too new for {options.target}; choose {newest} or lower")
        opset.raise_opset(job.model, options.opset)
    elif options.dtype == "bf16":
        job.notices += tuple(opset.raise_for_type(job.model, kernels, options.dtype))


def mark_choices(job: Job) -> None:
    selection.mark_choices(job.model, job.options)


def decompose(job: Job) -> None:
    if job.target.decomposes and not job.options.lists_only:
        decomposed = set(map(op, walk(job.model.graph))).difference(job.target.keeps_fused)
        if job.options.opset is None and MATMUL_N_BITS in decomposed:
            opset.raise_if_possible(job.model, job.target.kernels, [BLOCKS_SINCE])
        if notices := tuple(decomposition.decompose(job.model, job.target)):
            raise_opset(job)  # The plain ops may need a later one for bf16.
        job.notices = tuple(dict.fromkeys((*job.notices, *notices)))
    elif not job.options.lists_only:
        decomposition.decompose_to_fuse_again(job.model, job.target, fuses=job.options.fuse)


def simplify(job: Job) -> None:
    if not job.options.lists_only:
        simplifications.simplify(job.model, spares_cpu=job.target.spares_cpu)


def canonicalize(job: Job) -> None:
    if not job.options.lists_only:
        model, plan = job.model, job.constraints
        guarded = lambda: {node for rule in RULES for node, _ in rule(model)}  # noqa: E731
        canonicalization.canonicalize(model, job.target, plan.scales, plan.held, guarded)


def legalize(job: Job) -> None:
    if not job.options.lists_only:
        legalization.legalize(job.model, job.target)


def raise_for_composites(job: Job) -> None:
    """And for the few ops that have a 16-bit kernel only at a later opset."""
    options, target, nodes = job.options, job.target, list(walk(job.model.graph))
    if options.opset is not None:
        return
    needs = {STANDARD_SINCE[node.op_type] for node in nodes if node.domain == COMPOSITE_DOMAIN and target.raises_opset}
    wanted = set() if options.lists_only else {_wanted_in_16_bits(node, options.lists) for node in nodes}
    for name in wanted.intersection(target.raises_opset_for):
        needs.update(filter(None, [opset.first_with_kernel(job.model, name, target.kernels, options.dtype)]))
    opset.raise_if_possible(job.model, target.kernels, needs | {target.least_opset})


def _wanted_in_16_bits(node: ir.Node, lists: OpLists) -> str:
    if (
        EXCLUDED.of(node)
        or (PINNED.of(node) and lists.kind(op(node)) == "fp32")
        or not is_tensor(node.outputs[0], FLOAT)
    ):
        return ""
    if op(node) in DEQUANTISERS:
        return op(node) if is_weight_only(node) else ""
    return "HardSwish" if hard_swish_gate(node) else op(node)


def calibrate(job: Job) -> None:
    """Choose the samples, and run them. A stored plan has its own ranges."""
    if job.stored is not None or job.start_checker() is None:
        return
    if (feeder := job.criteria.feeder) is not None:
        source = "your samples" if feeder.is_on_given_samples else "generated samples"
        job.notices += (f"In the check, {feeder.name} fed this model, starting from {source}.",)
    observe_ranges(job)


def observe_ranges(job: Job) -> None:
    """Keep each tensor's range on the samples, or at the usual sizes if it grows."""
    assert job.checker is not None
    tensors = {value.name for node in walk(job.model.graph) for value in (*operands(node), *node.outputs)}
    finalization.finalize(runnable := job.model.clone(), job.target)
    try:
        job.edges = job.checker.calibrate(runnable, tensors)
    except CannotRunError as error:
        job.notices += (f"No range was observed, so nothing was rescaled: {error}.",)
    job.constraints = replace(job.constraints, ranges=merged([job.edges.ranges, job.edges.grown]))


def choose_scales(job: Job) -> None:
    if job.stored is None and not job.options.lists_only:
        ranges = with_pooled_sums(job.model, job.target, job.constraints.ranges)
        scales = scales_for_samples(job.model, ranges, job.constants)
        job.constraints = replace(job.constraints, scales=scales)


def rescale(job: Job) -> None:
    apply_scales(job.model, job.constraints.scales)


def study(job: Job) -> None:
    job.prepared = job.model
    job.planner = Planner(job.model, job.options, job.constraints, job.constants, job.rules)


def copy_prepared(job: Job) -> None:
    """Go on with a copy, so that another plan can be tried on the planner's model."""
    job.model = job.prepared.clone()


def decide(job: Job) -> None:
    job.plan = job.planner.plan(job.constraints.held)


def cast(job: Job) -> None:
    widened = job.planner.widened(job.plan)
    for node in (node for node in walk(job.model.graph) if key(node) in widened):
        WIDENED.set(node, True)
    rewrite(job.model, job.plan)


def fuse(job: Job) -> None:
    options = job.options
    unshared = "that takes a fusion, and fusions are off" if options.cache == "shared" else ""
    job.fusions = fusions.Fusions()
    if options.fuse and not options.lists_only:
        if options.cache == "shared":
            try:
                decomposition.decompose_attention(trial := job.model.clone(), job.target)
                _fuse(job, trial, share=True)
                return
            except NearMiss as miss:
                unshared = str(miss)
        _fuse(job, job.model, share=False)
    job.fusions = job.fusions._replace(unshared=unshared)


def _fuse(job: Job, model: ir.Model, *, share: bool) -> None:
    """Whether the opset can be raised for an op shows only afterwards, since a fusion may remove what held it back."""
    left_out, current = job.constraints.left_out, model.opset_imports.get("", 0)
    # A pattern's kind stays in the list, so that each of its matches is reported as left out.
    dropped = ANY_SIZE if Instance(ANY_SIZE) in left_out else None
    target = replace(job.target, fusions=tuple(kind for kind in job.target.fusions if kind != dropped))
    later = {form.op: form.raises_opset_to for form in target.attention if form.raises_opset_to > current}
    may_raise = job.options.opset is None and current >= FIRST_OPSET and LATER_OPSET not in left_out
    if later and may_raise and "Softmax" in map(op, walk(model.graph)):
        made = fusions.fuse(trial := model.clone(), target, job.options.low, left_out, share=share)
        needed = max((later.get(each.op, 0) for each in made.outcomes), default=0)
        if needed and "InstanceNormalization" in map(op, walk(trial.graph)):  # It has no kernel there, but may go.
            apply_in_turn([NormRows], trial, target)
        opset.raise_if_possible(trial, target.kernels, [needed])
        if trial.opset_imports[""] >= needed:
            job.model, job.fusions = trial, made
            return
    target = replace(target, attention=tuple(form for form in target.attention if form.op not in later))
    job.fusions = fusions.fuse(model, target, job.options.low, left_out, share=share)
    job.model = model


def finalize(job: Job) -> None:
    guard_softmaxes(job.model, job.target, job.options.low)
    finalization.finalize(job.model, job.target)
    share_weights(job.model)


def seal(job: Job) -> None:
    """Mark the model as converted."""
    model, options, verdict = job.model, job.options, job.verdict
    error = f"{math.inf if verdict.error is None else verdict.error:.2g}"
    errors = {"passed": error, "failed": f"{error} (failed)", "unchecked": "unchecked"}
    metadata.VERSION.set(model, __version__)
    metadata.DTYPE.set(model, options.dtype)
    metadata.TARGET.set(model, options.target)
    metadata.ERROR.set(model, errors[verdict.status])
    metadata.OLDEST_RUNTIME.set(model, _oldest_runtime(job))
    metadata.LIMITS.set(model, job.fusions.limits)
    if needs_all_digits(job.plan) and not options.weights_only:
        metadata.TF32.set(model, "off")
    metadata.mark_tuned(model, options.card, options.settings)
    if options.without:
        job.notices += (f"Left out, as slower on {options.card}: {', '.join(options.without)}.",)


def _oldest_runtime(job: Job) -> str:
    """The first release of ONNX Runtime that loads the model, and has all that the conversion brought into it."""
    model, oldest = job.model, job.target.oldest_runtime
    version, ops = model.opset_imports.get("", 0), set(map(op, walk(model.graph)))
    raised = range(job.original.opset_imports.get("", 0) + 1, version + 1)
    brought = {job.options.dtype, *(each.op for each in job.fusions.outcomes)}
    brought |= {f"{name}-{each}" for name in ops for each in raised} | (ops - set(map(op, walk(job.original.graph))))
    loads = next(name for name, *newest in _RELEASES if version <= newest[0] and model.ir_version <= newest[1])
    needs = [loads, *(oldest[name] for name in brought if name in oldest)]
    return max(needs, key=lambda release: tuple(map(int, release.split("."))))


def conclude(job: Job) -> None:
    """Keep what was learnt as constraints, so that variants need neither the user's rules nor the check."""
    job.constraints = replace(job.constraints, held=job.planner.learnt(job.plan) | dict(job.constraints.held))
    job.constraints = replace(job.constraints, input_ranges=job.criteria.ranges or job.constraints.input_ranges)
    if job.checker is not None:
        job.trials = job.checker.suited_to(job.model).reference.trials
    job.rules, job.stored, job.scratch, job.checker = (), None, None, None


def adopt_plan(job: Job) -> None:
    """This stage and the next two act only on the replay of a stored plan."""
    if job.stored is not None:
        job.constraints = job.stored.constraints(job.original)


def require_graph_fits_plan(job: Job) -> None:
    if job.stored is None:
        return
    if difference := job.stored.difference(job.original, job.model):
        _refuse(difference)
    if tensor := inexact_at(job.model, job.constraints.scales):
        _refuse(f"its scale for {tensor!r} would change what the model computes")


def require_weights_fit_plan(job: Job) -> None:
    """Other weights must fit 16 bits wherever the plan's own did."""
    if job.stored is None:
        return
    for node in job.planner.nodes:
        is_held = any(origin.output in job.constraints.held for origin in stands_for(node))
        if job.plan.decisions[key(node)].rule == "constant" and not is_held:
            if (misfit := job.planner.misfit(node)) and digest(job.original) != job.stored.input_digest:
                _refuse(f"{misfit[0]!r} is now {misfit[1]} for {job.options.dtype}")
            return


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"the plan does not fit: {cause}; convert this model without --plan")
