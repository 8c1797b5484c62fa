"""The models of models/fetch.py, converted with the plain command's defaults."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from conversions import converted

from amp_convert import convert_model, verify_model
from helpers import (
    REAL,
    dry_run,
    fetched,
    gpu_session,
    migraphx_placement,
    on_every_card,
    op_counts,
    plain,
    relative_error,
    run_emulated,
    run_plain,
)


class Most(NamedTuple):
    """As measured for docs/benchmarks.md."""

    launches: int
    unfused_launches: int | None
    casts: int
    error: float


MOST = {
    "resnet50": Most(173, 177, 2, 1.6e-3),
    "bert": Most(132, 324, 3, 1.6e-3),
    "vit": Most(120, 286, 3, 1.2e-3),
    "dinov2": Most(130, None, 3, 3.8e-3),
    "gpt2": Most(131, 299, 3, 9e-4),
    "minilm": Most(81, 155, 3, 1.4e-3),
    "t5": Most(188, None, 8, 1.2e-3),
    "smollm2": Most(500, None, 7, 4e-3),
}
# "The weather is nice today." and "No, I don't think so.", as Piper numbers their phonemes.
UNSEEN_PHONEMES = (
    (41, 59, 3, 35, 120, 61, 41, 60, 3, 74, 38, 3, 26, 120, 14, 74, 31, 3, 32, 59, 17, 120, 18, 74, 10),
    (26, 120, 27, 100, 8, 3, 14, 74, 3, 17, 120, 27, 100, 26, 32, 3, 126, 120, 74, 44, 23, 3, 31, 120, 27, 100, 10),
)
LENGTHS = (*range(1, 18), 77, 128)

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("real models")]


def sample(name):
    return dict(np.load(REAL / f"{name}.npz"))


def error_on_the_sample(name, output):
    """Of the first output, against plain ONNX Runtime. Padding is left out."""
    feed = sample(name)
    (name, expected), *_ = run_plain(fetched(name), feed).items()
    rows = feed["attention_mask"][:, -expected.shape[1] :] == 1 if "attention_mask" in feed else slice(None)
    return relative_error(run_emulated(output, feed)[name][rows], expected[rows])


@pytest.fixture(scope="module", params=MOST)
def real(request):
    """The original's path, the result of a conversion with no data, and the converted file."""
    result = converted(path := fetched(request.param))
    return path, result, result.output


def test_every_heavy_op_is_fp16_in_half_the_bytes_and_close_on_real_inputs(real):
    path, result, output = real
    summary = result.summary
    assert summary["heavy_ops"]["low"] == summary["heavy_ops"]["total"] > 40
    assert output.stat().st_size <= 0.52 * path.stat().st_size
    assert summary["casts"] <= MOST[path.stem].casts
    assert "Softmax" not in op_counts(onnx.load(output))
    onnx.checker.check_model(output, full_check=True)
    assert error_on_the_sample(path.stem, output) < MOST[path.stem].error


def test_overflow_is_proved_where_tables_and_norms_bound_the_model(real):
    path, result, _ = real
    overflow = result.summary["overflow"]
    assert overflow["proved"] == (path.stem in ("bert", "gpt2", "minilm", "smollm2", "t5"))
    assert (overflow["first"] == "pixel_values") == (path.stem in ("dinov2", "resnet50", "vit"))


def test_t5_is_right_with_nothing_run(tmp_path):
    result = convert_model(fetched("t5"), check=False)
    result.save(output := tmp_path / "model.onnx")
    assert result.summary()["overflow"]["proved"] and result.plan.low_heavy_ops == len(result.plan.heavy)
    assert error_on_the_sample("t5", output) < 2e-3
    output.unlink()


def test_no_text_that_is_bred_for_it_takes_minilm_past_a_bound():
    """Each round keeps the texts that come nearest to some tensor's bound, and changes a few of their tokens."""
    rows = convert_model(fetched("minilm"), check=False).explain()
    model, rng = onnx.load(fetched("minilm")), np.random.default_rng(0)
    made = {node.output[0] for node in model.graph.node if node.op_type in ("Add", "Div", "MatMul", "Mul")}
    bounds = {row["output"]: row["bound"] for row in rows if row["bound"] and row["output"] in made}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in bounds.keys() - {"last_hidden_state"})
    run, ids = plain(model), rng.integers(0, 30522, (32, 4))
    for _ in range(25):
        seen = run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2})
        shares = np.array([np.abs(seen[name]).reshape(32, -1).max(1) / bound for name, bound in bounds.items()])
        assert shares.max() <= 1
        ids = ids[np.argsort(-(shares / shares.mean(1, keepdims=True)).max(0))[:8].repeat(4)]
        ids = np.where(rng.random(ids.shape) < 0.25, rng.integers(0, 30522, ids.shape), ids)
    assert len(bounds) > 100 and shares.max() > 0.5


