"""Arrays as people save them."""

from itertools import count

import numpy as np
import onnx
import pytest

from amp_convert import InputError
from amp_convert.files.load import load
from amp_convert.samples import fitting
from amp_convert.samples.given import read_samples
from helpers import convert, parse

ROWS = np.arange(12, dtype="f").reshape(3, 4)


def single(shape="n,4"):
    return load(parse(f"g (float[{shape}] pixels) => (float[{shape}] scores) {{ scores = Neg(pixels) }}"))


def double(first="n,4", second="n,4"):
    return load(parse(f'g (float[{first}] ids, float[{second}] "type/ids:0") => (float[n,4] z) {{ z = Add(ids, "type/ids:0") }}'))  # fmt: skip


def read(data, model):
    return [[each.tolist() for each in sample.values()] for sample in read_samples(data, model)]


@pytest.mark.parametrize(
    ("unnamed", "named"),
    [
        ([ROWS], {}),
        ([ROWS, [0, 1, 2]], {}),
        ([], {"X_test": ROWS, "y_test": ROWS}),
        ([], {"pixels": ROWS, "paths": np.array(["a", None], object)}),
    ],
)
def test_an_archive_for_one_input(unnamed, named, tmp_path):
    np.savez(tmp_path / "a.npz", *unnamed, **named)
    assert read(tmp_path / "a.npz", single()) == [[ROWS.tolist()]]


@pytest.mark.parametrize(("unnamed", "named"), [([ROWS, ROWS], {}), ([], {"latent": ROWS})])
def test_the_input_is_not_guessed(unnamed, named, tmp_path):
    np.savez(tmp_path / "a.npz", *unnamed, **named)
    with pytest.raises(InputError, match=r"input 'pixels' is missing, and it holds '(arr_0|latent)'"):
        read_samples(tmp_path / "a.npz", single())


def test_labels_beside_the_samples(tmp_path):
    np.save(tmp_path / "images.npy", ROWS)
    np.save(tmp_path / "y.npy", [0, 1, 2])
    np.savez(tmp_path / "labels.npz", [0, 1, 2])
    np.savez(tmp_path / "with_labels.npz", pixels=-ROWS, labels=[0, 1, 2])
    with pytest.warns(RuntimeWarning, match="from 'labels.npz', 'y.npy' in"):
        assert read(tmp_path, single()) == [[ROWS.tolist()], [(-ROWS).tolist()]]


@pytest.mark.parametrize("names", ["ids_{0} type_ids_0_{0}", "{0}-IDS {0}-type_ids_0", "{0}_input_0 {0}_input_1"])
def test_one_file_for_each_input(names, tmp_path):
    for number in range(2):
        for name, sign in zip(names.format(number).split(), (1, -1), strict=True):
            np.save(last := tmp_path / f"{name}.npy", sign * (ROWS + number))
    expected = [[(ROWS + number).tolist(), (-ROWS - number).tolist()] for number in range(2)]
    assert (read(tmp_path, double()), read(last, double())) == (expected, expected[1:])


def test_a_lone_onnx_tensor(tmp_path):
    for index in range(2):
        onnx.save_tensor(onnx.numpy_helper.from_array(ROWS + index), tmp_path / f"input_{index}.pb")
    assert read(tmp_path / "input_0.pb", single()) == [[ROWS.tolist()]]
    assert read(tmp_path / "input_0.pb", double()) == [[ROWS.tolist(), (ROWS + 1).tolist()]]


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ("n,4", ROWS[0], ROWS[None, :1]),
        ("1,3,4", ROWS, ROWS[None, None]),
        ("1,4", ROWS, ROWS[:, None]),
        ("1,4", ROWS[:, None], ROWS[:, None]),
        ("n,4", ROWS[:, None], ROWS[:, None]),
        ("2,2", ROWS.reshape(6, 2), ROWS.reshape(3, 2, 2)),
    ],
)
def test_no_batch_axis_or_stacked_samples(shape, given, expected):
    assert read({"pixels": given}, single(shape)) == expected[:, None].tolist()


def test_several_inputs_are_unstacked_together():
    rows = [[row] for row in ROWS.tolist()]
    assert read({"ids": ROWS, "type/ids:0": ROWS}, double("1,4")) == [[row, row] for row in rows]
    assert read({"ids": ROWS, "type/ids:0": ROWS[0]}, double("1,4", "4")) == [[row, rows[0][0]] for row in rows]
    assert read({"ids": ROWS, "type/ids:0": np.arange(3)}, load(parse('g (float[1,4] ids, float "type/ids:0") => (float[1,4] z) { z = Add(ids, "type/ids:0") }'))) == [[row, n] for n, row in enumerate(rows)]  # fmt: skip
    with pytest.raises(InputError, match="different numbers of samples"):
        read_samples({"ids": ROWS, "type/ids:0": ROWS[:2]}, double("1,4", "1,4"))


@pytest.mark.parametrize(("shape", "counted"), [("n,4", "11 given samples"), ("1,4", "11 given samples"), ("11,4", "1 given sample,")])  # fmt: skip
def test_the_rows_of_a_batch_are_counted(shape, counted):
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = MatMul(x, w) }}", w=(4, 4))
    data = {"x": np.random.default_rng(0).standard_normal((11, 4))}
    assert convert(model, check=True, data=data).check.measured_on.startswith(counted)


def test_endless_samples_end():
    with pytest.warns(RuntimeWarning, match="only the first 4096 samples"):
        assert len(read_samples(({"pixels": ROWS[0] + number} for number in count()), single())) == 4096


def test_a_whole_data_set_in_one_batch_runs_in_parts(monkeypatch):
    monkeypatch.setattr(fitting, "_LARGE_BYTES", 40)
    monkeypatch.setattr(fitting, "_PART_BYTES", 32)
    assert read({"pixels": ROWS}, single()) == [[ROWS[:2].tolist()], [ROWS[2:].tolist()]]
