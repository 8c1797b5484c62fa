"""Each spelling of a norm or a GELU becomes one node with the same values; near misses stay as they are."""

import numpy as np
import pytest

from amp_convert import OpLists, pipeline
from amp_convert.check.checker import Criteria
from amp_convert.files.load import load
from amp_convert.options import Options
from amp_convert.pipeline.job import Job
from amp_convert.transforms.normalise import normalise
from helpers import convert, in_fp32, loads_on_cuda, op_counts, parse, precisions, weights_of, worst_error

NUMBERS = dict(
    one=1,
    two=2,
    three=3,
    half=0.5,
    minus_half=-0.5,
    eps=1e-3,
    n=16,
    zero=0,
    root2=2**0.5,
    rroot2=0.5**0.5,
    k=0.7978845608,
    c=0.044715,
    kc=0.0356774081,
    odd=1.5,
)
MEAN = "ReduceMean<axes=[-1]>"
CENTRE = f"mu = {MEAN}(h)  d = Sub(h, mu)"
ROOT = f"v = {MEAN}(sq)  e = Add(v, eps)  sd = Sqrt(e)"
AFFINE = "s = Mul(u, g)  t = Add(s, b)"

LAYER_NORMS = {
    "torch": f"{CENTRE}  sq = Pow(d, two)  {ROOT}  u = Div(d, sd)  {AFFINE}",
    "commuted": f"{CENTRE}  sq = Mul(d, d)  v = {MEAN}(sq)  e = Add(eps, v)  r = Pow(e, minus_half)  u = Mul(r, d)  s = Mul(g, u)  t = Add(b, s)",
    "twice centred": f"{CENTRE}  mu2 = ReduceMean<axes=[2]>(h)  d2 = Sub(h, mu2)  sq = Pow(d2, two)  {ROOT}  u = Div(d, sd)  {AFFINE}",
    "no affine": f"{CENTRE}  sq = Pow(d, two)  {ROOT}  t = Div(d, sd)",
    "unbiased": f"{CENTRE}  sq = Mul(d, d)  m = {MEAN}(sq)  v = Mul(m, odd)  e = Add(v, eps)  sd = Sqrt(e)  u = Div(d, sd)  {AFFINE}",
    "sums": f"z = ReduceSum(h, last)  mu = Div(z, n)  d = Sub(h, mu)  sq = Mul(d, d)  q = ReduceSum(sq, last)  v = Div(q, n)  e = Add(v, eps)  sd = Sqrt(e)  u = Div(d, sd)  {AFFINE}",
    "flax": f"{CENTRE}  sq = Mul(h, h)  m2 = {MEAN}(sq)  mm = Mul(mu, mu)  raw = Sub(m2, mm)  v = Max(zero, raw)  e = Add(v, eps)  sd = Sqrt(e)  r = Reciprocal(sd)  rg = Mul(r, g)  s = Mul(d, rg)  t = Add(s, b)",
    "keras": f"{CENTRE}  sq = Mul(d, d)  {ROOT}  r = Reciprocal(sd)  rg = Mul(r, g)  a = Mul(h, rg)  m = Mul(mu, rg)  o = Sub(b, m)  t = Add(a, o)",
    "two axes": "mu = ReduceMean<axes=[1,2]>(h)  d = Sub(h, mu)  sq = Pow(d, two)  v = ReduceMean<axes=[-2,-1]>(sq)  e = Add(v, eps)  sd = Sqrt(e)  t = Div(d, sd)",
}
RMS_NORMS = {
    "t5": f"sq = Pow(h, two)  {ROOT}  r = Div(one, sd)  u = Mul(h, r)  t = Mul(g, u)",
    "llama": f"w32 = Cast<to=1>(h)  sq = Pow(w32, two)  {ROOT}  r = Reciprocal(sd)  u = Mul(w32, r)  back = Cast<to=1>(u)  t = Mul(g, back)",
    "gemma": f"sq = Mul(h, h)  {ROOT}  u = Div(h, sd)  g1 = Add(one, g)  t = Mul(u, g1)",
    "unit length": "sq = Mul(h, h)  v = ReduceSum(sq, last)  e = Add(v, eps)  sd = Sqrt(e)  t = Div(h, sd)",
}
GELUS = {
    "torch": "a = Div(h, root2)  f = Erf(a)  p = Add(f, one)  m = Mul(h, p)  t = Mul(m, half)",
    "halved first": "a = Mul(h, rroot2)  f = Erf(a)  p = Add(one, f)  m = Mul(half, h)  t = Mul(m, p)",
    "cdf": "a = Div(h, root2)  f = Erf(a)  p = Mul(f, half)  m = Add(p, half)  t = Mul(m, h)",
    "expanded": "a = Div(h, root2)  f = Erf(a)  m = Div(h, two)  p = Mul(m, f)  t = Add(m, p)",
    "tanh": "q = Pow(h, three)  r = Mul(q, c)  s = Add(h, r)  a = Mul(s, k)  f = Tanh(a)  p = Add(f, one)  m = Mul(h, half)  t = Mul(m, p)",
    "tanh, factored": "q = Mul(h, h)  r = Mul(q, kc)  s = Add(r, k)  a = Mul(h, s)  f = Tanh(a)  p = Add(f, one)  m = Mul(p, half)  t = Mul(h, m)",
    "tanh, bloom": "a = Mul(h, k)  q = Mul(h, c)  r = Mul(q, h)  s = Add(r, one)  z = Mul(a, s)  f = Tanh(z)  p = Add(f, one)  m = Mul(h, half)  t = Mul(m, p)",
}
FOLDS = [
    pytest.param(op, body, id=f"{op}-{name}")
    for op, table in (("LayerNormalization", LAYER_NORMS), ("RMSNormalization", RMS_NORMS), ("Gelu", GELUS))
    for name, body in table.items()
]
NEAR_MISSES = [
    LAYER_NORMS["torch"].replace("Pow(d, two)", "Pow(h, two)"),
    LAYER_NORMS["torch"].replace("e = Add(v, eps)  sd = Sqrt(e)", "e = Sqrt(v)  sd = Add(e, eps)"),
    LAYER_NORMS["torch"].replace("Div(d, sd)", "Div(h, sd)"),
    LAYER_NORMS["torch"].replace("Div(d, sd)", "Mul(d, sd)"),
    GELUS["torch"].replace("root2", "odd"),
    GELUS["torch"].replace("Mul(h, p)", "Mul(x, p)"),
    GELUS["tanh"].replace("three", "two"),
]


