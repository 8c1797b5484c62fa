"""Real text for a model that has its tokenizer beside it. Random ids miss the outliers that language brings out."""

import onnx_ir as ir

from ..errors import AmpConvertError, InputError
from ..runtime.feeds import Interface
from ..spelling import warn
from . import text
from .preparing import find_config, library
from .sample import Sample

# Model-written: long and short, with numbers, code, other scripts, repeats and a pair.
_TEXTS: tuple[text.Text, ...] = (
    "The ferry left the harbour an hour late, because fog had settled over the bay during the night. Most of the "
    "passengers stayed inside and drank coffee.\n\nBy noon the sky had cleared, and the captain said that they "
    "would still reach the island before dark.",
    "How do I reset my password?",
    "Thanks!",
    "I wanted to like this film, but the plot made no sense and it was far too long.",
    "Revenue rose 12.5% to $4,380,000 in Q3 2021, said Maria Okafor of Northfield Ltd. in Toronto.",
    "def mean(values):\n    return sum(values) / len(values)  # TODO: empty lists",
    "Der Zug nach München fährt um acht Uhr ab. ¿Dónde está la estación?",
    "今天天气很好。Завтра будет дождь.",
    "NO WAY!!! sooo good 😀 ... ha ha ha ha ha ha",
    ("What do bees make?", "Bees gather nectar from flowers, and turn it into honey."),
)


def prose_samples(model: ir.Model) -> list[Sample]:
    """None unless the model takes what a tokenizer beside it gives. That may well be another model's."""
    if text.input_of(model) is None or find_config(model, text.TOKENIZER) is None:
        return []
    try:
        library("tokenizers", "text")
    except InputError as error:
        warn(f"the check can use real text too, with the model's {text.TOKENIZER}, but {error}")
        return []
    try:
        samples = text.tokenized([("built-in text", each) for each in _TEXTS], model, is_quiet=True)
        return [Sample(each.name, Interface(model).fit(each), each.count, each.unit) for each in samples]
    except AmpConvertError:
        return []
