"""The cases, converted for ROCm and run on that provider with stand-in libraries."""

import numpy as np
import onnx
import pytest
from targets.rocm_support import compared

from amp_convert import convert_model
from helpers import CASES, case_feed, convert, parse, standard_feed, worst_error

pytestmark = [pytest.mark.dry_run, pytest.mark.xdist_group("rocm cases")]

# These are refused, or take strings, which the dry run does not.
LEFT_OUT = {"all_outputs_chaotic", "softmax_axis_out_of_range", "string_input_large_lookup"}
PATHS = {path.stem: path for path in sorted(CASES.glob("*/*.onnxtxt")) if path.stem not in LEFT_OUT}
# The provider fails to copy an optional output, in the original too.
FAILING = {"optional_typed_value"}
# Each of these is right only with an fp32 part beside its 16-bit one, and has no fusion to pay for the Casts between.
EXTRA_NODES = {
    "appended_streams_taken_for_caches": 1,
    "attention_raw_scores_overflow": 4,
    "big_sum_then_divide": 4,
    "cross_attention_odd_key_count": 3,
    "end_to_end_head_top300": 1,
    "integers_taken_for_a_mask": 2,
    "loop_carried_and_nested_if": 8,
    "positions_in_q_and_k": 1,
    "product_over_dynamic_axis": 1,
    "qdq_with_float_remainder": 2,
    "rotary_angles_large_positions": 2,
    "scores_beside_boxes": 1,
    "stale_size_after_contrib_op": 5,
    "stored_alibi_table": 2,
    "streaming_gate_near_one": 1,
    "two_stage_topk_queries": 7,
    # The 16-bit kernel is not safe, and the form that is takes more nodes.
    "einsum_three_operands_overflow": 1,
    "elu_quiet_audio": 4,
    "instance_norm_batch_blank_image": 2,
    "instance_norm_batch_wide_spread": 2,
    "lstm_slow_cell": 2,
    "scatter_add_high_degree_node": 1,
    "scatter_add_hub_node": 1,
    "scatter_add_on_cpu_provider": 1,
}
# Its instance norm becomes a LayerNorm, which is fewer launches, but whose scale takes a Shape and an Expand.
EXTRA_NODES["nhwc_group_norm_copies"] = 2


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("rocm"), []
    for name, path in PATHS.items():
        convert_model(path, target="rocm").save(output := folder / f"{name}.onnx")
        np.savez(feed := folder / f"{name}.npz", **case_feed(path))
        models.append((path, output, feed))
    return dict(zip(PATHS, compared(*models), strict=True))


@pytest.mark.parametrize("name", PATHS)
def test_a_case_runs_no_more_nodes_than_its_original(name, pairs):
    pair = pairs[name]
    assert pair.converted["loads"], pair.converted["error"]
    if name in FAILING:
        assert pair.converted["error"] == pair.original["error"]
    else:
        assert pair.converted["runs"], pair.converted["error"]
        assert not pair.moved_to_the_cpu
        assert pair.extra_nodes <= EXTRA_NODES.get(name, 0)


def test_arithmetic_on_weights_is_folded_at_load_and_stored_in_16_bits(tmp_path):
    # As in DeBERTa, one table is normalised and projected for each layer. The results would outgrow it in the file.
    layers = "".join(
        f"k{n} = MatMul(rows, w{n})  t{n} = Transpose(k{n})  s{n} = MatMul(x{n}, t{n})  x{n + 1} = MatMul(s{n}, k{n}) "
        for n in range(2)
    )
    text = f"g(float[B,32] x0) => (float[B,32] x2) {{ rows = LayerNormalization(table, gain)  {layers} }}"
    model = parse(text, table=(256, 32), gain=np.full(32, 0.2, "f"), w0=(32, 32), w1=(32, 32))
    paths = [tmp_path / name for name in ("original.onnx", "converted.onnx", "feed.npz")]
    onnx.save(model, paths[0])
    onnx.save(result := convert(model, target="rocm").model, paths[1])
    np.savez(paths[2], **standard_feed(model))
    assert compared(paths)[0].converted["on_gpu"] == {"MatMul": 4, "Cast": 2}
    assert result.ByteSize() < 0.6 * model.ByteSize() and worst_error(model, result) < 5e-3
