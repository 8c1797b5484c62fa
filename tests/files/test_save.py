import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from amp_convert.errors import InputError
from amp_convert.files import save as saving
from amp_convert.files.load import Source, load, source_of
from amp_convert.files.save import Scratch, check_destination, save, saved_size, skeleton, to_proto, write_whole
from helpers import parse

EXTERNAL = Source((), True, 0)
LAYOUTS = pytest.mark.parametrize("location", [None, "in.data"], ids=["single", "external"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def make_lazy(model, name, compute, shape=(32, 32)):
    tensor = ir.LazyTensor(lambda: ir.tensor(compute()), ir.DataType.FLOAT, ir.Shape(shape))
    model.graph.initializers[name].const_value = tensor
    return tensor


def test_a_single_file_is_what_protobuf_would_write(store, tmp_path):
    model = load(store())
    size = save(model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == to_proto(model).SerializeToString()
    assert size == saved_size(model) == (tmp_path / "out.onnx").stat().st_size


@LAYOUTS
def test_saving_again_gives_the_same_files(store, weights, tmp_path, location):
    path, out = store("in/in.onnx", location), tmp_path / "out.onnx"
    size = save(load(path), out)
    first = contents(tmp_path)
    assert sorted(first) == ["out.onnx", "out.onnx.data"][: 1 + bool(location)]
    assert size == sum(map(len, first.values())) and weights(out) == weights(path)
    out.chmod(0o600)
    save(load(path), out)
    assert contents(tmp_path) == first and out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("source", [None, EXTERNAL])
def test_weights_are_computed_once_and_one_at_a_time(dense, tmp_path, source):
    model, made = load(dense()), []

    def compute():
        assert all(each() is None for each in made)
        array = np.ones((32, 32), np.float32)
        made.append(weakref.ref(array))
        return array

    tensors = [make_lazy(model, name, compute) for name in "wv"]
    onnx.checker.check_model(skeleton(model), full_check=True)
    assert saved_size(model) > 8192 and not made
    for count in (2, 4):
        save(model, tmp_path / "out.onnx", source)
        assert len(made) == count
    assert [model.graph.initializers[name].const_value for name in "wv"] == tensors and tensors[0].name is None


def test_a_model_too_large_for_one_file_gets_aligned_data(dense, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 1 << 20)
    proto = dense()
    for name, size in [("odd", 1025), ("next", 1025), ("large", 1 << 20)]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.uint8), name))
    save(load(proto), tmp_path / "out.onnx")
    tensors = [value.const_value for value in ir.load(tmp_path / "out.onnx").graph.initializers.values()]
    assert [getattr(each, "offset", None) for each in tensors] == [0, 4096, None, 8192, 9280, 65536]
    assert weights(tmp_path / "out.onnx") == weights(proto)


def test_integers_that_shape_inference_reads_stay_in_the_model(tmp_path):
    names = ", ".join(f"p{index}" for index in range(200))
    proto = parse(f"g (float[200] x) => (float[1] p0) {{ {names} = Split(x, sizes) }}", sizes=np.ones(200, np.int64))
    save(load(proto), tmp_path / "out.onnx", EXTERNAL)
    assert list(contents(tmp_path)) == ["out.onnx"]
    onnx.shape_inference.infer_shapes(skeleton(load(proto)), strict_mode=True)


def test_text_that_would_lose_a_tensor_is_refused(dense, tmp_path):
    proto = dense()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, np.complex64), "t"))
    with pytest.raises(InputError, match="cannot hold"):
        save(load(proto), tmp_path / "out.onnxtxt")
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["in.onnx", "out.onnx.data", "soft.onnx", "hard.onnx", "out.onnx", "up/in.onnx"])
def test_the_input_is_never_overwritten(store, tmp_path, name):
    path = store(location="out.onnx.data")
    (tmp_path / "soft.onnx").symlink_to(path)
    (tmp_path / "hard.onnx").hardlink_to(path)
    (tmp_path / "up").symlink_to(tmp_path)
    model, before = load(path), contents(tmp_path)
    with pytest.raises(InputError, match="overwrite the input"):
        check_destination(tmp_path / name, source_of(model))
    with pytest.raises(InputError, match="overwrite the input"):
        save(model.clone(), tmp_path / name)
    assert contents(tmp_path) == before


