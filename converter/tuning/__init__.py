"""Finding what is fastest on the device at hand."""

from contextlib import ExitStack
from typing import Any

from ..files.save import Scratch
from ..pipeline.record import Record
from ..progress import stage
from .choices import choices_for
from .race import Clock
from .result import Tuning
from .search import Search
from .variants import Variants

DEFAULT_BUDGET = 300.0


def tune(original: Any, record: Record, provider: str | None, deadline: float, clock: Clock) -> Tuning:
    """`record` is the default conversion of `original`."""
    with Scratch() as scratch, ExitStack() as held:
        with stage("Running the default"):
            variants, start = Variants(original, record, provider, scratch), clock()
            session = variants.session((), held)
            default, choices = variants.warmed(session), choices_for(record, session)
            variants.verify(())
        search = Search(variants, deadline, clock)
        search.run(default, held, choices, clock() - start)
        return Tuning(variants.record(search.best), variants.on_device[search.best], search.default_ms, search.rows)
