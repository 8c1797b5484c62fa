"""What a Session checks and warns of: its arguments, and whether the model suits the runtime and the provider."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import onnx_ir as ir

from ..errors import InputError
from ..graph.metadata import OLDEST_RUNTIME, marked_target
from ..graph.nodes import op, operands, walk
from ..ops import BIAS_INPUT, HEAVY
from ..ops.attention import GROUP_QUERY_ATTENTION
from ..runtime.providers import import_runtime, runtime_is_before
from ..targets import CPU, TARGETS, Provider, Target

log = logging.getLogger("amp_convert")
# The runtime reports the ops that are left after its own fusions, without their domains.
_HEAVY = {name.rpartition(".")[2] for name in HEAVY} | {"FusedConv", "FusedGemm"}


def is_count(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 0


def provider_options_of(given: Any, cuda_graphs: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f'provider_options is a {type(given).__name__}: give a dict, such as {{"device_id": 1}}')
    if not (is_count(cuda_graphs) or cuda_graphs is None or str(cuda_graphs) == "auto"):
        raise InputError(f"cuda_graphs is {cuda_graphs!r}: give 'auto', a whole number of graphs, or 0 for none")
    if "enable_cuda_graph" in (options := dict(given or {})):
        raise InputError("Session captures CUDA graphs itself: set cuda_graphs to their number, or 0 for none")
    return options


def device_id(options: Mapping[str, Any]) -> int:
    if not (text := str(options.get("device_id", 0))).isdecimal():
        raise InputError(f"device_id is {text!r}: give the number of a GPU, such as 0")
    return int(text)


def mismatches(model: ir.Model, provider: Provider) -> Iterator[str]:
    """Where the model's metadata asks for another runtime or provider."""
    if runtime_is_before(needed := OLDEST_RUNTIME.of(model)):
        yield f"the model needs ONNX Runtime {needed} or later, but this is {import_runtime().__version__}: upgrade it"
    # A model for an engine has Casts around its matrix products, which only a compiler folds away.
    target = None if provider is CPU else marked_target(model)
    if target and target.builds_engine and provider not in target.providers:
        names = " or ".join(each.name for each in target.providers)
        yield f"the model was converted for {target.name}, and is slow on {provider.full_name}: use provider {names}"
    if (own := _own_target(provider)) is None:
        return
    types = {each.dtype for node in walk(model.graph) if op(node) in HEAVY for each in operands(node)}
    remedy = f"convert the original with --target {own.name}"
    if ir.DataType.BFLOAT16 in types and not own.kernels.supports("MatMul", own.kernels.max_opset, "bf16"):
        yield f"{provider.full_name} cannot compute in bf16: {remedy}, in fp16"
    is_unproved = target and own.sums_in_16_bits("MatMul") and not target.sums_in_16_bits("MatMul")
    if target and is_unproved and ir.DataType.FLOAT16 in types:
        yield f"the model was converted for {target.name}, but {provider.full_name} sums in 16 bits: {remedy}"


def _own_target(provider: Provider) -> Target | None:
    return next((each for each in TARGETS.values() if each.provider == provider), None)


def attention_faults(provider: Provider) -> dict[str, str]:
    """What is wrong with the provider's attention kernels, by the runtime's name for the op."""
    notices = own.notices if (own := _own_target(provider)) else {}
    return {name.rpartition(".")[2]: notices[name] for name in (*BIAS_INPUT, GROUP_QUERY_ATTENTION) if name in notices}


def faults_met(session: Any, provider: Provider) -> list[str]:
    """Of the nodes that the provider took. The same op is right where it is left to the CPU."""
    if not (faults := attention_faults(provider)):
        return []
    taken = {
        node.op_type for part in _parts(session) if part.ep_name == provider.full_name for node in part.get_nodes()
    }
    return [f"{faults[name]} Use a model that was converted for {provider.name}" for name in sorted(taken & {*faults})]


def _parts(session: Any) -> list[Any]:
    """The runtime's record of which provider has which nodes. Releases before 1.24 keep none."""
    try:
        return session.get_provider_graph_assignment_info()
    except Exception:  # Or the caller's own SessionOptions did not ask for it.
        return []


def idle_provider(session: Any, provider: Provider, model: ir.Model) -> str | None:
    """A message, if every heavy op is on the CPU."""
    left: Counter[str] = Counter()
    for part in _parts(session):
        ops = [node.op_type for node in part.get_nodes() if node.op_type in _HEAVY]
        if ops and part.ep_name == provider.full_name:
            return None
        left.update(ops)
    if not left:
        return None
    counts = ", ".join(f"{count} {name}" for name, count in left.most_common())
    untried = [each for each in TARGETS.values() if each.provider == provider and each is not marked_target(model)]
    remedies = [f"convert the original with --target {each.name}" for each in untried if each.legalizations]
    remedy = ", or ".join([*remedies, "export it with ops that the provider takes", "choose the cpu provider"])
    where = provider.leaves_to or "the CPU"
    return f"{provider.full_name} took none of the model's heavy ops ({counts}), which would run on {where}: {remedy}"
