import numpy as np
import onnx
import pytest

from helpers import parse


@pytest.fixture
def dense():
    """Makes a two-layer model whose weights are large enough to be left on disk."""

    def make(scale=1.0):
        weight = np.arange(1024, dtype=np.float32).reshape(32, 32) / 1024 * np.float32(scale)
        text = "g (float[n,32] x) => (float[n,32] y) { a = MatMul(x, w)  b = Add(a, bias)  y = MatMul(b, v) }"
        return parse(text, w=weight, v=-weight.T, bias=np.ones(32, np.float32))

    return make


@pytest.fixture
def store(dense, tmp_path):
    """Writes that model, with its weights in the data file `location` if there is one."""

    def write(name="in.onnx", location=None, scale=1.0, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(dense(scale), path, save_as_external_data=bool(location), location=location, **options)
        return path

    return write


@pytest.fixture
def weights():
    """The initializers of a file or a proto, as onnx itself reads them."""

    def read(model):
        proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        return {each.name: onnx.numpy_helper.to_array(each).tolist() for each in proto.graph.initializer}

    return read
