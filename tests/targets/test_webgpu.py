"""The forms that the webgpu target chooses, and what the onnx target promises of sums."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert import InputError, ToleranceError, convert_model, verify_model
from amp_convert.pipeline.driver import variant
from amp_convert.precision.plan import REPAIRED
from amp_convert.targets import TARGETS
from helpers import (
    convert,
    in_fp32,
    op_counts,
    parse,
    relative_error,
    run_plain,
    standard_feed,
    weights_of,
    worst_error,
)
from places import WEBGPU, on_webgpu, runs_on

RNG = np.random.default_rng(0)
ATTENTION = """g (float[b,%s,64] x) => (float[b,%s,64] y) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, x)  y = MatMul(o, w) }"""
FEED_FORWARD = """g (float[b,s,64] x) => (float[b,s,64] y) {
    h = MatMul(x, up)  a = Add(h, bias)  r = Relu(a)  d = MatMul(r, down)  y = Add(d, shift) }"""
FUSED_ATTENTION = """g (float[1,s,64] x) => (float[1,s,64] y) {
    q = MatMul(x, w)  y = com.microsoft.MultiHeadAttention<num_heads=2>(q, x, x) }"""


def for_webgpu(model, **options):
    return convert(model, **{"target": "webgpu", "check": True} | options)


def feed_forward(width):
    return parse(FEED_FORWARD, up=(64, width), bias=(width,), down=(width, 64), shift=(64,))


def real_error(model, converted, feed):
    return relative_error(on_webgpu(converted).run(feed).outputs["y"], run_plain(model, feed)["y"])


def layers_around_a_pool(size, gain):
    text = f"""g (float[b,4,{size},{size}] x) => (float[b,4,1,1] y) {{
        h = Conv(x, w)  a = Abs(h)  p = GlobalAveragePool(a)  y = Conv(p, v) }}"""
    return parse(text, w=RNG.standard_normal((4, 4, 1, 1), np.float32) * gain, v=(4, 4, 1, 1))


def test_only_the_targets_that_may_sum_in_16_bits_say_so():
    assert {name for name, target in TARGETS.items() if target.sums_in_16_bits("MatMul")} == {"onnx", "webgpu"}
    assert not TARGETS["webgpu"].sums_in_16_bits("LayerNormalization")


def test_bf16_is_refused():
    with pytest.raises(InputError, match="webgpu has no bf16 kernels"):
        for_webgpu(feed_forward(64), dtype="bf16")


@pytest.mark.parametrize(("tokens", "held"), [("s", {"p", "o"}), (40, set()), (1500, {"o"})])
def test_a_sum_of_open_length_stays_fp32(tokens, held):
    result = for_webgpu(parse(ATTENTION % (tokens, tokens), w=(64, 64)), check=False)
    assert {name for name, each in result.plan.decisions.items() if each.rule == "long-sum"} == held
    assert bool(in_fp32(result)) == bool(held)


@pytest.mark.parametrize(("size", "is_held"), [(7, False), (20, True), ("side", True)])
def test_a_large_pool_stays_fp32(size, is_held):
    assert ("p" in in_fp32(for_webgpu(layers_around_a_pool(size, 1), check=False))) == is_held


@runs_on(WEBGPU)
def test_a_mean_is_scaled_so_that_its_sum_fits():
    result = for_webgpu(model := layers_around_a_pool(12, 1000))
    assert result.plan.scales["p"] > 0 and not in_fp32(result)
    assert real_error(model, result.model, standard_feed(model)) < 3e-3


@runs_on(WEBGPU)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_feed_forward_block_is_two_gemms_with_no_work_for_the_cpu(fuse):
    result = for_webgpu(model := feed_forward(256), fuse=fuse, io_dtype="low")
    opened = on_webgpu(result.model)
    assert (opened.run(standard_feed(model)).shaders, opened.on_cpu) == ({"Gemm": 2, "Relu": 1}, {})
    for shape in ((0, 5, 64), (2, 0, 64)):
        assert opened.run({"x": np.zeros(shape)}).outputs["y"].shape == shape


@runs_on(WEBGPU)
def test_a_very_long_sum_is_split():
    result = for_webgpu(model := feed_forward(16384))
    assert not in_fp32(result) and op_counts(result.model)["Split"] == 1
    assert real_error(model, result.model, standard_feed(model)) < 6e-3


def test_a_layer_whose_result_is_read_twice_keeps_its_axes():
    text = FEED_FORWARD.replace("(float[b,s,64] y)", "(float[b,s,64] y, float[b,s,256] r)")
    model = parse(text, up=(64, 256), bias=(256,), down=(256, 64), shift=(64,))
    result = for_webgpu(model)
    assert result.check.status == "passed" and op_counts(result.model)["MatMul"] == 2


def positive_sums():
    text = (
        "g (float[n,64] x) => (float[n,64] y) { h = MatMul(x, up)  a = Abs(h)  d = MatMul(a, down)  y = MatMul(d, w) }"
    )
    return parse(text, up=(64, 4098), down=RNG.random((4098, 64), np.float32) / 4098, w=(64, 64))


@runs_on(WEBGPU)
def test_a_layer_that_needs_fp32_sums_keeps_16_bit_weights():
    result = for_webgpu(model := positive_sums())
    assert "d" in in_fp32(result) and {each.dtype.name for each in weights_of(result.model).values()} == {"float16"}
    opened, feed = on_webgpu(result.model), standard_feed(model)
    assert opened.run(feed).shaders["Cast"] <= 4 and real_error(model, result.model, feed) < 5e-3


def lone_layer():
    model = parse("g (float[n,4098] x) => (float[n,64] y) { y = MatMul(x, w) }", w=RNG.random((4098, 64), np.float32))
    return model, {"x": RNG.random((8, 4098), np.float32)}


@runs_on(WEBGPU)
@pytest.mark.parametrize("target", ["webgpu", "onnx"])
def test_a_lone_layer_that_needs_fp32_sums_gets_16_bit_weights(target):
    model, feed = lone_layer()
    result = for_webgpu(model, target=target, data=[feed])
    assert result.check.status == "passed" and "Only the weights of this model are 16-bit" in str(result)
    assert result.model.ByteSize() < 0.51 * model.ByteSize() and real_error(model, result.model, feed) < 1e-4


@pytest.mark.parametrize("options", [{"keep_fp32_weights": True}, {"fuse": False}, {"tolerance": 1e-6}])
def test_a_lone_layer_is_refused_if_not_even_its_weights_can_be_16_bit(options):
    model, feed = lone_layer()
    with pytest.raises(ToleranceError):
        for_webgpu(model, data=[feed], **options)


@runs_on(WEBGPU)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("h = ConvTranspose<strides=[2]>(x, w)  y = Conv(h, v)", (16, 16, 4)),
        ('"", h = GRU<hidden_size=16>(x, w, w)  y = MatMul(h, v)', (1, 48, 16)),
    ],
)
def test_a_layer_with_no_sound_16_bit_kernel_gets_16_bit_weights(layer, shape):
    size = "1,16,n" if "Conv" in layer else "n,1,16"
    weights = {"w": RNG.standard_normal(shape, np.float32) / 4, "v": (16, 16, 4 if "Conv" in layer else 16)}
    result = for_webgpu(model := parse(f"g (float[{size}] x) => (float[a,b,c] y) {{ {layer} }}", **weights))
    assert "h" in in_fp32(result) and {each.dtype.name for each in weights_of(result.model).values()} == {"float16"}
    assert real_error(model, result.model, standard_feed(model)) < 3e-3


def test_a_recurrent_layer_whose_gates_are_reordered_gets_16_bit_weights():
    text = """g (float[n,1,16] x) => (float[1,1,16] y) {
        a = Slice(w, zero, cut, one)  b = Slice(w, cut, end, one)  gates = Concat<axis=1>(b, a)
        "", y = GRU<hidden_size=16>(x, gates, r) }"""
    bounds = {name: np.array([each]) for name, each in dict(zero=0, one=1, cut=16, end=48).items()}
    w, r = RNG.standard_normal((2, 1, 48, 16), np.float32) / 4
    result = for_webgpu(parse(text, w=w, r=r, **bounds))
    assert result.check.status == "passed"
    assert {each.dtype.name for each in weights_of(result.model).values()} == {"float16"}


def test_a_result_that_barely_passes_gets_room_for_the_real_sums():
    layers = "  ".join(f"h{each + 1} = MatMul(h{each}, w{each})" for each in range(4))
    weights = {f"w{each}": np.random.default_rng(each).standard_normal((750, 750), "f") / 27 for each in range(4)}
    model = parse(f"g (float[16,750] h0) => (float[16,750] h4) {{ {layers} }}", **weights)
    as_told, result = for_webgpu(model, tolerance=0.011), for_webgpu(model)
    assert result.check.error < 8e-3 < as_told.check.error < 1e-2 and not in_fp32(as_told)
    assert result.summary()["arithmetic_share"] > 0.5


def residual_stream(gains):
    """A block for each gain, which is the size of what it adds to the stream."""
    text, weights = "s0 = MatMul(x, w)", {"w": (64, 64), "one": np.ones(64, np.float32)}
    for index, gain in enumerate(gains):
        text += f"  n{index} = LayerNormalization(s{index}, one)  h{index} = MatMul(n{index}, w{index})"
        text += f"  s{index + 1} = Add(s{index}, h{index})"
        weights[f"w{index}"] = RNG.standard_normal((64, 64), np.float32) / 8 * gain
    return parse(f"g (float[b,s,64] x) => (float[b,s,64] y) {{ {text}  y = LayerNormalization(s6, one) }}", **weights)


@pytest.mark.parametrize(
    ("gains", "held"),
    [
        ((1, 500, 1, 1, 1, 1), {"s0", "h0", "h1"}),
        ((1, 1, 1, 1, 500, 1), set()),  # Too late: most of the model would be fp32.
        ((1, 5, 1, 1, 1, 1), set()),
    ],
)
def test_the_sums_that_lead_up_to_early_outliers_are_fp32(gains, held, tmp_path):
    result = for_webgpu(model := residual_stream(gains))
    assert {name for name, each in result.plan.decisions.items() if each.rule == "long-sum"} == held
    assert {each.dtype.name for each in weights_of(result.model).values() if each.ndim > 1} == {"float16"}
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert(model, plan=plan).model == result.model


def test_a_table_that_is_read_in_fp32_is_stored_in_16_bits():
    text = "g (int64[n] ids) => (float[n,64] y) { e = Gather(table, ids)  y = MatMul(e, w) }"
    first = for_webgpu(parse(text, table=(500, 64), w=(64, 64)), check=False)
    held = variant(first._job, constraints=replace(first._job.constraints, held={"e": REPAIRED}))
    assert not held.plan.decisions["e"].is_low
    assert {each.dtype for each in held.model.graph.initializers.values()} == {ir.DataType.FLOAT16}


@pytest.mark.parametrize("options", [{"exclude": "d"}, {"keep_fp32_weights": True}])
def test_weights_that_the_user_keeps_stay_fp32(options):
    assert weights_of(for_webgpu(positive_sums(), **options).model)["down"].dtype == np.float32


@runs_on(WEBGPU)
def test_the_onnx_target_allows_for_16_bit_sums():
    model = positive_sums()
    assuming_fp32, result = (convert(model, target=target, check=True) for target in ("cuda", "onnx"))
    feed = standard_feed(model)
    assert real_error(model, result.model, feed) < 1e-2 < real_error(model, assuming_fp32.model, feed)
    assert "adds up products, pools and Softmax in fp16" in str(result)


def test_verify_sees_a_partial_sum_overflow():
    """Half the terms are 200 and half are -199, so the sum is 512, and 102400 on the way."""
    text = "g (float[n,1024] x) => (float[n,256] y) { y = MatMul(x, w) }"  # Too wide for cuBLAS to cut it.
    model = parse(text, w=np.repeat(np.float32([200, -199]), 512)[:, None].repeat(256, 1))
    data = [{"x": np.repeat(np.float32([[1], [0.75], [1.25]]), 1024, 1)}]
    converted = convert(model, target="webgpu").model
    assert verify_model(model, converted, data=data).status == "failed"
    onnx.helper.set_model_props(converted, {"amp_convert.target": "cuda"})
    assert verify_model(model, converted, data=data).status == "passed"


@pytest.mark.parametrize("shape", [(6,), (6, 6), (4, 6, 6)], ids=str)
def test_a_norm_over_two_axes_broadcasts_its_scale(shape):
    text = """g (float[2,4,6,6] x) => (float[2,4,6,6] y) {
        h = Conv<pads=[1,1,1,1]>(x, w)  y = SimplifiedLayerNormalization<axis=2>(h, s) }"""
    model = parse(text, w=(4, 4, 3, 3), s=shape)
    assert worst_error(model, convert_model(model, target="webgpu", check=False).model) < 5e-3


@runs_on(WEBGPU)
def test_a_flat_row_stays_finite_in_a_skip_norm():
    text = """g (float[b,s,64] x) => (float[b,s,64] y) {
        h = MatMul(x, w)  a = Add(h, x)  n = LayerNormalization<epsilon=1e-12>(a, scale, shift)  y = MatMul(n, w) }"""
    result = for_webgpu(model := parse(text, w=(64, 64), scale=(64,), shift=(64,)))
    assert op_counts(result.model)["SkipLayerNormalization"] == 1
    assert real_error(model, result.model, {"x": np.zeros((1, 2, 64), np.float32)}) < 3e-3


@runs_on(WEBGPU)
def test_the_providers_fused_attention_is_still_wrong_from_32_tokens():
    """When this fails, the provider has been mended. Then give the target an `attention`, and model its kernel."""
    model = parse(FUSED_ATTENTION, w=(64, 64))
    short, long = (real_error(model, model, standard_feed(model, tokens)) for tokens in (31, 64))
    assert short < 1e-5 and long > 1e-2


@runs_on(WEBGPU)
def test_a_fused_attention_of_the_input_is_written_in_plain_ops():
    result = for_webgpu(model := parse(FUSED_ATTENTION, w=(64, 64)))
    assert real_error(model, result.model, standard_feed(model, 64)) < 3e-3


NORMS_OF_PRICES = ["LayerNormalization(x, s)", "LayerNormalization<axis=1>(x, s)", "InstanceNormalization(x, c, c)"]


def on_prices(norm):
    size = "n" if "Instance" in norm else 64
    text = f"g (float[b,4,{size}] x) => (float[b,4,64] y) {{ h = {norm}  y = MatMul(h, w) }}"
    weights = {"c": np.ones(4, np.float32)} if "Instance" in norm else {"s": np.ones(64, np.float32)}
    if "axis" in norm:
        weights["s"] = np.ones((4, 64), np.float32)
    return parse(text, w=(64, 64), **weights), {"x": 1500 + np.random.default_rng(0).random((2, 4, 64), np.float32)}


@runs_on(WEBGPU)
@pytest.mark.parametrize("norm", NORMS_OF_PRICES)
def test_a_norm_is_right_on_data_with_a_large_mean(norm):
    """When the original is right too, the provider has been mended. Then take "centred norms" from the steps."""
    model, feed = on_prices(norm)
    assert not real_error(model, model, feed) < 0.1
    assert real_error(model, for_webgpu(model, data=[feed]).model, feed) < 5e-3


def convolution(channels, window=(3, 3), settings="", outputs=8):
    sizes = ",".join("nm"[: len(window)])
    text = f"g (float[b,{channels},{sizes}] x) => (float[b,{outputs},{sizes.upper()}] y) {{ y = Conv{settings}(x, w) }}"
    return parse(text, w=(outputs, channels, *window))


@runs_on(WEBGPU)
def test_the_providers_convolution_of_six_channels_is_still_wrong():
    """When this fails, the provider has been mended. Then take "Conv channels" from the target's steps."""
    assert real_error(model := convolution(6), model, standard_feed(model, 5)) > 0.1


