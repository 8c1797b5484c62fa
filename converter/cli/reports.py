"""A run that stops early must not leave an earlier run's report to be taken for its own."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import click

from ..report.formats import is_report


class ReportingCommand(click.Command):
    """Removes the earlier reports that --report names before it starts, and also if its flags cannot be read."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError:
            _remove_reports(words)
            raise
        if ctx.params["report"] and not ctx.resilient_parsing:
            _remove_reports(words)
        return rest


def _remove_reports(words: Sequence[str]) -> None:
    """The words are read one by one, since a parser stops at a mistake, or takes --report for a missing value."""
    from ..files.atomic import writing

    reports: list[str] = []
    others: list[str] = []
    for before, word in pairwise(["", *words]):
        flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        (reports if flag == "--report" else others).append(value)
    for path in map(Path, filter(os.path.exists, reports)):
        with writing(path):
            # What the command names in another role may be an input.
            if is_report(path) and not any(map(path.samefile, filter(os.path.exists, others))):
                path.unlink(missing_ok=True)
