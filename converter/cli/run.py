"""`amp-convert run`."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..targets import PROVIDERS
from .options import custom_ops_option, shape_option

provider_option = click.option(
    "--provider",
    type=click.Choice(list(PROVIDERS), case_sensitive=False),
    help="Fail unless this provider works.  [default: the first that works]",
)
data_option = click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="An .npz file, a folder of them, or a test_data_set folder.  [default: generated inputs]",
)


@contextmanager
def notices() -> Iterator[None]:
    """Show each warning as one line."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", RuntimeWarning)
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Note: {message}", err=True)
        yield


def samples_for(model: Path, data: Path | None, shapes: Mapping[str, Any]) -> list[dict[str, Any]]:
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
@data_option
@shape_option
@provider_option
@custom_ops_option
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

    samples = samples_for(model, data, shapes)
    if output and len(samples) > 1:
        raise InputError(f"--output holds the results of one sample, but {data} has {len(samples)}: give one of them")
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
