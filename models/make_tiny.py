"""Write the tiny example, `tiny.onnx`, and its samples, `tiny.npz`: a two-layer text classifier with random weights."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

WORDS, WIDTH, HEADS, CLASSES = 128, 32, 2, 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        layers = (self.query, self.key, self.value)
        q, k, v = (layer(x).view(batch, length, HEADS, WIDTH // HEADS).transpose(1, 2) for layer in layers)
        weights = (q @ k.transpose(2, 3) / (WIDTH // HEADS) ** 0.5 + bias).softmax(-1)
        return self.output((weights @ v).transpose(1, 2).reshape(batch, length, WIDTH))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x = self.norm1(x + self.attention(x, bias))
        return self.norm2(x + self.feed_forward(x))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layer = nn.ModuleList([Layer(), Layer()])

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        x, bias = self.embedding(input_ids), (1 - attention_mask[:, None, None, :].float()) * -1e9
        for layer in self.layer:
            x = layer(x, bias)
        return self.head(x[:, 0])


def main() -> None:
    torch.manual_seed(0)
    model = Classifier().eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    feed = {
        "input_ids": torch.randint(WORDS, (2, 12)),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [8]])).long(),
    }
    axes = dict.fromkeys(feed, {0: "batch", 1: "sequence"}) | {"logits": {0: "batch"}}  # noqa: RUF024
    path = Path(__file__).with_name("tiny.onnx")
    names = {"input_names": list(feed), "output_names": ["logits"]}
    torch.onnx.export(model, tuple(feed.values()), path, dynamic_axes=axes, opset_version=17, dynamo=False, **names)
    np.savez(path.with_suffix(".npz"), **{name: tensor.numpy() for name, tensor in feed.items()})


if __name__ == "__main__":
    main()