def test_unusable_destinations(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for name, words in [
        ("none/out", "does not exist"),
        ("", "plain file"),
        ("pipe", "plain file"),
        ("n" * 300, "long"),
    ]:
        with pytest.raises(InputError, match=words):
            write_whole(tmp_path / name, b"1")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Modes do not bind root.
    with pytest.raises(InputError, match="read-only"):
        check_destination(tmp_path / "out.onnx")


@LAYOUTS
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_fault_while_writing_changes_nothing(store, tmp_path, location, fault):
    model = load(store(location=location))
    save(model, tmp_path / "out.onnx")
    before = contents(tmp_path)

    def fail():
        raise fault

    make_lazy(model, "v", fail)
    with pytest.raises(InputError if isinstance(fault, OSError) else KeyboardInterrupt):
        save(model, tmp_path / "out.onnx")
    assert contents(tmp_path) == before


@LAYOUTS
def test_a_disk_that_really_refuses_bytes(store, tmp_path, location):
    path, out = store(location=location), tmp_path / "out.onnx"
    save(load(path), out)
    before = contents(tmp_path)
    script = """
import resource, sys
from amp_convert.files.load import load
from amp_convert.files.save import save
resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
save(load(sys.argv[1]), sys.argv[2])"""
    done = subprocess.run([sys.executable, "-c", script, path, out], capture_output=True, text=True)
    assert f"InputError: cannot write {out}: File too large" in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("old", [None, "old.data"])
@pytest.mark.parametrize("new", [None, "new.data"])
def test_the_output_has_its_own_weights_at_every_step(store, weights, tmp_path, monkeypatch, old, new):
    """A copy of the folder before each step is what a kill would leave. Then Ctrl-C comes at that step."""
    models = [load(store("old.onnx", old)), load(store("new.onnx", new, scale=2))]
    # With the offsets swapped, either model would load the other's data file, and be wrong.
    models[1].graph.initializers["w"] = models[1].graph.initializers.pop("w")
    whole = [weights(to_proto(model)) for model in models]
    for stop in range(100):
        out, killed, steps = tmp_path / f"out{stop}" / "m.onnx", tmp_path / f"killed{stop}", iter(range(100))
        out.parent.mkdir()
        save(models[0], out)

        def interrupted(function, out=out, killed=killed, steps=steps, stop=stop):
            def step(*arguments):
                if next(steps) == stop:
                    shutil.copytree(out.parent, killed)
                    raise KeyboardInterrupt
                return function(*arguments)

            return step

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, interrupted(getattr(os, name)))
            try:
                save(models[1], out)
                break
            except KeyboardInterrupt:
                pass
        assert weights(killed / "m.onnx") in whole and weights(out) in whole
        with warnings.catch_warnings(action="ignore"):  # What is left may hold the data file's usual name.
            save(models[1], killed / "m.onnx")
        assert weights(killed / "m.onnx") == whole[1]
    assert 2 < stop < 99 and weights(out) == whole[1]


@LAYOUTS
def test_a_real_kill(store, weights, tmp_path, location):
    path, out = store(location=location, scale=2), tmp_path / "out.onnx"
    save(load(store("old/in.onnx", location)), out)
    before = contents(tmp_path)
    script = """
import signal, sys, onnx_ir as ir
from amp_convert.files.load import load
from amp_convert.files.save import save
model = load(sys.argv[1])
value = model.graph.initializers["v"]
value.const_value = ir.LazyTensor(lambda: signal.raise_signal(signal.SIGKILL), value.dtype, value.shape)
save(model, sys.argv[2])"""
    assert subprocess.run([sys.executable, "-c", script, path, out]).returncode == -9
    assert before.items() < contents(tmp_path).items()
    assert weights(out) == weights(tmp_path / "old/in.onnx")


@pytest.fixture
def convert(store, weights):
    """Saves the model whose weights have this scale, and returns them."""

    def write(scale, out, location="w.bin"):
        save(load(path := store(f"in/{scale}{location}/m.onnx", location, scale)), out)
        return weights(path)

    return write


