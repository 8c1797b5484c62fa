"""The parts of benchmarks/ that a wrong table could hide."""

import importlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from decoders import decoder
from helpers import DRY_RUN, ROOT, parse, run_plain


@pytest.fixture
def latency(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("latency")


def test_refilled_weights_have_the_real_spread_and_small_constants_stay(latency, tmp_path):
    variance = np.random.default_rng(5).uniform(1, 3, (64, 64)).astype(np.float32)
    text = "g (float[64, 64] x) => (float[64, 64] y) { a = Div(x, variance) y = Add(a, epsilon) }"
    onnx.save(parse(text, variance=variance, epsilon=np.float32(1e-12)), tmp_path / "real.onnx")
    latency.stripped.strip(tmp_path / "real.onnx", tmp_path / "stripped")
    latency.stripped.refill(tmp_path / "stripped", tmp_path / "refilled.onnx")
    refilled, epsilon = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "refilled.onnx").graph.initializer)
    assert (tmp_path / "stripped").stat().st_size < 500
    assert (refilled.mean(), refilled.std()) == pytest.approx((variance.mean(), variance.std()), rel=0.1)
    assert refilled.min() >= 1
    assert epsilon == np.float32(1e-12)


def test_engines_are_compared_on_each_kind_of_memory(latency):
    engines = importlib.import_module("engines")
    small, large = (engines.Build(activation_bytes=2**20, weight_bytes=size << 20) for size in (1, 2))
    broken = latency.Failure("does not build", "")
    pairs = ((small, large), (small, small), (large, small), (broken, small), (small, broken))
    found = [engines.excess({"amp-convert": ours, "modelopt": theirs}) for ours, theirs in pairs]
    assert found == [[], [], ["weights"], ["no engine"], []]


def test_every_default_model_works_offline(latency):
    assert {path.name for path in latency.stripped.GRAPHS.iterdir()} >= {f"{name}.onnx.xz" for name in latency.DEFAULT}


def test_the_mean_covers_transformers_and_owns_up_to_failed_rows(latency):
    cells = [("bert", 2.0, 1.0), ("vit", 8.0, 1.0), ("resnet50", 1.0, 1.0), ("t5", latency.Failure("broken", ""), 1.0)]
    rows = [latency.Row(name, name, {"ort-opt": rival, "amp-convert": ours}) for name, rival, ours in cells]
    (line,) = latency.against_rival(rows, "Time")
    assert line.endswith("on 2 of 3 transformer rows: geometric mean 4.00, lowest 2.00")
    assert "| t5 | broken | 1.0 |" in latency.table("", rows, ".1f")


@pytest.fixture
def estimate(latency):
    return importlib.import_module("estimate")


@pytest.mark.parametrize(
    ("op", "shapes", "expected"),
    [
        ("MatMul", [(10, 8), (8, 16), (10, 16)], {"bytes": 736, "matmul16": 1280}),
        ("MatMul", [(10, 8), (8, 15), (10, 15)], {"bytes": 700, "odd matmul": 1200}),
        ("Conv", [(1, 2, 4, 4), (3, 2, 3, 3), (1, 3, 4, 4)], {"nchw conv bytes": 268, "matmul16": 864}),
        ("Gather", [(1000, 8), (2, 8)], {"bytes": 64, "elements": 16}),
        ("MultiHeadAttention", [(1, 4, 8), (1, 6, 8), (1, 6, 8), (1, 4, 8)], {"bytes": 320, "attention": 384}),
        ("Attention", [(1, 4, 8), (8, 24), (1, 4, 8)], {"bytes": 896, "attention": 256, "matmul16": 768}),
    ],
)
def test_the_work_of_each_kind_of_node(estimate, op, shapes, expected):
    *inputs, output = (estimate.Tensor("float16", shape) for shape in shapes)
    work = estimate.node_work(estimate.Node(op, inputs, [output]), is_nhwc=False)
    assert {kind: round(amount * 1e9) for kind, amount in work.items()} == expected


FLAT, SPLIT = (1, 8, 32), (1, 2, 8, 16)  # Two heads of 16 on eight tokens: 256 elements, and 128 scores.


