"""Graphs without their weights, so that the benchmark runs where no model can be downloaded.

    python benchmarks/stripped.py models/real/bert.onnx ...

Each becomes `benchmarks/graphs/NAME.onnx.xz`, with four numbers in place of each weight.
"""

import argparse
import json
import lzma
from pathlib import Path

import numpy as np
import onnx

GRAPHS = Path(__file__).parent / "graphs"
LARGEST_KEPT = 16  # Smaller tensors are scales and epsilons, which fusions read.


def strip(source: Path, target: Path) -> None:
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > LARGEST_KEPT:
            spread = json.dumps(
                [float(f"{each:.4g}") for each in (array.mean(), array.std(), array.min(), array.max())]
            )
            stub = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=array.shape, doc_string=spread)
            tensor.CopyFrom(stub)
        else:
            tensor.ClearField("doc_string")
    for node in model.graph.node:  # Exporters leave stack traces here.
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    target.write_bytes(lzma.compress(model.SerializeToString()))


def refill(source: Path, target: Path) -> None:
    """Seeded normal weights with each real tensor's mean and deviation, kept within its range."""
    model = onnx.load_from_string(lzma.decompress(source.read_bytes()))
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            mean, deviation, lowest, highest = json.loads(tensor.doc_string)
            array = mean + deviation * rng.standard_normal(tuple(tensor.dims), np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.clip(lowest, highest), tensor.name))
    onnx.save(model, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    for model in parser.parse_args().models:
        GRAPHS.mkdir(exist_ok=True)
        strip(model, target := GRAPHS / f"{model.name}.xz")
        print(target)


if __name__ == "__main__":
    main()
