"""Fetch or export the real models that the tests and benchmarks use.

    python models/fetch.py [NAME ...]

Each becomes `models/real/NAME.onnx`, with real sample inputs in `NAME.npz`. Needs the `models` extra.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download

Feed = dict[str, np.ndarray]

SENTENCES = [
    "The harbour was quiet that morning, and the fishing boats lay in rows along the stone wall, waiting for the tide.",
    "Translate to German: the library opens at nine.",
    "In 1969, two astronauts walked on the Moon while a third stayed in orbit above them.",
    "Why is the sky blue?",
]
# "The harbour was quiet that morning, and the boats were waiting for the tide."
PHONEMES = "ðə hˈɑːɹbɚ wʌz kwˈaɪət ðæt mˈɔːɹnɪŋ, ænd ðə bˈoʊts wɜː wˈeɪɾɪŋ fɚðə tˈaɪd."  # noqa: RUF001


class OneOutput(torch.nn.Module):
    """A Hugging Face model with positional inputs and one tensor as its result."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[self.output]


def text(repo: str) -> Feed:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    return {name: ids.astype(np.int64) for name, ids in tokenizer(SENTENCES, padding=True, return_tensors="np").items()}


def photographs(size: int = 224) -> torch.Tensor:
    """Two of scikit-image's photographs, scaled to [0, 1]: NASA's astronaut and Stefan van der Walt's cat (CC0)."""
    images = [
        torch.from_numpy(image).permute(2, 0, 1)[None] / 255
        for image in (skimage.data.astronaut(), skimage.data.chelsea())
    ]
    return torch.cat(
        [torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True) for image in images]
    )


def export(model: torch.nn.Module, feed: Feed, output: str, path: Path, *, dynamo: bool = False) -> None:
    model.config.use_cache = False
    module = OneOutput(model, list(feed), output).eval()
    tensors = tuple(torch.from_numpy(array) for array in feed.values())
    axes = {0: "batch", 1: "sequence"} if "input_ids" in feed else {0: "batch"}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in feed),), "opset_version": 18, "external_data": False}
    else:
        options = {"dynamic_axes": dict.fromkeys([*feed, output], axes), "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            module, tensors, path, input_names=list(feed), output_names=[output], dynamo=dynamo, **options
        )


def text_model(kind: str, repo: str, output: str, path: Path, *, dynamo: bool = False) -> Feed:
    feed = text(repo)
    export(getattr(transformers, kind).from_pretrained(repo, dtype=torch.float32), feed, output, path, dynamo=dynamo)
    return feed


def image_model(repo: str, path: Path) -> Feed:
    settings = json.loads(Path(hf_hub_download(repo, "preprocessor_config.json")).read_text())
    mean, deviation = (torch.tensor(settings[key])[:, None, None] for key in ("image_mean", "image_std"))
    feed = {"pixel_values": ((photographs() - mean) / deviation).contiguous().numpy()}
    export(transformers.AutoModelForImageClassification.from_pretrained(repo), feed, "logits", path)
    return feed


def minilm(path: Path) -> Feed:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), path)
    return text(repo)


def piper(path: Path) -> Feed:
    repo, name = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download(repo, name), path)
    settings = json.loads(Path(hf_hub_download(repo, name + ".json")).read_text(encoding="utf-8"))
    ids = [each for symbol in "_".join(f"^{PHONEMES}$") for each in settings["phoneme_id_map"][symbol]]
    scales = [settings["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}


MODELS: dict[str, Callable[[Path], Feed]] = {
    "minilm": minilm,
    "piper": piper,
    "resnet50": partial(image_model, "microsoft/resnet-50"),
    "vit": partial(image_model, "google/vit-base-patch16-224"),
    "bert": partial(text_model, "AutoModel", "google-bert/bert-base-uncased", "last_hidden_state"),
    "gpt2": partial(text_model, "AutoModelForCausalLM", "openai-community/gpt2", "logits"),
    "t5": partial(text_model, "T5EncoderModel", "google/flan-t5-base", "last_hidden_state"),
    "smollm2": partial(
        text_model, "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", "logits", dynamo=True
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "real")
    args = parser.parse_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(MODELS)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        path = args.folder / f"{name}.onnx"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
                draft = Path(scratch) / path.name
                np.savez(path.with_suffix(".npz"), **MODELS[name](draft))
                draft.replace(path)
        print(path)


if __name__ == "__main__":
    main()
