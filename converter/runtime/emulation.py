"""True 16-bit storage on the CPU provider, which by itself runs 16-bit nodes in fp32 and hides their overflow.

The graph is retyped to fp32 and each 16-bit result is rounded by a pair of Casts. Like a GPU, it then computes in
fp32 inside a kernel and rounds what the kernel stores. Run the result with graph optimisation off.
"""

import os
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from ..analysis.types import signature_of
from ..files.load import load
from ..files.save import Scratch
from ..graph.edit import Editor, sweep
from ..graph.nodes import FLOAT, attribute, bodies, is_tensor, op, operands, walk
from ..graph.notes import Note
from ..ops import HEAVY, MOVEMENT, without_cpu_kernel
from ..options import LOW_TYPES
from ..transforms.normalise import normalise
from .cpu import Runner
from .inside import STORED_AS, round_inside
from .plain import spell_plainly

_LOW = tuple(LOW_TYPES.values())
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
MADE_BY: Note[str] = Note("made_by", "")  # On a rounded tensor: the op that made it.


def run_emulated(
    model: str | os.PathLike[str] | onnx.ModelProto | ir.Model, feed: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Run a model once. Its 16-bit inputs and outputs are float32 arrays here."""
    with Scratch() as scratch:
        return Runner(scratch).run(emulate(load(model)), [feed])[0]


def emulate(model: ir.Model) -> ir.Model:
    """An fp32 copy that rounds as the model would. Each rounded tensor keeps its name and notes `STORED_AS`."""
    model.graph.sort()  # Cloning needs it, and it changes no meaning.
    model = model.clone()
    normalise(model)
    model.ir_version = max(model.ir_version, 4)
    _Emulator(model).run()
    sweep(model)
    return model


def _widened(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(FLOAT)


class _Emulator:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.editor = model, Editor(model)
        self.stored: dict[ir.Value, ir.DataType] = {}
        self.weights: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def run(self) -> None:
        nodes = list(walk(self.model.graph))
        for graph in self.model.graphs():
            for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
                if isinstance(value.type, ir.TensorType | ir.SequenceType | ir.OptionalType) and value.dtype in _LOW:
                    self.stored[value] = value.dtype
                    value.type = _widened(value.type)
        for value in self.model.graph.inputs:
            if value in self.stored and is_tensor(value, FLOAT):
                self._round_input(value)
        for node in nodes:
            if op(node) == "BitCast" or (signature_of(node, self.model) is None and not any(bodies(node))):
                self._keep_types(node)
            else:
                self._widen(node)
        for node in without_cpu_kernel(self.model):
            spell_plainly(node, self.stored.get(node.outputs[0]), self.editor)

    def _pair(self, value: ir.Value, dtype: ir.DataType) -> list[ir.Node]:
        down = self.editor.node("Cast", [value], name=f"{value.name}_stored", to=dtype)
        return [down, self.editor.node("Cast", down.outputs, name=f"{value.name}_rounded", to=FLOAT)]

    def _round_input(self, value: ir.Value) -> None:
        if (default := value.const_value) is not None:
            value.const_value = ir.tensor(default.numpy().astype(np.float32))
        uses, pair = list(value.uses()), self._pair(value, self.stored[value])
        if uses:
            self.model.graph.insert_before(self.model.graph[0], pair)
        self.stored[pair[1].outputs[0]] = self.stored[value]
        for node, index in uses:
            node.replace_input_with(index, pair[1].outputs[0])

    def _widen(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer() and is_tensor(value, *_LOW):
                # Widened as it is used, so that no fp32 copy of the weights is written or held.
                if (value, node.graph) not in self.weights:
                    self.weights[value, node.graph] = self.editor.add(
                        node, "Cast", value, dtype=FLOAT, shape=value.shape, to=FLOAT
                    )
                node.replace_input_with(index, self.weights[value, node.graph])
        for name in _TYPE_ATTRIBUTES:
            if attribute(node, name) in _LOW:
                node.attributes.add(ir.AttrInt64(name, FLOAT))
        if op(node) == "ConstantOfShape" and node.outputs[0] in self.stored:
            node.attributes.add(ir.AttrTensor("value", ir.tensor(attribute(node, "value").numpy().astype(np.float32))))
        if op(node) == "Optional" and "type" in node.attributes and node.outputs[0] in self.stored:
            node.attributes.add(ir.AttrTypeProto("type", ir.TypeAndShape(_widened(attribute(node, "type").type), None)))
        if op(node) == "Cast":
            if node.outputs[0] in self.stored:
                self._take_over(node.outputs[0], stays_low=True)
            elif attribute(node, "to") == FLOAT and is_tensor(node.inputs[0], FLOAT):
                # The runtime would merge this Cast with the pair before it.
                node.op_type = "Identity"
                node.attributes.clear()
            return
        if node.outputs[0] in self.stored:
            round_inside(node, self.stored[node.outputs[0]], self.editor)
        for value in node.outputs:
            if value.name and value in self.stored and is_tensor(value, FLOAT) and op(node) not in MOVEMENT:
                self._take_over(value, stays_low=False)

    def _keep_types(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value in self.stored:
                node.replace_input_with(
                    index, self.editor.add(node, "Cast", value, dtype=self.stored[value], to=self.stored[value])
                )
        for value in node.outputs:
            if value in self.stored:
                self._take_over(value, stays_low=True)

    def _take_over(self, value: ir.Value, *, stays_low: bool) -> None:
        """Give the value's readers and name to its rounded fp32 copy."""
        dtype, producer = self.stored[value], value.producer()
        assert producer is not None
        rounded = self.editor.node("Cast", [None], name="rounded", to=FLOAT)
        self.editor.replace(value, rounded.outputs[0], [producer])
        if stays_low:
            value.type = ir.TensorType(dtype)
            chain = [rounded]
        else:
            chain = [self.editor.node("Cast", [value], name="stored", to=dtype), rounded]
        rounded.replace_input_with(0, value if stays_low else chain[0].outputs[0])
        producer.append(chain)
        self.stored[rounded.outputs[0]] = dtype
        STORED_AS.set(rounded.outputs[0], dtype)
        # A heavy op between Casts is how some targets are asked for a 16-bit one.
        source = op(operands(producer)[0].producer()) if op(producer) == "Cast" else ""
        MADE_BY.set(rounded.outputs[0], source if source in HEAVY else op(producer))
