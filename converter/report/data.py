"""A conversion as plain data, fit for JSON. The terminal and the page only lay it out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import ml_dtypes
import numpy as np

from ..analysis.flow import components, float_sources
from ..check.checker import Checker
from ..check.verdict import Verdict
from ..errors import CannotRunError
from ..files.load import source_of
from ..files.save import Scratch, saved_size
from ..graph.nodes import FLOAT, SHAPE_READERS, is_tensor, key, op, origins, stands_for, walk
from ..graph.notes import DROPPED, Origin
from ..pipeline.flags import flags
from ..pipeline.job import Job
from ..precision.cost import arithmetic, costs
from ..precision.plan import Decision
from ..precision.selection import matching, names_of
from ..progress import stage
from ..samples.given import Sample
from ..transforms.driver import LEFT_OUT
from ..version import __version__
from .advice import Advice, Adviser
from .remarks import remarks
from .rescaling import Rescaling
from .storage import weights_only_summary

Data = dict[str, Any]


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def verdict(check: Verdict) -> Data:
    errors = {name: _finite(error) for name, error in check.errors.items()}
    fields = {name: list(each) if isinstance(each, tuple) else each for name, each in asdict(check).items()}
    del fields["worst_stretch"]
    if not check.overflow:
        del fields["overflow"]
    return fields | {"error": _finite(check.error), "errors": errors}


def _decisions(job: Job) -> dict[str, Decision]:
    """The plan's, but a node that was to be fp32 counts as removed if the converted model does without it."""
    decisions, kept = dict(job.plan.decisions), set(origins(*walk(job.model.graph)))
    kept.update(name for each in job.fusions.outcomes if each.op for name in each.nodes)
    for node in reversed(list(walk(job.prepared.graph))) if decisions else ():
        each = decisions[key(node)]
        if each.precision != "fp32" or each.op in SHAPE_READERS or not kept.isdisjoint(each.nodes):
            continue
        # A Cast is made anew for its readers, so it goes only with them.
        readers = {decisions[key(reader)].precision for reader in node.outputs[0].consumers()}
        if each.op != "Cast" or readers == {"removed"}:
            reason = "a fusion takes over its work, so nothing reads it"
            decisions[key(node)] = replace(each, precision="removed", rule="fuse", reason=reason)
    return decisions


def summary(job: Job) -> Data:
    model, plan, fusions = job.model, job.plan, job.fusions.outcomes
    work = arithmetic(job.prepared, job.constraints.ranges) if plan.decisions else {}
    low_work = sum(amount for name, amount in work.items() if plan.decisions[name].is_low)
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for each in _decisions(job).values():
        if each.precision == "fp32" and each.op not in SHAPE_READERS:
            groups["next to fp32 data" if each.rule == "follows" else each.reason][each.op] += 1
    return {
        "version": __version__,
        "dtype": plan.options.dtype,
        "target": plan.options.target,
        "heavy_ops": {"low": plan.low_heavy_ops, "total": len(plan.heavy)},
        "arithmetic_share": low_work / sum(work.values()) if any(work.values()) else None,
        "casts": sum(op(node) == "Cast" for node in walk(model.graph)),
        "bytes": {"before": source_of(job.original).nbytes, "after": saved_size(model)},
        "fused": dict(Counter(each.op for each in fusions if each.op and not each.unfused)),
        "fusions_missed": sum(not each.op for each in fusions),
        "rescaled": len(plan.scales),
        "fp32": [
            {"reason": reason, "ops": dict(ops.most_common())}
            for reason, ops in sorted(groups.items(), key=lambda item: (-item[1].total(), item[0]))
        ],
        "notices": [*job.notices, *remarks(job)],
        "overflow": job.proof.summary(job.verdict),
        "check": verdict(job.verdict),
        **({} if job.engine is None else {"engine": asdict(job.engine)}),
        **weights_only_summary(job),
    }


