"""What the AMD targets write."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from transforms.test_attention import CAUSAL, PADDED, PLAIN, attention

from amp_convert import convert_model
from amp_convert.targets import TARGETS
from amp_convert.transforms.legalize import legalize
from graphs import assert_same, attributes, finished, fused, ints, prepared, reasons
from helpers import (
    PLACEMENT,
    convert,
    migraphx_placement,
    op_counts,
    parse,
    run_emulated,
    run_plain,
)

f32 = np.float32


@pytest.mark.parametrize("scale", [1, 0.3, 8**-0.5])
def test_rocm_gets_its_scale_in_the_weights(scale):
    result, _ = fused(model := attention(PLAIN, c=f32(scale)), "rocm")
    assert "scale" not in attributes(result, "Attention")
    assert_same(result, model)


def test_rocm_keeps_attention_whose_weights_cannot_take_the_scale():
    model = attention(PLAIN, c=f32(1000), wq=np.full((32, 32), 100, f32))
    result = convert(model, target="rocm")
    assert not op_counts(result.model)["Attention"] and "no room" in result.explain("p")[0]["fusion"]


def test_rocm_gets_no_multi_head_attention():
    result, fusions = fused(attention(PADDED, cross=True), "rocm")
    assert op_counts(result)["Softmax"] == 1 and "only self-attention" in reasons(fusions)


@pytest.mark.parametrize(("length", "flag"), [(None, 0), (1025, 0), (1024, 1)])
def test_rocm_gets_the_causal_flag_only_for_lengths_that_it_takes(length, flag):
    model = attention(CAUSAL)
    for value in (*model.graph.input, *model.graph.output) if length else ():
        value.type.tensor_type.shape.dim[1].dim_value = length
    result, _ = fused(model, "rocm")
    assert attributes(result, "Attention")["unidirectional"] == flag
    assert_same(result, model, [{"B": 2, "S": 5, "P": 0}])


def test_rocm_gets_the_whole_bias():
    result, _ = fused(attention(PADDED), "rocm")
    result.graph.output.add(name=(bias := attributes(result, "Attention")["inputs"][5]))
    feed = {"x": np.ones((3, 5, 32), f32), "mask": np.ones((3, 5), np.int64)}
    assert run_plain(result, feed)[bias].shape == (3, 4, 5, 5)


@pytest.mark.parametrize(
    ("skip", "on_rocm"), [("Neg(h)", 1), ("ReduceMax<axes=[0]>(h)", 0), ("ReduceMax<axes=[0], keepdims=0>(h)", 0)]
)
def test_rocm_gets_the_skip_norms_where_nothing_is_broadcast(skip, on_rocm):
    text = f"g(float[B,S,16] x) => (float[B,S,16] y) {{ h = MatMul(x, w)  k = {skip}  t = Add(h, k)  y = LayerNormalization(t, g) }}"
    results = (convert(parse(text, w=(16, 16), g=(16,)), target=target) for target in ("cuda", "rocm"))
    cuda, rocm = (
        (op_counts(each.model)["SkipLayerNormalization"], {p.key: p.value for p in each.model.metadata_props})
        for each in results
    )
    assert (cuda[0], rocm[0], rocm[1]["amp_convert.oldest_runtime"]) == (1, on_rocm, "1.22")


LACKING = {
    "NaN guard": "t = Where(first, minus_inf, h)  p = Softmax(t)  n = IsNaN(p)  y = Where(n, zero, p)",
    "IsNaN": "r = Sqrt(h)  n = IsNaN(r)  y = Where(n, zero, r)",
    "IsInf": "t = Where(first, minus_inf, h)  n = IsInf(t)  y = Where(n, zero, t)",
    "IsInf, one side": "t = Where(first, minus_inf, h)  n = IsInf<detect_negative=0>(t)  y = Where(n, zero, h)",
    "Size": "n = Size(h)  f = Cast<to=1>(n)  y = Div(h, f)",
    "Shrink": "y = Shrink<lambd=0.4, bias=0.1>(h)",
    "Mish": "y = Mish(h)",
    "Hardmax": "r = Relu(h)  y = Hardmax<axis=1>(r)",
    "GlobalLpPool": "p = GlobalLpPool<p=3>(h)  y = Add(h, p)",
    "MeanVarianceNormalization": "y = MeanVarianceNormalization<axes=[0,2]>(h)",
    "Slice": 'y = Slice(h, start, end, "", step)',
    "Trilu": "n = Shape(h)  e = Expand(minus_inf, n)  m = Trilu(e, one)  t = Add(h, m)  y = Softmax(t)",
}


def lacking(body, opset=17):
    opset = max(opset, 18 * ("Mish" in body))
    numbers = dict(zero=f32(0), minus_inf=f32(-np.inf), one=np.int64(1), start=ints(0), end=ints(99), step=ints(2))
    first = np.array([True, False, False])[:, None]
    return parse(
        f"g(float[B,3,32] x) => (float[N,3,32] y) {{ h = MatMul(x, w)  {body} }}",
        opset,
        w=(32, 32),
        first=first,
        **numbers,
    )


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("name", LACKING)
def test_what_migraphx_lacks_is_respelled_exactly(name, opset):
    model = prepared(original := lacking(LACKING[name], opset))
    legalize(model, TARGETS["migraphx"])
    result = finished(model)
    assert op_counts(result) != op_counts(original) or name == "Slice"
    assert_same(result, original)


def test_a_respelled_normalization_keeps_its_epsilon():
    model = prepared(lacking("y = MeanVarianceNormalization<axes=[0,2], epsilon=0.5>(h)", 29))
    legalize(model, TARGETS["migraphx"])
    (result := finished(model)).opset_import[0].version = 18  # The runtime has no opset 29.
    steps = "m = ReduceMean<axes=[0,2]>(h)  c = Sub(h, m)  s = Mul(c, c)  v = ReduceMean<axes=[0,2]>(s)  d = Sqrt(v)"
    assert_same(result, lacking(f"{steps}  e = Constant<value_float=0.5>()  t = Add(d, e)  y = Div(c, t)"))


def test_the_nan_guard_still_guards_in_16_bits():
    result = convert(lacking(LACKING["NaN guard"]), target="migraphx", check=True)
    assert result.summary()["casts"] == 2
    rows = run_emulated(result.model, {"x": np.ones((1, 3, 32), f32)})["y"][0].sum(-1)
    np.testing.assert_allclose(rows, [0, 1, 1], atol=2e-3)


def test_an_excluded_node_stays_fp32_when_it_is_respelled():
    result = convert(lacking(LACKING["Shrink"]), target="migraphx", exclude="y")
    assert {each["precision"] for each in result.explain("y")} == {"fp32"} and not op_counts(result.model)["Shrink"]


REFUSED = {
    "Resize": (
        'f = Flatten(h)  r = Resize<mode="cubic">(f, "", scales)  y = Unsqueeze(r, first)',
        {"scales": f32([2, 1]), "first": ints(0)},
    ),
    "Pad": ('y = Pad<mode="edge">(h, pads)', {"pads": ints(1, 0, 0, 0, 0, 0)}),
    "MaxPool": ("y = MaxPool<kernel_shape=[3], dilations=[2], pads=[2,2]>(h)", {}),
    "LpPool": ("y = LpPool<kernel_shape=[1]>(h)", {}),
    "Tile": ("m = ReduceMax<axes=[0,2], keepdims=0>(h)  n = Cast<to=7>(m)  y = Tile(h, n)", {}),
}


@pytest.mark.dry_run
def test_the_notice_names_just_what_the_provider_refuses(tmp_path):
    models = {name: lacking(body) for name, body in LACKING.items()}
    for name, (body, constants) in REFUSED.items():
        models[name] = parse(
            f"g(float[B,3,32] x) => (float[?,?,?] y) {{ h = MatMul(x, w)  {body} }}", w=(32, 32), **constants
        )
    results = {name: convert(model, target="migraphx") for name, model in models.items()}
    for name, result in results.items():
        result.save(tmp_path / f"{name}.onnx")
    for name, found in zip(models, migraphx_placement(*(tmp_path / f"{name}.onnx" for name in models)), strict=True):
        assert found["loads"], found
        if name in REFUSED:
            assert name in found["on_cpu"] and f"migraphx does not take 1 {name}." in str(results[name])
        else:
            assert (name, found["partitions"], found["on_cpu"]) == (name, 1, {})
            assert "does not take" not in str(results[name])


def test_the_notice_says_when_the_whole_model_goes_to_the_cpu():
    body = "  ".join(f"h{n + 1} = LpPool<kernel_shape=[1]>(h{n})" for n in range(11))
    model = parse(f"g(float[B,3,32] x) => (float[B,3,32] h11) {{ h0 = MatMul(x, w)  {body} }}", w=(32, 32))
    assert "11 LpPool. With more than 10 such nodes it takes none" in str(convert_model(model, target="migraphx"))


@pytest.mark.dry_run
def test_the_table_follows_the_providers_op_list(tmp_path):
    subprocess.run([*PLACEMENT, "--ops", path := tmp_path / "ops.json"], check=True, capture_output=True)
    ops, table = json.loads(path.read_text()), TARGETS["migraphx"].kernels
    standard = [op for op in (*ops["takes"], *ops["lacks"]) if onnx.defs.has(op, 22)]
    assert {op for op in standard if table.has_kernel(op, 22, {})} == {*ops["takes"]} & {*standard}
