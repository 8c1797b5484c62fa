import io
import zipfile

import numpy as np
import onnx
import pytest

from amp_convert import InputError, ToleranceError
from amp_convert.analysis.roles import roles_of
from amp_convert.files.load import load
from amp_convert.samples.generate import generate_samples
from amp_convert.samples.given import read_samples
from amp_convert.samples.sizes import last_resorts
from amp_convert.transforms.normalise import normalise
from helpers import convert, parse

MODEL = load(parse("g (float[n,2] x, int64[n] ids) => (float[n,2] y) { y = Gather(x, ids) }"))
FEED = {"x": np.ones((3, 2)), "ids": np.int32([0, 1, 2])}


def assert_fitted(samples, count):
    assert [(each["x"].dtype, each["ids"].dtype, each["ids"].tolist()) for each in samples] == [
        (np.float32, np.int64, [0, 1, 2])
    ] * count


def test_files_folders_and_dicts(tmp_path):
    for name in ("a", "b"):
        np.savez(tmp_path / f"{name}.npz", **FEED, labels=[1])
    assert_fitted(read_samples(tmp_path / "a.npz", MODEL), 1)
    assert_fitted(read_samples(str(tmp_path), MODEL), 2)
    assert_fitted(read_samples(FEED, MODEL), 1)
    assert_fitted(read_samples((FEED for _ in range(3)), MODEL), 3)