def around(body, opset=17):
    text = f"g (float[b,3,16] x) => (float[b,3,16] y) {{ h = MatMul(x, w)  {body}  y = MatMul(t, w) }}"
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    return parse(text, opset, w=(16, 16), g=(16,), b=(16,), last=np.int64([-1]), **numbers)


def folded(model, **choices):
    """The ops after folding, and the folded fp32 model."""
    graph, options = load(model), Options(OpLists.preset(), **choices)
    normalise(graph)
    pipeline.run(job := Job(graph, graph, options, Criteria(0)), pipeline.PREPARE)
    ops = [node.op_type for node in job.model.graph]
    pipeline.run(job, [pipeline.stages.finalize])
    return ops, job.model


@pytest.mark.parametrize(("op", "body"), FOLDS)
@pytest.mark.parametrize(("target", "opset"), [("cuda", 13), ("onnx", 17)])
def test_a_spelling_folds_exactly(op, body, target, opset):
    model = around(body, opset)
    ops, exact = folded(model, target=target)
    assert ops == ["MatMul", op, "MatMul"]
    assert worst_error(model, exact) < 1e-5
    result = convert(model, target=target)
    assert not in_fp32(result) and worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize("body", NEAR_MISSES)
def test_a_near_miss_is_not_folded(body):
    assert not {"LayerNormalization", "RMSNormalization", "Gelu"} & set(folded(around(body))[0])


@pytest.mark.parametrize("choice", [{"exclude": "sq"}, {"lists": OpLists.preset().move(fp32="Pow")}])
def test_no_fold_crosses_a_users_choice(choice):
    assert "sq" in in_fp32(convert(around(LAYER_NORMS["torch"]), **choice))


def test_units_are_standard_ops_where_the_opset_has_them():
    for op, body in (("RMSNormalization", RMS_NORMS["t5"]), ("Gelu", GELUS["tanh"])):
        assert op_counts(convert(around(body), opset=23, target="onnx").model) == {"Cast": 2, "MatMul": 2, op: 1}


