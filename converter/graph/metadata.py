"""What a converted model says of itself in its metadata. Anyone can write there, so each value is checked when read."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..targets import TARGETS, Provider, Target
from .nodes import rank

T = TypeVar("T")
# A factor, and the input axes that it is multiplied by.
Term = tuple[int, tuple[tuple[str, Annotated[int, msgspec.Meta(ge=0)]], ...]]

_PREFIX = "amp_convert."

# The names of the settings that tuning may store. The others are options of the CUDA provider.
GRAPHS = "cuda_graphs"  # Session's own argument.
GEMM_TUNING = "ep.cuda.enable_gemm_auto_tune"  # An entry of SessionOptions.
_FLAG = ("0", "1")
# Each falls back on the memory-efficient kernel and then on the unfused one, which fails on a long causal row.
ATTENTION_KERNELS = {"flash": "19", "memory-efficient": "18", "cuDNN": "26"}
# None of these names a file, an address or a device, or gives up precision.
_ACCEPTED = {
    GRAPHS: ("0",),
    GEMM_TUNING: ("1",),
    "prefer_nhwc": _FLAG,
    "fuse_conv_bias": _FLAG,
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC"),
    "cudnn_conv1d_pad_to_nc1d": _FLAG,
    "sdpa_kernel": tuple(ATTENTION_KERNELS.values()),
}


@dataclass(frozen=True)
class SizeLimit:
    """The largest batch that a fused op takes. The original model has no such limit."""

    most: int
    terms: tuple[Term, ...]
    """The batch is their sum. Empty if it does not follow from the inputs' shapes."""
    below_sm: int = 0
    """If set, it holds only on GPUs below this compute capability."""

    @property
    def subject(self) -> str:
        products = []
        for factor, axes in self.terms:
            names = [f"axis {axis} of {name!r}" for name, axis in axes]
            products.append(" x ".join(names if names and factor == 1 else [str(factor), *names]))
        return " + ".join(products) or "the batch of a fused op"

    @property
    def bound(self) -> str:
        return f"{self.most} below sm{self.below_sm}" if self.below_sm else str(self.most)

    def size(self, shapes: Mapping[str, Sequence[int]]) -> int:
        def length(name: str, axis: int) -> int:
            return shapes[name][axis] if axis < len(shapes.get(name, ())) else 0

        return sum(factor * math.prod(length(*each) for each in axes) for factor, axes in self.terms)


def describe(*limits: SizeLimit) -> str:
    bounds = defaultdict(list)
    for limit in limits:
        bounds[limit.subject].append(limit.bound)
    return "; ".join(f"{subject} may be at most {', or '.join(each)}" for subject, each in bounds.items())


@dataclass(frozen=True)
class SharedCache:
    """What a model whose past and present may be one buffer can take. Its attention only counts each row's tokens."""

    mask: str
    tokens: str
    """An input of [batch, new tokens, ...]."""
    past: str
    """One of the caches."""
    positions: tuple[str, ...]
    """The inputs that it does not read, but takes to count from 0."""
    longest: int
    longest_below_sm80: int

    @property
    def refuses(self) -> str:
        positions = [f"{name!r} that do not count from 0" for name in self.positions]
        kinds = ("left padding", "any padding after the first step", "several new tokens on a past in a batch")
        fewer = f" ({self.longest_below_sm80} below sm80)" if self.longest_below_sm80 < self.longest else ""
        return f"{', '.join((*kinds, *positions))}, or more than {self.longest} tokens{fewer}"

    def refusal(self, feed: Mapping[str, Any]) -> str | None:
        """What is wrong with a call. The mask and the positions must be arrays."""
        mask, new = np.asarray(feed[self.mask]), feed[self.tokens].shape[1]
        (batch, total), real = mask.shape, mask != 0
        if total > self.longest:
            return f"it has {total} tokens, and takes at most {self.longest}"
        if total != (past := feed[self.past].shape[2]) + new or not new:
            return f"{self.mask!r} covers {total} tokens, but there are {past} cached and {new} new ones"
        if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
            return f"{self.mask!r} has padding before a token"
        if total > new and not real.all():
            return f"{self.mask!r} has padding, and this is not the first step"
        if total > new > 1 and batch > 1:
            return f"it has {new} new tokens on a past, in a batch of {batch}"
        for name in self.positions:
            if ((np.asarray(feed[name]) != np.arange(total - new, total)) & real[:, -new:]).any():
                return f"{name!r} does not count the tokens from 0"
        return None


