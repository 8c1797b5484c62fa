"""Tiny decoders with a cache, and an encoder-decoder in the files that Optimum writes."""

import numpy as np
import onnx

from helpers import parse, run_plain, weights_of

WORDS, WIDTH, HEADS = 48, 64, 4


def ints(*numbers):
    return np.array(numbers, np.int64)


def decoder(
    kv=2, depth=16, turned=16, *, bias=False, norm=False, window=0, angles="computed", scores="", layers=2, gated=False
):
    """`angles` are `computed` from the positions, `stored`, `counted` from the past's length, or `stretched` when late."""
    half, weights = turned // 2, {}
    frequencies = (100.0 ** -(np.arange(half) / half)).astype("f")
    tables = {
        "computed": "pf = Cast<to=1>(position_ids)",
        "counted": "row = Unsqueeze(rows, zero)  pf = Cast<to=1>(row)",
        "stretched": """p0 = Cast<to=1>(position_ids)  top = ReduceMax(p0)  late = Greater(top, far)
                        by = Where(late, two, one_f)  pf = Div(p0, by)""",
    }.get(angles, "")
    if tables:
        tables += (
            "  pc = Unsqueeze(pf, last)  a = Mul(pc, frequencies)  aa = Concat<axis=-1>(a, a)  c = Cos(aa)  s = Sin(aa)"
        )
    else:
        table = np.tile(np.arange(100, dtype="f")[:, None] * frequencies, 2)
        weights |= {"cosines": np.cos(table), "sines": np.sin(table)}
        tables = "c = Gather(cosines, position_ids)  s = Gather(sines, position_ids)"
    near = "edge = Sub(column, window)  near = Greater(keys, edge)  seen = And(before, near)"
    text = f"""x0 = Gather(table, input_ids)
        cached = Shape(past0k)  p = Gather(cached, second)  given = Shape(input_ids)  n = Gather(given, first)  t = Add(p, n)
        rows = Range(p, t, first)  keys = Range(none, t, first)  column = Unsqueeze(rows, last)
        before = LessOrEqual(keys, column)  {near if window else "seen = Identity(before)"}
        flags = Cast<to=9>(attention_mask)  real = Unsqueeze(flags, middle)  keep = And(seen, real)  mask = Where(keep, zero_f, lowest)
        {tables}  cos = Unsqueeze(c, one)  sin = Unsqueeze(s, one)"""
    for i in range(layers):
        for name, heads in (("q", HEADS), ("k", kv), ("v", kv)):
            x = f"{name}{i}"
            weights |= {
                f"w{x}": (WIDTH, heads * depth),
                f"b{x}": (heads * depth,),
                f"{x}heads": ints(0, 0, heads, depth),
            }
            text += f"\n{x}m = MatMul(x{i}, w{x})  {x}b = {f'Add({x}m, b{x})' if bias else f'Identity({x}m)'}  {x}r = Reshape({x}b, {x}heads)"
            normed = f"LayerNormalization({x}r, gain)" if norm and name != "v" else f"Identity({x}r)"
            text += f"  {x}n = {normed}  {x}t = Transpose<perm=[0,2,1,3]>({x}n)"
            if name != "v":
                text += f"""
                {x}f = Slice({x}t, zero, turned, last)  {x}rest = Slice({x}t, turned, end, last)
                {x}1 = Slice({x}f, zero, half, last)  {x}2 = Slice({x}f, half, end, last)  {x}3 = Neg({x}2)
                {x}4 = Concat<axis=-1>({x}3, {x}1)  {x}5 = Mul({x}f, cos)  {x}6 = Mul({x}4, sin)  {x}7 = Add({x}5, {x}6)
                {x}o = Concat<axis=-1>({x}7, {x}rest)"""
            if name != "q":
                text += f"""
                present{i}{name} = Concat<axis=2>(past{i}{name}, {x}{"o" if name == "k" else "t"})
                {x}u = Unsqueeze(present{i}{name}, third)  {x}e = Expand({x}u, group)  {x}all = Reshape({x}e, every)"""
        weights[f"wo{i}"] = (HEADS * depth, WIDTH)
        text += f"""
        kt{i} = Transpose<perm=[0,1,3,2]>(k{i}all)  r{i} = MatMul(q{i}o, kt{i})  s{i} = Mul(r{i}, scale)
        z{i} = {scores.format(f"s{i}") or f"Identity(s{i})"}  m{i} = Add(z{i}, mask)  p{i}p = Softmax<axis=-1>(m{i})
        o{i} = MatMul(p{i}p, v{i}all)  t{i} = Transpose<perm=[0,2,1,3]>(o{i})  j{i} = Reshape(t{i}, joined)
        y{i} = MatMul(j{i}, wo{i})  {f"h{i}" if gated else f"x{i + 1}"} = Add(x{i}, y{i})"""
        if gated:
            weights |= {f"wg{i}": (WIDTH, 96), f"wu{i}": (WIDTH, 96), f"wd{i}": (96, WIDTH)}
            weights |= {f"bg{i}": (96,), f"bu{i}": (96,)}
            for x in (f"g{i}", f"u{i}"):
                text += f"  {x}m = MatMul(h{i}, w{x})  {x} = {f'Add({x}m, b{x})' if bias else f'Identity({x}m)'}"
            text += f"""  g{i}s = Sigmoid(g{i})  g{i}a = Mul(g{i}, g{i}s)  f{i} = Mul(u{i}, g{i}a)
            d{i} = MatMul(f{i}, wd{i})  x{i + 1} = Add(h{i}, d{i})"""
    caches = [f"{i}{name}" for i in range(layers) for name in "kv"]
    pasts, presents = (
        ", ".join(f"float[batch,{kv},{length},{depth}] {side}{each}" for each in caches)
        for side, length in (("past", "past"), ("present", "total"))
    )
    table = np.random.default_rng(2).standard_normal((WORDS, WIDTH)).astype("f")
    numbers = {"zero_f": 0, "one_f": 1, "two": 2, "far": 5000, "lowest": -3e38, "scale": depth**-0.5}
    return parse(
        f"""g(int64[batch,new] input_ids, int64[batch,total] attention_mask, int64[batch,new] position_ids, {pasts})
            => (float[batch,new,{WORDS}] logits, {presents}) {{ {text}  logits = MatMul(x{layers}, head) }}""",
        table=table,
        head=np.ascontiguousarray(table.T),
        frequencies=frequencies,
        gain=np.linspace(0.5, 1.5, depth, dtype="f"),
        slopes=np.arange(HEADS, dtype="f").reshape(-1, 1, 1),
        **weights,
        **{name: np.float32(each) for name, each in numbers.items()},
        **{name: np.int64(each) for name, each in {"none": 0, "first": 1, "second": 2, "window": window}.items()},
        **{name: ints(each) for name, each in {"zero": 0, "one": 1, "third": 2, "last": -1, "half": half}.items()},
        turned=ints(turned),
        end=ints(depth),
        middle=ints(1, 2),
        group=ints(1, 1, HEADS // kv, 1, 1),
        every=ints(0, HEADS, -1, depth),
        joined=ints(0, 0, HEADS * depth),
    )


def at_opset(model, opset):
    """`decoder` for another opset. Before 13, Unsqueeze has its axes as an attribute; before 12, <= is no op."""
    model.opset_import[0].version, model.ir_version = opset, 11 if opset > 22 else 8
    constants, nodes = weights_of(model), []
    for node in model.graph.node:
        if node.op_type == "Unsqueeze" and opset < 13:
            node.attribute.append(onnx.helper.make_attribute("axes", constants[node.input.pop()].tolist()))
        if node.op_type == "LessOrEqual" and opset < 12:
            nodes.append(onnx.helper.make_node("Greater", node.input, ["after"]))
            node = onnx.helper.make_node("Not", ["after"], node.output)
        nodes.append(node)
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def step(model, new, past=0, batch=1):
    """A feed for `decoder`, with no padding and a cache of noise."""
    rng = np.random.default_rng(0)
    feed = {
        "input_ids": rng.integers(0, WORDS, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }
    for value in model.graph.input[3:]:
        _, heads, _, depth = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
        feed[value.name] = rng.standard_normal((batch, heads, past, depth)).astype("f")
    return feed


def logits_of(model, tokens):
    """Of one whole text, by plain ONNX Runtime."""
    return run_plain(model, step(model, len(tokens)) | {"input_ids": np.array([tokens])})["logits"][0]


def _attend(name, q, k, v, mask=""):
    masked = f"Add({name}s, {mask})" if mask else f"Identity({name}s)"
    return f"""{name}t = Transpose<perm=[0,1,3,2]>({k})  {name}s = MatMul({q}, {name}t)  {name}m = {masked}
        {name}p = Softmax<axis=-1>({name}m)  {name} = MatMul({name}p, {v})"""


def _heads(name, source, matrix):
    return f"{name}m = MatMul({source}, {matrix})  {name}r = Reshape({name}m, heads)  {name} = Transpose<perm=[0,2,1,3]>({name}r)"


def _layer(p, *, is_cached):
    """One token at a time, so it needs no causal mask. `p` starts each name."""
    new = "\n".join(_heads(p + name + "new" * (is_cached and name != "q"), f"{p}x", f"w{name}") for name in "qkv")
    if is_cached:
        new += f"  {p}k = Concat<axis=2>(old_k, {p}knew)  {p}v = Concat<axis=2>(old_v, {p}vnew)"
    cross = ("seen_k", "seen_v") if is_cached else (f"{p}ck", f"{p}cv")
    made = "" if is_cached else "\n".join(_heads(each, "encoder_states", f"wc{each[-1]}") for each in cross)
    return f"""{p}x = Gather(table, ids)  {new}  {made}  {_attend(f"{p}a", f"{p}q", f"{p}k", f"{p}v")}
        {p}f = Cast<to=9>(encoder_mask)  {p}u = Unsqueeze({p}f, middle)  {p}bias = Where({p}u, zero, lowest)
        {_attend(f"{p}b", f"{p}a", *cross, f"{p}bias")}
        {p}t = Transpose<perm=[0,2,1,3]>({p}b)  {p}j = Reshape({p}t, joined)  {p}logits = MatMul({p}j, head)"""


def write_export(folder):
    """The encoder's states are small, and the decoder's scores overflow on states of any usual size."""
    shared = {"table": (WORDS, 16), "head": (16, WORDS), "heads": ints(0, 0, 2, 8), "joined": ints(0, 0, 16)}
    shared |= {
        "middle": ints(1, 2),
        "zero": np.float32(0),
        "lowest": np.float32(-3e38),
        "nothing": np.zeros((0, 2, 1, 8), "f"),
    }
    shared |= dict.fromkeys(("wq", "wk", "wv"), (16, 16))
    shared |= {
        name: 2e4 * np.random.default_rng(each).standard_normal((16, 16)).astype("f") / 4
        for each, name in enumerate(("wck", "wcv"))
    }
    ids, states = "int64[batch,1] ids, int64[batch,source] encoder_mask", "float[batch,source,16] encoder_states"
    pasts = ", ".join(
        f"float[batch,2,{size},8] {name}_{each}"
        for name, size in (("old", "past"), ("seen", "source"))
        for each in "kv"
    )

    def results(p, *names):
        return f"float[batch,1,{WORDS}] {p}logits, " + ", ".join(f"float[?,2,?,8] {p}{name}" for name in names)

    four = ("k", "v", "ck", "cv")
    graphs = {
        "first": f"g({ids}, {states}) => ({results('', *four)}) {{ {_layer('', is_cached=False)} }}",
        "later": f"g({ids}, {pasts}) => ({results('', 'k', 'v')}) {{ {_layer('', is_cached=True)} }}",
        "merged": f"""g({ids}, {states}, {pasts}, bool[1] again) => ({results("", *four)}) {{
            logits, k, v, ck, cv = If(again) <
              then_branch = later() => ({results("l_", *four)}) {{
                {_layer("l_", is_cached=True)}  l_ck = Identity(nothing)  l_cv = Identity(nothing) }},
              else_branch = first() => ({results("f_", *four)}) {{ {_layer("f_", is_cached=False)} }} > }}""",
    }
    folder.mkdir()
    for name, text in graphs.items():
        onnx.save(parse(text, **shared), folder / f"{name}.onnx")
    encoder = """g(int64[batch,source] words, int64[batch,source] mask) => (float[batch,source,16] states) {
        x = Gather(table, words)  h = MatMul(x, wq)  t = Tanh(h)  f = Cast<to=1>(mask)  u = Unsqueeze(f, last)
        m = Mul(t, u)  states = Mul(m, small) }"""
    onnx.save(
        parse(
            encoder,
            table=np.random.default_rng(3).standard_normal((WORDS, 16)).astype("f"),
            wq=(16, 16),
            last=ints(-1),
            small=np.float32(2.0**-13),
        ),
        folder / "encoder.onnx",
    )
    return folder
