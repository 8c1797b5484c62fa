"""Session as each GPU of the dry run."""

import tempfile

import numpy as np
import onnxruntime
import pytest
from serve.test_packing import batch, encoder, is_packed
from transforms.test_attention import CAUSAL, PLAIN, attention

from amp_convert import CannotRunError, InputError, Session, convert_model
from amp_convert.serve import cuda_graphs, loaded
from graphs import ints
from helpers import parse
from places import clear_events, cuda, events, runs_on

pytestmark = runs_on(cuda(75), cuda(80), cuda(90))


def windows(first):
    """Attention within windows of two tokens, which `first` cuts the input `x` into."""
    return parse(
        f"""g(float[B,S,16] x) => (float[W,2,16] y) {{ {first}  k = Transpose<perm=[0,2,1]>(w)
            s = MatMul(w, k)  p = Softmax(s)  y = MatMul(p, w) }}""",
        cut=ints(-1, 2, 16),
    )


def test_the_largest_batch_runs_and_one_more_is_refused():
    session = Session(convert_model(attention(PLAIN, heads=ints(0, 0, 2, 16)), check=False), "cuda")
    most = 65535

    def run(batch):
        return session.run({"x": np.zeros((batch, 2, 32), np.float32), "mask": np.ones((batch, 2), np.int64)})

    assert run(most)["y"].shape == (most, 2, 32)
    with pytest.raises(InputError, match=f"axis 0 of 'x' may be at most {most}.*it is {most + 1}.*fuse=False"):
        run(most + 1)


def test_a_batch_that_does_not_follow_from_the_shapes_is_named_when_the_launch_fails():
    session = Session(convert_model(windows("w = Reshape(x, cut)"), check=False), "cuda")
    with pytest.raises(CannotRunError, match=r"may be at most 65535.*fuse=False"):
        session.run({"x": np.zeros((2, 65536, 16), np.float32)})


def test_a_provider_that_takes_no_heavy_op_says_so():
    model = parse("g(float[S,1,4] x) => (y) { n = Neg(x)  y = GRU<hidden_size=2>(n, w, r) }", w=(1, 6, 4), r=(1, 6, 2))
    with pytest.raises(CannotRunError, match=r"took none of the model's heavy ops \(1 GRU\)"):
        Session(model, "cuda")
    with pytest.warns(RuntimeWarning, match="took none"):
        assert Session(model).provider == "CUDAExecutionProvider"


def launched(run, feed):
    clear_events()
    run(feed)
    return [line for line in events() if line.startswith(("kernel", "cublas", "cudnn", "plan"))]


def with_offsets(kind, path):
    """Saves a model whose attention has offsets, and returns a request. With no bias, it must keep its opset."""
    model, feed = encoder(bias="arithmetic"), batch()
    if kind != "padded":
        model = attention(PLAIN if kind == "unmasked" else CAUSAL)
        feed = {"x": np.zeros((3, 13, 32), np.float32), "mask": np.ones((3, 13), np.int64)}
    convert_model(model, check=False, opset=None if kind == "padded" else 17).save(path)
    return feed


@pytest.mark.parametrize("kind", ["padded", "unmasked", "causal"])
def test_a_session_gets_the_same_attention_kernels_without_offsets(kind, tmp_path):
    feed = with_offsets(kind, path := tmp_path / "model.onnx")
    plain = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    before, after = launched(lambda feed: plain.run(None, feed), feed), launched(Session(path, "cuda").run, feed)
    kernels = [[line for line in each if "attention_kernel_batched" in line] for each in (before, after)]
    assert kernels[0] and kernels[0] == kernels[1] and set(after) < set(before)
    assert len(after) < len(before) - len(kernels[0])  # One in each layer, and those that make the offsets.


def test_flash_attention_can_be_asked_for_in_the_place_of_offsets(tmp_path):
    feed = with_offsets("unmasked", path := tmp_path / "model.onnx")
    usual = launched(Session(path, "cuda").run, feed)
    found = launched(Session(path, "cuda", provider_options={"sdpa_kernel": 19}).run, feed)
    assert any("flash" in line for line in found) or found == usual  # sm75 has no such kernel.
    assert len(found) <= len(usual) and not any(line.startswith("plan") for line in found)


def test_offsets_stay_if_another_kernel_is_asked_for_or_there_is_no_room_for_a_copy(tmp_path, monkeypatch):
    feed = with_offsets("padded", path := tmp_path / "model.onnx")
    sessions = [Session(path, "cuda"), Session(path, "cuda", provider_options={"sdpa_kernel": 26})]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    without, *others = (len(launched(each.run, feed)) for each in (*sessions, Session(path, "cuda")))
    assert others == [without + 6] * 2


@pytest.mark.parametrize(("head", "largest_copy"), [("mean", 0), ("tokens", loaded.LARGEST_COPY)])
def test_packed_calls_are_fused_and_build_no_plan(head, largest_copy, monkeypatch):
    monkeypatch.setattr(loaded, "LARGEST_COPY", largest_copy)
    monkeypatch.setattr(np, "isfinite", lambda array: np.ones(array.shape, bool))  # The stand-ins compute nothing.
    session = Session(convert_model(encoder(head=head), check=False), "cuda", skip_padding=True)
    assert all(is_packed(session, batch(side), monkeypatch)[0] for side in ("left", "right"))
    assert not any(line.startswith("plan") for line in events())
    assert sum("attention_kernel_batched" in line for line in events()) == 4  # The memory-efficient kernel.


def test_small_calls_are_packed_until_their_shape_is_a_steady_one(monkeypatch):
    monkeypatch.setattr(np, "isfinite", lambda array: np.ones(array.shape, bool))  # The stand-ins compute nothing.
    model = convert_model(encoder(head="mean"), check=False)
    session = Session(model, "cuda", skip_padding=True, cuda_graphs="auto")
    small, other = ({name: each[:rows, :20] for name, each in batch().items()} for rows in (1, 2))
    monkeypatch.setattr(cuda_graphs, "_is_same_result", lambda *_: True)
    assert [is_packed(session, small, monkeypatch)[0] for _ in range(12)] == [True] * 9 + [False] * 3
    session.warm_up(other)
    assert not is_packed(session, other, monkeypatch)[0] and is_packed(session, batch(), monkeypatch)[0]
    assert not is_packed(Session(model, "cuda", skip_padding=True), small, monkeypatch)[0]  # It would get no graph.


@pytest.mark.parametrize(("options", "are_replayed"), [({}, True), ({"cuda_graphs": 1}, False)], ids=str)
def test_after_a_warm_up_small_batches_of_any_lengths_are_replayed(options, are_replayed, monkeypatch):
    monkeypatch.setattr(np, "isfinite", lambda array: np.ones(array.shape, bool))  # The stand-ins compute nothing.
    monkeypatch.setattr(cuda_graphs, "_is_same_result", lambda *_: True)
    session = Session(convert_model(encoder(head="mean"), check=False), "cuda", **options)
    session.warm_up()
    clear_events()
    sizes = [(1, 3), (1, 40), (2, 17), (3, 33), (4, 64)]
    for rows, length in sizes:
        session.run({name: each[:rows, :length] for name, each in batch().items()})
    kinds = [line.split()[0] for line in events()]
    assert "capture" not in kinds and kinds.count("replay") == len(sizes) * are_replayed
