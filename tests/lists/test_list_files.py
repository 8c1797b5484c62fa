import random

import click
import pytest
from click.testing import CliRunner

from amp_convert.cli import lists as cli
from amp_lists import ListError, OpLists

DEFAULT = OpLists.preset()


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "lists.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return OpLists.load(path, **options)

    return load


def from_flags(*flags):
    command = click.command()(cli.list_options(lambda **options: (cli.lists_from(options), options)))
    (dtype, lists), left = command.main(list(map(str, flags)), standalone_mode=False)
    assert left == {} and dtype == lists.dtype
    return lists


@pytest.mark.parametrize("seed", range(30))
def test_any_lists_load_again_equal(seed, load):
    rng = random.Random(seed)
    lists = OpLists.preset(rng.choice(["default", "mxnet", "pytorch"]), rng.choice(["fp16", "bf16"]))
    ops = ["Add", "Conv", "Resize", "Softmax", "Relu", "SoftmaxCrossEntropyLoss", "And", "com.microsoft.CDist"]
    entries = dict.fromkeys(("lower_precision", "neutral", "fp32", "widest_type", "loss_outputs"), ops)
    entries["conditional_fp32"] = [
        "Resize:mode=cubic",
        "Conv:kernel_shape=[1,1],[3,3]",
        "Elu:alpha=0.1",
        ("Einsum", "equation", ["ij,jk->ik", "ii->i"]),
    ]
    entries["fp32_params"] = ["Clip:min,max", "Resize:roi"]
    for _ in range(5):
        name = rng.choice(sorted(entries))
        lists = rng.choice([lists.move, lists.replace])(**{name: rng.sample(entries[name], rng.randint(0, 2))})
        assert load(lists.to_toml()) == lists


def test_an_op_moved_in_a_printed_file_is_chosen(load):
    text = DEFAULT.to_toml().replace('    "Sigmoid",\n', "").replace("\nfp32 = [", '\nfp32 = ["Sigmoid",')
    assert load(text) == DEFAULT.move(fp32=["Sigmoid"])
    edited = load(DEFAULT.to_toml().replace("cubic", "linear"))
    assert edited == DEFAULT.replace(conditional_fp32=["Resize:mode=linear"])


def test_a_file_from_windows(load):
    text = 'format = "1"\ndtype = "Half"\n[Move]\nFP32 = ["sigmoid", "TANH"]\nlower_precision = "softmax"\n'
    lists = load(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert lists == DEFAULT.move(fp32=["Sigmoid", "Tanh"], lower_precision=["Softmax"])


def test_replace_and_move_tables(load):
    text = """format = 1
        preset = "mxnet"
        [replace]
        lower-precision = ["Conv"]
        [move]
        conditional-fp32 = [["Gelu", "approximate", ["tanh"]]]"""
    expected = OpLists.preset("mxnet", "bf16").replace(lower_precision=["Conv"])
    assert load(text, dtype="bf16") == expected.add_condition("Gelu", "approximate", "tanh")


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "start it with the line `format = 1`"),
        ("format = 2\nnew = 1", "upgrade amp-convert"),
        ("format = 1\n[move", "not valid TOML"),
        ("format = 1".encode("utf-16"), "save the list file as UTF-8"),
        ('format = 1\nfp32 = ["Exp"]', r"put it under \[move\]"),
        ("format = 1\nmove = 3", "move must be a table"),
        ("format = 1\n[mvoe]", "did you mean move"),
        ('format = 1\ndtype = "bf16"', "its dtype is bf16, but fp16 was asked for"),
        ('format = 1\n[move]\nfp32 = ["Sofmax"]', "lists.toml: unknown op 'Sofmax'; did you mean Softmax"),
        ('format = 1\n[move]\nfp32 = ["Add"]\nFP32 = ["Mul"]', "given twice"),
        ('format = 1\n[move]\nfp32 = ["Add"]\n[replace]\nneutral = ["Add"]', "Add is in two lists"),
        ("format = 1\n[move]\nfp32-params = 3", "expected names"),
        (DEFAULT.to_toml().replace("\nfp32 = [", '\nfp32 = ["Relu",'), "Relu is in two lists"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_file_gives_one_line(text, message, load):
    with pytest.raises(ListError, match=message) as error:
        load(text, dtype="fp16")
    assert "\n" not in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(ListError, match="cannot read the list file"):
        OpLists.load(tmp_path / "none.toml")


def test_flags_take_commas_or_repeat():
    expected = DEFAULT.move(fp32=["Add", "Mul"], lower_precision=["Exp"], neutral=["Log"], widest_type=["Pow"])
    others = ["--low", "EXP", "--neutral", "Log", "--widest", "Pow", "--dtype", "half"]
    assert (
        from_flags("--fp32", "add, mul", *others) == from_flags("--fp32", "Add", "--fp32", "Mul", *others) == expected
    )


def test_condition_and_replace_flags():
    lists = from_flags(
        *("--fp32-if", "Resize:mode=linear,nearest,MaxPool:kernel_shape=[3,3]"),
        *("--replace", "lower-precision=Conv", "--replace", "lower_precision=Gemm", "--replace", "fp32="),
    )
    assert list(map(str, lists.conditional_fp32)) == ["MaxPool:kernel_shape=[3,3]", "Resize:mode=cubic,linear,nearest"]
    assert lists.lower_precision == {"Conv", "Gemm"} and not lists.fp32


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--low", "Add", "--fp32", "Add"], "Add is in two lists"),
        (["--replace", "fp32=Add", "--low", "Add"], "Add is in two lists"),
        (["--replace", "Conv"], "write LIST=OPS"),
        (["--preset", "torch"], "did you mean pytorch"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ListError, match=message):
        from_flags(*flags)


def test_an_equation_keeps_its_commas():
    lists = from_flags("--fp32-if", "Einsum:equation=ij,jk->ik")
    assert lists.condition_met("Einsum", {"equation": "ij,jk->ik"}, 17)


def test_the_command_prints_a_file_that_flags_apply_on(tmp_path):
    flags = ["--dtype", "bfloat16", "--preset", "PyTorch", "--fp32", "Add,Mul"]
    path = tmp_path / "lists.toml"
    path.write_text(CliRunner().invoke(cli.lists, flags).output)
    assert from_flags("--lists", path) == from_flags(*flags)
    assert from_flags("--lists", path, "--low", "Add") == from_flags(*flags).move(lower_precision=["Add"])
