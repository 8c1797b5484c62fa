"""The flags that several commands share, the arguments that they stand for, and their groups in --help."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from amp_lists import ListError, OpLists, dtype_name
from amp_lists.listfile import change
from amp_lists.names import pick
from amp_lists.values import LISTS, label

from ..spelling import MOVES
from ..targets import PROVIDERS, TARGETS

Command = TypeVar("Command", bound=Callable[..., Any])

_GROUPS = {
    "Choose what is written": "--output --only --report --json",
    "Choose the type, and where the model runs": "--dtype --target --opset --no-fuse --weights-only",
    "Time it on a device": "--provider --budget",
    "Keep parts of the model in fp32": "--exclude --include --keep-fp32-weights",
    "Make inputs and outputs 16-bit": "--io-dtype --low-io --cache",
    "Change the op lists": "--preset --lists --low --fp32 --neutral --widest --fp32-if --replace --lists-only",
    "Give the check what it runs on": "--data --shape --range --custom-ops",
    "Decide what passes": "--tolerance --time-limit --require-check --force --no-check",
    "Repeat a conversion": "--save-plan --plan",
}
# The argument and the help of each flag that moves ops to a list.
_MOVE_HELP = {
    "lower_precision": ("OPS", "Run these ops in 16 bits. Give OPS with commas, or repeat the flag."),
    "fp32": ("OPS", "Keep these ops in fp32."),
    "neutral": ("OPS", "Let these ops follow their inputs."),
    "widest_type": ("OPS", "Run these ops in the widest type among their inputs."),
    "conditional_fp32": ("OP:ATTR=VALUES", "Keep an op in fp32 on a match, as in Resize:mode=cubic."),
}
LIST_FLAGS = ("dtype", "preset", "lists_file", "replace_lists", *(f"move_{name}" for name in MOVES))


class GroupedCommand(click.Command):
    """Its help shows the flags by what a user wants to do."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {each.opts[-1]: each.get_help_record(ctx) for each in options}
        groups = {title: [rows.pop(name, None) for name in names.split()] for title, names in _GROUPS.items()}
        for title, group in (*groups.items(), ("Other", rows.values())):
            if shown := [row for row in group if row]:
                with formatter.section(title):
                    formatter.write_dl(shown)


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
    click.option("--data", metavar="PATH", help="Samples: sentences (.txt, .jsonl), pictures, sound, or .npz arrays."),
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
provider_option = click.option(
    "--provider",
    type=click.Choice(list(PROVIDERS), case_sensitive=False),
    help="Fail unless this provider works.  [default: the first that works]",
)
json_option = click.option("--json", is_flag=True, help="Print the result as JSON.")
list_options = together(
    click.option("--dtype", metavar="fp16|bf16", help="The 16-bit type.  [default: fp16]"),
    click.option("--preset", metavar="default|mxnet|pytorch", help="The lists to start from."),
    click.option("--lists", "lists_file", metavar="FILE", help="A TOML list file. Flags apply on top of it."),
    *(
        click.option(MOVES[name], f"move_{name}", metavar=metavar, multiple=True, help=text)
        for name, (metavar, text) in _MOVE_HELP.items()
    ),
    click.option(
        "--replace",
        "replace_lists",
        metavar="LIST=OPS",
        multiple=True,
        help="Replace a whole list, as in lower-precision=Conv,Gemm. The ops that it drops become widest-type.",
    ),
)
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
    click.option("--weights-only", is_flag=True, help="Store the weights in 16 bits, and compute in fp32: for CPUs."),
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
    others = {name: each for name, each in flags.items() if name not in LIST_FLAGS}
    arguments = {name: each for name, each in others.items() if each or isinstance(each, float)}
    if any(flags[name] not in (None, ()) for name in LIST_FLAGS):
        arguments["lists"] = lists_from(flags)
    for name in ("fuse", "check"):
        if arguments.pop(f"no_{name}", False):
            arguments[name] = False
    for name in ("exclude", "include", "low_io"):
        arguments[name] = [part.strip() for text in flags[name] for part in text.split(",") if part.strip()]
    return arguments


def lists_from(options: Mapping[str, Any]) -> OpLists:
    """From the parameters of `list_options`."""
    dtype, preset, path = options["dtype"], options["preset"], options["lists_file"]
    move = {name: entries for name in MOVES if (entries := options[f"move_{name}"])}
    replace = defaultdict(list)
    for text in options["replace_lists"]:
        name, equals, entries = text.partition("=")
        if not equals:
            raise ListError(f"--replace got {text!r}; write LIST=OPS, as in lower-precision=Conv,Gemm")
        replace[pick(name, map(label, LISTS), "list")].append(entries)
    if path is None:
        start = OpLists.preset("default" if preset is None else preset, dtype_name("fp16" if dtype is None else dtype))
    else:
        start = OpLists.load(path, dtype, preset)
    return change(start, replace, move)