def test_hidden_files_and_any_case(tmp_path):
    np.savez(tmp_path / "a.npz", X=FEED["x"], Ids=FEED["ids"])
    (tmp_path / "a.npz").rename(tmp_path / "A.NPZ")
    for name in ("._A.npz", ".DS_Store"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert_fitted(read_samples(tmp_path, MODEL), 1)


def test_an_npy_is_the_one_input(tmp_path):
    np.save(path := tmp_path / "a.npy", FEED["x"])
    single = load(parse("g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }"))
    assert [each["x"].shape for data in (path, tmp_path) for each in read_samples(data, single)] == [(3, 2)] * 2
    with pytest.raises(InputError, match="holds one array, and the model takes x, ids"):
        read_samples(path, MODEL)
    np.save(path, np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        read_samples(path, single)


SINGLE = load(parse("g (float[1] x) => (float[1] logits) { logits = Neg(x) }"))


def values(data):
    return [each["x"].item() for each in read_samples(data, SINGLE)]


@pytest.mark.parametrize("kind", ["array", "list", "torch"])
def test_a_generator_may_refill_its_buffer(kind):
    def refilled():
        feed = {"x": pytest.importorskip("torch").zeros(1) if kind == "torch" else np.zeros(1, np.float32)}
        feed = {"x": [0]} if kind == "list" else feed
        for number in range(3):
            feed["x"][0] = number
            yield feed

    assert values(refilled()) == [0, 1, 2]


def test_a_generator_may_refill_a_sequence():
    model = load(parse("g (seq(float[1]) x) => (int64 y) { y = SequenceLength(x) }"))
    feed = {"x": [np.zeros(1, np.float32)]}
    samples = read_samples((feed["x"][0].fill(number) or feed for number in range(3)), model)
    assert [each["x"][0].item() for each in samples] == [0, 1, 2]


@pytest.mark.parametrize(
    ("inputs", "others"),
    [
        ("a.npz more/b.npz more/deep/c.npy", ""),
        ("input.npy", "output.npy"),
        ("a.npz", "output.npy"),
        ("0.npy 1.npy", "expected_0.npy logits.npy outputs/0.npy"),
        ("x.npy x_long.npy", "golden.npy x_out.npy"),
        ("0/input_0.npy 1/input_0.npy", "0/output_0.npy 1/reference.npy"),
        ("a.npz", "pictures/cat.png"),
    ],
)
def test_a_folder_gives_all_its_inputs_and_names_what_it_skips(inputs, others, tmp_path, recwarn):
    for number, name in enumerate(f"{inputs} {others}".split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            np.savez(file, x=[number]) if name.endswith(".npz") else np.save(file, [number])
    (tmp_path / "loop").symlink_to(tmp_path)
    assert values(tmp_path) == list(range(len(inputs.split())))
    assert len(recwarn) == bool(others)
    assert all(f"'{name.split('/')[0]}" in str(recwarn[0].message) for name in others.split())


def test_arrays_with_the_names_of_the_inputs_are_one_sample(tmp_path):
    np.savez(tmp_path / "a.npz", **FEED)
    (tmp_path / "b").mkdir()
    for name, array in (FEED | {"y": FEED["x"]}).items():
        np.save(tmp_path / "b" / name, array)
    with pytest.warns(RuntimeWarning, match="no sample was taken from 'b/y.npy' in"):
        assert_fitted(read_samples(tmp_path, MODEL), 2)


def test_a_sample_that_the_original_refuses_is_named():
    model = parse("g (int64[n] ids) => (float[n,4] y) { e = Gather(t, ids)  y = MatMul(e, t) }", t=(4, 4))
    with pytest.raises(InputError, match="sample 2: the original does not run"):
        convert(model, check=True, data=[{"ids": [1]}, {"ids": [9]}, {"ids": [2]}])


def test_a_sample_may_leave_out_an_optional_input():
    text = "g (float[n,m,4] x, optional(float[4]) extra) => (float[n,m,4] y) { y = MatMul(x, w) }"
    data = {"x": np.random.default_rng(0).standard_normal((2, 3, 4))}
    assert convert(parse(text, w=(4, 4)), check=True, data=data).check.status == "passed"


def test_onnx_test_data(tmp_path):
    for number in range(2):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for index, array in enumerate(FEED.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{index}.pb")
    assert_fitted(read_samples(folder, MODEL), 1)
    assert_fitted(read_samples(tmp_path, MODEL), 2)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    assert_fitted(read_samples([{"x": torch.ones(3, 2, requires_grad=True), "ids": torch.arange(3)}], MODEL), 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"x": FEED["x"]}], "input 'ids' is missing"),
        ([FEED | {"x": np.ones((3, 5))}], r"input 'x' has shape \[3, 5\]"),
        ([], "no sample"),
        ([[1, 2]], "give a dict"),
        ("nowhere.npz", "does not exist"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        read_samples(data, MODEL)


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        read_samples(tmp_path / "a.npz", MODEL)


def test_an_npz_cannot_declare_more_than_it_holds(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="declares more"):
        read_samples(tmp_path / "a.npz", MODEL)


DECODER = parse(
    """g (int64[batch,new] tokens, int64[batch,total] keep, int64[batch,new] position_ids, float[batch,2,old,4] cache,
          int64[batch] lengths) => (float[batch,2,total,4] present, float[batch,total] p, float[batch,new,4] e) {
        e = Gather(table, tokens)  present = Concat<axis=2>(cache, cache)  b = Cast<to=9>(keep)
        f = Where(b, zero, fill)  p = Softmax(f) }""",
    table=(5, 4),
    zero=np.float32(0),
    fill=np.float32(-1e9),
)


def typed(proto):
    normalise(model := load(proto))
    return model


def test_generated_inputs_agree_with_each_other():
    right, left = generate_samples(typed(DECODER), {"old": 6, "tokens": (3, 10)})
    assert set(right["tokens"].flat) == set(range(5))
    assert (right["cache"].shape, right["keep"].shape) == ((3, 2, 6, 4), (3, 16))
    assert right["position_ids"][0].tolist() == list(range(6, 16)) and right["lengths"].tolist() == [10] * 3
    assert right["keep"][-1].tolist() == [1] * 12 + [0] * 4 == left["keep"][-1, ::-1].tolist()


@pytest.mark.parametrize(
    ("shapes", "message"), [({"batsh": 2}, "try batch"), ({"cache": (1, 3, 4, 4)}, "batchx2xoldx4")]
)
def test_a_wrong_shape_is_an_error(shapes, message):
    with pytest.raises(InputError, match=message):
        convert(DECODER, check=True, shapes=shapes)


def test_other_sizes_are_tried_when_the_model_refuses_the_first():
    text = "g (float[n,3,h,w] x) => (float[n,2] y) { p = MaxPool<kernel_shape=[112,112], strides=[112,112]>(x)  f = Flatten(p)  y = MatMul(f, k) }"
    assert convert(parse(text, k=(12, 2)), check=True).check.status == "passed"
    refusing = parse(text, k=(27, 2))
    with pytest.raises(ToleranceError, match="shapes="):
        convert(refusing, check=True)
    assert convert(refusing, check=True, shapes={"h": 336, "w": 336}).check.status == "passed"


def test_a_latent_is_generated_smaller_than_a_picture():
    result = convert(parse("g (float[n,4,h,w] x) => (float[n,4,h,w] y) { y = Conv(x, k) }", k=(4, 4, 1, 1)), check=True)
    assert result.check.status == "passed" and "h 16, 40" in str(result)


@pytest.mark.slow
def test_sizes_are_cut_where_attention_among_pixels_would_be_large():
    text = """g (float[n,3,h,w] x) => (float[n,p,4] y) { c = Conv(x, k)  f = Reshape(c, flat)  t = Transpose<perm=[0,2,1]>(f)
        s = MatMul(t, f)  a = Softmax(s)  y = MatMul(a, t) }"""
    result = convert(parse(text, k=(4, 3, 2, 2), flat=np.array([0, 4, -1])), check=True, target="onnx")
    assert result.check.status == "passed" and "h 32, 64;" in str(result)


def test_large_rows_are_not_tried_by_the_thousand():
    model = load(parse("g (float[items,3,1024,1024] x) => (float[items,3,1024,1024] y) { y = Relu(x) }"))
    assert max(each.batch for pair in last_resorts(model, roles_of(model), {}) for each in pair) == 1


@pytest.mark.parametrize("count", [5, 1000])
def test_the_first_axis_is_long_enough_for_a_topk_along_it(count):
    text = """g (float[batch,16] query, float[items,16] table) => (float[batch,?] y, int64[batch,?] found)
        { h = MatMul(query, w)  s = Gemm<transB=1>(h, table)  y, found = TopK(s, k) }"""
    assert convert(parse(text, w=(16, 16), k=np.array([count])), check=True).check.status == "passed"
