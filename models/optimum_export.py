"""Export a model with its cache as Optimum does by default: a language model, or an encoder and its decoders.

    python models/optimum_export.py REPO|random-qwen2 FOLDER

Optimum needs transformers 4, so fetch.py runs this in a process that has packages of its own.
"""

import sys
from pathlib import Path

import torch
import transformers


def random_qwen2(folder: Path) -> str:
    """Eight query heads share one KV head. A token is a byte."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=256,
        hidden_size=8 * 64,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=1,
    )
    model = transformers.Qwen2ForCausalLM(config)
    for weight in model.parameters():
        # Biases start as zeros and norms as ones. The exporter would merge them, as it never does in a trained model.
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def main(source: str, folder: Path) -> None:
    sys.modules["diffusers"] = None  # Optimum would import it, and it needs a later huggingface_hub than Optimum does.
    from optimum.exporters.onnx import main_export

    if source == "random-qwen2":
        source = random_qwen2(folder / "weights")
    config = transformers.AutoConfig.from_pretrained(source)
    task = "text2text-generation" if config.is_encoder_decoder else "text-generation"
    task = "automatic-speech-recognition" if hasattr(config, "num_mel_bins") else task
    main_export(source, folder, task=f"{task}-with-past", library_name="transformers", do_validation=False)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
