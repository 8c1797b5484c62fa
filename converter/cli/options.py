"""Flags that several commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

from ..targets import TARGETS
from .lists import LIST_FLAGS, Command, list_options, lists_from
from .names import split_names


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _shapes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, int | list[int]]:
    shapes: dict[str, int | list[int]] = {}
    for text in (part for each in texts for part in re.split(r",(?=[^,=]*=)", each)):
        if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,40}(?:[xX,]\d{1,40})*)\s*", text)):
            raise click.BadParameter(f"got {text!r}; write AXIS=SIZE or INPUT=DIMS, as in batch=8 or input_ids=8x128")
        sizes = [int(size) for size in re.split("[xX,]", match[2])]
        shapes[match[1]] = sizes if len(sizes) > 1 else sizes[0]
    return shapes


def _ranges(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            raise click.BadParameter(f"got {text!r}; write INPUT=LOW:HIGH, as in pixels=0:255") from None
        ranges[name.strip()] = low, high
    return ranges


shape_option = click.option(
    "--shape",
    "shapes",
    metavar="NAME=SIZE",
    multiple=True,
    callback=_shapes,
    help="Size an axis or an input of generated samples: batch=8, input_ids=8x128.",
)
custom_ops_option = click.option(
    "--custom-ops", metavar="LIB", multiple=True, help="Load this library of custom ops, which runs its code."
)
sample_options = together(
    click.option("--data", metavar="PATH", help="Samples: an .npz or .npy file, a folder of them, or ONNX test data."),
    shape_option,
    click.option(
        "--range",
        "ranges",
        metavar="NAME=LOW:HIGH",
        multiple=True,
        callback=_ranges,
        help="The range of an input, for generated samples: pixels=0:255.",
    ),
    click.option("--time-limit", type=float, metavar="SECONDS", help="Stop a run of a model after this long."),
    custom_ops_option,
    click.option("--tolerance", type=float, help="Largest relative L2 error.  [default: 1e-2, or 5e-2 for bf16]"),
)
json_option = click.option("--json", is_flag=True, help="Print the result as JSON.")
model_options = together(
    click.option("--target", metavar="|".join(TARGETS), help="Where the model will run.  [default: cuda]"),
    list_options,
    click.option("--exclude", metavar="GLOB", multiple=True, help="Keep these nodes in fp32."),
    click.option("--include", metavar="GLOB", multiple=True, help="Convert these excluded nodes after all."),
    click.option(
        "--io-dtype", type=click.Choice(["keep", "low"]), help="low: 16-bit inputs and outputs, except losses."
    ),
    click.option("--low-io", metavar="GLOB", multiple=True, help="Make these inputs and outputs 16-bit."),
    click.option(
        "--cache",
        type=click.Choice(["keep", "low", "shared"]),
        help="low: a 16-bit past and present. shared: also one buffer for both.",
    ),
    click.option("--keep-fp32-weights", is_flag=True, help="Store the weights in fp32, and cast them at run time."),
    click.option("--lists-only", is_flag=True, help="Apply the lists and nothing else."),
    click.option("--no-fuse", is_flag=True, help="Leave attention, residual norms and activations unfused."),
    click.option("--opset", type=int, help="Raise the model to this opset first."),
)
conversion_options = together(
    model_options,
    click.option("--plan", metavar="FILE", help="Repeat the conversion that --save-plan recorded."),
    sample_options,
    click.option("--no-check", is_flag=True, help="Run nothing: convert by the static rules alone."),
)


def conversion_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `convert_model` for the flags of `conversion_options`. Those not given are left out."""
    lists = {name: each for name, each in flags.items() if name in LIST_FLAGS}
    others = {name: each for name, each in flags.items() if name not in LIST_FLAGS}
    arguments = {name: each for name, each in others.items() if each or isinstance(each, float)}
    if any(each not in (None, ()) for each in lists.values()):
        arguments["lists"] = lists_from(lists)
    for name in ("fuse", "check"):
        if arguments.pop(f"no_{name}", False):
            arguments[name] = False
    for name in ("exclude", "include", "low_io"):
        arguments[name] = split_names(flags[name])
    return arguments