@runs_on(WEBGPU)
@pytest.mark.parametrize("options", [{}, {"keep_fp32_weights": True}, {"exclude": "y"}])
@pytest.mark.parametrize(
    ("form", "is_padded"),
    [
        ((6,), True),
        ((129, (3,)), True),
        ((9, (1, 1), "<strides=[2,2]>"), True),
        ((9, (1, 1)), False),
        ((3,), False),
        ((6, (3, 3), "", 6), False),
    ],
)
def test_a_convolution_is_right_for_any_number_of_channels(form, is_padded, options):
    result = for_webgpu(model := convolution(*form), check=False, **options)
    assert bool(op_counts(result.model)["Pad"]) == is_padded
    assert real_error(model, result.model, standard_feed(model, 5)) < 5e-3


@runs_on(WEBGPU)
@pytest.mark.parametrize("rows", [1, 40])
def test_q4_becomes_q4f16(rows):
    text = """g (float[b,s,1024] x) => (float[b,s,1024] y) {
        h = com.microsoft.MatMulNBits<K=1024, N=1024, bits=4, block_size=32>(x, packed, scales)  r = Relu(h)
        y = com.microsoft.MatMulNBits<K=1024, N=1024, bits=4, block_size=32>(r, packed, scales) }"""
    packed, scales = RNG.integers(0, 256, (1024, 32, 16), np.uint8), (RNG.random(1024 * 32, np.float32) + 1) / 200
    result = for_webgpu(model := parse(text, packed=packed, scales=scales))
    stored = weights_of(result.model)
    assert np.array_equal(stored["packed"], packed) and stored["scales"].dtype == np.float16
    feed = {"x": RNG.standard_normal((1, rows, 1024), np.float32)}
    assert not on_webgpu(result.model).on_cpu and real_error(model, result.model, feed) < 3 * result.check.error < 3e-2