def assert_runs_on_cuda(output, feed, most):
    (found,) = dry_run(output, "--inputs", feed)
    assert (found["loads"], found["cpu_float"], found["run"]["status"]) == (True, {}, "ok")
    assert found["run"]["launches"] <= most


@pytest.mark.dry_run
def test_launches_and_cuda_graph(real):
    path, _, output = real
    assert_runs_on_cuda(output, path.with_suffix(".npz"), MOST[path.stem].launches)
    assert dry_run(output, "--option", "enable_cuda_graph=1")[0]["loads"]


@pytest.mark.dry_run
def test_it_runs_fused_with_no_plan_on_every_card_at_every_length(real, tmp_path):
    path, _, output = real
    feed = sample(path.stem)
    feeds = {length: {name: np.ones((1, length), np.int64) for name in feed} for length in LENGTHS}
    feeds = feeds if "input_ids" in feed else {"sample": feed}
    runs = [run for each in on_every_card([output], feeds, tmp_path) for run in each["runs"]]
    assert all(bool(run["attention"]) == (path.stem != "resnet50") for run in runs)
    assert not any(run["attention_plans"] or "unfused" in run["attention"] for run in runs)


@pytest.mark.dry_run
@pytest.mark.parametrize("name", MOST)
def test_migraphx_takes_the_whole_model(name, tmp_path):
    result = convert_model(fetched(name), target="migraphx", check=False)
    result.save(output := tmp_path / "model.onnx")
    (found,) = migraphx_placement(output)
    assert (found["partitions"], found["on_cpu"]) == (1, {}) and "does not take" not in str(result)
    output.unlink()


@pytest.mark.dry_run
@pytest.mark.parametrize("name", [name for name, most in MOST.items() if most.unfused_launches])
def test_launches_unfused(name, tmp_path):
    convert_model(fetched(name), fuse=False, check=False).save(output := tmp_path / "model.onnx")
    assert_runs_on_cuda(output, REAL / f"{name}.npz", MOST[name].unfused_launches)
    output.unlink()


@pytest.mark.dry_run
@pytest.mark.parametrize("name", ["deberta", "modernbert", "wav2vec2"])
def test_each_attention_of_a_dynamo_export_is_fused_and_right_at_any_length(name, tmp_path):
    output = converted(path := fetched(name)).output
    lengths = (401, 8000, 16001) if name == "wav2vec2" else (1, 7, 64, 193, 515)
    feeds = {size: {key: np.tile(each[:2], 5)[:, :size] for key, each in sample(name).items()} for size in lengths}
    for card in on_every_card([output], feeds, tmp_path):
        kernel = "flash" if name == "wav2vec2" and card["sm"] >= 80 else "memory-efficient"  # Flash takes no mask.
        for run in card["runs"]:
            assert run["attention"] == {kernel: 3} and not run["attention_plans"]
    for feed in feeds.values():
        ((key, expected),) = run_plain(path, feed).items()
        rows = feed["attention_mask"] == 1 if "attention_mask" in feed else slice(None)
        assert relative_error(run_emulated(output, feed)[key][rows], expected[rows]) < 5e-3


def test_piper_meets_the_tolerance_with_most_of_its_arithmetic_in_fp16():
    """With a tolerance of its own, it takes no margin for other sentences."""
    result = convert_model(fetched("piper"), data=REAL / "piper.npz", tolerance=9e-3)
    assert result.check.error < 9e-3 and not result.check.chaotic and result.summary()["arithmetic_share"] > 0.85


def test_piper_with_one_sentence_is_right_on_others():
    result = convert_model(path := fetched("piper"), data=REAL / "piper.npz")
    assert result.check.status == "passed" and result.summary()["arithmetic_share"] > 0.85
    for ids in UNSEEN_PHONEMES:
        ids = np.array([[each for symbol in (1, *ids) for each in (symbol, 0)] + [2]])
        feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
        assert relative_error(run_emulated(result.model, feed)["output"], run_plain(path, feed)["output"]) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "smollm2"])
def test_verify_fails_a_blanket_conversion_and_names_the_overflow(name, tmp_path):
    float16 = pytest.importorskip("onnxruntime.transformers.float16")
    onnx.save(
        float16.convert_float_to_float16(onnx.load(fetched(name)), keep_io_types=True),
        output := tmp_path / "model.onnx",
    )
    verdict = verify_model(fetched(name), output)
    output.unlink()
    assert verdict.status == "failed" and verdict.first_bad_tensor and "overflows" in verdict.why


@pytest.mark.gpu
def test_on_a_gpu_the_outputs_agree_with_fp32_and_the_emulator(real):
    path, _, output = real
    feed, session = dict(np.load(path.with_suffix(".npz"))), gpu_session(output)
    assert verify_model(path, output, data=feed, provider=session.provider).error < 1e-2
    rows = feed["attention_mask"] == 1 if "attention_mask" in feed else slice(None)
    actual = session.run(feed)
    for name, expected in run_emulated(output, feed).items():
        assert relative_error(actual[name][rows], expected[rows]) < 1e-2
