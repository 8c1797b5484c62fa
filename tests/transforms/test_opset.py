"""Ops whose meaning changes with the opset in a way that onnx's version converter misses."""

import numpy as np
import pytest

from amp_convert import InputError, convert_model
from helpers import convert, parse, worst_error

X = {"x": np.random.default_rng(0).standard_normal((2, 4, 7, 7), np.float32)}


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (0.6, 1.7), (1.7, 1.7)], ids=str)
def test_a_nearest_resize_of_opset_10_picks_the_same_entries(scales, is_fed):
    scales = {"s": np.float32([1, 1, *scales])}
    text = f"""g (float[2,4,7,7] x{", float[4] s" * is_fed}) => (float[B,C,H,W] y) {{
        h = Conv<pads=[1,1,1,1]>(x, w)  y = Resize(h, s) }}"""
    model = parse(text, 10, w=(4, 4, 3, 3), **({} if is_fed else scales))
    assert worst_error(model, convert(model, opset=13).model, X | scales if is_fed else X) < 2e-3


@pytest.mark.parametrize("channels", ["4", "C"])
def test_a_group_norm_of_opset_18_keeps_its_scale_and_bias_by_group(channels):
    text = f"""g (float[2,{channels},7,7] x) => (float[2,{channels},7,7] y) {{
        n = GroupNormalization<num_groups=2>(x, s, b)  y = MatMul(n, w) }}"""
    model = parse(text, 18, w=(7, 7), s=np.float32([1, 3]), b=np.float32([1, -2]))
    assert worst_error(model, convert(model, opset=21).model, X) < 2e-3


@pytest.mark.parametrize(
    ("opset", "first"),
    [
        (8, "a = ImageScaler<scale=2.0, bias=[1.0, 1.0, 1.0, 1.0]>(x)"),
        (8, "a = MeanVarianceNormalization<across_channels=1>(x)"),
        (10, "d, mask = Dropout(x)  f = Cast<to=1>(mask)  a = Add(d, f)"),
    ],
    ids=["dropped", "taken up", "a mask"],
)
def test_an_op_that_later_opsets_lack_holds_the_opset(opset, first):
    text = f"g (float[2,4,7,7] x) => (float[B,C,H,W] y) {{ {first}  h = Conv(a, w)  y = Clip<min=0.0, max=6.0>(h) }}"
    model = parse(text, opset, w=(4, 4, 3, 3))
    result = convert_model(model).model
    assert result.opset_import[0].version == opset and worst_error(model, result, X) < 2e-3
    with pytest.raises(InputError, match="is not the same op at opset 13"):
        convert_model(model, opset=13)