@runs_on(WEBGPU)
@pytest.mark.parametrize("target", ["webgpu", "onnx"])
@pytest.mark.parametrize(("length", "is_held"), [(1000, False), (4000, True), ("n", True)])
def test_a_transposed_convolution_is_right_past_2048_places(target, length, is_held):
    text = f"g (float[1,8,{length}] x) => (float[1,8,m] y) {{ h = ConvTranspose<strides=[2]>(x, w)  y = Conv(h, w) }}"
    result = convert(model := parse(text, w=(8, 8, 4)), target=target)
    feed = {"x": RNG.standard_normal((1, 8, 4000 if is_held else length), np.float32)}
    assert ("h" in in_fp32(result)) == is_held and real_error(model, result.model, feed) < 3e-3


@runs_on(WEBGPU)
def test_a_wide_integer_is_dequantised_in_fp32():
    text = "g (float[n,64] x) => (float[n,64] y) { b = DequantizeLinear(q, s)  y = Gemm(x, w, b) }"
    model = parse(text, 19, 9, q=RNG.integers(-200_000, 200_000, 64, np.int32), s=np.float32(1e-5), w=(64, 64))
    assert real_error(model, for_webgpu(model).model, standard_feed(model)) < 3e-3


def quantised_layer(packed, scale, settings=""):
    text = f"""g (float[1,40,4096] x) => (float[1,40,32] y) {{
        y = com.microsoft.MatMulNBits<K=4096, N=32, bits=4, block_size=32{settings}>(x, packed, scales) }}"""
    return parse(text, packed=packed, scales=np.full(32 * 128, scale, np.float32))


