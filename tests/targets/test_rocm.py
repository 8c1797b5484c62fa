"""The cases, converted for ROCm and run on that provider with stand-in libraries."""

import numpy as np
import onnx
import pytest
from targets.conflicts import AROUND_FP32, CENTRED, CONFLICTS, COPIES_A_SIZE, fewest_inner_casts
from targets.rocm_support import compared

from amp_convert import convert_model
from helpers import CASES, case_feed, convert, parse, standard_feed, worst_error

pytestmark = [pytest.mark.dry_run, pytest.mark.xdist_group("rocm cases")]

# These are refused, or take strings, which the dry run does not.
LEFT_OUT = {"all_outputs_chaotic", "softmax_axis_out_of_range", "string_input_large_lookup"}
PATHS = {path.stem: path for path in sorted(CASES.glob("*/*.onnxtxt")) if path.stem not in LEFT_OUT}
# The provider fails to copy an optional output, in the original too.
FAILING = {"optional_typed_value"}
# Its scores are right only in fp32, and this provider has no fused attention that holds them so. To launch no more, all
# but one of its five products would have to be fp32.
UNFUSED = {"attention_raw_scores_overflow": 4}
# The guard of their empty rows takes two nodes.
GUARDED = dict.fromkeys(("cross_attention_no_kept_key", "cross_attention_odd_key_count", "mask_fully_masked_row"), 2)
MISSES = AROUND_FP32 | CENTRED | CONFLICTS | UNFUSED | GUARDED
# One node of several launches becomes two: the Einsum's own two products, and a LayerNorm with its scale's Expand.
SPLIT_NODES = {"einsum_three_operands_overflow": 1, "nhwc_group_norm_copies": 1}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("rocm"), []
    for name, path in PATHS.items():
        convert_model(path, target="rocm").save(output := folder / f"{name}.onnx")
        np.savez(feed := folder / f"{name}.npz", **case_feed(path))
        models.append((path, output, feed))
    return dict(zip(PATHS, compared(*models), strict=True))


@pytest.mark.parametrize("name", PATHS)
def test_a_case_launches_no_more_than_its_original(name, pairs):
    pair = pairs[name]
    assert pair.converted["loads"], pair.converted["error"]
    if name in FAILING:
        assert pair.converted["error"] == pair.original["error"]
    else:
        assert pair.converted["runs"], pair.converted["error"]
        assert not pair.moved_to_the_cpu
        assert max(pair.extra_nodes, 0) == (MISSES | SPLIT_NODES).get(name, 0)
        assert pair.extra_launches <= (MISSES | COPIES_A_SIZE).get(name, 0)
        assert name not in CONFLICTS or pair.extra_nodes == fewest_inner_casts(name, "rocm")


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
