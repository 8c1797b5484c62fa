"""The stages of a conversion that stores only the weights in 16 bits."""

from ..graph import metadata
from ..precision.weights_only import WeightPlanner, store_weights
from ..transforms import opset
from ..transforms.normalise import denormalise
from ..transforms.widen import restore_interface
from . import stages
from .job import Job, Stage

_BF16_CAST_SINCE = 13


def raise_opset(job: Job) -> None:
    if job.options.opset is not None:
        stages.raise_opset(job)
    if job.options.dtype == "bf16":
        opset.raise_opset(job.model, max(job.model.opset_imports.get("", 0), _BF16_CAST_SINCE))


def run_original(job: Job) -> None:
    """No range is needed, since no computed tensor is 16-bit."""
    if job.stored is None:
        job.start_checker()


def study(job: Job) -> None:
    job.prepared = job.model
    job.planner = WeightPlanner(job.model, job.options, job.constants, job.rules)


def cast(job: Job) -> None:
    store_weights(job.model, job.plan, job.constants)
    restore_interface(job.model)


def finalize(job: Job) -> None:
    denormalise(job.model)
    metadata.TARGET.set(job.model, job.options.target)
    metadata.WEIGHTS_ONLY.set(job.model, "yes")


def skip(job: Job) -> None:
    """The graph keeps the form that the runtime's own fusions know."""


# What runs in place of each of the usual stages.
INSTEAD: dict[Stage, Stage] = {
    stages.raise_opset: raise_opset,
    **dict.fromkeys((stages.simplify, stages.canonicalize, stages.legalize, stages.raise_for_composites), skip),
    stages.calibrate: run_original,
    stages.study: study,
    stages.cast: cast,
    stages.fuse: skip,
    stages.finalize: finalize,
}
