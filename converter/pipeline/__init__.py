"""The stages of a conversion, in order. A replay of a plan runs the same ones, and the onnx-ir passes some of them."""

from .. import progress
from . import building, checking, proving, remedies, stages, trimming, widening
from .driver import BUILD, PLAN, PREPARE, run
from .job import Job, Stage

STAGES: dict[str, tuple[Stage, ...]] = {
    "Reading the graph": (stages.normalise, widening.widen, stages.adopt_plan),
    "Simplifying": (*PREPARE, stages.require_graph_fits_plan),
    "Running the original": (stages.calibrate,),
    "Planning": (*PLAN, *BUILD, stages.require_weights_fit_plan),
    "Checking": (checking.check, proving.prove, trimming.trim, building.build),
    "Finishing": (remedies.find_remedies, stages.seal, stages.conclude),
}


def convert(job: Job) -> None:
    for title, steps in STAGES.items():
        with progress.stage(title):
            run(job, steps)
