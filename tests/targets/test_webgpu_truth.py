"""The emulation against the real WebGPU provider, on a software device.

A result is within its tolerance there, and at most three times as far off as its check said.
"""

import random
from itertools import pairwise

import numpy as np
import onnx
import pytest

from amp_convert import InputError, convert_model
from helpers import CASES, case_feed, convert, fetched, parse, relative_error, run_emulated, run_plain
from places import WEBGPU, on_webgpu, runs_on

pytestmark = runs_on(WEBGPU)
TOLERANCE = 1e-2
ONE_ROUNDING = 5e-4  # Of a few numbers, the error may be this large by chance, whatever the check saw.


def errors(actual, expected):
    """Of each float output, over the entries that are finite in the original."""
    floats = {name: each for name, each in expected.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"}
    return [relative_error(actual[name][np.isfinite(each)], each[np.isfinite(each)]) for name, each in floats.items()]


def worst(actual, expected):
    return np.max(errors(actual, expected), initial=0)


def bound(result):
    return min(TOLERANCE, 3 * max(result.check.error, ONE_ROUNDING))


def assert_true(model, result, feed):
    """Returns the result, open on the provider, and its run."""
    opened = on_webgpu(result.model)
    run = opened.run(feed)
    assert worst(run.outputs, run_plain(model, feed)) <= bound(result)
    return opened, run


ALL = {path.stem: path for path in sorted(CASES.glob("*/*.onnxtxt"))}
# These have no result to compare with. Each has a test that it does not pass the check.
CHAOTIC, INVALID = "all_outputs_chaotic", "softmax_axis_out_of_range"
# Their own samples are bad input, so they get good ones.
GOOD_FEEDS = {
    "nan_reference_given": {"x": np.random.default_rng(0).random((8, 8), np.float32) + 0.1},
    "refused_sample_turns_check_off": {"n": np.arange(6)},
}
# The check gives each the original's decisions, since near ties flip in any precision. So does its test.
DECIDING = ("end_to_end_head_top300", "qdq_with_float_remainder", "two_stage_topk_queries")


def read(name):
    return onnx.parser.parse_model(ALL[name].read_text()), GOOD_FEEDS.get(name) or case_feed(ALL[name])


def checked(model, feed):
    """Not through `convert`, whose strict checker refuses an original that writes its dynamic axes as -1."""
    return convert_model(model, target="webgpu", data=[feed])


def test_a_chaotic_case_is_off_in_fp32_too_and_does_not_pass():
    model, feed = read(CHAOTIC)
    assert checked(model, feed).check.status == "unchecked"
    assert not worst(on_webgpu(model).run(feed).outputs, run_plain(model, feed)) < TOLERANCE


def test_an_invalid_case_has_no_result():
    with pytest.raises(InputError, match="axis"):
        checked(*read(INVALID))


@pytest.mark.parametrize("name", [name for name in ALL if name not in (CHAOTIC, INVALID, *DECIDING)])
def test_case(name):
    model, feed = read(name)
    opened, _ = assert_true(model, checked(model, feed), feed)
    assert opened.on_cpu.total() <= on_webgpu(model).on_cpu.total()


def opened_up(model, *, is_pinned):
    """A copy that also returns what each decision is made from, and its outcome. If pinned, it goes on with an input."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, types = model.graph, {each.name: each for each in model.graph.value_info}
    stored = {each.name for each in graph.initializer}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "TopK") and node.input[0] not in stored:
            decided = node.output[-1]
            if is_pinned:
                graph.input.append(types[decided])
                graph.value_info.remove(types[decided])
                node.output[-1] = f"{decided}_own"
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in (node.input[0], node.output[-1]))
    return model


@pytest.mark.parametrize("name", DECIDING)
def test_case_with_the_originals_decisions(name):
    model, feed = read(name)
    result, shown = checked(model, feed), opened_up(model, is_pinned=False)
    expected, pinned = run_plain(shown, feed), opened_up(result.model, is_pinned=True)
    actual = on_webgpu(pinned).run(feed | expected).outputs
    reads = {node.output[-1]: node.input[0] for node in pinned.graph.node}
    for node in (node for node in shown.graph.node if f"{node.output[-1]}_own" in reads):
        own, source = f"{node.output[-1]}_own", expected[node.input[0]]
        actual[node.input[0]] = actual[reads[own]]
        if node.op_type == "TopK":  # Its own choice differs only where the scores nearly tie.
            chosen, best = (np.take_along_axis(source, each, -1) for each in (actual[own], expected[node.output[-1]]))
            assert relative_error(chosen, best) <= bound(result)
        else:
            assert abs(np.int32(actual[own]) - expected[node.output[-1]]).max() <= 1
    assert worst(actual, expected) <= bound(result) and "with the original's decisions" in result.check.measured_on
    assert on_webgpu(result.model).on_cpu.total() <= on_webgpu(model).on_cpu.total()


TOKEN_LAYERS = [
    "#h = MatMul($, #w)  #a = Add(#h, #b)  # = Relu(#a)",
    "#h = MatMul($, #up)  #g = Gelu(#h)  #d = MatMul(#g, #down)  #a = Add(#d, $)  # = LayerNormalization(#a, one, #b)",
    '#h = MatMul($, #up)  #g = Gelu<approximate="tanh">(#h)  #m = Mul(#g, #h)  # = MatMul(#m, #down)',
    "#h = MatMul($, #w)  #g = Sigmoid(#h)  # = Mul(#h, #g)",
    "#h = MatMul($, #w)  #t = Tanh(#h)  #e = Erf(#h)  #s = Softplus(#h)  #a = Add(#t, #e)  # = Sub(#a, #s)",
    # Terms of one sign.
    "#h = MatMul($, #up)  #r = Abs(#h)  #v = Abs(#down)  #d = MatMul(#r, #v)  # = Mul(#d, small)",
    "#h = MatMul($, #w)  #l = Mul(#h, large)  #k = MatMul(#l, #w)  #m = Mul(#k, large)  # = LayerNormalization(#m, one)",
    "#q = MatMul($, #w)  #k = Transpose<perm=[0,2,1]>($)  #s = MatMul(#q, #k)  #t = Mul(#s, small)  #p = Softmax(#t)"
    "  #o = MatMul(#p, $)  # = Add(#o, #q)",
    "#h = MatMul($, #w)  #a = Add(#h, $)  #s = Mul(#a, #a)  #m = ReduceMean(#s, last)  #e = Add(#m, epsilon)"
    "  #r = Sqrt(#e)  #n = Div(#a, #r)  # = Mul(#n, one)",
    '#h = Einsum<equation="bsi,io->bso">($, #w)  # = Softmax(#h)',
]
IMAGE_LAYERS = [
    "#h = Conv<pads=[1,1,1,1]>($, #kernel, #b)  # = Relu(#h)",
    "#h = Conv<pads=[1,1,1,1], group=64>($, #each, #b)  # = HardSwish(#h)",
    "#h = ConvTranspose<pads=[1,1,1,1]>($, #kernel, #b)  # = LeakyRelu(#h)",
    "#h = Conv<pads=[1,1,1,1]>($, #kernel)  # = InstanceNormalization(#h, one, #b)",
    "#h = Conv<pads=[1,1,1,1]>($, #kernel)  #r = Relu(#h)  # = BatchNormalization(#r, one, #b, #b, one)",
    "#h = Conv<pads=[1,1,1,1]>($, #kernel)  #r = Abs(#h)  # = AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(#r)",
    # The pool's sum is beyond fp16, and its result is not.
    "#h = Conv<pads=[1,1,1,1]>($, #kernel)  #r = Abs(#h)  #l = Mul(#r, huge)  #p = GlobalAveragePool(#l)"
    "  #g = Div(#p, huge)  # = Mul(#h, #g)",
]


def draw(seed):
    rng, names = random.Random(seed), ["x", "l1_", "l2_", "l3_"]
    is_image, inner = seed % 3 == 0, rng.choice([62, 256, 1024, 6000])
    kinds, shape = (IMAGE_LAYERS, "b,64,8,8") if is_image else (TOKEN_LAYERS, f"b,{rng.choice(['s', 40])},64")
    text = "  ".join(rng.choice(kinds).replace("#", name).replace("$", last) for last, name in pairwise(names))
    numbers = np.random.default_rng(seed)
    sizes = {"w": (64, 64), "b": (64,), "up": (64, inner), "down": (inner, 64)}
    weights = {name + part: size for name in names[1:] for part, size in sizes.items()}
    for name in names[1:]:
        weights[name + "kernel"] = numbers.standard_normal((64, 64, 3, 3), np.float32) / 24
        weights[name + "each"] = numbers.standard_normal((64, 1, 3, 3), np.float32) / 3
    weights |= dict(small=np.float32(1 / 32), large=np.float32(300), huge=np.float32(2000), epsilon=np.float32(1e-6))
    weights |= dict(one=np.ones(64, np.float32), last=np.array([-1]))
    read = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    weights = {name: each for name, each in weights.items() if name in read}
    return parse(f"g (float[{shape}] x) => (float[{shape}] l3_) {{ {text} }}", 20, 9, **weights)


@pytest.mark.parametrize("seed", range(24))
def test_random_graph(seed):
    """On an input that the check has not seen, and with more tokens."""
    result = convert(model := draw(seed), target="webgpu", check=True)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    shape = [dim.dim_value or {"b": 3, "s": 70}[dim.dim_param] for dim in dims]
    assert result.check.status == "passed" and result.summary()["heavy_ops"]["low"]
    opened, _ = assert_true(model, result, {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)})
    assert opened.on_cpu.total() <= on_webgpu(model).on_cpu.total()


def marked(model, target="webgpu"):
    onnx.helper.set_model_props(model, {"amp_convert.target": target})
    return model


@pytest.mark.parametrize("terms", ["normal", "positive", "alike", "tiny", "cancelling"])
@pytest.mark.parametrize("depth", [64, 1024, 8192])
@pytest.mark.parametrize("call", ["MatMul(x, w)", "Gemm<transB=1>(x, turned)"])
def test_a_sum_is_emulated_within_a_factor_of_three(call, depth, terms):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((24, depth)), rng.standard_normal((depth, 16))
    signs = np.repeat([1, -1], depth // 2)[:, None]
    x, w = {
        "normal": (x, w),
        "positive": (abs(x), abs(w)),
        "alike": (x[:, :1] + 0 * x, w[:1] + 0 * w),
        "tiny": (x / 1000, w / 1000),
        "cancelling": (abs(x), abs(w) * signs),
    }[terms]
    x, w = np.float16(x), np.float16(w)
    text = f"g (float16[24,{depth}] x) => (float16[24,16] y) {{ y = {call} }}"
    model, exact = marked(parse(text, w=w, turned=w.T.copy())), np.float64(x) @ np.float64(w)
    real = relative_error(on_webgpu(model).run({"x": x}).outputs["y"], exact)
    emulated = relative_error(run_emulated(model, {"x": np.float32(x)})["y"], exact)
    assert real / 3 <= emulated <= real * 3 or emulated > real > TOLERANCE or min(real, emulated) > 10 * TOLERANCE


def lengthened(feed, tokens):
    """The texts of a feed, joined into one and repeated."""
    is_real = feed["attention_mask"] == 1
    return {name: np.resize(each[is_real], (1, tokens)) for name, each in feed.items()}


@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "modernbert", "deberta"])
def test_real_model(name):
    path, feed = fetched(name), dict(np.load(fetched(name, ".npz")))
    result = convert(model := onnx.load(path), target="webgpu", check=True)
    original, (opened, run) = on_webgpu(path), assert_true(model, result, feed)
    assert worst(opened.run(long := lengthened(feed, 128)).outputs, run_plain(model, long)) < TOLERANCE
    assert opened.on_cpu.total() <= original.on_cpu.total()
    assert run.dispatches <= original.run(feed).dispatches + len(model.graph.output)
    before, after = (sum(tensor.ByteSize() for tensor in each.graph.initializer) for each in (model, result.model))
    assert after < 0.55 * before


@pytest.mark.real
@pytest.mark.slow
def test_t5_on_a_sentence_with_a_token_that_magnifies_errors():
    """With 16-bit sums in the first layers, the comma would be off by several times the tolerance."""
    tokenizers, folder = pytest.importorskip("tokenizers"), fetched("flan_t5_small", "")
    tokenizer, path = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), folder / "encoder_model.onnx"
    result = convert_model(path, target="webgpu")
    text = "The harbour was quiet that morning, and the fishing boats lay in rows along the stone wall, waiting for the tide."
    ids = np.array([tokenizer.encode(text).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    run, expected = on_webgpu(result.model).run(feed), run_plain(path, feed)
    tokens = zip(*(each["last_hidden_state"][0] for each in (run.outputs, expected)), strict=True)
    assert max(relative_error(*pair) for pair in tokens) <= bound(result)
    assert result.summary()["arithmetic_share"] >= 0.5 and run.dispatches <= on_webgpu(path).run(feed).dispatches
