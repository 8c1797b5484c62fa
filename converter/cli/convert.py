"""The commands that convert a model: `convert`, which is the default, `explain` and `tune`."""

import os
from collections.abc import Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import click

from ..errors import AmpConvertError, InputError
from ..report import terminal
from ..report.formats import as_json, is_report, renderer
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
@click.argument("model", type=click.Path(path_type=Path))
@_output_options
@conversion_options
@click.option("--require-check", is_flag=True, help="Write the model only if its check passed.")
@click.option("--report", type=click.Path(path_type=Path), multiple=True, help="Write an .html or .json report.")
@json_option
@notices()
def convert(
    model: Path,
    output: Path | None,
    force: bool,
    require_check: bool,
    report: tuple[Path, ...],
    save_plan: Path | None,
    json: bool,
    **flags: Any,
) -> int:
    """Convert MODEL, a file or a folder of models, and check the result."""
    from ..api import convert_model
    from ..files.atomic import check_target
    from ..files.folder import convert_folder, models_in
    from .folder import arguments_by_model

    other_inputs = [Path(flags[name]) for name in ("data", "plan", "lists_file") if flags[name]]
    arguments = conversion_arguments(flags)
    if require_check:
        arguments.setdefault("check", True)
    name = Path(os.path.abspath(model))
    suffix = _suffix(arguments)
    destination = output or model.parent / (name.stem + suffix + name.suffix)
    extras = [*report, *filter(None, [save_plan])]
    summaries: list[dict[str, Any]] = []
    by_model: dict[Path, dict[str, Any]] = {}

    def convert_one(source: Path, target: Path) -> None:
        # Refused now rather than after a long conversion. Saving guards the model's data files too.
        for path in (target, *extras):
            check_target(path, [source, *other_inputs])
        result = convert_model(source, force=True, **by_model.get(source, arguments))
        check = result.check
        if check.is_broken or (check.is_refused and not force) or (check.status != "passed" and require_check):
            for path in report:  # It is most useful when the model is refused.
                result.save_report(path)
            if json:
                echo_json([{"output": None, "model": str(source), **result.summary()}])
            check.require(passed=require_check)
        result.save(target)
        for path in report:
            result.save_report(path)
        if save_plan:
            result.save_plan(save_plan)
        written = destination / source.relative_to(model)
        summaries.append({"output": str(written), "model": str(source), **result.summary()})

    def convert_member(source: Path, target: Path) -> None:
        try:
            convert_one(source, target)
        except AmpConvertError as error:
            if str(source) in str(error):
                raise
            raise type(error)(f"{source}: {error}") from error

    def echo_json(rows: list[dict[str, Any]]) -> None:
        click.echo(as_json(rows if model.is_dir() else rows[0]), nl=False)

    for path in report:
        renderer(path)
    _require_distinct(destination, extras)
    if not model.is_dir():
        convert_one(model, destination)
    elif extras or "plan" in arguments:
        raise InputError("--plan, --save-plan and --report are for one model; convert the folder's one by one")
    else:
        destination = output or Path(os.path.relpath(name.with_name(name.name + suffix)))
        by_model |= arguments_by_model(models_in(model), arguments)
        convert_folder(model, destination, convert_member)

    if json:
        echo_json(summaries)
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
    from ..files.atomic import check_target
    from ..files.load import load, source_of
    from ..files.save import check_destination

    arguments = conversion_arguments(flags)
    output = output or model.with_name(model.stem + _suffix(arguments) + model.suffix)
    # Refused now rather than after a long search.
    check_destination(output, source := source_of(load(model)))
    inputs = [*source.files, *map(Path, filter(None, (flags["data"], flags["lists_file"], *flags["custom_ops"])))]
    for path in filter(None, (output, save_plan)):
        check_target(path, inputs)
    _require_distinct(output, [save_plan] if save_plan else [])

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


def _suffix(arguments: dict[str, Any]) -> str:
    """Of the default output's name: the type that the model will have."""
    from ..pipeline.plan_file import read_plan

    lists = read_plan(arguments["plan"]).options.lists if "plan" in arguments else arguments.get("lists")
    return f"_{lists.dtype if lists else 'fp16'}"


def _require_distinct(output: Path, others: Sequence[Path]) -> None:
    for first, second in combinations([output, Path(f"{output}.data"), *others], 2):
        if first.resolve() == second.resolve():
            raise InputError(f"{first} is named for two outputs; give each its own name")
