"""The commands that run models as they are: `run`, `bench` and `verify`."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..report import terminal
from ..report.formats import as_json
from ..targets import CPU, PROVIDERS
from .options import custom_ops_option, json_option, provider_option, sample_options, shape_option, together

_input_options = together(
    click.option(
        "--data",
        type=click.Path(path_type=Path),
        help="Sentences (.txt, .jsonl), pictures, sound, or .npz arrays.  [default: generated inputs]",
    ),
    shape_option,
    provider_option,
    custom_ops_option,
)


@contextmanager
def notices() -> Iterator[None]:
    """Show each warning as one line."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", RuntimeWarning)
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Note: {message}", err=True)
        yield


@notices()
def _samples(model: Path, data: Path | None, shapes: Mapping[str, Any]) -> list[dict[str, Any]]:
    from ..files.load import load
    from ..samples.generate import usual_sample
    from ..samples.given import read_samples
    from ..transforms.normalise import normalise

    if data and shapes:
        raise InputError("--shape only applies to generated inputs: leave out either it or --data")
    if data:
        return [*read_samples(data, load(model))]
    normalise(graph := load(model))  # An input's role shows in the types of what is made from it.
    return [usual_sample(graph, shapes)]


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@_input_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write the outputs to this .npz file.")
def run(
    model: Path,
    data: Path | None,
    shapes: Mapping[str, Any],
    provider: str | None,
    custom_ops: tuple[str, ...],
    output: Path | None,
) -> None:
    """Run a model on the best provider, and describe its outputs."""
    from ..files.save import write_whole
    from ..serve.session import Session

    samples = _samples(model, data, shapes)
    if output and len(samples) > 1:
        raise InputError(f"--output holds the results of one run, but {data} takes {len(samples)}: give a part of it")
    if output and output.exists() and any(output.samefile(each) for each in (model, data) if each):
        raise InputError(f"{output} is an input of this command: choose another --output")
    with notices():
        session = Session(model, provider, cuda_graphs=0, custom_ops=custom_ops)
    click.echo(f"Provider: {session.provider}")
    for number, sample in enumerate(samples, 1):
        click.echo(f"Sample {number}:" if data else "Generated inputs:")
        results = session.run(sample)
        for name, result in results.items():
            click.echo(f"  {name if name.isprintable() else repr(name)}: {_describe(result)}")
        if output:
            write_whole(output, _as_npz(results))


def _portable(array: Any) -> Any:
    """An .npz file cannot name bfloat16, and would pickle the runtime's strings."""
    return array.astype({"bfloat16": "float32", "object": "str"}.get(array.dtype.name, array.dtype))


def _describe(result: Any) -> str:
    import numpy as np

    if not isinstance(result, np.ndarray):
        return "no value" if result is None else f"a {type(result).__name__} of {len(result)}"
    text, array = f"{result.dtype} {list(result.shape)}", _portable(result)
    if array.dtype.kind in "iuf":
        finite = array[np.isfinite(array)]
        if finite.size:
            text += f", from {finite.min():.4g} to {finite.max():.4g}"
        if finite.size < array.size:
            text += f", {array.size - finite.size} values not finite"
    return text


def _as_npz(results: Mapping[str, Any]) -> bytes:
    import numpy as np

    contents = io.BytesIO()
    # np.savez would take an output named "file" for its own argument.
    with zipfile.ZipFile(contents, "w") as archive:
        for name, result in results.items():
            if not isinstance(result, np.ndarray):
                raise InputError(f"output {name!r} is not a tensor, so no .npz file can hold it: use Session in Python")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _portable(result))
    return contents.getvalue()


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(path_type=Path))
@_input_options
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

    sample = _samples(models[0], data, shapes)[0]
    feeds = [Interface(load(model)).fit(sample) for model in models]
    chosen, passed_over = choose(provider)
    for notice in passed_over if plain else ():  # A Session gives these itself.
        click.echo(f"Note: {notice}", err=True)
    with notices():
        calls = [
            plain_call(model, chosen, feed, custom_ops)
            if plain
            else session_call(Session(model, provider, cuda_graphs="auto", custom_ops=custom_ops), feed)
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


@click.command()
@click.argument("original")
@click.argument("converted")
@sample_options
@click.option(
    "--provider",
    type=click.Choice([name for name, each in PROVIDERS.items() if each is not CPU], case_sensitive=False),
    help="Run CONVERTED on this device.  [default: emulate it on the CPU]",
)
@json_option
def verify(original: str, converted: str, json: bool, **arguments: Any) -> int:
    """Hold any converter's output against its original. Exits with 0 only if it passed."""
    from ..api import verify_model
    from ..report import data

    with notices():
        verdict = data.verdict(verify_model(original, converted, **arguments))
    click.echo(as_json(verdict).rstrip() if json else terminal.verdict(verdict))
    return int(verdict["status"] != "passed")
