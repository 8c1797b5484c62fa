"""Tiny transformers with random weights, through both of PyTorch's exporters."""

import onnx
import pytest

from graphs import assert_same, fused
from helpers import op_counts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
EXTRA = {
    "bert": {"intermediate_size": 48},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
}


class Wrapped(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        given = dict(zip(self.names, tensors, strict=True))
        cache = None
        if "past0" in given:
            cache = transformers.DynamicCache()
            for layer in range(2):
                cache.update(given.pop(f"past{2 * layer}"), given.pop(f"past{2 * layer + 1}"), layer)
        result = self.model(
            attention_mask=given.pop("mask", None), past_key_values=cache, use_cache=bool(cache), **given
        )
        return result[0], *(each for layer in (cache.layers if cache else ()) for each in (layer.keys, layer.values))


def export(module, inputs, dynamo, folder):
    """`inputs` gives each input's example and dynamic axes."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    examples, axes = zip(*inputs.values(), strict=True)
    if dynamo:
        options = {"dynamic_shapes": (axes,), "opset_version": 18, "verbose": False}
    else:
        options = {"dynamic_axes": dict(zip(inputs, axes, strict=True)), "opset_version": 17}
    torch.onnx.export(
        module.eval(), examples, folder / "model.onnx", input_names=list(inputs), dynamo=dynamo, **options
    )
    return onnx.load(folder / "model.onnx")


@pytest.mark.parametrize(
    ("kind", "attention", "dynamo", "given", "expected"),
    [
        ("bert", "eager", False, "mask", {"Attention": 2, "SkipLayerNormalization": 5, "BiasGelu": 2}),
        ("bert", "sdpa", False, "mask", {"Attention": 2, "Where": 1}),
        ("bert", "sdpa", True, "", {"Attention": 2, "Where": 0}),
        ("gpt2", "sdpa", False, "mask", {"Attention": 2, "SkipLayerNormalization": 5, "FastGelu": 2, "Gemm": 0}),
        ("gpt2", "eager", True, "", {"Attention": 2, "Where": 0}),
        ("gptj", "eager", False, "mask", {"Attention": 2, "RotaryEmbedding": 4, "Transpose": 0}),
        ("gpt_neox", "sdpa", False, "mask", {"Attention": 2, "RotaryEmbedding": 4}),
        ("llama", "eager", False, "mask", {"Attention": 2, "RotaryEmbedding": 4, "Transpose": 0}),
        ("llama", "sdpa", True, "past", {"Attention": 2, "RotaryEmbedding": 4, "QuickGelu": 2, "Where": 1}),
        ("t5", "eager", False, "cross", {"Attention": 4}),
    ],
)
def test_transformers(kind, attention, dynamo, given, expected, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **EXTRA[kind])
    inputs = {"input_ids": (torch.randint(3, 60, (2, 7)), {0: "B", 1: "S"})}
    if given:
        mask = torch.ones(2, 10 if given == "past" else 7, dtype=torch.long).tril(5)
        inputs["mask"] = mask, {0: "B", 1: "total" if given == "past" else "S"}
    if given == "past":
        inputs |= {f"past{index}": (torch.randn(2, 2, 3, 8), {0: "B", 2: "P"}) for index in range(4)}
    if given == "cross":
        inputs["decoder_input_ids"] = torch.randint(3, 60, (2, 4)), {0: "B", 1: "T"}
    module = Wrapped(transformers.AutoModel.from_config(config, attn_implementation=attention), list(inputs))
    model = export(module, inputs, dynamo, tmp_path)
    result, _ = fused(model)
    assert {op: op_counts(result)[op] for op in (*expected, "Softmax")} == expected | {"Softmax": 0}
    assert_same(result, model, causal=kind not in ("bert", "t5"))


class TorchAttention(torch.nn.Module):
    """With the weights returned, nn.MultiheadAttention puts the batch and the heads on one axis."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, *tensors):
        x, mask = tensors
        x = self.layer(x, src_key_padding_mask=mask == 0)
        return self.attention(x, x, x, key_padding_mask=mask == 0)[0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_torch_multihead_attention(dynamo, tmp_path):
    axes = {0: "B", 1: "S"} if dynamo else {0: "B"}  # The older exporter writes the length into this module.
    inputs = {"x": (torch.randn(2, 7, 32), axes), "mask": (torch.ones(2, 7, dtype=torch.long), axes)}
    model = export(TorchAttention(), inputs, dynamo, tmp_path)
    result, _ = fused(model)
    assert op_counts(result)["Attention"] == 2 and not op_counts(result)["Transpose"]
    assert_same(result, model)


class TorchDecoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerDecoderLayer(32, 4, 48, batch_first=True)
        for each in self.parameters():
            each.data += 0.1 * torch.randn(each.shape)  # Its biases start as zeros.

    def forward(self, *tensors):
        return self.layer(*tensors)


@pytest.mark.parametrize("dynamo", [False, True])
def test_torch_cross_attention_keeps_its_batch_first(dynamo, tmp_path):
    axes = [{0: "B", 1: length} if dynamo else {0: "B"} for length in "ST"]
    inputs = {"x": (torch.randn(2, 7, 32), axes[0]), "memory": (torch.randn(2, 5, 32), axes[1])}
    result, _ = fused(model := export(TorchDecoder(), inputs, dynamo, tmp_path))
    assert op_counts(result)["Attention"] == 2 and not op_counts(result)["Transpose"]
    assert_same(result, model)
