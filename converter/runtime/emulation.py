"""True 16-bit storage on the CPU provider, which by itself runs 16-bit nodes in fp32 and hides their overflow.

The graph is retyped to fp32 and each 16-bit result is rounded by a pair of Casts. An op that the target calls
modelled is also rounded inside, where its kernel rounds. Run the result with graph optimisation off.
"""

import numpy as np
import onnx_ir as ir

from ..analysis.types import signature_of
from ..graph.builder import Builder, NearMiss
from ..graph.edit import Editor, sweep
from ..graph.metadata import marked_target
from ..graph.nodes import FLOAT, attribute, bodies, graphs_in, is_tensor, op, operands, origins, producer, walk
from ..graph.notes import Note
from ..ops import HEAVY, MOVEMENT, without_cpu_kernel
from ..ops.activations import SWIGLU
from ..ops.base import OPS, STORED_AS, Decomposer
from ..ops.layers import MATMUL_N_BITS
from ..ops.shaders import MODELS
from ..options import LOW_TYPES, Options
from ..targets import TARGETS, Target
from ..transforms.normalise import normalised_copy
from ..transforms.widen import LOW_INTERFACE, widen_attributes, with_elements

_LOW = tuple(LOW_TYPES.values())
MADE_BY: Note[str] = Note("made_by", "")  # On a rounded tensor: the op that made it.
# On a 16-bit node whose kernel may round more than is emulated, and on the nodes that replace it: its op.
UNMODELLED: Note[str] = Note("unmodelled", "")


def emulate(model: ir.Model, target: Target | None = None) -> ir.Model:
    """An fp32 copy that rounds as the model would. Each rounded tensor keeps its name and notes `STORED_AS`.

    The target defaults to the one in the model's metadata, and then to the default one.
    """
    target = target or marked_target(model) or TARGETS[Options.target]
    model = normalised_copy(model)
    model.ir_version = max(model.ir_version, 4)
    _Emulator(model, target).run()
    sweep(model)
    return model


def unmodelled(emulation: ir.Model, original: ir.Model) -> list[tuple[str, bool]]:
    """The 16-bit ops that the emulation cannot vouch for and the original's lacks, each with whether it is fused."""
    ours, theirs = ([node for node in walk(each.graph) if UNMODELLED.of(node)] for each in (emulation, original))
    known, ops = set(origins(*theirs)), set(map(op, walk(original.graph)))
    found = ((UNMODELLED.of(node), origins(node)) for node in ours if not known.issuperset(origins(node)))
    return sorted({(kind, kind not in ops or len(names) > 1) for kind, names in found})


def lacks_only_activations(model: ir.Model) -> bool:
    """Whether all that keeps the CPU provider from the model is cheap to decompose, with no need to emulate it."""
    return set(map(op, without_cpu_kernel(model))) == {SWIGLU}


def with_plain_activations(model: ir.Model) -> ir.Model:
    """A copy that has them in fp32 between Casts, as the CPU provider runs any op that has no 16-bit kernel."""
    model = normalised_copy(model)
    builder = Builder(Editor(model))
    for node in without_cpu_kernel(model):
        result = builder.widened(node)
        _as_its_kernel(producer(operands(producer(result))[0]), None, builder.editor)
        builder.editor.replace(node.outputs[0], result)
    sweep(model)
    return model


def _as_its_kernel(
    node: ir.Node, stores: ir.DataType | None, editor: Editor, model: str = ""
) -> dict[ir.Value, ir.Value]:
    """Let an fp32 node compute as the GPU kernel does that has tensors of the type `stores`. Returns what changed."""
    write = MODELS[model] if model else OPS[op(node)].emulate or OPS[op(node)].decompose
    assert write is not None
    with editor.draft():
        made = zip(node.outputs, write(Decomposer(editor, node, stores=stores)), strict=False)
    changed = {old: new for old, new in made if old.name and new is not None}
    for old, new in changed.items():
        new.meta.update(old.meta)
        editor.replace(old, new)
    return changed