@dataclass(frozen=True)
class Key(Generic[T]):
    """One entry of the metadata. Text is stored as it is, and any other type as JSON."""

    name: str
    type: Any
    default: T
    separators: tuple[str, str] = (",", ":")

    def of(self, model: ir.Model) -> T:
        text: Any = model.metadata_props.get(_PREFIX + self.name)
        if text is None:
            return self.default
        try:
            return text if self.type is str else msgspec.json.decode(text, type=self.type, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.damaged() from error

    def set(self, model: ir.Model, value: T, **remarks: str) -> None:
        """`remarks` are further fields, for people to read. An empty list is not stored."""
        if isinstance(value, str):
            model.metadata_props[_PREFIX + self.name] = value
        elif value:
            data = msgspec.to_builtins(value)
            text = json.dumps(data | remarks if remarks else data, separators=self.separators)
            model.metadata_props[_PREFIX + self.name] = text

    def damaged(self) -> InputError:
        return InputError(f"{_PREFIX}{self.name} in the model's metadata is damaged; convert its original again")


VERSION = Key("version", str, "")
DTYPE = Key("dtype", str, "")  # Every converted model has it.
TARGET = Key("target", str, "")
ERROR = Key("error", str, "")
OLDEST_RUNTIME = Key("oldest_runtime", str, "")
TF32 = Key("tf32", str, "")  # `off` if products were kept in fp32 for their digits, which TF32 would drop.
WEIGHTS_ONLY = Key("weights_only", str, "")  # `yes` if all the arithmetic is fp32.
TUNED_GPU = Key("card", str, "")
TUNED_SETTINGS = Key("settings", str, "")  # Each as name=value, with spaces between them.
LIMITS: Key[Sequence[SizeLimit]] = Key("limits", list[SizeLimit], ())
# Integer tensors that count the tokens added for a kernel's sake, and float ones with the largest bias of each row.
# With 0 in their place, each row that keeps a key has the same result.
PADDING: Key[Sequence[str | None]] = Key("padding", list[str], (), separators=(", ", ": "))
SHARED_CACHE: Key[SharedCache | None] = Key("shared_cache", SharedCache, None)


def marked_target(model: ir.Model) -> Target | None:
    return TARGETS.get(TARGET.of(model))


def marked_limits(model: ir.Model, provider: Provider) -> Sequence[SizeLimit]:
    """They are those of the target's own kernels, so they hold on no other provider."""
    target = marked_target(model)
    return LIMITS.of(model) if target is not None and target.provider == provider else ()


def marked_shared_cache(model: ir.Model) -> SharedCache | None:
    """Refused unless the model has the inputs that it names."""
    if (form := SHARED_CACHE.of(model)) is None:
        return None
    ranks = defaultdict(int, {value.name: rank(value) or 0 for value in model.graph.inputs})
    has_positions = all(ranks[name] for name in form.positions)
    if ranks[form.mask] != 2 or ranks[form.past] != 4 or ranks[form.tokens] < 2 or not has_positions:
        raise SHARED_CACHE.damaged()
    return form


def mark_tuned(model: ir.Model, gpu: str, settings: Iterable[str]) -> None:
    if gpu:
        TUNED_GPU.set(model, gpu)
        TUNED_SETTINGS.set(model, " ".join(settings))


def parse_settings(settings: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Those that are accepted, by name, and the others as they were written."""
    accepted, others = {}, []
    for text in settings:
        name, _, value = text.partition("=")
        if value in _ACCEPTED.get(name, ()):
            accepted[name] = value
        else:
            others.append(text)
    return accepted, others


def unmarked(model: ir.Model) -> ir.Model:
    """A copy without any of these keys."""
    model = model.clone()
    for name in [name for name in model.metadata_props if name.startswith(_PREFIX)]:
        del model.metadata_props[name]
    return model
