"""What a tuned model says of its tuning."""

from ..graph.tuned import mark_tuned
from .job import Job


def note_tuning(job: Job) -> None:
    options = job.options
    mark_tuned(job.model, options.card, options.settings)
    if options.without:
        job.notices += (f"Left out, as slower on {options.card}: {', '.join(options.without)}.",)
