"""The float remainder of a quantised model goes to 16 bits, and no Cast comes into the quantised part."""

import ml_dtypes
import numpy as np
import pytest

from amp_convert import OpLists
from helpers import (
    casts,
    convert,
    in_fp32,
    loads_on_cuda,
    op_counts,
    parse,
    precisions,
    relative_error,
    run_emulated,
    run_plain,
    worst_error,
)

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


def bytes_in_blocks(dtype):
    text = "g (float[B,128] x) => (float[B,64] y) { w = DequantizeLinear<axis=0, block_size=32>(q, s, z)  y = MatMul(x, w) }"
    numbers, zeros = (RNG.integers(0, 256, (rows, 64)).astype(dtype) for rows in (128, 4))
    return parse(text, 21, 10, q=numbers, z=zeros, s=(1 + RNG.random((4, 64), "f")) / 1000)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_in_blocks_become_one_product(dtype):
    result = convert(model := bytes_in_blocks(dtype))
    assert op_counts(result.model) == {"MatMulNBits": 1, "Cast": 2} and worst_error(model, result.model) < 3e-3


@pytest.mark.dry_run
def test_unfused_they_are_plain_weights_once_loaded(tmp_path):
    result = convert(model := bytes_in_blocks(np.uint8), fuse=False).model
    assert loads_on_cuda({"bytes": result}, tmp_path)["bytes"]["ops"] == {"MatMul": 1, "Cast": 2}
    assert worst_error(model, result) < 2e-3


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


@pytest.mark.parametrize(("bits", "is_packed", "is_shuffled"), [(4, True, False), (8, True, False), (4, False, True)])
def test_the_emulation_has_the_error_that_a_blocks_weights_share(bits, is_packed, is_shuffled):
    """The kernel rounds scale x zero point. That shows where the input has a mean, which the bias takes out."""
    rng, depth, width, block = np.random.default_rng(0), 1408, 32, 128
    groups = (rng.permutation(depth) if is_shuffled else np.arange(depth)) // block
    zeros = rng.integers(3 << bits - 3, 5 << bits - 3, (width, 11))
    numbers = zeros[:, groups] + rng.integers(-3, 4, (width, depth))
    scales = np.float16((1 + rng.random((width, 11))) / 100).astype(np.float64)
    x, mean = np.float16(10 + rng.standard_normal((8, depth))).astype(np.float32), np.full(depth, 10)
    bias = np.float16(-((numbers - zeros[:, groups]) * scales[:, groups]) @ mean)

    def packed(rows):
        rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2 * (bits == 4)))).astype(np.uint8)
        return rows[:, ::2] | rows[:, 1::2] << 4 if bits == 4 else rows

    weights = {"q": packed(numbers).reshape(width, 11, -1), "s": np.float32(scales).ravel(), "b": np.float32(bias)}
    weights |= {"z": packed(zeros).ravel() if is_packed else np.float32(zeros).ravel(), "order": np.int32(groups)}
    text = f"""g (float[B,{depth}] x) => (float[B,{width}] y) {{ y = com.microsoft.MatMulNBits
        <K={depth}, N={width}, bits={bits}, block_size={block}>(x, q, s, z, {"order" if is_shuffled else '""'}, b) }}"""
    model = parse(text, **weights)
    kernel = x @ (numbers * scales[:, groups] + np.float16(-scales * zeros)[:, groups]).T + bias
    actual, exact = run_emulated(convert(model).model, {"x": x})["y"], run_plain(model, {"x": x})["y"]
    assert relative_error(actual, kernel) < relative_error(exact, kernel) / 2


@pytest.mark.parametrize(
    "lookup",
    [
        "e = com.microsoft.GatherBlockQuantized<bits=8, block_size=32>(table, ids, s)",
        "d = DequantizeLinear<axis=1, block_size=32>(table, s)  e = Gather(d, ids)",
    ],
    ids=["fused", "plain"],
)
def test_a_faint_row_of_a_quantised_table_keeps_its_scale(lookup):
    text = f"""g (int64[B,S] ids) => (float[B,S,32] y) {{
        {lookup}  n = LayerNormalization<epsilon=1e-12>(e, gain)  y = MatMul(n, w) }}"""
    scales = np.float32(np.where(np.arange(5000) == 1234, 1e-7, 2e-4))[:, None]
    table = np.random.default_rng(0).integers(0, 256, (5000, 32), np.uint8)
    model = parse(text, 21, 10, table=table, s=scales, gain=(32,), w=(32, 32))
    result = convert(model)
    assert precisions(result)["y"] == "fp16" and worst_error(model, result.model, {"ids": np.array([[1234]])}) < 3e-3