@pytest.mark.parametrize(
    ("shape", "kernel", "expected"),
    [
        (FLAT, "flash", {"bytes": 2048, "attention": 4096}),
        (SPLIT, "flash", {"bytes": 2048 + 2048, "attention": 4096, "elements": 512}),
        (SPLIT, "unfused", {"bytes": 2048 + 1024, "matmul16": 4096, "elements": 128}),
        (FLAT, "unfused", {"bytes": 2048 + 1024 + 4096, "matmul16": 4096, "elements": 128 + 1024}),
    ],
)
def test_the_standard_attention_pays_for_unfused_scores_and_for_transposes(estimate, shape, kernel, expected):
    tensor = estimate.Tensor("float16", shape)
    work = estimate.node_work(estimate.Node("Attention", [tensor] * 3, [tensor], kernel=kernel, heads=2), False)
    assert {kind: round(amount * 1e9) for kind, amount in work.items()} == expected


def test_packed_attention_pays_for_each_text_alone(estimate):
    tokens, offsets = estimate.Tensor("float16", (10, 32)), estimate.Tensor("int32", (2, 8))
    node = estimate.Node("PackedMultiHeadAttention", [tokens] * 3 + [offsets], [tokens], lengths=(8, 2))
    assert estimate.node_work(node, False)["attention"] * 1e9 == pytest.approx(2 * 32 * (8 * 8 + 2 * 2))


def test_the_host_overlaps_the_gpu_and_a_graph_removes_it(estimate):
    billion = [estimate.Tensor("float16", [10**9])]
    nodes = [estimate.Node(op, billion, billion, op != "Acosh") for op in ("Relu", "Reshape", "Acosh")]
    result = estimate.price(estimate.Run(300, nodes))
    parts = {"launches": 1.068, "host launches": 2.712, "host nodes": 0.002, "bytes": 0.52, "elements": 1.53}
    assert result == {"estimate_ms": 3.492, "with_graph_ms": 3.118, "launches": 300, "moved_gb": 4, "parts_ms": parts}


@pytest.mark.dry_run
def test_an_estimated_table_says_so_and_a_bad_size_costs_one_cell(latency, tmp_path, monkeypatch, capsys):
    text = "g (int64[B, 128] input_ids) => (y) { a = Gather(table, input_ids) y = MatMul(a, w) }"
    for name, dtype in (("gpt2", np.float32), ("ort-opt", np.float32), ("amp-convert", np.float16)):
        model = parse(text, table=np.zeros((8, 512), dtype), w=np.zeros((512, 512), dtype))
        onnx.save(model, tmp_path / f"{name}.onnx")
    monkeypatch.setattr(latency, "REAL", tmp_path)
    monkeypatch.setattr(latency, "convert", lambda peer, *_: tmp_path / f"{peer}.onnx")
    arguments = "gpt2 --estimate --peers ort-opt amp-convert --shapes 512x128 1x64"
    monkeypatch.setattr(sys, "argv", ["latency.py", *arguments.split()])
    latency.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Estimated ms on an H100") and lines[0].endswith("not measurements.")
    assert lines[2] == "| Model | fp32 | ort-opt | amp-convert | amp-convert + Session |"
    assert lines[4:6] == ["| gpt2, 512 x 128 | 0.31 | 0.31 | 0.14 | 0.14 |", "| gpt2, 1 x 64 |" + " does not run |" * 4]
    assert lines[7].startswith("Estimated time of ort-opt over amp-convert, on 1 of 2 transformer rows")


