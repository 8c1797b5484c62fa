"""What is assumed of the inputs' sizes is enforced, and nothing else is assumed."""

import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert import convert_model
from decoders import decoder
from graphs import fused, ints, simplified
from helpers import convert, dry_run, op_counts, parse, relative_error, run_plain

MEAN = "s = Add(a, b)  n = Shape<start=1, end=2>({})  f = Cast<to=1>(n)  h = Div(s, f)"
ATTEND = "k = Transpose<perm=[0,2,1]>(h)  r = MatMul(h, k)  p = Softmax(r)  y = MatMul(p, h)"


def feed(a, b):
    rng = np.random.default_rng(0)
    return {"a": rng.standard_normal((2, a, 8), "f"), "b": rng.standard_normal((2, b, 8), "f")}


@pytest.mark.parametrize("read", "abs")
def test_without_attention_axes_of_one_name_may_differ(read):
    model = parse(f"g (float[B,S,8] a, float[B,S,8] b) => (float[B,S,8] h) {{ {MEAN.format(read)} }}")
    for each in (feed(1, 5), feed(5, 1)):
        assert relative_error(run_plain(simplified(model), each)["h"], run_plain(model, each)["h"]) < 1e-6


def test_with_attention_the_model_fails_where_they_differ():
    model = parse(f"g (float[B,S,8] a, float[B,S,8] b) => (float[B,S,8] y) {{ {MEAN.format('b')} {ATTEND} }}")
    result, _ = fused(model)
    assert not op_counts(result)["Softmax"]
    assert relative_error(run_plain(result, feed(5, 5))["y"], run_plain(model, feed(5, 5))["y"]) < 1e-5
    with pytest.raises(Exception, match="must_be_equally_long"):
        run_plain(result, feed(5, 1))


def test_what_a_branch_assumes_holds_only_in_that_branch():
    model = parse(
        f"""g (float[B,S,8] a, float[B,S,8] b, bool c) => (float[B,S,8] z) {{ z = If(c) <
            then_branch = t () => (float[B,S,8] y) {{ {MEAN.format("b")} {ATTEND} }},
            else_branch = e () => (float[B,S,8] w) {{ w = Neg(a) }}> }}"""
    )
    result = simplified(model)
    assert np.array_equal(run_plain(result, feed(5, 1) | {"c": np.array(False)})["z"], -feed(5, 1)["a"])
    with pytest.raises(Exception, match="must_be_equally_long"):
        run_plain(result, feed(5, 1) | {"c": np.array(True)})


def test_streams_that_grow_together_beside_attention_keep_their_own_lengths():
    text = f"""g (float[B,S,8] a, float[B,T,8] b, float[B,1,8] end) => (float[B,?,8] y, float[B,?,8] u, float[B,?,8] v) {{
        u = Concat<axis=1>(a, end)  v = Concat<axis=1>(b, end)  n = Shape(v)  m = Gather(n, axis)  f = Cast<to=1>(m)
        h = Div(u, f)  {ATTEND} }}"""
    model, given = parse(text, axis=ints(1)), feed(9, 2) | {"end": np.ones((2, 1, 8), "f")}
    assert relative_error(run_plain(fused(model)[0], given)["y"], run_plain(model, given)["y"]) < 1e-5


def run_optimised(model, given):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, given)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    ("declared", "reader"),
    [
        ("float[1,8] c", "u = Unsqueeze(c, first)"),
        ("float[1,8] c", "u = Reshape(c, row)"),
        ("float[1,8] c", "u = Squeeze(c, first)"),
        ("float[N,8] c", "u = Reshape(c, row)"),
        ("float[1,8] c", "n = Shape(c)  u = ConstantOfShape(n)"),
    ],
)
def test_the_guard_survives_the_runtimes_optimiser(declared, reader, opset):
    text = f"""g (float[2,S,8] a, float[2,S,8] b, {declared}) => (float[2,S,8] y) {{
        {reader}  s = Add(a, b)  h = Add(s, u)  {ATTEND} }}"""
    model, extra = parse(text, opset, first=ints(0), row=ints(1, 1, 8)), {"c": np.ones((1, 8), "f")}
    result = simplified(model)
    assert (
        relative_error(run_optimised(result, feed(3, 3) | extra)[0], run_plain(model, feed(3, 3) | extra)["y"]) < 1e-5
    )
    with pytest.raises(Exception, match="must_be_equally_long"):
        run_optimised(result, feed(3, 1) | extra)


def test_a_shared_caches_guards_survive_the_runtimes_optimiser(tmp_path):
    """The attention itself refuses some of the same calls, so a failing run would not show it."""
    result = convert_model(decoder(angles="stored"), cache="shared", check=False).model
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(result.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [node.name for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    for condition in ("mask_must_cover", "must_be_equally_long", "needs_right_padding"):
        assert any(condition in name for name in names)


@pytest.mark.dry_run
def test_on_cuda_the_guard_fires_and_takes_no_launch_and_no_copy(tmp_path):
    text = f"""g (float[2,S,8] a, float[2,S,8] b, float[1,8] c) => (float[2,S,8] y) {{
        u = Unsqueeze(c, first)  s = Add(a, b)  h = Add(s, u)  {ATTEND} }}"""
    model = parse(text, first=ints(0))
    onnx.save(model, original := tmp_path / "original.onnx")
    onnx.save(simplified(model), guarded := tmp_path / "guarded.onnx")
    for length in (1, 3):
        np.savez(tmp_path / f"{length}.npz", **feed(3, length), c=np.ones((1, 8), "f"))
    before, after = dry_run(original, guarded, "--inputs", tmp_path / "1.npz", "--inputs", tmp_path / "3.npz")
    assert "must_be_equally_long" in after["runs"][0]["error"]
    assert (after["memcpy"], after["runs"][1]["launches"]) == (0, before["runs"][1]["launches"])


@pytest.mark.parametrize("length", ["S", '"?"'])
@pytest.mark.parametrize("batch", ["B", "2"])
@pytest.mark.parametrize(
    "mix",
    [
        "k = Transpose<perm=[0,2,1]>(t)  r = MatMul(q, k)  p = Softmax(r)  o = MatMul(p, t)  y = ReduceSum(o, axis)",
        "k = Transpose<perm=[0,2,1]>(t)  r = MatMul(q, k)  o = MatMul(r, t)  y = ReduceSum(o, axis)",
    ],
    ids=["attention", "products"],
)
def test_axes_of_one_name_that_never_meet_share_no_buffer(mix, batch, length):
    shape = f"float[{batch},{length},8]"
    text = f"g ({shape} a, {shape} b) => (float[{batch},1,8] y) {{ q = MatMul(a, w)  t = MatMul(b, v)  {mix} }}"
    model = parse(text, w=(8, 8), v=(8, 8), axis=ints(1))
    result = convert(model).model
    for given in (feed(5, 40), feed(33, 1)):
        expected = run_plain(model, given)["y"]
        assert relative_error(run_plain(result, given)["y"], expected) < 1e-2
        assert relative_error(run_optimised(result, given)[0], expected) < 1e-2
