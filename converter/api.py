"""The Python entry points: they check their arguments and hand over to the stages."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from numbers import Real
from typing import Any, Literal

import onnx
import onnx_ir as ir

from amp_lists import ListError, OpLists, dtype_name, targets

from . import pipeline
from .check.checker import verify
from .check.compare import Metric
from .check.reference import Criteria
from .check.verdict import Verdict
from .conversion import Conversion, names_in
from .errors import InputError
from .files.load import load
from .files.save import Scratch
from .graph.metadata import DTYPE
from .options import DEFAULT_TOLERANCE, LOW_TYPES, Options
from .pipeline.job import Job
from .pipeline.plan_file import read_plan
from .pipeline.widening import make_fp32
from .precision.rules import Rule
from .precision.weights_only import with_weights_only
from .runtime import traits
from .runtime.providers import choose
from .runtime.settings import Libraries, library_paths
from .samples.feeder import Feeder
from .samples.generate import InputRanges, check_ranges
from .samples.given import Data, read_samples
from .samples.sizes import SampleShapes, check_shapes
from .spelling import entry_point, for_python
from .targets import CPU, TARGETS
from .transforms.normalise import normalise
from .tuning import DEFAULT_BUDGET, Tuning, tune

Model = str | os.PathLike[str] | onnx.ModelProto | ir.Model
Names = str | Iterable[str]


def convert_model(
    model: Model,
    *,
    dtype: Any = None,
    target: str = "cuda",
    lists: OpLists | str | os.PathLike[str] | None = None,
    exclude: Names = (),
    include: Names = (),
    io_dtype: Literal["keep", "low"] = "keep",
    keep_fp32_weights: bool = False,
    lists_only: bool = False,
    fuse: bool = True,
    opset: int | None = None,
    rules: Iterable[Rule] = (),
    plan: str | os.PathLike[str] | None = None,
    check: bool | None = None,
    data: Data | None = None,
    shapes: SampleShapes | None = None,
    tolerance: float | None = None,
    metric: Metric | None = None,
    force: bool = False,
    ranges: InputRanges | None = None,
    require_check: bool = False,
    time_limit: float | None = None,
    low_io: Names = (),
    cache: Literal["keep", "low", "shared"] = "keep",
    custom_ops: Libraries = (),
    weights_only: bool = False,
    target_dtype: Any = None,
    target_dtype_ops: Names | None = None,
    fp32_ops: Names | None = None,
    conditional_fp32_ops: Iterable[tuple[str, str, Any]] | None = None,
    excluded_sym_names: Names | None = None,
) -> Conversion:
    """Convert a model to mixed precision. The model that is passed in is never changed.

    Args:
        model: A path, a ModelProto or an onnx-ir model.
        dtype: `fp16` (the default) or `bf16`, in any usual spelling.
        target: `cuda`, `rocm`, `migraphx`, `tensorrt`, `webgpu`, or `onnx` for standard ops only.
        lists: The op lists, or the path of a list file.
        exclude: Names or globs of nodes to keep in fp32.
        include: Names or globs of excluded nodes to convert after all. The most specific match wins.
        io_dtype: `low` makes the float inputs and outputs 16-bit, except losses.
        keep_fp32_weights: Store the weights in fp32, and cast them at run time.
        lists_only: Apply the lists and nothing else: no folds, safety rules, rescaling, repair or fusions.
        fuse: Use the target's fused ops.
        opset: Raise the model to this opset first.
        rules: Safety rules of your own. Each takes the onnx-ir model, and yields (node, reason) for fp32 nodes.
        plan: The path of a saved plan to repeat, in place of all the options above.
        check: Compare the result with the original. On by default; with `lists_only`, only if there is `data`.
        data: Samples: dicts of arrays, sentences, or a path to arrays, text, pictures or sound. By default, generated.
        shapes: Sizes for generated samples, by dynamic axis or by input.
        tolerance: The largest relative L2 error of any output. By default 1e-2 for fp16, and 5e-2 for bf16.
        metric: Replaces that error. It gets the original's and the result's outputs for one sample, by name.
        force: Return a result that misses the tolerance, or that no sample could judge.
        ranges: The lowest and highest value of an input, by its name, for generated samples.
        require_check: Accept only a result whose status is `passed`.
        time_limit: The seconds that one run of a model may take in the check.
        low_io: Names or globs of the inputs and outputs that become 16-bit.
        cache: `low` makes a decoder's past and present 16-bit. `shared` also lets them be one buffer.
        custom_ops: The path of a library of custom ops for the check, or several. Loading one runs its code.
        weights_only: Store the weights in 16 bits and compute in fp32, for a half-size file that runs on any CPU.
        target_dtype: MXNet's name for `dtype`.
        target_dtype_ops: Replaces the lower-precision list.
        fp32_ops: Replaces the fp32 list.
        conditional_fp32_ops: Replaces the conditional-fp32 list, with (op, attribute, values).
        excluded_sym_names: MXNet's name for `exclude`.

    Raises:
        InputError: The model, the data or an argument cannot be used.
        ToleranceError: The result misses the tolerance, even after repair, cannot be checked, or does not run.
    """
    with entry_point(model, lists, plan, data, custom_ops) as users_text:
        options = options_from(
            dtype=dtype,
            target=target,
            lists=lists,
            exclude=(*_names(exclude), *_names(excluded_sym_names or ())),
            include=include,
            io_dtype=io_dtype,
            low_io=low_io,
            cache=cache,
            keep_fp32_weights=keep_fp32_weights,
            weights_only=weights_only,
            lists_only=lists_only,
            fuse=fuse,
            opset=opset,
            target_dtype=target_dtype,
            replace={"lower_precision": target_dtype_ops, "fp32": fp32_ops, "conditional_fp32": conditional_fp32_ops},
        )
        check_anew = bool(shapes or ranges or custom_ops) or any(each is not None for each in (data, tolerance, metric))
        stored = None if plan is None else read_plan(plan)
        if stored is not None:
            if rules or options not in (Options(OpLists.preset()), stored.options):
                raise InputError("a plan holds its own options; leave out either --plan or the other options")
            options = stored.options
            # A tolerance for the user's own metric says nothing about the relative error.
            if tolerance is None and ("metric" in stored.verdict.errors) == (metric is not None):
                tolerance = stored.verdict.tolerance
        if check is False and data is not None:
            raise InputError("--data was given, but the check is off; leave out either that or --no-check")
        original = load(model)
        users_text += names_in(original)
        criteria = _criteria(original, options.dtype, data, shapes, tolerance, metric, ranges, time_limit, custom_ops)
        check = (data is not None or require_check or not options.lists_only) if check is None else check
        job = Job(original, original, options, criteria, tuple(rules), stored=stored, check_anew=check_anew)
        if was := DTYPE.of(original):
            job.notices = (f"The model was converted to {was} already, and is unchanged. Start from its original.",)
            job.leave_unchecked("nothing was converted; check it with verify and its original")
        else:
            with Scratch() if check else nullcontext() as job.scratch:
                pipeline.convert(job)
        if require_check or not force:
            job.verdict.require(passed=require_check)
    return Conversion(job)


def verify_model(
    original: Model,
    converted: Model,
    *,
    data: Data | None = None,
    shapes: SampleShapes | None = None,
    tolerance: float | None = None,
    metric: Metric | None = None,
    provider: str | None = None,
    ranges: InputRanges | None = None,
    time_limit: float | None = None,
    custom_ops: Libraries = (),
) -> Verdict:
    """Hold any converter's output against its original: emulated on the CPU, or run on `provider`.

    The other arguments are those of `convert_model`. A miss is a verdict whose `status` is `failed`, not an error.
    """
    with entry_point(original, converted, data, custom_ops) as users_text:
        reference, result = load(original), load(converted)
        users_text += names_in(reference)
        dtype = DTYPE.of(result) or ("bf16" if traits.uses(result, ir.DataType.BFLOAT16) else "fp16")
        criteria = _criteria(reference, dtype, data, shapes, tolerance, metric, ranges, time_limit, custom_ops)
        normalise(reference)
        if not DTYPE.of(reference):
            make_fp32(reference, LOW_TYPES[dtype])
        verdict = verify(reference, result, criteria, provider)
    return Verdict(**for_python(asdict(verdict), users_text))


def tune_model(
    model: Model, *, provider: str | None = None, budget: float = DEFAULT_BUDGET, force: bool = False, **arguments: Any
) -> Tuning:
    """Convert a model, and keep the choices that make it faster on the device at hand.

    Args:
        model: A path, a ModelProto or an onnx-ir model, in fp32.
        provider: Where it is timed. By default, the first provider that works here.
        budget: The seconds that all this may take. The default conversion and its checks are made in any case.
        force: Return a result that misses the tolerance, emulated or on the device.
        arguments: Those of `convert_model`, but for `plan` and `check`. It is timed on `data`, or at `shapes`.

    Raises:
        CannotRunError: The provider does not work, or there is nothing to verify a result against.
    """
    if not isinstance(budget, Real) or not budget > 0:
        raise InputError(f"the budget is {budget!r}; give a number of seconds above 0")
    if arguments.keys() & {"plan", "check"}:
        raise InputError("tuning makes a plan of its own and checks each result; leave out plan and check")
    with entry_point(model):
        if arguments.get("weights_only"):
            raise InputError("--weights-only leaves nothing to tune; leave it out, or convert the model with it")
        deadline, chosen = time.perf_counter() + budget, choose(provider)[0]
        if DTYPE.of(load(model)):
            raise InputError("the model is converted already; tune its original")
        for target in (each for each in TARGETS.values() if chosen in (each.providers or [CPU])):
            arguments.setdefault("target", target.name)
        job = convert_model(model, check=True, force=force, **arguments)._job
        if job.verdict.is_broken:
            job.verdict.require()
        result = tune(model, job, provider, deadline, time.perf_counter)
        if not force:
            result.on_device.require()
    return result


def options_from(
    *,
    dtype: Any = None,
    target_dtype: Any = None,
    target: str = "cuda",
    lists: OpLists | str | os.PathLike[str] | None = None,
    replace: Mapping[str, Any] | None = None,
    exclude: Names = (),
    include: Names = (),
    **others: Any,
) -> Options:
    if others.get("io_dtype", "keep") not in ("keep", "low"):
        raise InputError(f"io_dtype is {others['io_dtype']!r}; give 'keep' or 'low'")
    if others.get("cache", "keep") not in ("keep", "low", "shared"):
        raise InputError(f"cache is {others['cache']!r}; give 'keep', 'low' or 'shared'")
    others["low_io"] = _names(others.get("low_io", ()))
    try:
        chosen = _op_lists(lists, [each for each in (dtype, target_dtype) if each is not None]).replace(**replace or {})
        options = Options(chosen, chosen.dtype, targets.target(target).name, _names(exclude), _names(include), **others)
    except ListError as error:
        raise InputError(str(error)) from error
    return with_weights_only(options) if options.weights_only else options


def _names(given: Names) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _op_lists(lists: OpLists | str | os.PathLike[str] | None, dtypes: list[Any]) -> OpLists:
    names = {dtype_name(each) for each in dtypes} | ({lists.dtype} if isinstance(lists, OpLists) else set())
    if len(names) > 1:
        raise ListError("both fp16 and bf16 were asked for; give dtype and lists of one type")
    dtype = next(iter(names), None)
    if lists is None:
        return OpLists.preset(dtype=dtype or "fp16")
    return lists if isinstance(lists, OpLists) else OpLists.load(lists, dtype)


def _criteria(
    model: ir.Model,
    dtype: str,
    data: Data | None,
    shapes: SampleShapes | None,
    tolerance: float | None,
    metric: Metric | None,
    ranges: InputRanges | None,
    time_limit: float | None,
    custom_ops: Libraries,
) -> Criteria:
    if time_limit is not None and not time_limit > 0:
        raise InputError(f"the time limit is {time_limit}; give a number of seconds above 0")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}; give a number of 0 or more, such as 1e-2")
    check_shapes(model, shapes or {})
    check_ranges(model, ranges or {})
    feeder = data if isinstance(data, Feeder) else None
    samples = None if data is None or feeder else read_samples(data, model)
    tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
    return Criteria(
        tolerance, samples, shapes or None, metric, ranges or None, time_limit, feeder, library_paths(custom_ops)
    )
