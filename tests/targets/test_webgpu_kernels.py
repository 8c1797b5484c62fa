"""Where the WebGPU provider computes otherwise than the graph says: inside a shader, or by a rewrite of its own."""

import numpy as np
import pytest

from helpers import convert, parse, relative_error, run_plain
from places import WEBGPU, on_webgpu, runs_on

pytestmark = runs_on(WEBGPU)
IMAGES = "g (float[b,8,p,q] x) => (float[b,8,p,q] y) { %s }"


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_true(model, x, **options):
    result = convert(model, **{"target": "webgpu", "check": True, "data": [{"x": x}]} | options)
    real = relative_error(on_webgpu(result.model).run({"x": x}).outputs["y"], run_plain(model, {"x": x})["y"])
    assert result.check.status == "passed" and real <= min(1e-2, 3 * max(result.check.error, 5e-4))
    return result


@pytest.mark.parametrize(("gain", "epsilon"), [(1e5, 1e-5), (1e-4, 1e-7), (1e-2, 1e-3)])
def test_each_instance_norm_has_its_own_epsilon(gain, epsilon):
    """With the large gain, it is the rescaling that changes the first one."""
    text = f"""h = Conv(x, v)  n = InstanceNormalization<epsilon={epsilon}>(h, c, c)
        g = Conv(n, w)  y = InstanceNormalization(g, c, c)"""
    kernel = normal(8, 8, 1, 1)
    assert_true(parse(IMAGES % text, v=kernel * gain, w=kernel / 1000, c=np.ones(8, np.float32)), normal(2, 8, 6, 6))
