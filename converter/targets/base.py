"""What a target is. It is data: it names its patterns, and imports none. `--help` reads it, so it loads no onnx."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from amp_lists.targets import KernelTable

Form = Callable[["ir.Node"], bool]


@dataclass(frozen=True)
class Provider:
    """One of ONNX Runtime's execution providers, and how a Session uses it."""

    name: str
    full_name: str
    package: str
    rank: int
    """Of those that work, the lowest is used."""
    extras: str = ""
    """The package's extras that bring its libraries."""
    wheels: str = ""
    """Where its maker publishes the package, if that is not PyPI."""
    libraries: str = ""
    """What it needs besides a GPU and its driver."""
    preloads: bool = False
    """Whether ONNX Runtime must be asked to find those libraries."""
    takes_gpu_tensors: bool = False
    has_graphs: bool = False
    channels_last: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The options for an fp16 convolutional network."""
    without_tf32: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The options with which fp32 products keep all their digits."""
    builds_engines: bool = False
    """Then it takes minutes to start, so it is used only when named; and it gets the graph as it is written."""
    leaves_to: str = ""
    """The provider that runs the nodes that it does not take, if not the CPU's."""
    plugin: str = ""
    """The module of a package that adds it to any build of ONNX Runtime."""
    cache_folder: str = ""
    """The option that names a folder for what it compiles."""
    cache_options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Those that turn that cache on."""
    fixed_options: Mapping[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class AttentionForm:
    """An attention op, and what the target's kernel for it gets wrong or refuses."""

    op: str
    reads_scale: bool = True
    """If not, the scale is always one over the root of the head size."""
    longest_causal: int | None = None
    """The most tokens that its causal flag takes."""
    fast_head_sizes: range = range(0)
    """These get another kernel, which has no such limit."""
    broadcasts_bias: bool = True
    """Whether the bias may have a batch of one, or one head."""
    rounds_biased_scores: bool = False
    """Whether it may add the bias in 16 bits, where a mild fill rounds the scores away."""
    zeroes_empty_rows: bool = False
    """Whether all its kernels give zeros for a row whose bias is -inf throughout."""
    needs_alignment: bool = False
    """Whether its fused kernels need heads, and with a bias keys, in multiples of 8."""
    aligns_rows: bool = False
    """Whether they need such rows too."""
    builds_plans: bool = False
    """Whether some GPU builds a plan for each new size, unless the op is given each row's offsets."""
    unfused_types: tuple[str, ...] = ()
    """Those in which some GPU runs it unfused."""
    raises_opset_to: int = 0
    """Its first opset, if a model that gains by the op is raised to that."""
    flat_widths: tuple[int, ...] = ()
    """The most heads times head size of K and V whose heads are side by side: by the head size modulo the length."""
    flat_reads_scale: bool = True
    """Whether the scale is read with such K and V and no mask. If not, heads must then be aligned too."""
    takes_lengths: bool = True
    """Whether all its kernels are right with a mask of one axis, which has each row's number of keys."""

    def takes_flat_unmasked(self, head_size: int, *, has_usual_scale: bool) -> bool:
        return self.flat_reads_scale or (has_usual_scale and head_size % 8 == 0)

    def takes_flat(self, heads: int, head_size: int) -> bool:
        return not self.flat_widths or heads * head_size <= self.flat_widths[head_size % len(self.flat_widths)]

    def takes_causal_flag(self, tokens: object, *head_sizes: object) -> bool:
        """A size that is no int is one that is not fixed."""
        if self.longest_causal is None or all(isinstance(n, int) and n in self.fast_head_sizes for n in head_sizes):
            return True
        return isinstance(tokens, int) and tokens <= self.longest_causal


@dataclass(frozen=True)
class BatchLimit:
    """The most that the first axis of a fused op may be."""

    op: str
    most: int
    form: Form = lambda _: True
    below_sm: int = 0
    """If set, it holds only on GPUs below this compute capability."""


@dataclass(frozen=True)
class Arithmetic:
    """How an op's 16-bit kernel computes."""

    source: str
    """What shows it."""
    is_modelled: bool
    """If so, `Op.emulate` says where it rounds. If not, it is exact: it moves data, or rounds its result.

    An exact kernel may also round the terms of a short sum, which costs no more than rounding its inputs did.
    """
    model: str = ""
    """The name of a model in `ops/shaders.py` that takes the place of `Op.emulate`."""
    sums_in_16_bits: bool = False
    """Whether its partial sums are 16-bit, so that they may overflow though its result fits."""


def exact(source: str, ops: str) -> dict[str, Arithmetic]:
    """`ms.` stands for `com.microsoft.`."""
    return dict.fromkeys(ops.replace("ms.", "com.microsoft.").split(), Arithmetic(source, is_modelled=False))


def modelled(source: str, ops: str, model: str = "") -> dict[str, Arithmetic]:
    return dict.fromkeys(exact(source, ops), Arithmetic(source, is_modelled=True, model=model))


def summed_in_16_bits(source: str, ops: str, model: str = "") -> dict[str, Arithmetic]:
    return dict.fromkeys(exact(source, ops), Arithmetic(source, is_modelled=True, model=model, sums_in_16_bits=True))


