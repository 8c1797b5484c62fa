"""`amp-convert convert`, the default command."""

import os
from itertools import combinations
from pathlib import Path
from typing import Any

import click

from ..errors import AmpConvertError, InputError
from ..report import terminal
from ..report.formats import as_json, renderer
from .options import conversion_arguments, conversion_options, json_option
from .reports import ReportingCommand


@click.command(cls=ReportingCommand)
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="[default: MODEL_fp16.onnx, beside MODEL]")
@conversion_options
@click.option("--force", is_flag=True, help="Write the model even if it misses the tolerance.")
@click.option("--require-check", is_flag=True, help="Write the model only if its check passed.")
@click.option("--report", type=click.Path(path_type=Path), multiple=True, help="Write an .html or .json report.")
@click.option("--save-plan", type=click.Path(path_type=Path), help="Write the plan, for --plan to repeat.")
@json_option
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
    from ..api import convert_model, dtype_of
    from ..files.atomic import check_target
    from ..files.folder import convert_folder, models_in
    from .folder import arguments_by_model

    other_inputs = [Path(flags[name]) for name in ("data", "plan", "lists_file") if flags[name]]
    arguments = conversion_arguments(flags)
    if require_check:
        arguments.setdefault("check", True)
    name = Path(os.path.abspath(model))
    suffix = f"_{dtype_of(arguments.get('lists'), arguments.get('plan'))}"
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
        if check.is_broken or (check.status == "failed" and not force) or (check.status != "passed" and require_check):
            for path in report:  # It is most useful when the model is refused.
                result.save_report(path)
            if json:
                echo_json([{"output": None, "model": str(source), **result.summary()}])
            check.require(passed=True)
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
    for first, second in combinations([destination, Path(f"{destination}.data"), *extras], 2):
        if first.resolve() == second.resolve():
            raise InputError(f"{first} is named for two outputs; give each its own name")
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
        texts = (terminal.printable(f"Wrote {each['output']}") + f"\n{terminal.summary(each)}" for each in summaries)
        click.echo("\n\n".join(texts))
    return 0
