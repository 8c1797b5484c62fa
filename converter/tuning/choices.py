"""The choices that can make a difference to one model on one provider, the likeliest first."""

from collections.abc import Iterator

from ..graph.metadata import ATTENTION_KERNELS, GEMM_TUNING, GRAPHS
from ..graph.nodes import op, operand, rank, size, walk
from ..ops import BIAS_INPUT
from ..ops.attention import GROUP_QUERY_ATTENTION
from ..ops.layers import FUSED_MATMUL, NHWC_CONV
from ..options import LOW_TYPES
from ..pipeline.job import Job
from ..serve.provider_options import hazard
from ..serve.session import Session
from ..targets import TARGETS
from ..transforms.fuse import FUSIONS
from ..transforms.fuse.attention.kernels import ANY_SIZE
from .search import Choice

_CONVOLUTIONS = ("Conv", "ConvTranspose", NHWC_CONV)
_PRODUCTS = ("MatMul", FUSED_MATMUL)  # The runtime tunes no Gemm.


def choices_for(job: Job, default: Session) -> list[Choice]:
    settings = _settings(job, default) if default._provider.has_graphs else ()
    graphs = [Choice("no CUDA graphs", setting=f"{GRAPHS}=0")] if default._model.graphs else []
    safe = (each for each in settings if not hazard(each.setting, job.model, default._device))
    # The form of an attention decides which kernels can run it, so it is settled before they are tried.
    return [*_attention_forms(job), *safe, *_fusions(job), *graphs]


def _settings(job: Job, default: Session) -> Iterator[Choice]:
    now = default._model.loaded.plain.get_provider_options().get(default.provider, {})

    def flipped(name: str, values: tuple[str, str] = ("0", "1")) -> list[Choice]:
        setting = f"{name}={values[now.get(name) == values[0]]}"
        return [Choice(setting, setting=setting)] if name in now else []  # An older runtime may lack it.

    nodes = list(walk(job.model.graph))
    convolutions = [node for node in nodes if op(node) in _CONVOLUTIONS]
    if any(not node.domain for node in convolutions):
        yield from flipped("prefer_nhwc")
    if any(operand(node, 2) is not None for node in convolutions):
        yield from flipped("fuse_conv_bias")
    if convolutions:
        yield from flipped("cudnn_conv_algo_search", ("EXHAUSTIVE", "HEURISTIC"))
    if any(rank(operand(node, 1)) == 3 for node in convolutions):
        yield from flipped("cudnn_conv1d_pad_to_nc1d")
    if "sdpa_kernel" in now and any(op(node) in (*BIAS_INPUT, GROUP_QUERY_ATTENTION) for node in nodes):
        for name, number in ATTENTION_KERNELS.items():
            caveat = _plans_caveat(job) if name == "cuDNN" else ""
            yield Choice(f"{name} attention first", setting=f"sdpa_kernel={number}", caveat=caveat)
    if any(op(node) in _PRODUCTS and node.outputs[0].dtype in LOW_TYPES.values() for node in nodes):
        yield Choice("enable_gemm_auto_tune=1", setting=f"{GEMM_TUNING}=1")


def _attention_forms(job: Job) -> Iterator[Choice]:
    """Leaving out the last form would only unfuse the attention, which is a choice of `_fusions`."""
    target, made = TARGETS[job.options.target], {each.op for each in job.fusions.outcomes if not each.why}
    if ANY_SIZE in target.fusions and any(form.op in made for form in target.attention):
        yield Choice(f"without {ANY_SIZE}", without=ANY_SIZE, caveat=_plans_caveat(job))
    for form in (each for each in target.attention[:-1] if each.op in made):
        yield Choice(f"another op for {form.op.rpartition('.')[2]}", without=form.op)


def _fusions(job: Job) -> Iterator[Choice]:
    # Of a kind that is not reported, only a trial tells whether there is any.
    kinds = {each.kind for each in job.fusions.outcomes if not each.why} | {
        each.kind for each in FUSIONS if not each.is_reported
    }
    fusions = TARGETS[job.options.target].fusions
    yield from (Choice(f"without {kind}", without=kind) for kind in fusions if kind in kinds)


def _plans_caveat(job: Job) -> str:
    """A race repeats a few shapes, so it cannot show what a new one costs."""
    if all(size(value) is not None for value in job.model.graph.inputs):
        return ""
    return (
        "The attention that won is for fixed shapes, or a server with buckets: cuDNN may build a plan for each new "
        "batch and length, which was not timed. For requests of any size, serve the default conversion."
    )