@dataclass(frozen=True)
class Hazard:
    """A form of an op that stays fp32 though it is modelled, since it goes wrong on inputs that samples may lack."""

    why: str
    form: Form = lambda _: True
    types: tuple[str, ...] = ("fp16", "bf16")
    is_only_for_fp32: bool = False
    """Whether an original that is 16-bit stays so. It has the fault already, and fp32 would move it to the CPU."""


@dataclass(frozen=True)
class Target:
    name: str
    provider: Provider | None = None
    other_providers: tuple[Provider, ...] = ()
    for_transformers_js: bool = False
    """Whether a converted folder gets the layout that transformers.js loads: see `folder/transformers_js`."""
    builds_engine: bool = False
    """Whether it is compiled whole, by the builder of `runtime/engine`. Then one op that it lacks stops it."""
    decomposes: bool = False
    """Whether the fused ops of an optimised model are written in plain ones: see `transforms/legalize/decompose`."""
    keeps_fused: tuple[str, ...] = ()
    """Those that stay all the same."""
    least_opset: int = 0
    """The opset that its rewrites need. An older model is raised to it where that is possible."""
    raises_opset: bool = False
    """Whether the opset is raised until composite norms and GELUs are standard ops."""
    raises_opset_for: tuple[str, ...] = ()
    """The ops for whose 16-bit kernel it is raised, where the model has work for them."""
    fuses_casts: bool = False
    """Whether a Cast becomes part of the kernel beside it, and so costs nothing."""
    canonicalizations: tuple[str, ...] = ()
    """The optional kinds of `transforms/canonicalize` that its kernels repay."""
    arithmetic: Mapping[str, Arithmetic] = field(default_factory=dict, hash=False)
    """By op. One that is not here stays fp32."""
    hazards: Mapping[str, Hazard] = field(default_factory=dict, hash=False)
    wide_sums: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The reductions whose 16-bit kernels round only the result, and where their axes may lie: first, middle, last."""
    longest_sums: Mapping[str, float] = field(default_factory=dict, hash=False)
    """By op: the most terms that it may add up in 16 bits. With more, or with no fixed number, it stays fp32."""
    spares_cpu: bool = False
    """Whether rewrites must add no arithmetic on sizes, and so no guard for an assumption. That runs on the CPU."""
    legalizations: tuple[str, ...] = ()
    """The kinds of `transforms/legalize` that it needs, before the plan is made."""
    fusions: tuple[str, ...] = ()
    """Its kinds of `transforms/fuse`. Of two in one phase that match a node, the earlier has it."""
    attention: tuple[AttentionForm, ...] = ()
    """Best first."""
    steps: tuple[str, ...] = ()
    """The kinds of `transforms/finalize` that its runtime needs to load a model."""
    refuses: Mapping[str, Form] = field(default_factory=dict, hash=False)
    """By op: the forms that it leaves to the CPU, though its table has the op."""
    shape_inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    """By op: the inputs that must follow from constants and shapes, or it leaves the node to the CPU."""
    most_refused: int | None = None
    """For a compiler: with more nodes than this that it refuses, it takes none."""
    skip_broadcasts: bool = True
    """Whether its Skip norms repeat the skip along the batch."""
    batch_limits: tuple[BatchLimit, ...] = ()
    oldest_runtime: Mapping[str, str] = field(default_factory=dict, hash=False)
    """By fused op, `op-opset` or 16-bit type: the ONNX Runtime release that it needs, where 1.22 is too old."""
    notices: Mapping[str, str] = field(default_factory=dict, hash=False)
    """By 16-bit type, by an op of the result, or `tf32` for a result whose fp32 products need all their digits."""

    @property
    def providers(self) -> tuple[Provider, ...]:
        return tuple(filter(None, (self.provider, *self.other_providers)))

    @property
    def kernels(self) -> "KernelTable":
        from amp_lists.targets import target

        return target(self.name)

    def sums_in_16_bits(self, op: str) -> bool:
        """Whether the op's fp16 kernel keeps its partial sums in fp16."""
        return op in self.arithmetic and self.arithmetic[op].sums_in_16_bits

    def refuses_form(self, op: str, node: "ir.Node") -> bool:
        return op in self.refuses and self.refuses[op](node)

    def why_unsafe(self, op: str, node: "ir.Node", dtype: str, *, was_16_bit: bool = False) -> str:
        """Why the node should stay fp32 though it has a 16-bit kernel. Empty if it need not."""
        if op not in self.arithmetic:
            return f"it is not known how its {dtype} kernel rounds on {self.name}"
        hazard = self.hazards.get(op)
        if hazard is None or dtype not in hazard.types or (was_16_bit and hazard.is_only_for_fp32):
            return ""
        return hazard.why if hazard.form(node) else ""

    def limits_of(self, op: str, node: "ir.Node") -> list[BatchLimit]:
        return [limit for limit in self.batch_limits if limit.op == op and limit.form(node)]


def is_set(name: str) -> Form:
    """The form with that integer attribute other than 0."""
    return lambda node: bool(node.attributes.get_int(name, 0))


def has_extreme_factor(node: "ir.Node") -> bool:
    """Whether its alpha or beta is no normal fp16 number."""
    factors = (abs(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))
    return any(each and not is_normal_fp16(each) for each in factors)


def is_normal_fp16(size: float) -> bool:
    return 2.0**-14 <= size <= 65504


def has_input(node: "ir.Node", index: int) -> bool:
    return index < len(node.inputs) and node.inputs[index] is not None
