"""`amp-convert explain`."""

from typing import Any

import click

from ..errors import InputError
from ..report import terminal
from ..report.formats import as_json
from .options import conversion_arguments, conversion_options, json_option


@click.command()
@click.argument("model")
@click.argument("nodes", nargs=-1, metavar="[NODE or GLOB]...")
@conversion_options
@json_option
def explain(model: str, nodes: tuple[str, ...], json: bool, **flags: Any) -> None:
    """Say what precision each node gets, why, and what would change it. Writes nothing."""
    from ..api import convert_model

    result = convert_model(model, force=True, **conversion_arguments(flags))
    if not result.plan.decisions:
        raise InputError(f"{model} was converted already, or has no node; explain its original")
    rows = result.explain(*nodes)
    click.echo(as_json(rows).rstrip() if json else "\n".join(map(terminal.node, rows)))