def nodes(job: Job, patterns: Sequence[str] = ()) -> list[Data]:
    """A row for each planned node, then for each that was made needless. With patterns, for their matches alone."""
    rows = list(_rows(job))
    if patterns:
        originals = [names_of(node) for node in walk(job.original.graph)]
        names = {name for row in rows for name in (*row["names"], row["output"])}.union(*originals)
        wanted = {name for pattern in patterns for name in matching(pattern, names)}
        wanted |= {each[0] for each in originals if not wanted.isdisjoint(each)}  # A call stands for its nodes.
        rows = [row for row in rows if not wanted.isdisjoint((*row["names"], row["output"]))]
    adviser, rescaling = Adviser(job), Rescaling(job)
    for row in rows:
        is_planned = row["precision"] not in ("removed", "unchanged")
        row["rescaling"] = rescaling.explanation(row["output"]) if is_planned else ""
        row |= (adviser.advice(row["output"]) if is_planned else Advice())._asdict()
    return rows


def _shown(job: Job) -> Iterator[tuple[str, Decision]]:
    """Several nodes may have been made of one. Those with no float data get no rows of their own."""
    decisions = _decisions(job)
    parts: defaultdict[tuple[Origin, ...], list[str]] = defaultdict(list)
    for node in walk(job.prepared.graph) if decisions else ():
        parts[stands_for(node)].append(key(node))
    ops = {key(node): op(node) for node in walk(job.original.graph)}
    shown: dict[str, tuple[str, Decision]] = {}
    for sources, names in parts.items():
        with_data = (name for name in names if decisions[name].op not in SHAPE_READERS)
        if floats := [name for name in with_data if decisions[name].precision != "unchanged"]:
            shown |= {name: (name, decisions[name]) for name in floats}
        elif len(names) > 1 and (output := sources[-1].output) in ops:
            shown[names[-1]] = output, replace(decisions[names[-1]], op=ops[output])
        else:
            shown[names[-1]] = names[-1], decisions[names[-1]]
    return (shown[name] for name in decisions if name in shown)


def _bounds(job: Job) -> dict[str, float]:
    """Of the planned graph's float tensors, as they are stored. A mask's fill is cut, and its bound says nothing."""
    values = (value for node in walk(job.prepared.graph) for value in node.outputs if is_tensor(value, FLOAT))
    shown = (value for value in values if job.plan.decisions and value.name not in job.plan.mask_limits)
    return {str(value.name): job.planned_bounds.peak(value) for value in shown}


def _rows(job: Job) -> Iterator[Data]:
    plan, outcomes, bounds = job.plan, job.fusions.outcomes, _bounds(job)
    texts = (f"fused into {each.op}" if each.op else f"not fused: {each.why}" for each in outcomes)
    fused = {name: text for each, text in zip(outcomes, texts, strict=True) for name in each.nodes}
    for name, decision in _shown(job):
        seen = job.constraints.ranges.get(name)
        yield {
            "names": list(decision.nodes),
            "op": decision.op,
            "output": name,
            "precision": decision.precision,
            "rule": decision.rule,
            "reason": decision.reason,
            "range": [_finite(seen.low), _finite(seen.high)] if seen else None,
            "bound": _finite(bounds.get(name, math.inf) * 2.0 ** plan.scales.get(name, 0)),
            "scale": plan.scales.get(name, 0),
            "fusion": next((fused[each] for each in decision.nodes if each in fused), ""),
        }
    planned = {name for decision in plan.decisions.values() for name in decision.nodes}
    graph = job.original.graph
    gone = [(origins(node)[0], op(node), key(node)) for node in walk(graph) if origins(node)[0] not in planned]
    for name, kind, output in (*gone, *DROPPED.of(graph)) if plan.decisions else ():
        reason = "it was a constant, was not read, did nothing, or repeated another node"
        row = {"names": [name], "op": kind, "output": output, "precision": "removed", "rule": "simplify"}
        yield row | {"reason": reason, "range": None, "bound": None, "scale": 0, "fusion": ""}


