"""A language model's logits as two terms: what all of a row share, which stays fp32, and how they differ.

Training leaves the shared term free, and in Pythia it passes 1000. There fp16 has only whole numbers, so a fifth of the
top tokens would change, at a relative error that is far within any tolerance.
"""

import numpy as np
import onnx_ir as ir

from ...analysis.flow import downstream
from ...graph.edit import rms
from ...graph.nodes import FLOAT, array, attribute, is_tensor, is_transpose, op, operands, producer, rank, weight
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Canonicalization

_CHANCE = 3  # Standard errors of the mean over the tokens.
_COARSE = 512  # From here on, fp16 numbers are half a unit apart.
_KEEP_ROWS = (*RESHAPES, "Gather", "Slice")
_READERS = (*_KEEP_ROWS, "ArgMax", "Cast", "LogSoftmax", "Softmax", "TopK")


class CentredLogits(Canonicalization):
    kind, roots, phase = "centred logits", ("Gemm", "MatMul"), 6

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        (x, matrix, *bias), add = operands(node), self.builder.add
        is_tied = is_transpose(matrix.producer(), [1, 0])
        stored = operands(producer(matrix))[0] if is_tied else matrix
        if (tensor := weight(stored)) is None or rank(stored) != 2 or not is_tensor(stored, FLOAT):
            return None
        if attribute(node, "transA") or attribute(node, "alpha", 1) != 1:
            return None
        tokens = int(is_tied == bool(attribute(node, "transB")))  # Their axis, as it is stored.
        if not (count := tensor.shape.numpy()[tokens]) or not _is_returned(node):
            return None
        if (norm := _norm_before(x)) is None:
            return None
        weights = tensor.numpy()
        mean = weights.mean(tokens, dtype=np.float64).astype(np.float32)
        if _most(norm, mean) < _COARSE or rms(mean) * count**0.5 < _CHANCE * rms(weights):
            return None

        def less_mean(contents: np.ndarray) -> np.ndarray:
            centred = contents - np.expand_dims(mean, tokens)
            return centred.T if is_tied else centred

        shape = tensor.shape.numpy()[:: -1 if is_tied else 1]
        centred = self.editor.derive(less_mean, [stored], f"{stored.name}_centred", shape=shape)
        differences = self.builder.copy(node, x, centred, *bias)
        # The rule for sums keeps this in fp32, and the Add with it.
        shared = add("ReduceSum", add("Mul", x, self.editor.constant(mean, "mean_token"), shape=x.shape), axes=[-1])
        return self.folded([node], node, add("Add", differences, shared))


def _is_returned(layer: ir.Node) -> bool:
    def keeps_logits(node: ir.Node) -> bool:
        return op(node) in _READERS or (op(node) in ("Add", "Div", "Mul") and any(map(weight, node.inputs)))

    nodes = (layer, *downstream(layer.outputs, keeps_logits))
    return any(value.is_graph_output() for node in nodes for value in node.outputs)


def _norm_before(value: ir.Value) -> ir.Node | None:
    while op(value.producer()) in _KEEP_ROWS:
        value = operands(producer(value))[0]
    return value.producer() if op(value.producer()) in ("LayerNormalization", "RMSNormalization") else None


def _most(norm: ir.Node, mean: np.ndarray) -> float:
    """What the product of the norm's result and this vector can reach. Models that have such a term get near it."""
    scale, *shift = (array(each, len(mean)) for each in operands(norm)[1:])
    if any(each is None or each.shape != mean.shape for each in (scale, *shift)):
        return 0
    return float(np.sqrt(len(mean)) * np.linalg.norm(scale * mean) + sum(abs(each @ mean) for each in shift))
