import dataclasses
import hashlib
import json
import random
from importlib.resources import files

import click
import pytest
from click.testing import CliRunner

from amp_convert.cli import options as cli
from amp_convert.cli.main import lists as lists_command
from amp_lists import Condition, ListError, OpLists, defaults, listfile, presets
from helpers import ROOT

DEFAULT = OpLists.preset()
# Both were printed by version 0.1.0, and one was then edited. They stand for users' files, so never print them again.
UNTOUCHED, EDITED = (ROOT / "tests" / "stored" / f"{name}.lists-1.toml" for name in ("untouched", "edited"))


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "lists.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return OpLists.load(path, **options)

    return load


@pytest.fixture
def release(monkeypatch):
    """Change the defaults as a later version might. Ops leave their lists for the named table, or for none."""

    def release(unlisted="", conditions=(), params=None, losses=None, **tables):
        named = defaults.ops(unlisted, *tables.values(), *(each.op for each in conditions))
        for name in ("LOWER_PRECISION", "NEUTRAL", "FP32", "WIDEST_TYPE"):
            ops = (defaults.ops(*getattr(defaults, name).values()) - named) | defaults.ops(tables.get(name, ""))
            monkeypatch.setattr(defaults, name, {"": " ".join(ops)})
        monkeypatch.setattr(defaults, "LISTED", (defaults.LISTED | named) - defaults.ops(unlisted))
        monkeypatch.setattr(defaults, "CONDITIONAL_FP32", (*defaults.CONDITIONAL_FP32, *conditions))
        monkeypatch.setattr(defaults, "FP32_PARAMS", defaults.FP32_PARAMS | (params or {}))
        monkeypatch.setattr(defaults, "LOSS_OUTPUTS", losses or defaults.LOSS_OUTPUTS)

    return release


CHANGES = {
    "none": {},
    "moved": dict(NEUTRAL="Softmax", FP32="Relu Add", WIDEST_TYPE="Gemm"),
    "new op": dict(FP32="ms.CDist"),
    "unlisted": dict(unlisted="Tanh"),
    "conditions": dict(conditions=[Condition("Resize", "antialias", ("1",)), Condition("Pad", "mode", ("wrap",))]),
    "params": dict(params={"Clip": "min max", "Resize": "roi scales sizes", "OneHot": "depth"}),
    "losses": dict(losses="NegativeLogLikelihoodLoss ReduceSum"),
}


@pytest.fixture(params=CHANGES)
def any_release(request, release):
    release(**CHANGES[request.param])


def moved_by_hand(text, op, to):
    line = f'    "{op}",\n'
    assert text.count(line) == 1
    return text.replace(line, "").replace(f"\n{to} = [", f'\n{to} = ["{op}",')


def from_flags(*flags):
    command = click.command()(cli.list_options(lambda **options: (cli.lists_from(options), options)))
    lists, given = command.main(list(map(str, flags)), standalone_mode=False)
    assert set(given) == set(cli.LIST_FLAGS)
    return lists


@pytest.mark.parametrize("seed", range(30))
def test_any_lists_load_again_equal(seed, load, release):
    rng = random.Random(seed)
    release(**list(CHANGES.values())[seed % len(CHANGES)])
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


def test_the_defaults_of_format_1_never_change():
    """Users' files are read against this data. To change a default, edit defaults.py or presets.py and nothing else."""
    data = json.loads(files("amp_lists").joinpath("format1.json").read_bytes())
    digest = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
    assert digest == "4ff087bdcdaeaf08b09ee13aa04c37a1482e1617e3c02763d0ac99508c504a10"


def test_an_untouched_file_gives_the_installed_preset(any_release):
    assert OpLists.load(UNTOUCHED) == listfile.parse(UNTOUCHED.read_text()) == OpLists.preset()


def test_an_edited_file_gives_the_installed_preset_and_the_edits(any_release, load):
    preset, lists = OpLists.preset("pytorch", "bf16"), OpLists.load(EDITED)
    expected = preset.move(fp32=["Exp", "Sigmoid"], widest_type=["LSTM"]).add_condition("Elu", "alpha", 0.5)
    expected = expected.replace(
        fp32_params={**preset.fp32_params, "Resize": preset.fp32_params["Resize"] - {"roi"}},
        loss_outputs=preset.loss_outputs - {"NegativeLogLikelihoodLoss"},
    )
    assert lists == dataclasses.replace(expected, chosen={"Elu", "Exp", "Sigmoid"})
    assert load(lists.to_toml()) == lists


def test_edits_outrank_new_defaults_for_the_same_ops(release):
    before = OpLists.load(EDITED)
    release(LOWER_PRECISION="Exp Sigmoid", FP32="Elu LSTM")
    assert OpLists.load(EDITED) == before


def test_a_chosen_op_gains_only_the_new_entries_that_suit_its_list(release, load):
    def edit(lists):
        return lists.move(neutral=["Pad", "ReduceSum"], fp32=["Log"]).add_condition("Resize", "mode", "linear")

    text = edit(DEFAULT).to_toml()
    release(**CHANGES["conditions"], losses=f"{defaults.LOSS_OUTPUTS} Log ReduceSum")
    assert load(text) == edit(OpLists.preset())


def test_an_op_moved_back_to_its_place_in_format_1_is_chosen(release, load):
    release(NEUTRAL="Softmax")
    text = moved_by_hand(OpLists.preset().to_toml(), "Softmax", "fp32")
    assert load(text) == OpLists.preset().move(fp32=["Softmax"])


def test_a_file_from_a_later_version_follows_the_next_one(any_release, release, load):
    text = OpLists.preset().to_toml()
    release(LOWER_PRECISION="Softmax ms.CDist", params={"Clip": "min"}, losses="Exp")
    assert load(text) == OpLists.preset()
    assert load(moved_by_hand(text, "Sigmoid", "fp32")) == OpLists.preset().move(fp32=["Sigmoid"])


@pytest.mark.parametrize("name", ["mxnet", "new"])
def test_a_preset_that_changes_or_is_newer_than_the_format(name, monkeypatch, load):
    monkeypatch.setitem(presets.PRESETS, name, {"bf16": {"fp32": "Relu"}})
    text = OpLists.preset(name, "bf16").to_toml()
    monkeypatch.setitem(presets.PRESETS, name, {"bf16": {"fp32": "Tanh"}})
    assert load(text) == OpLists.preset(name, "bf16")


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
        ("format = 1\n[defaults]\nadded = 3", "put it back as it was printed"),
        ('format = 1\n[defaults.added]\nfp32-params = ["Clip"]', "put it back as it was printed"),
        ("format = 1\n[defaults.removed]\nfp32 = [[]]", "put it back as it was printed"),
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
    path.write_text(CliRunner().invoke(lists_command, flags).output)
    assert from_flags("--lists", path) == from_flags(*flags)
    assert from_flags("--lists", path, "--low", "Add") == from_flags(*flags).move(lower_precision=["Add"])
