"""Session.decode: its results, on the CPU and on a GPU."""

import numpy as np
import onnx
import pytest

from amp_convert import AmpConvertError, InputError, Session, convert_model
from decoders import WORDS, decoder, logits_of, write_export
from helpers import ROOT, gpu_session, op_counts, relative_error, run_plain

TEXTS = np.random.default_rng(0).integers(0, WORDS, (2, 12))


def decoding(cache, length=12, provider="cpu", **options):
    return Session(convert_model(decoder(), cache=cache, check=False, **options), provider).decode(length)


def assert_steps_give_the_whole_text(steps, tolerance=5e-3):
    for text in TEXTS:
        found = [steps.step({"input_ids": [each]}) for each in np.split(text, [1, 2, 6, 7, 8])]
        assert {name for each in found for name in each} == {"logits"} and steps.length == 12
        assert (
            relative_error(np.concatenate([each["logits"][0] for each in found]), logits_of(decoder(), text))
            < tolerance
        )
        steps.reset()


@pytest.mark.parametrize("cache", ["keep", "low", "shared"])
def test_steps_give_what_the_whole_text_does(cache):
    assert_steps_give_the_whole_text(decoding(cache))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_swiglu_runs_on_the_cpu_with_no_emulation():
    result = convert_model(model := decoder(gated=True), cache="shared", check=False)
    steps = Session(result, "cpu").decode(12)
    found = [steps.step({"input_ids": [each]})["logits"][0] for each in np.split(TEXTS[0], [5, 6])]
    assert op_counts(result.model)["SwiGLU"] == 2
    assert relative_error(np.concatenate(found), logits_of(model, TEXTS[0])) < 5e-3


@pytest.mark.parametrize("cache", ["low", "shared"])
def test_bf16_is_emulated(cache):
    with pytest.warns(RuntimeWarning, match="emulated"):
        steps = decoding(cache, dtype="bf16")
    assert_steps_give_the_whole_text(steps, 5e-2)


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("cache", "mask"), [("low", [0, 0, 1, 1, 1]), ("shared", [1, 1, 1, 0, 0])])
def test_each_row_of_a_padded_batch_is_as_if_alone(cache, mask, provider):
    model = decoder(window=4 * (provider == "cpu"))  # A window would keep cuDNN away.
    steps, real = (
        Session(convert_model(model, cache=cache, check=False), provider).decode(12),
        np.array([[1] * 5, mask]),
    )
    steps.step({"input_ids": TEXTS[:, :5], "attention_mask": real})
    found = np.concatenate([steps.step({"input_ids": TEXTS[:, [at]]})["logits"] for at in range(5, 12)], 1)
    for row, text in enumerate(TEXTS):
        assert relative_error(found[row], logits_of(model, [*text[:5][real[row] == 1], *text[5:]])[-7:]) < 5e-3


@pytest.mark.parametrize(("first", "later"), [([1, 1, 1], [1, 0, 1, 1]), ([1, 1, 0], [1, 1, 1, 1])])
def test_a_shared_cache_refuses_another_mask_for_its_earlier_tokens(first, later):
    steps = decoding("shared")
    steps.step({"input_ids": TEXTS[:1, :3], "attention_mask": [first]})
    with pytest.raises(InputError, match="cannot change the mask of earlier tokens"):
        steps.step({"input_ids": TEXTS[:1, 3:4], "attention_mask": [later]})
    steps.step({"input_ids": TEXTS[:1, 3:4], "attention_mask": [[*first, 1]]})


def test_positions_with_no_batch_axis_leave_out_the_padding_of_a_shared_cache():
    graph = (model := decoder()).graph
    del graph.input[2].type.tensor_type.shape.dim[0]
    for node in graph.node:
        node.input[:] = ["lifted" if each == "position_ids" else each for each in node.input]
    graph.node.insert(0, onnx.helper.make_node("Unsqueeze", ["position_ids", "zero"], ["lifted"]))
    steps = Session(convert_model(model, cache="shared", check=False), "cpu").decode(12)
    steps.step({"input_ids": TEXTS[:1, :5], "attention_mask": [[1, 1, 0, 0, 0]]})
    found = steps.step({"input_ids": TEXTS[:1, 2:3]})["logits"][0]
    assert relative_error(found, logits_of(decoder(), TEXTS[0, :3])[-1:]) < 5e-3
    steps.reset()
    steps.step({"input_ids": TEXTS[:, :3], "attention_mask": [[1, 1, 0], [1, 1, 1]]})
    with pytest.raises(InputError, match="one row for all texts"):
        steps.step({"input_ids": TEXTS[:, 3:4]})


@pytest.mark.parametrize("cache", ["low", "shared"])
def test_one_row_of_positions_serves_a_batch(cache):
    (model := decoder()).graph.input[2].type.tensor_type.shape.dim[0].dim_value = 1
    steps = Session(convert_model(model, cache=cache, check=False), "cpu").decode(12)
    assert relative_error(steps.step({"input_ids": TEXTS})["logits"][1], logits_of(decoder(), TEXTS[1])) < 5e-3


