"""Damaged files of each kind. Each is taken, or refused in one line. MUTATIONS=20 runs twenty times as many."""

import copy
import io
import json
import os
import random
import zipfile

import numpy as np
import onnx
import pytest

from amp_convert import convert_model
from amp_convert.errors import AmpConvertError
from amp_convert.files.load import load
from amp_convert.samples.given import read_samples
from amp_lists import ListError, OpLists
from helpers import CASES, ROOT, parse

TIMES = int(os.environ.get("MUTATIONS", 1))
STORED = ROOT / "tests" / "stored"
NUMBERS = [-(2**63), -1000, -3, -1, 0, 1, 2, 7, 99, 2**31, 2**62]
VALUES = [
    None,
    True,
    "",
    "x",
    "\ud800",
    0.5,
    1e308,
    float("nan"),
    10**400,
    [],
    [[]],
    [None],
    ["x"],
    {},
    {"x": 1},
    *NUMBERS,
]


def survives(count, attempt):
    """`attempt` gets a seeded generator, and reads one mutant."""
    refusals = 0
    for seed in range(count * TIMES):
        try:
            attempt(random.Random(seed))
        except (AmpConvertError, ListError) as error:
            assert "\n" not in str(error), seed
            refusals += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0 < refusals < count * TIMES


def with_damaged_bytes(rng, contents, within=None):
    at = rng.randrange(min(len(contents), within or len(contents)))
    inserted = rng.choice([b"", bytes([rng.randrange(256)]), bytes([rng.choice(contents)]), b"9" * rng.choice([1, 30])])
    return contents[:at] + inserted + contents[at + rng.choice([0, len(inserted), len(inserted), 5]) :]


def with_a_wrong_field(rng, document):
    document = owner = copy.deepcopy(document)
    while True:
        key = rng.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
        if not (isinstance(owner[key], dict | list) and owner[key] and rng.random() < 0.9):
            break
        owner = owner[key]
    if rng.random() < 0.1:
        del owner[key]
    else:
        owner[key] = rng.choice(NUMBERS if isinstance(owner[key], int | float) and rng.random() < 0.6 else VALUES)
    return document


def with_a_wrong_node(rng, model):
    model = copy.deepcopy(model)
    node = rng.choice(model.graph.node)
    names = rng.choice([node.input, node.input, node.output])
    kind = rng.randrange(6)
    if kind == 0 and names:
        del names[rng.randrange(len(names))]
    elif kind == 1 and names:
        names[rng.randrange(len(names))] = rng.choice(
            ["", *(each.name for each in (*model.graph.input, *model.graph.initializer))]
        )
    elif kind == 2:
        node.input.append(model.graph.input[0].name)
    elif kind == 3:
        node.op_type = rng.choice(model.graph.node).op_type
    elif onnx.defs.has(node.op_type) and (
        known := sorted(onnx.defs.get_schema(node.op_type, model.opset_import[0].version).attributes)
    ):
        name, number = rng.choice(known), rng.choice(NUMBERS)
        kept = [each for each in node.attribute if each.name != name]
        del node.attribute[:]
        value = rng.choice([number, number, number, [number], [0, number], [number] * 4, 0.5, "x", b"\xff"])
        node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    return model


def use(model, **options):
    result = convert_model(model, check=False, force=True, **options)
    assert str(result) and result.model.opset_import


@pytest.mark.parametrize("name", ["layer_scale_overflow.plan-1", "group_norm_silu.plan-2", "layer_scale_overflow.new"])
def test_plans(tmp_path, name):
    model, path = STORED / "plans" / f"{name.partition('.')[0]}.onnxtxt", tmp_path / "plan.json"
    if name.endswith("new"):
        convert_model(model).save_plan(path)
    document = json.loads((path if path.exists() else STORED / "plans" / f"{name}.json").read_text())

    def attempt(rng):
        path.write_text(json.dumps(with_a_wrong_field(rng, document)))
        use(model, plan=path)

    survives(80, attempt)


def test_list_files(tmp_path):
    text = b"""format = 1\ndtype = "fp16"\npreset = "default"\n[defaults.added]\n"neutral" = ["Exp"]\n[lists]\nchosen = ["Exp"]
[replace]\nfp32-params = {Resize = ["roi"]}\n[move]\nfp32 = ["Relu"]\nconditional-fp32 = [["Resize", "mode", ["cubic"]], "Gemm:alpha=2"]\n"""
    wrong = [
        b"1",
        b"nan",
        b"true",
        b"[]",
        b"[[]]",
        b"{}",
        b"{a = 1}",
        b"1979-05-27",
        b'""',
        b"0x" + b"f" * 5000,
        b"9" * 400,
    ]

    def attempt(rng):
        parts = text.split(b'"')
        at = rng.randrange(1, len(parts), 2)
        swapped = b'"'.join(parts[:at]) + rng.choice(wrong) + b'"'.join(parts[at + 1 :])
        (tmp_path / "lists.toml").write_bytes(rng.choice([swapped, with_damaged_bytes(rng, text)]))
        assert OpLists.load(tmp_path / "lists.toml").to_toml()

    survives(200, attempt)


@pytest.mark.parametrize("kind", ["x.npy", "x.npz", "packed.npz", "header.npz", "input_0.pb"])
def test_samples(tmp_path, kind):
    model, array, buffer = (
        load(parse("g (float[n,2] x) => (float[n,2] y) { y = Relu(x) }")),
        np.ones((3, 2), "f"),
        io.BytesIO(),
    )
    if kind.endswith(".pb"):
        buffer.write(onnx.numpy_helper.from_array(array).SerializeToString())
    elif kind in ("x.npy", "header.npz"):
        np.save(buffer, array)
    else:
        (np.savez if kind == "x.npz" else np.savez_compressed)(buffer, x=array)

    def attempt(rng):
        damaged = with_damaged_bytes(rng, buffer.getvalue())
        (tmp_path / kind).write_bytes(damaged)
        if kind == "header.npz":  # With a checksum that fits.
            with zipfile.ZipFile(tmp_path / kind, "w") as archive:
                archive.writestr("x.npy", damaged)
        assert read_samples(tmp_path, model)[0]["x"].dtype == np.float32

    survives(200, attempt)


@pytest.fixture(scope="module")
def models():
    return [
        onnx.parser.parse_model(path.read_text())
        for path in sorted(CASES.glob("*/*.onnxtxt"))
        if path.stat().st_size < 6000
    ]


def test_nodes(models):
    survives(200, lambda rng: use(with_a_wrong_node(rng, rng.choice(models))))


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt"])
def test_model_files(tmp_path, models, suffix):
    def attempt(rng):
        model, path = rng.choice(models), tmp_path / f"model{suffix}"
        contents = model.SerializeToString() if suffix == ".onnx" else onnx.printer.to_text(model).encode()
        path.write_bytes(with_damaged_bytes(rng, contents))
        use(path)

    survives(100, attempt)
