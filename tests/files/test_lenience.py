"""What breaks the letter of ONNX, but runs in ONNX Runtime, is converted."""

import onnx
import pytest

from amp_convert import convert_model

BIG = 2**63 - 1
CALLED = '<domain: "l", opset_import: ["": 18]> f'


def model_of(nodes, function="", opset=18, sizes="2,4"):
    head = f'<ir_version: 9, opset_import: ["": {opset}, "l": 1, "ai.onnx.ml": 2]>'
    return onnx.parser.parse_model(f"{head} g (float[2,4] x) => (float[{sizes}] y) {{ {nodes} }} {function}")


MODELS = {
    "old constant": model_of("s = Constant<value_float=1.0>()  y = Add(x, s)", opset=7),
    "constant with an input": model_of("s = Constant<value_float=1.0>(x)  y = Add(x, s)"),
    "vast output": model_of("y = Relu(x)", sizes=f"2,{BIG}"),
    "vast branch": model_of(f"""k = Constant<value=bool {{1}}>()  y = If(k) <
        then_branch = t () => (float[2,{BIG}] o) {{ o = Neg(x) }}, else_branch = e () => (float[2,4] p) {{ p = Relu(x) }}>"""),
    "unused function": model_of(
        "y = Relu(x)", CALLED.replace("18", "11") + "(a) => (b) { b = Unsqueeze<axes=[0]>(a) }"
    ),
    "two references": model_of(
        "y = l.f<p=0.5>(x)",
        CALLED
        + "<p, q> (a) => (b) { c = Constant<value_float: float = @p, value_floats: floats = @q>()  b = Add(a, c) }",
    ),
    "mistyped reference": model_of(
        "y = l.f<t=0.5>(x)", CALLED + "<t> (a) => (b) { b = LeakyRelu<alpha: int = @t>(a) }"
    ),
    "result left out": model_of('y, "" = l.f(x)', CALLED + "(a) => (b, c) { c = Neg(a)  b = Mul(c, a) }"),
    "stash type": model_of("s = Constant<value=float[4] {1,2,3,4}>()  y = LayerNormalization<stash_type=99>(x, s)"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_converted(name):
    assert convert_model(MODELS[name]).check.status == "passed"


def test_a_label_may_be_any_bytes():
    model = model_of("""i = Cast<to=7>(x)
        s = ai.onnx.ml.LabelEncoder<default_string="z", keys_int64s=[1], values_strings=["a"]>(i)
        y = ai.onnx.ml.LabelEncoder<keys_strings=["a"], values_floats=[2.0]>(s)""")
    model.graph.node[1].attribute[0].s = b"\xe9"
    nodes = convert_model(model, check=False).model.graph.node
    assert b"\xe9" in [each.s for node in nodes for each in node.attribute]
