"""The commands that convert a model: `convert`, which is the default, `explain` and `tune`."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..report import terminal
from ..report.formats import as_json, is_report
from ..spelling import printable
from .options import (
    GroupedCommand,
    conversion_arguments,
    conversion_options,
    json_option,
    model_options,
    provider_option,
    sample_options,
    together,
)
from .run import notices

_output_options = together(
    click.option("-o", "--output", type=click.Path(path_type=Path), help="[default: MODEL_fp16.onnx, beside MODEL]"),
    click.option("--force", is_flag=True, help="Write the model even if it misses the tolerance or cannot be checked."),
    click.option("--save-plan", type=click.Path(path_type=Path), help="Write the plan, for convert --plan to repeat."),
)


class ReportingCommand(GroupedCommand):
    """First removes the reports that --report names, so that a run that stops early leaves none of an earlier run."""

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


@click.command(cls=ReportingCommand)
@click.argument("model", type=click.Path())  # As it was typed: ./a/b is a path, and a/b may be a Hub id.
@_output_options
@click.option("--only", metavar="GLOB", multiple=True, help="Convert these files of a folder.  [default: all in fp32]")
@conversion_options
@click.option("--require-check", is_flag=True, help="Write the model only if its check passed.")
@click.option("--report", type=click.Path(path_type=Path), multiple=True, help="Write an .html or .json report.")
@json_option
@notices()
def convert(
    model: str,
    output: Path | None,
    only: tuple[str, ...],
    force: bool,
    require_check: bool,
    report: tuple[Path, ...],
    save_plan: Path | None,
    json: bool,
    **flags: Any,
) -> int:
    """Convert MODEL, and check the result. It is a file, a folder, or OWNER/NAME on the Hugging Face Hub."""
    from ..files.hub import repository_of
    from ..folder import convert_folder
    from ..folder.arguments import in_one_form
    from ..folder.writer import RefusedError, Writer

    arguments, path = in_one_form(conversion_arguments(flags), require_check), Path(model)
    lists_file = [Path(flags["lists_file"])] if flags["lists_file"] else []
    is_folder = repository_of(model) is not None or os.path.isdir(path)
    try:
        if is_folder:
            _protect(lists_file, [*report, save_plan])
            patterns = [part.strip() for text in only for part in text.split(",") if part.strip()]
            arguments |= {"report": report, "save_plan": save_plan, "force": force, "require_check": require_check}
            summaries = convert_folder(model or ".", output, only=patterns, **arguments)
        elif not os.path.lexists(path):
            raise InputError(f"{path}: no such file or folder; check the path")
        elif only:
            raise InputError(f"--only chooses among the models of a folder, and {path} is a file; leave it out")
        else:
            output = output or _default_output(path, arguments)
            writer = Writer(output, report, save_plan, force, require_check)
            _protect(lists_file, [output, *report, save_plan])
            writer.protect([path], arguments)
            summaries = [writer.convert(str(path), path, output, output, arguments)]
    except RefusedError as error:
        if json:
            click.echo(as_json([error.summary] if is_folder else error.summary), nl=False)
        raise

    if json:
        click.echo(as_json(summaries if is_folder else summaries[0]), nl=False)
    else:
        texts = (printable(f"Wrote {each['output']}") + f"\n{terminal.summary(each)}" for each in summaries)
        click.echo("\n\n".join(texts))
    return 0


@click.command(cls=GroupedCommand)
@click.argument("model")
@click.argument("nodes", nargs=-1, metavar="[NODE or GLOB]...")
@conversion_options
@json_option
@notices()
def explain(model: str, nodes: tuple[str, ...], json: bool, **flags: Any) -> None:
    """Say what precision each node gets, why, and what would change it. Writes nothing."""
    from ..api import convert_model

    result = convert_model(model, force=True, **conversion_arguments(flags))
    if not result.plan.decisions:
        raise InputError(f"{model} was converted already, or has no node; explain its original")
    rows = result.explain(*nodes)
    click.echo(as_json(rows).rstrip() if json else "\n".join(map(terminal.node, rows)))


@click.command(cls=GroupedCommand)
@click.argument("model", type=click.Path(path_type=Path))
@_output_options
@provider_option
@click.option("--budget", type=float, metavar="SECONDS", default=300, show_default=True, help="How long it may take.")
@model_options
@sample_options
@json_option
def tune(
    model: Path,
    output: Path | None,
    provider: str | None,
    budget: float,
    force: bool,
    save_plan: Path | None,
    json: bool,
    **flags: Any,
) -> None:
    """Convert MODEL, and keep the choices that make it faster on this machine's device."""
    from ..api import tune_model
    from ..files.load import load, source_of
    from ..files.save import check_destination
    from ..folder.writer import require_distinct

    arguments = conversion_arguments(flags)
    output = output or _default_output(model, arguments)
    # Refused now rather than after a long search.
    check_destination(output, source := source_of(load(model)))
    inputs = [*source.files, *map(Path, filter(None, (flags["data"], flags["lists_file"], *flags["custom_ops"])))]
    _protect(inputs, [output, save_plan])
    require_distinct(output, [save_plan] if save_plan else [])

    with notices():
        result = tune_model(model, provider=provider, budget=budget, force=True, **arguments)
    failed = [] if force else [each for each in (result.check, result.on_device) if each.is_refused]
    if not failed:
        result.save(output)
        if save_plan:
            result.save_plan(save_plan)
    if json:
        click.echo(as_json({"output": None if failed else str(output), **result.summary()}), nl=False)
    else:
        click.echo(str(result) if failed else f"{printable(f'Wrote {output}')}\n{result}")
    for verdict in failed:
        verdict.require()


def _default_output(model: Path, arguments: dict[str, Any]) -> Path:
    from ..folder.arguments import options_of

    return model.parent / f"{model.stem}_{options_of(arguments).dtype}{model.suffix}"


def _protect(inputs: Sequence[Path], outputs: Sequence[Path | None]) -> None:
    from ..files.atomic import check_target

    for path in filter(None, outputs):
        check_target(path, inputs)
