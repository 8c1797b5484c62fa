"""The models and shapes that are timed, and the same models in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Shape = tuple[int, ...]

TEXT_SHAPES = ((1, 128), (32, 128), (16, 512))
IMAGE_SHAPES = ((1,), (64,))
TEXT = ("input_ids", "attention_mask")
TYPED_TEXT = (*TEXT, "token_type_ids")
IMAGE = ("pixel_values",)


@dataclass(frozen=True)
class Workload:
    inputs: tuple[str, ...]
    hints: tuple[str, int, int] | None  # A transformer's type, heads and width, which ort-opt asks for.
    torch_class: str = ""
    torch_config: dict[str, Any] = field(default_factory=dict)
    sizes: tuple[Shape, ...] = ((3, 224, 224),)  # Of one item of each input, unless they are text.
    batches: tuple[Shape, ...] = IMAGE_SHAPES
    family: str = ""  # What ort-opt calls a model that is no transformer.

    @property
    def is_text(self) -> bool:
        return "input_ids" in self.inputs

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return TEXT_SHAPES if self.is_text else self.batches

    def feed(self, shape: Shape) -> Feed:
        """Random inputs with no padding. `shape` is the batch size, and for text the length."""
        rng = np.random.default_rng(0)
        if not self.is_text:
            sized = zip(self.inputs, self.sizes, strict=True)
            return {name: rng.standard_normal((shape[0], *size), np.float32) for name, size in sized}
        arrays = (rng.integers(1000, 20000, shape), np.ones(shape, np.int64), np.zeros(shape, np.int64))
        return dict(zip(self.inputs, arrays, strict=False))

    def autocast_call(self, feed: Feed, on_gpu: bool) -> Callable[[], object]:
        """One eager run under torch.autocast. The weights are random, so nothing is downloaded."""
        import torch
        import transformers

        device = "cuda" if on_gpu else "cpu"
        kind = getattr(transformers, self.torch_class)
        model = kind(kind.config_class(use_cache=False, **self.torch_config)).eval().to(device)
        tensors = {name: torch.from_numpy(array).to(device) for name, array in feed.items()}

        def call() -> None:
            with torch.inference_mode(), torch.autocast(device, torch.float16):
                model(**tensors)
            if on_gpu:
                torch.cuda.synchronize()

        return call


T5_BASE = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
DINOV2 = {"hidden_size": 384, "num_attention_heads": 6}
FEW = ((1,), (8,))
UNET = Workload(
    ("sample", "timestep", "encoder_hidden_states"), None, sizes=((4, 64, 64), (), (77, 64)), batches=FEW, family="unet"
)

# By their names in models/fetch.py.
WORKLOADS = {
    "bert": Workload(TYPED_TEXT, ("bert", 12, 768), "BertModel"),
    "gpt2": Workload(TEXT, ("gpt2", 12, 768), "GPT2LMHeadModel"),
    "t5": Workload(TEXT, ("t5", 12, 768), "T5EncoderModel", T5_BASE),
    "vit": Workload(IMAGE, ("vit", 12, 768), "ViTForImageClassification", {"num_labels": 1000}),
    "resnet50": Workload(IMAGE, None, "ResNetForImageClassification", {"num_labels": 1000}),
    "minilm": Workload(TYPED_TEXT, ("bert", 12, 384), "BertModel", MINILM),
    "smollm2": Workload(TEXT, ("gpt2", 9, 576), "LlamaForCausalLM", SMOLLM2),
    "dinov2": Workload(IMAGE, ("vit", 6, 384), "Dinov2Model", DINOV2),
    "detr": Workload(IMAGE, None, sizes=((3, 800, 800),), batches=FEW),
    "unet": UNET,
    "unet_dynamo": UNET,
    "vae_decoder": Workload(("latent_sample",), None, sizes=((4, 64, 64),), batches=FEW, family="vae"),
    "layout": Workload(("image",), None, sizes=((3, 800, 608),), batches=((1,),)),
    "ocr_detector": Workload(("x",), None, sizes=((3, 640, 640),), batches=FEW),
}
PLAIN_CNNS = ("resnet50", "layout", "ocr_detector")
WITH_DATA = ("detr", "unet", "unet_dynamo", "vae_decoder", "layout", "ocr_detector")  # As in tests/real.
DEFAULT = ("bert", "gpt2", "t5", "vit", "resnet50")
