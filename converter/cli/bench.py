"""`amp-convert bench`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..targets import CPU
from .options import custom_ops_option, shape_option
from .run import data_option, notices, provider_option, samples_for


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(path_type=Path))
@data_option
@shape_option
@provider_option
@custom_ops_option
@click.option("--runs", type=click.IntRange(min=1), default=50, show_default=True, help="Timed runs of each model.")
@click.option("--plain", is_flag=True, help="Use ONNX Runtime's default options: no CUDA graph and no NHWC layout.")
def bench(
    models: tuple[Path, ...],
    data: Path | None,
    shapes: Mapping[str, Any],
    provider: str | None,
    custom_ops: tuple[str, ...],
    runs: int,
    plain: bool,
) -> None:
    """Time models on the same inputs, and show each one's speed-up over the first."""
    from ..files.load import load
    from ..runtime.feeds import Interface
    from ..runtime.providers import choose
    from ..serve.session import Session
    from ..serve.timing import median_ms, plain_call, session_call

    sample = samples_for(models[0], data, shapes)[0]
    feeds = [Interface(load(model)).fit(sample) for model in models]
    chosen, passed_over = choose(provider)
    for notice in passed_over if plain else ():  # A Session gives these itself.
        click.echo(f"Note: {notice}", err=True)
    with notices():
        calls = [
            plain_call(model, chosen, feed, custom_ops)
            if plain
            else session_call(Session(model, provider, custom_ops=custom_ops), feed)
            for model, feed in zip(models, feeds, strict=True)
        ]
    times = median_ms(calls, runs)

    inputs = ", ".join(f"{name} {list(getattr(array, 'shape', ()))}" for name, array in sample.items())
    click.echo(f"Provider: {chosen.full_name}, {'default options' if plain else 'through Session'}")
    click.echo(f"Inputs: {inputs if inputs.isprintable() else repr(inputs)}")
    width = max(len(str(model)) for model in (*models, "Model"))
    click.echo(f"{'Model':{width}}  Median ms  Speed-up")
    for model, taken in zip(models, times, strict=True):
        click.echo(f"{model!s:{width}}  {taken:9.3f}  {times[0] / taken:7.2f}x")
    if chosen is CPU:
        click.echo("Note: the CPU provider computes most 16-bit nodes in fp32; this says nothing of a GPU", err=True)
