"""A run that stops early must not leave an earlier run's report to be taken for its own."""

from collections.abc import Iterable
from pathlib import Path

import click

from ..report.formats import is_report


class ReportingCommand(click.Command):
    """Removes the earlier reports that --report names before it starts, and also if its flags cannot be read."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
        named = self.make_parser(lenient).parse_args(list(args))[0].get("report", ())
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError:
            _remove(named)
            raise
        _remove(named)
        return rest


def _remove(names: Iterable[str]) -> None:
    from ..files.atomic import writing

    for path in map(Path, names):
        with writing(path):
            if is_report(path):
                path.unlink(missing_ok=True)