def details(job: Job) -> Data:
    """All that a report shows."""
    plan = job.plan
    limits = ml_dtypes.finfo(plan.options.low.numpy())
    peaks = {
        name: seen.peak
        for name in plan.decisions
        if (seen := job.constraints.ranges.get(name)) and name not in plan.mask_limits
    }
    data, errors, bounds = summary(job), [], _bounds(job)
    try:
        errors = _errors_along(job)
    except CannotRunError as error:
        data["notices"].append(f"The error could not be traced through the model: {error}")
    return data | {
        "model": source.files[0].name if (source := source_of(job.original)).files else job.original.graph.name,
        "flags": [*flags(plan.options, job.criteria), *(["--no-check"] if job.is_check_off else [])],
        "samples": _samples(job),
        "limits": {"max": float(limits.max), "smallest_normal": float(limits.smallest_normal)},
        "ranges": [
            {"tensor": name, "before": peak, "after": peak / 2 ** plan.scales.get(name, 0)}
            | {"bound": _finite(bounds.get(name))}
            for name, peak in peaks.items()
        ],
        "errors": errors,
        "fp32_regions": _fp32_regions(job) if plan.decisions else [],
        "fusions": [
            {"kind": each.kind, "at": each.at, "op": each.op, "why": each.why, "nodes": list(each.nodes)}
            for each in job.fusions.outcomes
        ],
        "fusions_left_out": _left_out(job),
        "nodes": list(_searchable_rows(job)),
    }


def _searchable_rows(job: Job) -> Iterator[Data]:
    """The rows of `explain`, with what else leads to each in the page: the tensors and ops that it stands for."""
    originals, planned = ({key(node): node for node in walk(model.graph)} for model in (job.original, job.prepared))
    for row in nodes(job):
        own = [planned[row["output"]]] if row["output"] in planned else []
        sources = [originals[each.output] for each in stands_for(*own) if each.output in originals]
        outputs = {value.name for node in (*own, *sources) for value in node.outputs if value.name} - {row["output"]}
        yield row | {"other_outputs": sorted(outputs), "original_ops": sorted(set(map(op, sources)))}


def _samples(job: Job) -> list[Data]:
    """Each sample once, however many branches were forced on it."""
    feeds = {id(trial.feed): trial.feed for trial in job.trials}
    return [
        {
            "name": feed.name if isinstance(feed, Sample) else None,
            "shapes": {name: list(each.shape) for name, each in feed.items() if isinstance(each, np.ndarray)},
        }
        for feed in feeds.values()
    ]


def _left_out(job: Job) -> list[Data]:
    """From the constraints, since a fusion that was left out need leave no trace in the model."""
    options = job.options
    rows = [(each.kind, each.origin, LEFT_OUT) for each in sorted(job.constraints.left_out)]
    rows += [(kind, "", f"it was slower on {options.card or 'the GPU'}") for kind in options.without]
    if options.lists_only or not options.fuse:
        rows.append(("every kind", "", f"{'--lists-only' if options.lists_only else '--no-fuse'} was given"))
    return [{"kind": kind, "at": at, "why": why} for kind, at, why in rows]


def _errors_along(job: Job) -> list[Data]:
    if job.trials and not job.verdict.is_broken:
        with Scratch() as scratch, stage("Tracing the error"):
            steps = Checker(job.original, job.criteria, scratch, job.trials).trace(job.model)
            known = (step for step in steps if step.error is not None or step.overflows)  # A Cast may overflow.
            return [{"tensor": step.tensor, "error": _finite(step.error)} for step in known]
    return []


def _fp32_regions(job: Job) -> list[Data]:
    """Connected sets of fp32 nodes, dearest first."""
    decisions, cost = _decisions(job), costs(job.prepared, job.constraints.ranges)
    order = {node: index for index, node in enumerate(walk(job.prepared.graph))}
    wide = [node for node in order if decisions[key(node)].precision == "fp32"]
    regions, total = [], sum(cost.values()) or 1
    for members in components(wide, ((node, value.producer()) for node in wide for value in float_sources(node))):
        found = [decisions[key(node)] for node in sorted(members, key=order.__getitem__)]
        causes = [each for each in found if each.rule != "follows"] or found
        regions.append({
            "cost_share": sum(cost[key(node)] for node in members) / total,
            "nodes": [each.nodes[0] for each in found],
            "ops": dict(Counter(each.op for each in found).most_common()),
            "reasons": list(dict.fromkeys(each.reason for each in causes)),
        })  # fmt: skip
    return sorted(regions, key=lambda region: -region["cost_share"])
