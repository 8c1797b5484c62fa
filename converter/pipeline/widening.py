"""The stages for a model that is 16-bit already."""

import onnx_ir as ir

from ..errors import CannotRunError
from ..files.save import saved_size
from ..options import LOW_TYPES
from ..precision.masks import find_masks
from ..runtime.cpu import Runner
from ..runtime.execute import MissingKernelError
from ..runtime.memory import PIECE_BYTES
from ..runtime.traits import has_custom_ops, uses
from ..transforms import widen as widening
from .job import Job


def try_loading(job: Job) -> None:
    """Other converters write models that no runtime loads. Widening may mend that, so it is tried on the input."""
    model, libraries = job.original, job.criteria.libraries
    if job.scratch is None or job.stored is not None or not any(uses(model, each) for each in LOW_TYPES.values()):
        return
    if has_custom_ops(model) and not libraries:
        return
    try:
        Runner(job.scratch, libraries=libraries).load(model, optimise=saved_size(model) < PIECE_BYTES)
    except MissingKernelError:  # A GPU may have it.
        pass
    except CannotRunError as error:
        cause = str(error).rpartition(" failed:")[2]
        job.notices += (f"The input itself does not load in ONNX Runtime: {cause}",)


def widen(job: Job) -> None:
    """A stored plan speaks of the graph that it was made on."""
    if not job.options.lists_only if job.stored is None else job.stored.is_widened:
        make_fp32(job.original, job.options.low)


def make_fp32(model: ir.Model, low: ir.DataType) -> None:
    """Change a normalised model into what stands for its original, for a conversion to `low`."""
    widening.widen(model, low)
    if widening.WAS_16_BIT.of(model.graph):
        widening.restore_fills(find_masks(model, ir.DataType.FLOAT16).limits)


def free_outputs(job: Job) -> None:
    """An output that the samples take past its 16-bit type stays fp32, since no repair could mend that."""
    types, ranges = dict(widening.LOW_INTERFACE.of(job.model.graph)), job.constraints.ranges
    names = (str(value.name) for value in job.model.graph.outputs)
    seen = (name for name in names if name in types and name in ranges and not ranges[name].is_grown)
    widening.leave_wide(job.model, [name for name in seen if ranges[name].peak > float(types[name].max)])