@pytest.mark.dry_run
def test_spelled_out_norms_load_however_they_are_planned(tmp_path):
    bodies = {"layer": LAYER_NORMS["torch"], "rms": f"sq = Pow(h, two)  {ROOT}  u = Div(h, sd)  t = Mul(u, g)"}
    plans = {
        "default": {},
        "lists": {"lists_only": True},
        "kept": {"fp32_ops": ["LayerNormalization", "RMSNormalization"]},
    }
    models = {
        f"{kind}-{plan}-{dtype}-{opset}": convert(around(body, 13), dtype=dtype, opset=opset, **options).model
        for kind, body in bodies.items()
        for plan, options in plans.items()
        for dtype in ("fp16", "bf16")
        for opset in (13, 17, 21)
    }
    for name, result in loads_on_cuda(models, tmp_path).items():
        assert not result["cpu_float"], name
        if "default" in name:
            assert result["casts"] == 2 and "Pow" not in result["ops"], name


STATISTICS = dict(g=(4,), b=(4,), mean=(4,), variance=np.float32([0.5, 2, 3e5, 1e-4]))


@pytest.mark.parametrize(
    ("shapes", "layer", "weights"),
    [
        (("1,4,5,5", "1,4,5,5"), "Conv<pads=[1,1,1,1], group=2>(x, w, bias)", (4, 2, 3, 3)),
        (("1,2,5,5", "1,4,5,5"), "Conv(x, w)", (4, 2, 1, 1)),
        (("1,6,5", "1,4,6"), "ConvTranspose<group=2>(x, w, bias)", (6, 2, 2)),
        (("3,5", "3,4"), "Gemm<beta=0.5>(x, w, bias)", (5, 4)),
        (("3,5", "3,4"), "Gemm<transB=1, alpha=2.0>(x, w)", (4, 5)),
    ],
)
def test_batch_norm_goes_into_the_layer_before_it(shapes, layer, weights):
    text = f"g (float[{shapes[0]}] x) => (float[{shapes[1]}] y) {{ h = {layer}  y = BatchNormalization(h, g, b, mean, variance) }}"
    model = parse(text, w=weights, bias=(4,), **STATISTICS)
    ops, exact = folded(model)
    assert len(ops) == 1 and worst_error(model, exact) < 1e-6


@pytest.mark.parametrize("bias", ["h = Identity(p)", "h = Add(p, bias)"])
@pytest.mark.parametrize(
    ("move", "back", "is_folded"),
    [
        ("t = Flatten<axis=2>(h)", "size = Shape(h)  y = Reshape(n, size)", True),
        ("t = Reshape(h, rows)", "size = Shape(p)  y = Reshape(n, size)", True),
        ("t = Transpose<perm=[0,2,1]>(h)", "y = Transpose<perm=[0,2,1]>(n)", True),
        ("t = Transpose<perm=[1,0,2]>(h)", "y = Transpose<perm=[1,0,2]>(n)", False),
    ],
)
def test_batch_norm_goes_into_a_layer_on_tokens(bias, move, back, is_folded):
    text = f"""g (float[4,T,5] x) => (float[4,T,4] y) {{ p = MatMul(x, w)  {bias}  {move}
        n = BatchNormalization(t, g, b, mean, variance)  {back} }}"""
    model = parse(text, w=(5, 4), bias=(4,), rows=np.array([-1, 4]), **STATISTICS)
    result = convert(model).model
    counts = op_counts(result)
    assert counts["MatMul"] + counts["Gemm"] == 1 and is_folded == (not counts["BatchNormalization"] + counts["Mul"])
    assert worst_error(model, result) < 3e-3


def test_a_lone_batch_norm_folds_its_parameters_or_stays_fp32():
    text = "g (float[1,4,2,2] x) => (float[1,4,2,2] y) { h = Conv(x, w)  r = Relu(h)  y = BatchNormalization(r, g, b, mean, variance) }"
    model = parse(text, w=(4, 4, 1, 1), **STATISTICS)
    result = convert(model)
    assert precisions(result)["y"] == "fp16" and worst_error(model, result.model) < 2e-3
    assert convert(model, lists_only=True).plan.decisions["y"].rule == "fp32-params"
    mixed = convert(model, lists_only=True, target="onnx")
    assert precisions(mixed)["y"] == "fp16" and weights_of(mixed.model)["variance"].dtype == np.float32