@pytest.mark.parametrize(("flags", "code"), [(["-S"], 3), ([], 1)])  # -S hides the installed packages.
def test_a_missing_peer_is_told_from_a_failing_one(flags, code, tmp_path):
    command = [sys.executable, *flags, ROOT / "benchmarks" / "peers.py", "amp-convert", "absent.onnx", "out.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)


ENCODER = """g (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 64] y) {
    x = Gather(table, input_ids) m = Cast<to=6>(attention_mask) LAYER }"""
SPELLED_OUT = """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) q4 = Reshape(q, split) k4 = Reshape(k, split)
    v4 = Reshape(v, split) qh = Transpose<perm=[0, 2, 1, 3]>(q4) kh = Transpose<perm=[0, 2, 3, 1]>(k4)
    vh = Transpose<perm=[0, 2, 1, 3]>(v4) s = MatMul(qh, kh) flags = Cast<to=9>(m) keep = Unsqueeze(flags, middle)
    bias = Where(keep, zero, lowest) t = Add(s, bias) p = Softmax<axis=-1>(t) c = MatMul(p, vh)
    d = Transpose<perm=[0, 2, 1, 3]>(c) y = Reshape(d, join)"""
HALVED = "h = Cast<to=10>(x) n = ReduceSum<keepdims=0>(m, last) {} y = Cast<to=1>(a)"
RAW_MASK = HALVED.format("a = com.microsoft.Attention<num_heads=2>(h, qkv, b, m)")
KEY_LENGTHS = HALVED.format("a = com.microsoft.Attention<num_heads=2>(h, qkv, b, n)")
PACKED = HALVED.format(
    """tokens, offsets, starts, longest = com.microsoft.RemovePadding(h, n)
    packed = com.microsoft.PackedAttention<num_heads=2>(tokens, qkv, b, offsets, starts)
    a = com.microsoft.RestorePadding(packed, offsets)"""
)


def encoder(layer=SPELLED_OUT, opset=17):
    weights = {"table": (20000, 64), **dict.fromkeys(("wq", "wk", "wv"), (64, 64))}
    weights |= {
        "qkv": np.zeros((64, 192), "e"),
        "b": np.zeros(192, "e"),
        "zero": np.float32(0),
        "lowest": np.float32(-3e38),
    }
    weights |= {
        "split": np.array([0, 0, 2, 32]),
        "join": np.array([0, 0, 64]),
        "middle": np.array([1, 2]),
        "last": np.array([1]),
    }
    text = ENCODER.replace("LAYER", layer)
    return parse(text, opset, **{name: each for name, each in weights.items() if re.search(rf"\b{name}\b", text)})


@pytest.fixture
def traffic(latency):
    return importlib.import_module("traffic")


def rows_of(printed):
    """The lines of the tables, by their first two cells."""
    lines = (line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("|"))
    return {tuple(cells[:2]): cells[2:] for cells in lines}


def test_the_traffic_is_skewed_and_always_the_same(traffic):
    batches = traffic.batch_lengths(1000)
    lengths = np.concatenate(batches)
    assert batches[:10] == traffic.batch_lengths(10) and {len(each) for each in batches} == set(range(1, 33))
    assert (lengths.min(), np.median(lengths), lengths.max()) == (4, pytest.approx(40, abs=1), 512)
    assert np.log(lengths).std() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("opset", [11, 17])
def test_pooling_is_the_mean_of_the_real_tokens(traffic, opset, tmp_path):
    onnx.save(model := encoder("y = Relu(x)", opset), tmp_path / "model.onnx")
    traffic.add_pooling(tmp_path / "model.onnx", tmp_path / "pooled.onnx")
    feed = importlib.import_module("services").texts((5, 2), ("input_ids", "attention_mask")).payload
    tokens, pooled = run_plain(model, feed)["y"], run_plain(onnx.load(tmp_path / "pooled.onnx"), feed)
    np.testing.assert_allclose(pooled["embedding"], [tokens[0].mean(0), tokens[1, :2].mean(0)], rtol=1e-5)


def test_a_sample_of_the_calls_stands_for_all_and_replays_are_exact(traffic):
    drive, calls = importlib.import_module("drive"), []
    for size in np.random.default_rng(0).permutation(1000):
        calls.append(drive.Call(None, {"x": np.empty(size)}, (), 1, (), False))
    chosen = drive.sample(calls, 10)
    assert len(chosen) == 10 and sum(call.size * weight for call, weight in chosen) == pytest.approx(499500, rel=0.01)
    assert [weight for _, weight in drive.sample([calls[0]] * 90 + [calls[1]] * 10, 3)] == [90, 10]


def test_each_ratio_is_against_the_best_peer_on_that_card_at_those_prices(traffic):
    def result(seconds, plans=0, host=0):
        return {"seconds": seconds, "plans": plans, "host_seconds": host}

    results = {
        "fp32": {80: result(12), 90: result(12)},
        "ort-opt": {80: result(4), 90: result(2, plans=100)},
        "occ": {80: {"error": ""}, 90: {"error": ""}},
        "amp-convert": {80: result(0.5), 90: {"error": ""}},
        "Session": {80: result(1, host=1), 90: result(1, host=1)},
    }
    assert list(traffic.ratio_lines("bert", results)) == [
        ["bert", "amp-convert", "ort-opt", "8.00", "8.00", "8.00"],
        ["bert", "Session", "ort-opt, fp32", "2.00 to 4.00", "4.00 to 12.00", "1.00 to 2.00"],
    ]


@pytest.mark.dry_run
def test_traffic_counts_plans_kernels_and_replays(traffic, tmp_path, monkeypatch, capsys):
    peers, convert = {("ort",): RAW_MASK, ("ort-opt",): KEY_LENGTHS, ("ort-opt", "--packing"): PACKED}, traffic.convert

    def converted(peer, name, model, data, folder, *flags):
        if (peer, *flags) not in peers:
            return convert(peer, name, model, data, folder, *flags)
        onnx.save(encoder(peers[peer, *flags]), folder / "peer.onnx")
        return folder / "peer.onnx"

    onnx.save(encoder(), tmp_path / "bert.onnx")
    arguments = "bert --batches 20 --only counted --cards 80 90 --rows fp32 ort ort-opt ort-packing Session-buckets"
    monkeypatch.setattr(traffic, "convert", converted)
    monkeypatch.setattr(sys, "argv", ["traffic.py", *arguments.split(), f"--models={tmp_path}"])
    traffic.main()
    rows = rows_of(printed := capsys.readouterr().out)
    assert "not measurements" in printed.splitlines()[0] and "\n- " not in printed
    shapes = {(len(each), max(each)) for each in traffic.batch_lengths(20)}
    assert rows["ort-opt", "90"][:2] == [f"{len(shapes)} (+1)", "cudnn"] and rows["ort-opt", "80"][0] == "0"
    assert (rows["fp32", "all"][:2], rows["ort", "all"][:2]) == (["0", "spelled out"], ["0", "unfused"])
    free, priced = map(float, rows["ort-opt", "90"][5:7])
    assert priced == pytest.approx(free + 0.4 * len(shapes), abs=0.01)
    assert float(rows["ort", "all"][5]) > 1.2 * free
    packed = next(cells for (row, _), cells in rows.items() if row == "ort-packing")
    assert packed[0] == "0" and float(packed[5]) > 0
    plans, _, launches, replays, *_ = rows["Session-buckets", "all"]
    assert plans == "0" and int(launches) > 0 and int(replays) >= 20


TRACE = """
import json, sys
from pathlib import Path
import onnxruntime
from services import texts
from tracing import CUDA, Tracer, give_token_counts

with Tracer(Path(sys.argv[-1].removeprefix("--events="))) as tracer:
    session = onnxruntime.InferenceSession(sys.argv[1], providers=[CUDA])
    for tracer.lengths in ((7, 2, 3), (7, 7, 6)):
        give_token_counts(tracer.lengths)
        session.run(None, texts(tracer.lengths, ("input_ids", "attention_mask")).payload)
    found = [node for nodes in tracer.nodes(tracer.calls) for node in nodes if node.op.endswith("Attention")]
print(json.dumps([[node.outputs[0].shape, node.kernel == "unfused", node.heads] for node in found]))
"""


@pytest.mark.dry_run
@pytest.mark.parametrize(
    ("layer", "expected"),
    [(PACKED, [[[12, 64], False, 1], [[20, 64], False, 1]]), (RAW_MASK, [[[3, 7, 64], True, 2]] * 2)],
    ids=["packed", "unfused"],
)
def test_a_trace_has_the_real_tokens_of_a_packed_model_and_the_heads_of_an_unfused_one(
    estimate, layer, expected, tmp_path, monkeypatch
):
    onnx.save(encoder(layer), tmp_path / "model.onnx")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"), prepend=os.pathsep)
    assert json.loads(estimate.on_stand_ins("-c", TRACE, tmp_path / "model.onnx")) == expected


@pytest.mark.dry_run
def test_a_generation_is_counted_and_on_a_card_timed(tmp_path):
    onnx.save(decoder(), tmp_path / "smollm2_past.onnx")
    arguments = f"smollm2 --tokens 6 --cards 80 --rows fp32 Session-shared-cache --models {tmp_path}"
    command = [*DRY_RUN, "--exec", sys.executable, ROOT / "benchmarks" / "traffic.py", *arguments.split()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counted, timed = map(rows_of, printed.split("these are no GPU's times"))
    assert (counted["fp32", "80"][3], counted["Session-shared-cache", "80"][3]) == ("0", "5")  # The replays.
    assert [len(cells) for (row, _), cells in timed.items() if row in ("fp32", "Session-shared-cache")] == [5, 5]
    assert "does not run" not in printed and "Measured on" not in printed
