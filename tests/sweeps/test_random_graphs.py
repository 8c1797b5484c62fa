"""Seeded random graphs with bodies and shared weights, converted with random lists and exclusions."""

import random
from collections import Counter

import onnx
import onnxruntime
import pytest

from amp_convert import OpLists
from helpers import all_nodes, convert, loads_on_cuda, parse, standard_feed, worst_error

STEPS = [
    *["{y} = MatMul({a}, {w})"] * 4,
    "{y} = Gemm({a}, {w}, {w})",
    "{y} = Add({a}, {b})",
    "{y} = Add({a}, {w})",
    "{y} = Mul({a}, half)",
    "{y} = Max({a}, {b}, {w})",
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Softmax({a})",
    "{y} = Transpose({a})",
    "{y} = Transpose({w})",
    "{y} = Identity({a})",
    "{y} = Cast<to=1>({a})",
    "{y} = CastLike({a}, {b})",
    "{y} = Where(flag, {a}, {b})",
    "{y} = LayerNormalization({a}, gain, gain)",
    "{y} = Gather({a}, order)",
    "{y}t = Tanh({a})  {y} = Exp({y}t)",
    "{y}h = Cast<to=10>({a})  {y} = Cast<to=1>({y}h)",
    "{y}d = Cast<to=11>({a})  {y}n = Neg({y}d)  {y} = Cast<to=1>({y}n)",
    "{y}r = ReduceMean<axes=[0]>({a})  {y}s = Shape({b})  {y} = Expand({y}r, {y}s)",
    "{y}c = Concat<axis=0>({a}, {b})  {y}u, {y} = Split({y}c)",
    "{y}q = SequenceConstruct({a}, {b})  {y} = SequenceAt({y}q, one)",
    "{y}s = Shape({a})  {y}k = ConstantOfShape<value=float[1] {{0.25}}>({y}s)  {y} = Add({y}k, {a})",
    "{y}f = Cast<to=1>(flag)  {y} = Mul({y}f, {a})",
    "{y}m = Where(flag, half, fill)  {y}a = Add({a}, {y}m)  {y} = Softmax({y}a)",
    "{y} = If(flag) <then_branch = t () => (float[4,4] {y}t) {{ {first} }}, else_branch = e () => (float[4,4] {y}e) {{ {second} }}>",
    '{y} = Loop(one, "", {a}) <body = l (int64 {y}i, bool {y}c, float[4,4] {y}x) => (bool {y}d, float[4,4] {y}l) {{ {y}d = Identity({y}c)  {loop} }}>',
]
MOVABLE = [
    "MatMul",
    "Gemm",
    "Add",
    "Mul",
    "Relu",
    "Softmax",
    "Transpose",
    "Identity",
    "Cast",
    "Exp",
    "If",
    "Concat",
    "Shape",
    "Where",
]


def statements(rng, known, last, count, depth=0):
    known, lines = list(known), []
    for name in [*(f"{last}_{index}" for index in range(count - 1)), last]:
        step = rng.choice(STEPS if depth < 2 else STEPS[:-2])
        inner = {
            slot: statements(rng, known + [f"{name}x"] * (slot == "loop"), name + suffix, rng.randint(1, 3), depth + 1)
            for slot, suffix in (("first", "t"), ("second", "e"), ("loop", "l"))
            if f"{{{slot}}}" in step
        }
        lines.append(step.format(y=name, a=rng.choice(known[-3:]), b=rng.choice(known), w=rng.choice("vw"), **inner))
        known.append(name)
    return "\n".join(lines)


def draw(seed):
    rng = random.Random(seed)
    body = statements(rng, ["x", "z"], "y", 14)
    outputs = ", ".join(f"float[4,4] {name}" for name in ["y", *(f"y_{index}" for index in rng.sample(range(13), 3))])
    constants = "<float half = {0.5}, float fill = {-1e9}, int64 one = {1}, int64[4] order = {3, 1, 2, 0}>"
    text = f"g (float[4,4] x, float[4,4] z, bool flag) => ({outputs}) {constants} {{ {body} }}"
    model = parse(text, v=(4, 4), w=(4, 4), gain=(4,))
    for node in all_nodes(model.graph):
        node.name = f"make_{node.output[-1]}"
    dtype = rng.choice(["fp16", "fp16", "bf16"])
    ops = rng.sample(MOVABLE, 4)
    lists = OpLists.preset(rng.choice(["default", "default", "mxnet", "pytorch"]), dtype)
    if rng.random() < 0.6:
        lists = lists.move(lower_precision=ops[0], fp32=ops[1], neutral=ops[2], widest_type=ops[3])
    options = {
        "lists": lists,
        "exclude": [f"make_{value.name}" for value in model.graph.output if rng.random() < 0.2],
        "lists_only": rng.random() < 0.3,
        "keep_fp32_weights": rng.random() < 0.2,
        "io_dtype": rng.choice(["keep", "keep", "low"]),
    }
    return model, options


def shuffled(model, rng):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.node[:]
    copy.graph.node.extend(rng.sample(list(model.graph.node), len(model.graph.node)))
    return copy


def census(model):
    return Counter(
        (node.op_type, *(each.i for each in node.attribute if each.name == "to")) for node in all_nodes(model.graph)
    )


@pytest.mark.parametrize("seed", range(150))
def test_properties(seed):
    model, options = draw(seed)
    result = convert(model, **options)
    converted, is_fp16 = result.model, options["lists"].dtype == "fp16"
    assert [each.name for each in converted.graph.output] == [each.name for each in model.graph.output]
    if is_fp16:
        onnxruntime.InferenceSession(converted.SerializeToString())
    assert worst_error(model, converted, standard_feed(model)) < (3e-2 if is_fp16 else 0.25)

    added = [
        node for node in all_nodes(converted.graph) if node.op_type == "Cast" and not node.name.startswith("make_")
    ]
    assert max(Counter((node.input[0], node.attribute[0].i) for node in added).values(), default=1) == 1
    assert not {node.input[0] for node in added} & {node.output[0] for node in added}

    other = convert(shuffled(model, random.Random(seed)), **options)
    assert census(other.model) == census(converted)
    if options["lists_only"]:  # Otherwise either of two equal nodes may be the one that is kept.
        assert other.plan.decisions == result.plan.decisions
    assert convert(converted, **options).model == converted


@pytest.mark.dry_run
def test_random_graphs_load_on_cuda(tmp_path):
    drawn = {f"seed{seed}": draw(seed) for seed in range(150)}
    assert (
        len(
            loads_on_cuda({name: convert(model, **options).model for name, (model, options) in drawn.items()}, tmp_path)
        )
        == 150
    )
