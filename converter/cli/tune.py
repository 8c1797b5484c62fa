"""`amp-convert tune`."""

from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..report.formats import as_json
from ..report.terminal import printable
from .options import conversion_arguments, json_option, model_options, sample_options
from .run import notices, provider_option


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="[default: MODEL_fp16.onnx, beside MODEL]")
@provider_option
@click.option("--budget", type=float, metavar="SECONDS", default=300, show_default=True, help="How long it may take.")
@model_options
@sample_options
@click.option("--force", is_flag=True, help="Write the model even if it misses the tolerance.")
@click.option("--save-plan", type=click.Path(path_type=Path), help="Write the plan, for convert --plan to repeat.")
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
    from ..api import dtype_of, tune_model
    from ..files.atomic import check_target
    from ..files.load import load, source_of
    from ..files.save import check_destination

    arguments = conversion_arguments(flags)
    output = output or model.with_name(f"{model.stem}_{dtype_of(arguments.get('lists'), None)}{model.suffix}")
    # Refused now rather than after a long search.
    check_destination(output, source := source_of(load(model)))
    inputs = [*source.files, *map(Path, filter(None, (flags["data"], flags["lists_file"], *flags["custom_ops"])))]
    for path in filter(None, (output, save_plan)):
        check_target(path, inputs)
    if save_plan and save_plan.resolve() in (output.resolve(), Path(f"{output}.data").resolve()):
        raise InputError(f"{save_plan} is named for two outputs; give each its own name")

    with notices():
        result = tune_model(model, provider=provider, budget=budget, force=True, **arguments)
    failed = [] if force else [each for each in (result.check, result.on_device) if each.status == "failed"]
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
