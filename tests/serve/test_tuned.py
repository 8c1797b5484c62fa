"""Which tuned settings are safe for a model."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from amp_convert import InputError
from amp_convert.files.load import load
from amp_convert.graph.metadata import ATTENTION_KERNELS
from amp_convert.runtime.settings import Settings
from amp_convert.serve.provider_options import hazard, require_safe
from graphs import ints
from helpers import parse

BIASED = "com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x, , , x)"
GROUPED = "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(x, x, x)"


@pytest.mark.parametrize(
    ("setting", "call", "version", "sm", "is_safe"),
    [
        ("fuse_conv_bias=1", "Conv(x, w, b)", "1.32.0", 80, True),
        ("fuse_conv_bias=1", "Conv(x, w, b)", "1.27.1", 80, False),
        ("fuse_conv_bias=0", "Conv(x, w, b)", "1.27.1", 80, True),
        ("fuse_conv_bias=1", "ConvTranspose(x, w)", "1.32.0", 80, True),
        ("fuse_conv_bias=1", "ConvTranspose(x, w, b)", "1.32.0", 80, False),
        ("ep.cuda.enable_gemm_auto_tune=1", "MatMul(x, w)", "1.32.0", 80, True),
        ("ep.cuda.enable_gemm_auto_tune=1", "MatMul(x, w)", "1.27.1", 80, False),
        ("prefer_nhwc=1", "Conv(x, w)", "1.32.0", 80, True),
        ("prefer_nhwc=1", "Conv(x, x)", "1.32.0", 80, False),
        ("sdpa_kernel=18", BIASED, "1.32.0", 80, True),
        ("sdpa_kernel=18", BIASED, "1.32.0", 90, False),
        ("sdpa_kernel=19", BIASED, "1.32.0", 120, False),
        ("sdpa_kernel=26", BIASED, "1.32.0", 90, True),
        ("sdpa_kernel=18", GROUPED, "1.32.0", 90, True),
        ("sdpa_kernel=18", GROUPED, "1.22.0", 90, False),
    ],
)
def test_hazards(setting, call, version, sm, is_safe, monkeypatch):
    model = load(parse(f"g (float[1, 1, 1] x) => (float[1, 1, 1] y) {{ y = {call} }}", w=(1, 1, 1), b=(1,)))
    monkeypatch.setattr(onnxruntime, "__version__", version)
    assert (not hazard(setting, model, SimpleNamespace(capability=sm))) == is_safe


@pytest.mark.parametrize(
    ("tensor", "is_safe"),
    [
        ("float16[1,2,3,4]", True),
        ("float[1,2,3]", True),
        *((f"float16[{dims}]", False) for dims in ("1,2", "1,2,3", "1,2,3,4,5")),
    ],
)
def test_an_fp16_batch_norm_takes_the_nhwc_layout_only_on_images(tensor, is_safe):
    model = load(parse(f"g ({tensor} x) => ({tensor} y) {{ y = BatchNormalization(x, b, b, b, b) }}", b=(2,)))
    assert (not hazard("prefer_nhwc=1", model, SimpleNamespace(capability=80))) == is_safe


@pytest.mark.parametrize(
    ("call", "opset", "is_safe"),
    [
        ("Pad(r, pads)", 18, True),
        ("Pad(r, pads, , order)", 18, False),
        ("ReduceSum(r, channels)", 18, True),
        ("ReduceSum(r, pixels)", 18, False),
        ("ReduceMean<axes=[-2]>(r)", 17, False),
        ("BatchNormalization<spatial=0>(r, b, b, b, b)", 8, False),
    ],
)
def test_what_the_nhwc_layout_spoils_behind_a_convolution(call, opset, is_safe):
    text = f"g (float16[1,2,4,4] x) => (float16[?,?,?,?] y) <float16[1,2,4,4] r> {{ c = Conv(x, w)  r = Relu(c)  y = {call} }}"
    lists = {"pads": ints(*[1] * 8), "order": ints(2, 3, 0, 1), "channels": ints(1), "pixels": ints(2, 3)}
    model = load(parse(text, opset, w=np.ones((2, 2, 1, 1), np.float16), b=np.ones((2, 4, 4), np.float16), **lists))
    assert (not hazard("prefer_nhwc=1", model, SimpleNamespace(capability=80))) == is_safe


def test_each_choice_of_attention_keeps_the_memory_efficient_and_the_unfused_kernel():
    assert {int(each) & 18 for each in ATTENTION_KERNELS.values()} == {18}


def test_channels_last_weights_must_be_prepacked():
    model = load(
        parse("g (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = com.microsoft.NhwcConv(x, w) }", w=(1, 1, 1, 1))
    )
    options, cuda = onnxruntime.SessionOptions(), SimpleNamespace(provider=SimpleNamespace(has_graphs=True))
    require_safe({}, Settings(options), model, cuda)
    options.add_session_config_entry("session.disable_prepacking", "1")
    with pytest.raises(InputError, match="NhwcConv misreads"):
        require_safe({}, Settings(options), model, cuda)
