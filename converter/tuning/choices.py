"""The choices that can make a difference to one model on one provider, the likeliest first."""

from collections.abc import Iterator

from ..graph.facts import BIAS_INPUT
from ..graph.nodes import op, operand, rank, walk
from ..graph.tuned import ATTENTION_KERNELS, GRAPHS
from ..patterns.fuse import PASSES
from ..report.record import Record
from ..runtime.session import Session
from ..runtime.tuned import hazard
from ..targets import TARGETS
from .search import Choice

_CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft.NhwcConv")


def choices_for(record: Record, default: Session) -> list[Choice]:
    settings = _settings(record, default) if default._provider.has_graphs else ()
    graphs = [Choice("no CUDA graphs", setting=f"{GRAPHS}=0")] if default._graphs else []
    safe = (each for each in settings if not hazard(each.setting, record.model, default._device))
    return [*safe, *_rewrites(record), *graphs]


def _settings(record: Record, default: Session) -> Iterator[Choice]:
    now = default._loaded.plain.get_provider_options().get(default.provider, {})

    def flipped(name: str, values: tuple[str, str] = ("0", "1")) -> list[Choice]:
        setting = f"{name}={values[now.get(name) == values[0]]}"
        return [Choice(setting, setting=setting)] if name in now else []  # An older runtime may lack it.

    nodes = list(walk(record.model.graph))
    convolutions = [node for node in nodes if op(node) in _CONVOLUTIONS]
    if any(not node.domain for node in convolutions):
        yield from flipped("prefer_nhwc")
    if any(operand(node, 2) is not None for node in convolutions):
        yield from flipped("fuse_conv_bias")
    if convolutions:
        yield from flipped("cudnn_conv_algo_search", ("EXHAUSTIVE", "HEURISTIC"))
    if any(rank(operand(node, 1)) == 3 for node in convolutions):
        yield from flipped("cudnn_conv1d_pad_to_nc1d")
    if "sdpa_kernel" in now and any(op(node) in (*BIAS_INPUT, "com.microsoft.GroupQueryAttention") for node in nodes):
        for name, number in ATTENTION_KERNELS.items():
            yield Choice(f"{name} attention first", setting=f"sdpa_kernel={number}")


def _rewrites(record: Record) -> Iterator[Choice]:
    target, made = TARGETS[record.plan.options.target], [each for each in record.fusions.outcomes if not each.why]
    for form in target.attention[:-1]:
        if any(each.op == form.op for each in made):
            yield Choice(f"another op for {form.op.rpartition('.')[2]}", without=form.op)
    # Of a kind that is not reported, only a trial tells whether there is any.
    kinds = {each.kind for each in made} | {
        each.kind for patterns in PASSES for each in patterns if not each.is_reported
    }
    yield from (Choice(f"without {kind}", without=kind) for kind in target.fusions if kind in kinds)