def test_a_quantised_layer_with_a_name_is_checked():
    model = quantised_layer(RNG.integers(0, 256, (32, 128, 16), np.uint8), 0.01)
    model.graph.node[0].name = "layer"
    assert verify_model(model, for_webgpu(model, check=False).model).errors


@pytest.mark.parametrize("target", ["webgpu", "cuda"])
def test_the_cpus_8_bit_activations_are_no_part_of_the_error(target):
    packed = RNG.integers(0, 256, (32, 128, 16), np.uint8)
    plain, coarse = (
        convert(quantised_layer(packed, 0.01, settings), target=target, check=True, tolerance=0.1).check.error
        for settings in ("", ", accuracy_level=4")
    )
    assert coarse == plain


@runs_on(WEBGPU)
def test_a_small_input_is_not_quantised_again():
    packed, feed = RNG.integers(0, 256, (32, 128, 16), np.uint8), {"x": RNG.standard_normal((1, 40, 4096), "f") / 1000}
    result = for_webgpu(quantised_layer(packed, 0.01, ", accuracy_level=4"), check=False)
    assert not in_fp32(result) and real_error(quantised_layer(packed, 0.01), result.model, feed) < 1e-2


@runs_on(WEBGPU)
def test_the_check_sees_a_quantised_sum_that_cancels():
    first = RNG.integers(9, 16, (32, 64, 16), np.uint8)
    model = quantised_layer(np.concatenate([first * 17, (16 - first) * 17], 1), 0.01)
    feed = {"x": RNG.standard_normal((1, 40, 4096), np.float32) + 5}
    converted = for_webgpu(model, check=False).model
    assert 1e-2 < real_error(model, converted, feed) < 3 * verify_model(model, converted, data=[feed]).error
