"""A model with choices to make, and a clock that favours some."""

import time

import numpy as np

from amp_convert.tuning.variants import Variants
from helpers import parse

LAYER = """g (float[B, S, 32] x) => (float[B, S, 32] y) {
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) q4 = Reshape(q, split) k4 = Reshape(k, split)
    v4 = Reshape(v, split) qh = Transpose<perm=[0, 2, 1, 3]>(q4) kh = Transpose<perm=[0, 2, 3, 1]>(k4)
    vh = Transpose<perm=[0, 2, 1, 3]>(v4) s = MatMul(qh, kh) t = Mul(s, scale) p = Softmax<axis=-1>(t)
    c = MatMul(p, vh) d = Transpose<perm=[0, 2, 1, 3]>(c) e = Reshape(d, join) o = MatMul(e, wo) r = Add(o, e)
    y = LayerNormalization(r, gamma, beta) }"""


def layer(*, is_masked=False, sizes="B, S"):
    text = LAYER
    if is_masked:
        text = text.replace("32] x)", "32] x, bool[B, 1, 1, S] mask)")
        text = text.replace(
            "p = Softmax<axis=-1>(t)", "b = Where(mask, zero, fill) u = Add(t, b) p = Softmax<axis=-1>(u)"
        )
    text = text.replace("[B, S,", f"[{sizes},")
    weights = dict.fromkeys(("wq", "wk", "wv", "wo"), (32, 32)) | {"gamma": (32,), "beta": (32,)}
    weights |= {"zero": np.float32(0), "fill": np.float32(-1e4)} if is_masked else {}
    return parse(text, split=np.array([0, 0, 2, 16]), join=np.array([0, 0, 32]), scale=np.float32(0.25), **weights)


def favour(monkeypatch, *names):
    """Everything really runs, but a call takes 8 ms by the clock, and half as long for each of these choices."""
    now, session, warmed = [0.0], Variants.session, Variants.warmed

    def timed_session(self, candidate, stack):
        result = session(self, candidate, stack)
        chosen = ["fp32"] if candidate is None else [each.name for each in candidate]
        result.seconds = 0.008 / 2 ** len(set(chosen) & set(names))
        return result

    def timed_call(self, session):
        warmed(self, session)
        return lambda: now.append(now.pop() + session.seconds)

    monkeypatch.setattr(Variants, "session", timed_session)
    monkeypatch.setattr(Variants, "warmed", timed_call)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