@pytest.mark.filterwarnings("ignore:the weights of")
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link], ids=["renamed", "copied", "linked"])
@pytest.mark.parametrize("name", ["v1.onnx", "out.onnx.bak", ".old"])
def test_a_model_that_was_set_aside_keeps_its_weights(convert, weights, tmp_path, keep, name):
    first = convert(1, out := tmp_path / "out.onnx")
    keep(out, kept := tmp_path / name)
    for scale in (2, 3, 4):
        assert convert(scale, out) == weights(out)
        assert contents(tmp_path).keys() == {name, "out.onnx", "out.onnx.data", "out.onnx.2.data"}
    convert(5, out, location=None)
    assert weights(kept) == first and contents(tmp_path).keys() == {name, "out.onnx", "out.onnx.data"}


def test_a_data_file_that_the_replaced_model_does_not_read_stays(convert, weights, store, tmp_path):
    (tmp_path / "out.onnx.data").write_text("of a model that is elsewhere")
    out = store("out.onnx", "shared.bin")
    before = contents(tmp_path)
    with pytest.warns(RuntimeWarning, match="weights of 'out.onnx' are in 'out.onnx.2.data'"):
        assert convert(2, out) == weights(out)
    assert all(contents(tmp_path)[name] == before[name] for name in ("out.onnx.data", "shared.bin"))


@pytest.mark.filterwarnings("ignore:the weights of")
def test_a_model_that_lost_its_data_file_gets_no_other(convert, tmp_path):
    convert(1, out := tmp_path / "out.onnx")
    for suffix in ("", ".data"):
        os.rename(f"{out}{suffix}", tmp_path / f"v1.onnx{suffix}")
    convert(2, out)
    with pytest.raises(InputError, match="is missing"):
        load(tmp_path / "v1.onnx")


def test_converting_again_leaves_no_other_file(convert, weights, tmp_path):
    (tmp_path / "latest.onnx").symlink_to(out := tmp_path / "out.onnx")
    os.mkfifo(tmp_path / "pipe")
    for scale, location in [(1, "w.bin"), (2, "w.bin"), (3, None), (4, "w.bin")]:
        assert convert(scale, out, location) == weights(out)
        assert sorted(contents(tmp_path)) == ["latest.onnx", "out.onnx", "out.onnx.data"][: 2 + bool(location)]
    out.unlink()
    assert convert(4, out) == weights(out) and len(contents(tmp_path)) == 3


def test_scratch_writes_each_tensor_once(dense):
    def output(path):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"x": np.zeros((1, 32), np.float32)})[0][0, 0]

    model = load(dense())
    make_lazy(model, "v", lambda: np.ones((32, 32), np.float32))
    with Scratch() as scratch:
        first = scratch.write(model)
        changed = model.clone()
        make_lazy(changed, "v", lambda: np.full((32, 32), 2, np.float32))
        second, third = scratch.write(changed), scratch.write(model.clone())
        assert [output(path) for path in (first, second, third)] == [32, 64, 32]
        assert [path.stat().st_size for path in first.parent.glob("*.data")] == [3 * 4096]
    assert not first.parent.exists()


def test_of_two_writers_one_wins_whole(store, weights, tmp_path, monkeypatch):
    models = [load(store(f"{scale}/in.onnx", "w.bin", scale)) for scale in (1, 2)]
    models[1].graph.initializers["w"] = models[1].graph.initializers.pop("w")
    whole, move = [weights(to_proto(model)) for model in models], os.replace
    for stop in range(6):  # The two renames of a new output, then the four of one that is replaced.
        (out := tmp_path / f"out{stop}" / "m.onnx").parent.mkdir()
        if stop >= 2:
            save(models[1], out)
        steps = itertools.count(2 * (stop >= 2))
        rival = threading.Thread(target=save, args=(models[1], out))

        def replace(*paths, rival=rival, steps=steps, stop=stop):
            if threading.current_thread() is not rival and next(steps) == stop:
                rival.start()
                rival.join(0.2)  # It would be done by now, if it did not have to wait.
            move(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            save(models[0], out)
            rival.join()
        assert weights(out) == whole[1] and sorted(os.listdir(out.parent)) == ["m.onnx", "m.onnx.data"]