@pytest.mark.parametrize("cache", ["low", "shared"])
def test_a_refused_step_changes_nothing(cache):
    steps = decoding(cache, 4)
    steps.step({"input_ids": TEXTS[:1, :3]})
    for feed, why in (
        ({"input_ids": TEXTS[:1, :2]}, "would pass max_length, 4"),
        ({"input_ids": TEXTS[:, :1]}, "the batch was 1"),
        ({"input_ids": [[1], [1, 2]]}, "give 'input_ids'"),
        ({"ids": TEXTS[:1, :1]}, "give 'input_ids'"),
        ({"input_ids": [[1]], "other": [1]}, "no input 'other'"),
        ({"input_ids": [[1]], "attention_mask": [[1, 1]]}, "give one of"),
        ({"input_ids": [[1]], "past0k": np.zeros((1, 2, 0, 16))}, "the cache is kept"),
        ({"input_ids": [[WORDS]]}, "out of data bounds"),
    ):
        with pytest.raises(AmpConvertError, match=why):
            steps.step(feed)
    assert (
        relative_error(steps.step({"input_ids": TEXTS[:1, 3:4]})["logits"][0], logits_of(decoder(), TEXTS[0, :4])[3:])
        < 5e-3
    )


def test_an_overflow_leaves_nothing_behind_for_the_next_text():
    model = decoder()
    table = next(each for each in model.graph.initializer if each.name == "table")
    rows = onnx.numpy_helper.to_array(table).copy()
    rows[0] = np.inf
    table.CopyFrom(onnx.numpy_helper.from_array(rows, "table"))
    steps = Session(convert_model(model, cache="shared", check=False), "cpu").decode(8)
    assert np.isnan(steps.step({"input_ids": [[1, 1, 0]]})["logits"]).any()
    steps.reset()
    steps.step({"input_ids": [[1]]})
    assert all(np.isfinite(each.numpy()).all() for each in steps._cache._buffers.values())


def renamed(model, **names):
    for node in model.graph.node:
        node.input[:] = [names.get(each, each) for each in node.input]
    for value in model.graph.input:
        value.name = names.get(value.name, value.name)
    return model


@pytest.mark.parametrize("cache", ["low", "shared"])
def test_the_mask_and_the_positions_are_told_by_their_use(cache):
    model = renamed(decoder(), attention_mask="valid", position_ids="at")
    assert_steps_give_the_whole_text(Session(convert_model(model, cache=cache, check=False), "cpu").decode(12))


def test_an_input_that_is_not_understood_is_never_held_over():
    model = renamed(decoder(angles="stored"), position_ids="at")
    steps = Session(convert_model(model, check=False), "cpu").decode(8)
    steps.step({"input_ids": [[1]], "at": [[0]]})
    with pytest.raises(InputError, match="'at' is missing"):
        steps.step({"input_ids": [[1]]})


@pytest.mark.parametrize(("cache", "turned"), [("low", 16), ("shared", 16), ("shared", 8)])
def test_no_more_tokens_than_the_models_table_has_positions(cache, turned):
    session = Session(convert_model(decoder(angles="stored", turned=turned), cache=cache, check=False), "cpu")
    assert session.decode(100).length == 0
    with pytest.raises(InputError, match="at most 100 tokens"):
        session.decode(101)


def test_what_cannot_be_decoded_is_refused():
    with pytest.raises(InputError, match=r"padding before a token.*cache='low'"):
        decoding("shared").step({"input_ids": [[0, 1]], "attention_mask": [[0, 1]]})
    with pytest.raises(InputError, match="takes at most 262144"):
        decoding("shared", 10**6)
    with pytest.raises(InputError, match="a whole number"):
        decoding("low", 0)
    with pytest.raises(InputError, match="export it with its cache"):
        Session(ROOT / "models" / "tiny.onnx", "cpu").decode(8)


@pytest.mark.parametrize("cache", ["keep", "low"])
def test_an_encoder_decoder_keeps_the_encoders_keys(cache, tmp_path):
    export, mask = write_export(tmp_path / "export"), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    states = run_plain(export / "encoder.onnx", {"words": TEXTS[:, :4], "mask": mask})["states"]
    merged, later = (
        Session(convert_model(export / f"{name}.onnx", cache=cache, check=False), "cpu").decode(8)
        for name in ("merged", "later")
    )
    feed = {"ids": TEXTS[:, :1], "encoder_mask": mask, "encoder_states": states}
    expected = run_plain(export / "first.onnx", feed)
    assert relative_error(merged.step(feed)["logits"], expected["logits"]) < 1e-2
    given = {"encoder_mask": mask, "seen_k": expected["ck"], "seen_v": expected["cv"]}
    for at in range(1, 4):
        tokens, pasts = {"ids": TEXTS[:, [at]]}, given | {"old_k": expected["k"], "old_v": expected["v"]}
        expected = run_plain(export / "later.onnx", tokens | pasts)
        for found in (merged.step(tokens), later.step(tokens | pasts if at == 1 else tokens)):
            assert relative_error(found["logits"], expected["logits"]) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["keep", "low", "shared"])
def test_on_a_gpu(cache):
    assert_steps_give_the_whole_text(gpu_session(convert_model(decoder(), cache=cache, check=False)).decode(12))
