"""The float remainder of a quantised model goes to 16 bits, and no Cast comes into the quantised part."""

import ml_dtypes
import numpy as np
import pytest

from amp_convert import OpLists
from helpers import casts, convert, in_fp32, loads_on_cuda, op_counts, parse, precisions, worst_error

RNG = np.random.default_rng(0)
BYTES = dict(w=RNG.integers(-127, 128, (32, 32), np.int8), s=np.full(32, 0.002, np.float32), plain=(32, 32))


def weight_only(opset, form="<axis=1>", between="t = Identity(d)", **weights):
    body = f"d = DequantizeLinear{form}(w, s)  {between}  h = MatMul(x, t)  r = Tanh(h)  y = MatMul(r, plain)"
    return parse(f"g (float[4,32] x) => (float[4,32] y) {{ {body} }}", opset, 10, **BYTES | weights)


@pytest.mark.parametrize(
    "model",
    [
        weight_only(13),
        weight_only(19, between="t = Transpose(d)"),
        weight_only(21),
        weight_only(23),
        weight_only(23, "<axis=1, output_dtype=1>"),
    ],
    ids=["raised", "transposed", "21", "23", "with its type stated"],
)
def test_a_weight_is_dequantised_straight_into_16_bits(model):
    result = convert(model)
    assert not in_fp32(result) and casts(result.model) == ["x", "y_fp16"]
    if model.opset_import[0].version < 23:  # The oldest runtime ends before that.
        assert worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (weight_only(13), {"opset": 13}),
        (weight_only(21, between="t = Transpose(d)"), {"exclude": ["d"]}),
        (weight_only(21), {"dtype": "bf16"}),
        (weight_only(21, s=np.full(32, 1e-7, np.float32)), {}),
    ],
    ids=["old opset", "excluded", "no kernel", "tiny scales"],
)
def test_where_it_cannot_be_its_reader_stays_fp32(model, options):
    result = convert(model, **options)
    assert result.plan.decisions["h"].rule == "quantised" and casts(result.model)[0] == "r"


def test_the_users_lists_still_decide():
    model = weight_only(13)
    for options in ({"lists_only": True}, {"lists": OpLists.preset().move(lower_precision="MatMul"), "opset": 13}):
        assert precisions(convert(model, **options))["h"] == "fp16"


@pytest.mark.parametrize(("dtype", "least"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
@pytest.mark.parametrize("zeros", ["", ", z"])
@pytest.mark.parametrize("block", [16, 256])
def test_4_bit_blocks_become_one_op(dtype, least, zeros, block):
    w, z = (RNG.integers(least, least + 16, (rows, 8)).astype(dtype) for rows in (3 * block, 3))
    body = f"d = DequantizeLinear<axis=0, block_size={block}>(w, s{zeros})  y = MatMul(x, d)"
    model = parse(f"g (float[2,4,{3 * block}] x) => (float[2,4,8] y) {{ {body} }}", 21, 10, w=w, z=z, s=(3, 8))
    converted = convert(model).model
    assert op_counts(converted) == {"Cast": 2, "MatMulNBits": 1} and worst_error(model, converted) < 2e-3
    sizes = [each.i for node in converted.graph.node for each in node.attribute if each.name == "block_size"]
    assert sizes == [min(block, 128)]


@pytest.mark.parametrize(("opset", "between", "oldest"), [(13, "Pad", "1.32"), (19, "Pad", "1.22"), (13, "", "1.22")])
def test_an_op_that_older_runtimes_lack_at_the_raised_opset_is_noted(opset, between, oldest):
    model = weight_only(
        opset, between="t = Pad(d, pads)" if between else "t = Identity(d)", pads=np.array([1, 0, -1, 0])
    )
    assert {each.key: each.value for each in convert(model).model.metadata_props}[
        "amp_convert.oldest_runtime"
    ] == oldest


def q4():
    text = """g (int64[B,S] ids) => (float[B,S,32] y) {
        e = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, rows)
        h = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>(e, packed, scales)
        a = Add(e, h)  y = LayerNormalization(a, gain) }"""
    table = RNG.integers(-8, 8, (10, 32)).astype(ml_dtypes.int4)
    packed = RNG.integers(0, 256, (32, 1, 16), np.uint8)
    return parse(text, 21, 10, table=table, rows=(10, 1), packed=packed, scales=(32,), gain=(32,))


def test_q4_becomes_q4f16():
    result = convert(model := q4())
    assert op_counts(result.model) == {
        "GatherBlockQuantized": 1,
        "MatMulNBits": 1,
        "SkipLayerNormalization": 1,
        "Cast": 1,
    }
    assert result.summary()["heavy_ops"] == {"low": 1, "total": 1} and worst_error(model, result.model) < 3e-3


@pytest.mark.dry_run
def test_the_runtime_still_makes_its_own_fusion(tmp_path):
    models = {"bytes": convert(weight_only(13)).model, "q4": convert(q4()).model}
    for each in loads_on_cuda(models, tmp_path).values():
        assert each["ops"]["com.microsoft.MatMulNBits"] == 1 and not each["cpu_float"]


@pytest.mark.parametrize("builds", [False, pytest.param(True, marks=pytest.mark.tensorrt)])
def test_for_tensorrt_packed_weights_become_standard_blocks(builds):
    text = """g (float[B,128] x) => (float[B,64] y) {
        y = com.microsoft.MatMulNBits<K=128, N=64, bits=4, block_size=64>(x, packed, scales, "", "", bias) }"""
    model = parse(
        text,
        packed=RNG.integers(0, 256, (64, 2, 32), np.uint8),
        scales=np.full(128, 0.01, "f") + RNG.random(128, "f") / 50,
        bias=(64,),
    )
    result = convert(model, target="tensorrt", check=builds)
    assert op_counts(result.model)["DequantizeLinear"] == 1 and not in_fp32(result)
    assert worst_error(model, result.model) < 2e-3
    assert result.check.status == ("passed" if builds else "unchecked")


def test_a_fully_quantised_model_keeps_its_opset_and_gets_no_advice_on_it():
    text = """g (int64[4] ids) => (float[4,32] y) { d = DequantizeLinear(w, step)  e = Gather(d, ids)
        q = QuantizeLinear(e, step)  x = DequantizeLinear(q, step)  y = MatMul(x, d) }"""
    result = convert(parse(text, 13, w=BYTES["w"], step=np.float32(0.1)))
    assert result.model.opset_import[0].version == 13 and "opset=" not in str(result)
