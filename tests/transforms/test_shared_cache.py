"""The forms of a cache: as it was, 16-bit, and shared."""

import json
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from amp_convert import InputError, Session, convert_model, verify_model
from amp_convert.cli.main import main
from amp_convert.transforms.fuse.shared_cache.grouped import NO_WINDOW
from decoders import at_opset, decoder, step
from graphs import attributes, fused, session
from helpers import (
    CARDS,
    CASES,
    casts,
    on_every_card,
    op_counts,
    relative_error,
    run_emulated,
    run_plain,
    standard_feed,
    worst_error,
)

FOLDER = CASES / "decoders"
EXPECT = tomllib.loads((FOLDER / "expect.toml").read_text())
GROUPED = "GroupQueryAttention"
# Each form, whether its Q, K and V are packed, and whether its rotary embedding goes inside.
SHARED = {
    "grouped": ({}, True, True),
    "one KV head": ({"kv": 1, "bias": True}, True, True),
    "ungrouped": ({"kv": 4, "angles": "stored"}, True, True),
    "norms": ({"norm": True}, False, True),
    "partial rotary": ({"depth": 32}, True, True),
    "odd rotary": ({"turned": 8}, False, False),
    "window": ({"window": 3}, True, True),
    "far window": ({"window": 70000}, True, True),
    "stretched angles": ({"angles": "stretched"}, False, False),
}
SIZES = [(5, 0, 2), (1, 0, 1), (1, 6, 3), (4, 7, 1)]