class _Emulator:
    def __init__(self, model: ir.Model, target: Target) -> None:
        self.model, self.target, self.editor = model, target, Editor(model)
        self.builder = Builder(self.editor)
        self.stored: dict[ir.Value, ir.DataType] = {}
        self.weights: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def run(self) -> None:
        nodes = list(walk(self.model.graph))
        for graph in graphs_in(self.model.graph):
            for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
                if isinstance(value.type, ir.TensorType | ir.SequenceType | ir.OptionalType) and value.dtype in _LOW:
                    self.stored[value] = value.dtype
                    value.type = with_elements(value.type, FLOAT)
        given_as = dict(LOW_INTERFACE.of(self.model.graph))  # A widened model's callers have only 16 bits to give.
        for value in self.model.graph.inputs:
            if value.name in given_as:
                self.stored.setdefault(value, given_as[value.name])
            if value in self.stored and is_tensor(value, FLOAT):
                self._round_input(value)
        for node in nodes:
            if op(node) == "BitCast" or (signature_of(node, self.model) is None and not any(bodies(node))):
                self._keep_types(node)
            else:
                self._widen(node)
        for node in without_cpu_kernel(self.model):
            _as_its_kernel(node, self.stored.get(node.outputs[0]), self.editor)

    def _round_input(self, value: ir.Value) -> None:
        if (default := value.const_value) is not None:
            value.const_value = ir.tensor(default.numpy().astype(np.float32))
        if uses := value.uses():
            builder = self.builder.after(value)
            rounded = builder.add("Cast", builder.add("Cast", value, to=self.stored[value]), to=FLOAT)
            self.stored[rounded] = self.stored[value]
            for node, index in uses:
                node.replace_input_with(index, rounded)

    def _widen(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer() and is_tensor(value, *_LOW):
                # Widened as it is used, so that no fp32 copy of the weights is written or held.
                if (value, node.graph) not in self.weights:
                    self.weights[value, node.graph] = self.builder.at(node).cast(value, FLOAT)
                node.replace_input_with(index, self.weights[value, node.graph])
        widen_attributes(node)
        if op(node) == MATMUL_N_BITS:
            # With it the CPU rounds the input to 8 bits. That noise, in the original too, would swamp a conversion's.
            node.attributes.pop("accuracy_level", None)
        if op(node) == "Cast":
            if node.outputs[0] in self.stored:
                self._take_over(node.outputs[0], stays_low=True)
            elif attribute(node, "to") == FLOAT and is_tensor(node.inputs[0], FLOAT):
                # The runtime would merge this Cast with the pair before it.
                node.op_type = "Identity"
                node.attributes.clear()
            return
        results = [value for value in node.outputs if value.name and value in self.stored and is_tensor(value, FLOAT)]
        changed = self._model(node, self.stored[results[0]]) if results else {}
        for value in results if op(node) not in MOVEMENT else ():
            self.stored[result := changed.get(value, value)] = self.stored[value]
            self._take_over(result, stays_low=False, made_by=op(node))

    def _model(self, node: ir.Node, stores: ir.DataType) -> dict[ir.Value, ir.Value]:
        """Round inside the node as the target's kernel does, or note that this cannot be done."""
        kernel = self.target.arithmetic.get(op(node))
        if kernel is None:
            UNMODELLED.set(node, op(node))
        elif kernel.model or (kernel.is_modelled and OPS[op(node)].runs_on_cpu):
            try:
                return _as_its_kernel(node, stores, self.editor, kernel.model)
            except NearMiss:
                UNMODELLED.set(node, op(node))
        return {}

    def _keep_types(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value in self.stored:
                node.replace_input_with(index, self.builder.at(node).add("Cast", value, to=self.stored[value]))
        for value in node.outputs:
            if value in self.stored:
                self._take_over(value, stays_low=True)

    def _take_over(self, value: ir.Value, *, stays_low: bool, made_by: str = "") -> None:
        """Give the value's readers and name to its rounded fp32 copy."""
        dtype, maker, builder = self.stored[value], producer(value), self.builder.after(value)
        low = value if stays_low else builder.add("Cast", value, name="stored", to=dtype)
        rounded = builder.add("Cast", low, name="rounded", to=FLOAT)
        self.editor.replace(value, rounded)
        producer(rounded if stays_low else low).replace_input_with(0, value)
        if stays_low:
            value.type = ir.TensorType(dtype)
        self.stored[rounded] = dtype
        STORED_AS.set(rounded, dtype)
        # A heavy op between Casts is how some targets are asked for a 16-bit one.
        source = op(operands(maker)[0].producer()) if op(maker) == "Cast" else ""
        MADE_BY.set(rounded, source if source in HEAVY else made_by or op(maker))
