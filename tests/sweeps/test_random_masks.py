"""Seeded random masks, of any fills and spellings: each row is the original's, though most rows keep no key."""

import random

import numpy as np
import pytest
from transforms.test_empty_rows import CONSTANTS, FORMS, LEAST, SOFTMAX, WEIGHTS, ZEROING, layer

from helpers import convert, parse, run_emulated, run_plain

FILLS = (-20, -100, -1e3, -1e4, -3e4, -65504, -1e9, -1e10, -1e30, LEAST, -np.inf)
BIASES = ("b# = Where(keep#, zero, fill#)", "f# = Cast<to=1>(keep#)  n# = Sub(one, f#)  b# = Mul(n#, fill#)")


def draw(rng):
    fills, lines, biases, scores = rng.choices(FILLS, k=rng.choice((1, 2, 2, 2, 3))), [], [], "s"
    for number, fill in enumerate(fills):
        bias, way = BIASES[fill > -np.inf and rng.random() < 0.5], rng.choice(("select", "add", "sum first"))
        if way == "select":
            lines.append(f"s# = Where(keep#, {scores}, fill#)")
        else:
            lines.append(f"{bias}  s# = Add({scores}, b#)" if way == "add" else bias)
        lines[-1] = lines[-1].replace("#", str(number))
        biases += [f"b{number}"] * (way == "sum first")
        scores = scores if way == "sum first" else f"s{number}"
    for number in range(1, len(biases)):
        lines.append(f"t{number} = Add({biases[number - 1]}, {biases[number]})")
        biases[number] = f"t{number}"
    lines.append(f"u = Add({scores}, {biases[-1]})" if biases else f"u = Identity({scores})")
    lines += [rng.choice(("m = Identity(u)", "m = Identity(u)", "m = Mul(u, scale)")), rng.choice((SOFTMAX, ZEROING))]
    masks = ", ".join(f"bool[B,1,T,K] keep{number}" for number in range(len(fills)))
    text = f"""g (float[B,T,16] x, float[B,K,16] context, {masks}) => (float[B,T,16] y) {CONSTANTS}
        {{ {layer("  ".join(lines), "context")} }}"""
    return (
        parse(text, **{f"fill{number}": np.float32(fill) for number, fill in enumerate(fills)}, **WEIGHTS),
        fills,
        lines,
    )


# The later seeds draw the rare mixtures that have rules of their own in `Fills.are_mixed`.
@pytest.mark.parametrize("seed", [*range(40), 93, 120, 274, 290, 324, 408, 576, 630, 807])
def test_every_row_is_the_originals(seed):
    (model, fills, lines), rng = draw(choices := random.Random(seed)), np.random.default_rng(seed)
    feed = {"x": rng.standard_normal((3, 9, 16), "f"), "context": rng.standard_normal((3, 7, 16), "f")}
    feed |= {f"keep{number}": rng.random((3, 1, 9, 7)) < 0.25 for number in range(len(fills))}
    form = choices.choice(["cuda", *FORMS])
    expected, actual = run_plain(model, feed)["y"], run_emulated(convert(model, **FORMS[form]).model, feed)["y"]
    rows = np.isfinite(expected).all(-1)
    errors = np.linalg.norm(actual[rows] - expected[rows], axis=-1)
    assert (errors < 3e-2 * np.linalg.norm(feed["context"], axis=-1).mean()).all(), (form, fills, lines)