def low_names(model):
    values = (*model.graph.input, *model.graph.output)
    return {each.name for each in values if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("name", EXPECT)
def test_case(name, tmp_path, capsys):
    path, output, expect = FOLDER / f"{name}.onnxtxt", tmp_path / "out.onnx", EXPECT[name]
    assert main([str(path), "-o", str(output), "--json", *expect.get("flags", "").split()]) == 0
    model, result, summary = (
        onnx.parser.parse_model(path.read_text()),
        onnx.load(output),
        json.loads(capsys.readouterr().out),
    )
    feed = dict(np.load(data)) if (data := path.with_suffix(".npz")).exists() else standard_feed(model)
    assert summary["check"]["status"] == "passed" and worst_error(model, result, feed) < 1e-2
    assert summary["heavy_ops"]["low"] == summary["heavy_ops"]["total"] and summary["casts"] <= expect.get("casts", 99)
    most = dict.fromkeys(expect.get("lacks", ()), 0) | expect.get("most", {})
    assert all(op_counts(result)[kind] <= count for kind, count in most.items())


def test_by_default_the_interface_stays_and_the_summary_names_the_flag():
    result = convert_model(decoder(), check=False)
    assert not low_names(result.model) and "cache='low'" in str(result)


def test_a_low_cache_is_found_by_its_use_and_never_cast():
    result = convert_model(model := decoder(), cache="low")
    caches = {each.name for each in (*model.graph.input[3:], *model.graph.output[1:])}
    assert low_names(result.model) == caches and caches.isdisjoint(casts(result.model))
    assert result.check.status == "passed" and "cache=" not in str(result)
    assert op_counts(result.model)["Transpose"] == 8  # In each layer: Q, the new K and V, and the result.


def test_low_io_takes_names_and_globs():
    assert low_names(convert_model(decoder(), low_io=["past0*", "logits"], check=False).model) == {
        "past0k",
        "past0v",
        "logits",
    }
    with pytest.raises(InputError, match="no float32 input or output matches 'input_ids'; there are past0k"):
        convert_model(decoder(), low_io="input_ids")
    with pytest.raises(InputError, match="give 'keep', 'low' or 'shared'"):
        convert_model(decoder(), cache="fast")


def test_a_model_with_no_cache_says_so():
    result = convert_model(CASES.parent.parent / "models" / "tiny.onnx", cache="shared", check=False)
    assert not low_names(result.model) and "No cache was found" in str(result)


@pytest.mark.parametrize(("factor", "change"), [(1, 0), (1, 0.5), (16, 0), (1 / 8, 0), (16, 0.5)])
def test_a_tied_weight_is_stored_once_though_one_side_is_rescaled(factor, change):
    model = decoder()
    head = next(each for each in model.graph.initializer if each.name == "head")
    changed = onnx.numpy_helper.to_array(head) * np.float32(factor)
    changed[-1, -1] += change
    head.CopyFrom(onnx.numpy_helper.from_array(changed, "head"))
    result = convert_model(model, check=False).model
    assert sum(sorted(each.dims) == [48, 64] for each in result.graph.initializer) == 1 + bool(change)
    assert worst_error(model, result, step(model, 3, 2)) < 5e-3


@pytest.mark.parametrize("form", SHARED)
def test_a_shared_cache_computes_what_the_original_does(form):
    options, is_packed, is_inside = SHARED[form]
    result = convert_model(model := decoder(**options), cache="shared", check=False).model
    onnx.checker.check_model(result)
    found = attributes(result, GROUPED)
    assert (op_counts(result)[GROUPED], not found["inputs"][1], "do_rotary" in found) == (2, is_packed, is_inside)
    assert found["local_window_size"] == options.get("window", NO_WINDOW)
    assert all(worst_error(model, result, step(model, *sizes)) < 1e-2 for sizes in SIZES)


@pytest.mark.parametrize("opset", [11, 13, 17, 18, 23])
@pytest.mark.parametrize("bias", [False, True])
def test_a_gated_feed_forward_is_one_product_and_one_kernel(bias, opset):
    model = at_opset(decoder(gated=True, bias=bias), opset)
    result = convert_model(model, cache="shared", check=False).model
    onnx.checker.check_model(result)
    counts = op_counts(result)
    # Q, K and V; the attention's result; gate and up; down. And the logits.
    assert (counts["SwiGLU"], counts[GROUPED], counts["MatMul"] + counts["Gemm"]) == (2, 2, 2 * 4 + 1)
    assert all(worst_error(model, result, step(model, *sizes)) < 1e-2 for sizes in SIZES[::3])


def test_only_a_shared_cache_gets_swiglu():
    model = decoder(gated=True)
    assert not op_counts(convert_model(model, cache="low", check=False).model)["SwiGLU"]
    shared = convert_model(model, cache="shared")
    assert shared.check.status == "passed" and "2 SwiGLU" in str(shared) and "QuickGelu" not in str(shared)


@pytest.mark.parametrize("read", ["g0", "u0", "g0a"])
def test_a_feed_forward_whose_parts_are_read_keeps_them(read):
    model = decoder(gated=True)
    model.graph.output.append(onnx.helper.make_tensor_value_info(read, onnx.TensorProto.FLOAT, ["batch", "new", 96]))
    result = convert_model(model, cache="shared", check=False).model
    assert op_counts(result)["SwiGLU"] == 1 and worst_error(model, result, step(model, 3, 2)) < 1e-2


def test_the_computed_tables_are_right_at_the_last_position_and_not_in_the_file():
    result = convert_model(model := decoder(kv=1, layers=1), cache="shared", check=False).model
    assert result.ByteSize() < model.ByteSize()
    feed = step(model, 1, (1 << 18) - 1)
    expected, actual = run_plain(model, feed), run_emulated(result, feed)
    assert relative_error(actual["present0k"][:, :, -1], expected["present0k"][:, :, -1]) < 5e-3


@pytest.mark.parametrize(
    ("form", "options", "why"),
    [
        ({"scores": "Add({}, slopes)"}, {}, "a bias is added to its scores"),
        ({"scores": "Tanh({})"}, {}, "its scores are more than"),
        ({"angles": "counted", "turned": 8}, {}, "needs the length of the cache"),
        ({"depth": 20}, {}, "its head size"),
        ({}, {"target": "rocm"}, "the rocm target has no"),
        ({}, {"fuse": False}, "fusions are off"),
        ({}, {"exclude": "r1"}, "is not fp16"),
    ],
)
def test_where_it_cannot_be_shared_it_is_low_and_says_why(form, options, why):
    shared, low = (convert_model(decoder(**form), cache=each, check=False, **options) for each in ("shared", "low"))
    assert shared.model == low.model and why in str(shared)


def test_a_shared_cache_is_checked_and_replayed(tmp_path):
    result = convert_model(model := decoder(), cache="shared")
    assert result.check.status == verify_model(model, result.model).status == "passed"
    assert "cannot take left padding" in str(result) and "left padding" in str(result.model.metadata_props)
    result.save_plan(tmp_path / "plan.json")
    assert convert_model(model, plan=tmp_path / "plan.json").model == result.model
    left = {"input_ids": np.array([[0, 4, 9]]), "attention_mask": np.array([[0, 1, 1]])}
    with pytest.raises(InputError, match=r"takes none of the samples.*padding before a token"):
        convert_model(model, cache="shared", data=left)


def test_a_session_refuses_what_a_shared_cache_would_get_wrong():
    session = Session(convert_model(model := decoder(angles="stored"), cache="shared", check=False), "cpu")
    for sizes, change, why in (
        ((3, 0, 1), {"attention_mask": [[0, 1, 1]]}, "padding before a token"),
        ((1, 2, 1), {"attention_mask": [[1, 1, 0]]}, "not the first step"),
        ((1, 2, 1), {"attention_mask": [[1, 1]]}, "covers 2 tokens"),
        ((2, 2, 2), {}, "in a batch of 2"),
        ((2, 0, 1), {"position_ids": [[1, 2]]}, "does not count the tokens from 0"),
        ((1, 100, 1), {}, "takes at most 100"),
    ):
        with pytest.raises(InputError, match=f"{why}.*cache='low'"):
            session.run(step(model, *sizes) | change)
    feed = step(model, 4, 0, 2) | {"attention_mask": np.array([[1, 1, 1, 1], [1, 1, 0, 0]])}
    real = feed["attention_mask"] == 1
    assert relative_error(session.run(feed)["logits"][real], run_plain(model, feed)["logits"][real]) < 5e-3


def test_damaged_metadata_is_refused():
    model = convert_model(decoder(), cache="shared", check=False).model
    mark = next(each for each in model.metadata_props if each.key.endswith("shared_cache"))
    mark.value = mark.value.replace("attention_mask", "other")
    with pytest.raises(InputError, match="convert its original again"):
        Session(model, "cpu")


def test_prompts_alone_are_samples_and_get_a_step_on_their_cache():
    check = convert_model(decoder(), data={"input_ids": np.array([[3, 9, 27, 1]])}).check
    assert check.status == "passed" and check.measured_on.startswith("1 given and 1 generated")


REFUSED = {
    "left padding": ((3, 0, 2), {"attention_mask": [[1, 1, 1], [0, 1, 1]]}, "right_padding"),
    "a hole": ((3, 0, 1), {"attention_mask": [[1, 0, 1]]}, "right_padding"),
    "no token": ((2, 0, 1), {"attention_mask": [[0, 0]]}, "right_padding"),
    "a mask that numbers texts": ((3, 0, 1), {"attention_mask": [[1, 2, 0]]}, "right_padding"),
    "later padding": ((1, 2, 1), {"attention_mask": [[1, 1, 0]]}, "right_padding"),
    "shifted positions": ((2, 0, 1), {"position_ids": [[1, 2]]}, "positions_from_0"),
    "a late position": ((1, 4, 2), {"position_ids": [[4], [9]]}, "positions_from_0"),
    "a long mask": ((1, 2, 1), {"attention_mask": [[1] * 5]}, "mask_must_cover|total_sequence_length"),
    "past the tables": ((1, 100, 1), {}, "up_to_100|total_sequence_length"),
    "unequal caches": ((1, 4, 1), {"past1k": np.ones((1, 2, 2, 16), "f")}, "equally_long"),
    "several tokens on a past in a batch": ((2, 2, 2), {}, "batch_size must be 1"),
}


@pytest.fixture(scope="module")
def shared():
    model = decoder(angles="stored")
    return model, convert_model(model, cache="shared", check=False).model


@pytest.mark.parametrize("call", REFUSED)
def test_the_graph_itself_fails_on_what_it_would_get_wrong(call, shared):
    (model, result), (sizes, change, why) = shared, REFUSED[call]
    feed = step(model, *sizes) | {name: np.array(each) for name, each in change.items()}
    with pytest.raises(Exception, match=why):
        run_plain(result, {name: each.astype(np.float16) if each.ndim == 4 else each for name, each in feed.items()})


def test_the_positions_of_padding_are_free(shared):
    feed = step(shared[0], 3, 0, 2) | {"attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    feed["position_ids"][1, 1:], real = 1, feed["attention_mask"] == 1
    assert (
        relative_error(run_emulated(shared[1], feed)["logits"][real], run_plain(shared[0], feed)["logits"][real]) < 5e-3
    )


@pytest.mark.parametrize("rows", ["batch", 1])
@pytest.mark.parametrize("cache", ["keep", "shared"])
@pytest.mark.parametrize("angles", ["computed", "stored"])
def test_one_row_of_positions_serves_any_batch(angles, cache, rows):
    model = decoder(angles=angles, layers=1)
    if rows == 1:
        model.graph.input[2].type.tensor_type.shape.dim[0].dim_value = 1
    result = convert_model(model, cache=cache, check=False).model
    assert op_counts(result)[GROUPED if cache == "shared" else "RotaryEmbedding"] and not op_counts(result)["Softmax"]
    for feed in (step(model, 4, 0, 3), step(model, 1, 5, 2)):
        assert worst_error(model, result, feed | {"position_ids": feed["position_ids"][:1]}) < 1e-2


def respelled(text):
    """`decoder` with `seen`, the keys that each new token may see, made by this text."""
    model = decoder(layers=1, window=7)
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    place = next(index for index, node in enumerate(model.graph.node) if node.output == ["seen"])
    nodes = [*model.graph.node[:place], *nodes, *model.graph.node[place + 1 :]]
    graph = model.graph
    tables = [onnx.numpy_helper.from_array(np.tri(40, dtype=bool), "triangle")]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, [*graph.initializer, *tables]))
    return model


