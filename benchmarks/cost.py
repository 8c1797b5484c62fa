"""What a conversion costs, in seconds and peak memory. Each is one fresh process, with its worker. Linux only.

python benchmarks/cost.py peers [MODEL]   # beside the other converters; default: bert
python benchmarks/cost.py large [GIB]     # a model with external data; default: 8
python benchmarks/cost.py nodes           # 2,000 and 20,000 nodes, deep and wide
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

HERE = Path(__file__).parent
WIDTH, HEADS, HIDDEN = 4096, 32, 16384  # The feed-forward matrices are 256 MiB each.


def together(pid: int) -> int:
    """The resident bytes of a process and its workers."""
    try:
        return sum(each.memory_info().rss for each in (psutil.Process(pid), *psutil.Process(pid).children()))
    except psutil.NoSuchProcess:
        return 0


def measure(label: str, *command: object) -> None:
    os.sync()  # Or this process would wait for the last one's output to reach the disk.
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, together(process.pid))
            time.sleep(0.02)
        (_, status, usage), seconds = ended, time.perf_counter() - start
        log.seek(0)
        lines = log.read().splitlines()
    remark = (
        lines[-1]
        if status
        else "; ".join(" ".join(each.split()) for each in lines if each.startswith(("Fused", "Checked", "UNCH")))
    )
    mib = max(peak >> 20, usage.ru_maxrss >> 10)
    print(f"| {label} | {'failed' if status else f'{seconds:.1f}'} | {mib} | {remark[:160]} |", flush=True)


def ours(label: str, model: Path, folder: Path) -> None:
    for flags in (["--no-check"], []):
        measure(" ".join([label, *flags]), "-m", "amp_convert", model, "-o", folder / "out.onnx", *flags)
        for output in folder.glob("out.onnx*"):
            output.unlink()


def apart(function: Callable[..., None], *arguments: object) -> None:
    """Make a model in a child, since a process's peak memory starts at its parent's."""
    if not (child := os.fork()):
        function(*arguments)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit("could not write the model")


def peers(name: str | None, folder: Path) -> None:
    model = HERE.parent / "models" / "real" / f"{name or 'bert'}.onnx"
    if not model.exists():
        sys.exit(f"run this first: python models/fetch.py {model.stem}")
    ours("amp-convert", model, folder)
    for peer in ("occ", "ort", "ort-opt", "modelopt"):
        measure(peer, HERE / "peers.py", peer, model, folder / "out.onnx", "--data", model.with_suffix(".npz"))
        (folder / "out.onnx").unlink(missing_ok=True)


def write_transformer(path: Path, layers: int) -> None:
    import numpy as np
    import onnx

    lines, tensors, rng = [], [], np.random.default_rng(0)
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "g": (WIDTH,)}
    with path.with_suffix(".data").open("wb") as data:
        for n in range(layers):
            for name, shape in shapes.items():
                tensor = onnx.TensorProto(name=f"w{name}{n}", dims=shape, data_type=1, data_location=1)
                tensor.external_data.add(key="location", value=path.with_suffix(".data").name)
                tensor.external_data.add(key="offset", value=str(data.tell()))
                tensors.append(tensor)
                contents = rng.random(shape, np.float32) - 0.5
                (contents + 1 if name == "g" else contents * np.float32(2 * shape[0] ** -0.5)).tofile(data)
            for name, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
                lines.append(f"{name}a# = MatMul(x#, w{name}#)  {name}b# = Reshape({name}a#, split)")
                lines.append(f"{name}# = Transpose<perm=[{order}]>({name}b#)")
            lines.append("s# = MatMul(q#, k#)  t# = Mul(s#, scale)  p# = Softmax(t#)  a# = MatMul(p#, v#)")
            lines.append("b# = Transpose<perm=[0,2,1,3]>(a#)  c# = Reshape(b#, join)  o# = MatMul(c#, wo#)")
            lines.append("r# = Add(x#, o#)  n# = LayerNormalization(r#, wg#)  u# = MatMul(n#, wup#)  h# = Relu(u#)")
            lines.append(f"d# = MatMul(h#, wdown#)  e# = Add(n#, d#)  x{n + 1} = LayerNormalization(e#, wg#)")
            lines = [line.replace("#", str(n)) for line in lines]
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> g (float[b,s,{WIDTH}] x0) => (float[b,s,{WIDTH}] x{layers})
        <int64[4] split = {{0, 0, {HEADS}, {WIDTH // HEADS}}}, int64[3] join = {{0, 0, {WIDTH}}},
         float scale = {{0.09}}>
        {{ {" ".join(lines)} }}"""
    )
    model.graph.initializer.extend(tensors)
    path.write_bytes(model.SerializeToString())


def large(gib: str | None, folder: Path) -> None:
    layer_bytes = 4 * (4 * WIDTH * WIDTH + 2 * WIDTH * HIDDEN)
    layers = -(-int(float(gib or 8) * 2**30) // layer_bytes)
    apart(write_transformer, folder / "model.onnx", layers)
    ours(f"{layers * layer_bytes / 1e9:.1f} GB", folder / "model.onnx", folder)


def write_many_nodes(path: Path, count: int, is_deep: bool) -> None:
    import numpy as np
    import onnx

    lines, blocks, rng = [], count // 5, np.random.default_rng(0)
    for n in range(blocks):
        source = f"y{n - 1}" if is_deep and n else "x"
        lines.append(f"m{n} = MatMul({source}, w{n})  a{n} = Add(m{n}, bias)  t{n} = Tanh(a{n})")
        lines.append(f"e{n} = Exp(t{n})  y{n} = Mul(e{n}, bias)")
    last = f"y{blocks - 1}" if is_deep else ", ".join(f"y{n}" for n in range(blocks))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> g (float[4,4] x) => (float[n,4] y)
        <float[4] bias = {{0.1, 0.2, 0.3, 0.4}}> {{ {" ".join(lines)}  y = Concat<axis=0>({last}) }}"""
    )
    weights = rng.standard_normal((blocks, 4, 4), np.float32) / 4
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
    onnx.save(model, path)


def nodes(_: str | None, folder: Path) -> None:
    for kind in ("deep", "wide"):
        for count in (2_000, 20_000):
            apart(write_many_nodes, folder / "model.onnx", count, kind == "deep")
            ours(f"{count:,} nodes, {kind}", folder / "model.onnx", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = {each.__name__: each for each in (peers, large, nodes)}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("argument", nargs="?")
    args = parser.parse_args()
    print("| | Seconds | Peak MiB | |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[args.benchmark](args.argument, Path(folder))


if __name__ == "__main__":
    main()
