"""com.microsoft.SwiGLU has no CPU kernel, so its two decompositions are held to its formula."""

import numpy as np
import pytest

from helpers import convert, op_counts, parse, relative_error, run_emulated


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("alpha", "beta", "limit"), [(1.0, 0.0, 0.0), (1.702, 1.0, 0.5)])
def test_the_emulation_and_the_plain_ops_follow_the_formula(alpha, beta, limit, is_packed, opset):
    gated = f"com.microsoft.SwiGLU<activation_alpha={alpha}, activation_beta={beta}, limit={limit}>"
    body = f"h = Concat<axis=1>(gate, up)  y = {gated}(h)" if is_packed else f"y = {gated}(gate, up)"
    model = parse(f"g (float[N,8] gate, float[N,8] up) => (float[N,8] y) {{ {body} }}", opset)
    gate, up = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)
    feed = {"gate": gate, "up": up}
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    expected = gate / (1 + np.exp(-alpha * gate)) * (up + beta)
    plain = convert(model, target="tensorrt").model
    assert not op_counts(plain)["SwiGLU"]
    assert relative_error(run_emulated(model, feed)["y"], expected) < 1e-6
    assert relative_error(run_emulated(plain, feed)["y"], expected) < 3e-3