SIZES_AS_VECTORS = "pv = Unsqueeze(p, zero)  nv = Unsqueeze(n, zero)  tv = Unsqueeze(t, zero)  "


@pytest.mark.parametrize(
    ("text", "longest"),
    [
        ("nt = Concat<axis=0>(nv, tv)  e = Expand(one_f, nt)  l = Trilu<upper=0>(e, p)  seen = Cast<to=9>(l)", 1 << 18),
        ("r = Slice(triangle, pv, tv, zero)  seen = Slice(r, zero, tv, one)", 40),
        (
            "i = Range(none, n, first)  ic = Unsqueeze(i, last)  own = LessOrEqual(i, ic)  np = Concat<axis=0>(nv, pv)"
            "  e = Expand(one_f, np)  old = Cast<to=9>(e)  seen = Concat<axis=1>(old, own)",
            1 << 18,
        ),
    ],
)
def test_other_spellings_of_a_causal_mask_are_shared(text, longest):
    result = convert_model(model := respelled(SIZES_AS_VECTORS + text), cache="shared", check=False)
    assert f"more than {longest} tokens" in " ".join(str(result).split())
    assert all(worst_error(model, result.model, step(model, *sizes)) < 1e-2 for sizes in SIZES)


@pytest.mark.parametrize(
    "text",
    [
        "odd = Equal(n, window)  seen = Or(before, odd)",
        "hole = Equal(keys, window)  other = Not(hole)  seen = And(before, other)",
        "sink = Less(keys, second)  kept = Or(near, sink)  seen = And(before, kept)",
        "b = Gather(given, none)  many = Greater(b, window)  seen = Or(before, many)",
    ],
)
def test_a_mask_that_is_causal_only_at_most_sizes_is_not_dropped(text):
    assert "cannot be shown to be just causal" in " ".join(
        str(convert_model(respelled(text), cache="shared", check=False)).split()
    )


