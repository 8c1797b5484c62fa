"""The pattern driver, and leaving out the fusions that fail the check."""

import numpy as np
import onnx_ir as ir
import pytest

from amp_convert import convert_model
from amp_convert.graph.builder import Builder
from amp_convert.graph.edit import Editor
from amp_convert.graph.nodes import key, producer
from amp_convert.targets import TARGETS
from amp_convert.transforms.driver import LEFT_OUT, Context, Instance, NearMiss, Pattern, apply
from amp_convert.transforms.fuse import fuse
from amp_convert.transforms.fuse.activation import Swish
from graphs import assert_same, finished, prepared
from helpers import op_counts, parse, worst_error


def layers(count):
    """Each has a residual norm and a SiLU."""
    body = (
        f"m{n} = MatMul(x{n}, w{n})  t{n} = Add(m{n}, x{n})  n{n} = LayerNormalization(t{n}, g)  s{n} = Sigmoid(n{n})  x{n + 1} = Mul(n{n}, s{n})"
        for n in range(count)
    )
    weights = {f"w{n}": (16, 16) for n in range(count)}
    return parse(f"g(float[B,S,16] x0) => (float[B,S,16] x{count}) {{ {'  '.join(body)} }}", g=(16,), **weights)


@pytest.mark.parametrize(("left_out", "silus"), [([], 3), ([Instance("SiLU", "x2")], 2), ([Instance("SiLU")], 0)])
def test_a_kind_or_one_instance_can_be_left_out(left_out, silus):
    model = prepared(original := layers(3))
    outcomes = fuse(model, TARGETS["cuda"], ir.DataType.FLOAT, left_out).outcomes
    counts = op_counts(result := finished(model))
    assert (counts["QuickGelu"], counts["SkipLayerNormalization"]) == (silus, 3)
    assert sum(each.why == LEFT_OUT for each in outcomes) == 3 - silus
    assert_same(result, original)


def test_a_draft_that_misses_is_taken_back_before_the_next_match():
    model = prepared(layers(2))
    readers = []

    class Hesitant(Pattern):
        kind, roots = "hesitant", ("Sigmoid", "Mul")

        def rewrite(self, node):
            readers.append(len(node.inputs[0].uses()))
            self.builder.add("com.microsoft.Gelu", self.builder.add("Neg", node.inputs[0]))
            raise NearMiss("after all")

    assert {each.why for each in apply([Hesitant(Context(Builder(Editor(model)), TARGETS["cuda"]))])} == {"after all"}
    assert readers == [2] * 4 and list(model.opset_imports) == [""]


def test_a_bug_in_a_pattern_raises(monkeypatch):
    monkeypatch.setattr(Swish, "rewrite", lambda self, node: [][0])
    with pytest.raises(IndexError):
        convert_model(layers(1), check=False)


@pytest.fixture
def spoil(monkeypatch):
    """Makes the SiLUs at these outputs wrong."""

    def patch(*outputs):
        sound = Swish.rewrite

        def rewrite(self, node):
            made = sound(self, node)
            if made and key(node) in outputs:
                producer(*made.results.values()).attributes.add(ir.AttrFloat32("alpha", -1.0))
            return made

        monkeypatch.setattr(Swish, "rewrite", rewrite)

    return patch


@pytest.mark.parametrize("faulty", [["x4"], ["x1", "x7"]])
def test_only_the_fusion_that_fails_the_check_goes(faulty, spoil, tmp_path):
    spoil(*faulty)
    result = convert_model(model := layers(8), tolerance=2e-2)  # Unspoiled, some samples take it to 1.2e-2.
    assert result.summary()["fused"] == {
        "com.microsoft.SkipLayerNormalization": 8,
        "com.microsoft.QuickGelu": 8 - len(faulty),
    }
    assert [row["output"] for row in result.explain() if LEFT_OUT in row["fusion"]] == faulty
    assert f"with them: {len(faulty)} SiLU." in str(result) and worst_error(model, result.model) < 1e-2
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan, check=False).model == result.model


def test_a_later_releases_fusion_that_fails_goes_from_a_replay(spoil, tmp_path):
    convert_model(model := layers(3)).save_plan(plan := tmp_path / "plan.json")
    spoil("x2")
    result = convert_model(model, plan=plan)
    assert op_counts(result.model)["QuickGelu"] == 2 and np.isfinite(result.check.error)
