"""The stages in order. A conversion, a replay of a plan and the onnx-ir passes all run these."""

from collections.abc import Iterable
from functools import partial

from .. import progress
from ..files.blame import blaming
from . import building, checking, remedies, replay, stages, tuned
from .job import Job, Step

PREPARE = (
    stages.raise_opset,
    stages.mark_choices,
    stages.decompose,
    stages.simplify,
    stages.canonicalize,
    stages.legalize,
    stages.raise_for_composites,
)
PRECISION = (stages.decide, stages.cast)
FUSE = (stages.fuse,)
FINISH = (stages.finalize,)
# The check runs these again, for each other plan that it tries.
BUILD = (stages.start_afresh, *PRECISION, *FUSE, *FINISH)
CHECK = partial(checking.check, build=BUILD)
REMEDIES = partial(remedies.find, prepare=(*PREPARE, stages.rescale), retry=(stages.study, *BUILD, CHECK))

STAGES: tuple[tuple[str, tuple[Step, ...]], ...] = (
    ("Folding", (replay.adopt, *PREPARE, replay.require_fit)),
    ("Running the original", (stages.calibrate,)),
    ("Planning", (stages.rescale, stages.study, *BUILD, replay.require_weights_fit)),
    ("Checking", (CHECK, partial(building.build, rebuild=(*BUILD, CHECK)))),
    ("Finishing", (REMEDIES, stages.seal, tuned.note_tuning)),
)


def run(job: Job, steps: Iterable[Step]) -> None:
    with blaming(job.original):
        for step in steps:
            step(job)


def convert(job: Job) -> None:
    for title, steps in STAGES:
        with progress.stage(title):
            run(job, steps)