@pytest.mark.dry_run
@pytest.mark.parametrize(("dtype", "cards"), [("fp16", CARDS), ("bf16", CARDS[1:])])
def test_each_form_runs_on_every_card(dtype, cards, tmp_path):
    forms = [
        ({}, "keep"),
        ({}, "low"),
        *((SHARED[each][0], "shared") for each in ("grouped", "norms", "odd rotary", "window")),
        ({"gated": True}, "shared"),
    ]
    paths = [tmp_path / f"{index}.onnx" for index in range(len(forms))]
    for (form, cache), path in zip(forms, paths, strict=True):
        convert_model(decoder(**form), cache=cache, dtype=dtype, check=False).save(path)
    feeds = {str(sizes): step(decoder(), *sizes) for sizes in (*SIZES, (4, 3, 1), (8, 0, 2))}
    results = on_every_card(paths, feeds, tmp_path, cards)
    assert {each["memcpy"] for each in results} == {0}
    assert {sum(run["attention"].values()) for each in results for run in each["runs"]} == {2}
    shared = [each for each in results if Path(each["model"]) in paths[2:]]
    assert {run["plans"] for each in shared for run in each["runs"]} == {0}
    # The rotary tables are folded at load, where the attention applies them.
    assert {"Cos", "Sin"}.isdisjoint(results[-1]["ops"])


@pytest.mark.dry_run
def test_the_runtime_leaves_a_rotary_embedding_outside(tmp_path):
    model = decoder(depth=24, turned=24)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    convert_model(model, cache="shared", check=False).save(path := tmp_path / "model.onnx")
    (found,) = on_every_card([path], {"step": step(model, 1, 5)}, tmp_path, [80])
    assert found["ops"]["com.microsoft.RotaryEmbedding"] == 4 and found["ops"][f"com.microsoft.{GROUPED}"] == 2


def test_the_standard_attention_op_is_shared_too():
    model = decoder()
    model.opset_import[0].version, model.ir_version = 23, 11
    original, _ = fused(model, "onnx")
    assert op_counts(original)["Attention"] == 2 and session(original)
    result = convert_model(original, cache="shared", check=False).model
    assert op_counts(result)[GROUPED] == 2 and "RotaryEmbedding" not in op_counts(result)
    assert all(worst_error(decoder(), result, step(decoder(), *sizes)) < 1e-2 for sizes in SIZES)


def test_run_makes_up_a_step_that_a_shared_cache_takes(tmp_path, capsys):
    convert_model(decoder(), cache="shared", check=False).save(path := tmp_path / "model.onnx")
    assert (
        main(["run", str(path), "--provider", "cpu"]) == 0 and "logits: float32 [2, 1, 48]" in capsys.readouterr().out
    )


@pytest.mark.parametrize(("shapes", "tried"), [({"new": 8, "batch": 2}, "new 1, 8"), ({"past": 50}, "50")])
def test_the_users_sizes_are_tried_on_a_shared_cache(shapes, tried):
    assert tried in convert_model(decoder(), cache="shared", shapes=shapes).check.holds_for[0]
