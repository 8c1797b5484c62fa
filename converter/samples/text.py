"""Sentences, as the model's own tokenizer.json prepares them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.roles import roles_of
from ..errors import InputError
from ..graph.nodes import rank
from ..runtime.cpu import Feed
from ..spelling import warn
from . import preparing
from .preparing import batches, completed, following, library, read_config, stacked
from .sample import Sample, at_most
from .sizes import fixed_size

Text = str | tuple[str, str]
Named = tuple[str, Text]

SUFFIXES = (".jsonl", ".txt")
TOKENIZER = "tokenizer.json"
MOST = 256
_MOST_READ, _MOST_CHARACTERS = 1 << 22, 1 << 16
_USUAL_TOKENS, _MOST_TOKENS, _BATCH_TOKENS = 512, 1024, 512
_FEWEST_TOKENS, _MOST_SEGMENTS = 5, 16
# The fields in which data sets keep their texts. Of a pair, the earlier one comes first.
_FIELDS = (
    "query", "question", "premise", "anchor", "prompt", "sentence", "sentence1", "text", "text1", "text_a", "text_pair",
    "sentence2", "text2", "text_b", "passage", "document", "doc", "context", "hypothesis", "positive", "answer",
)  # fmt: skip
_NO_TEXT = re.compile(r"(id|idx|label|lang|language|name|source|split|type|url)$")


def input_of(model: ir.Model) -> ir.Value | None:
    return preparing.input_for(model, "input_ids", "ids")


def read(files: Sequence[Path], model: ir.Model) -> list[Sample]:
    lines = at_most(list(_lines(files)), MOST, "line")
    if not lines:
        raise InputError(f"{files[0]} holds no text; write one sentence on each line")
    texts: list[Named] = []
    for path, number, line in lines:
        name = f"{path}:{number}"
        texts.append((name, _parsed(name, line) if path.suffix.lower() == ".jsonl" else line))
    return tokenized(texts, model)


def _lines(files: Sequence[Path]) -> Iterator[tuple[Path, int, str]]:
    """Each that is not blank, with its file and its number."""
    left = _MOST_READ
    for path in files:
        try:
            with path.open(encoding="utf-8-sig") as file:
                contents = file.read(left)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        if "\0" in contents:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
        left -= len(contents)
        if not left:
            warn(f"only the first {_MOST_READ:,} characters of the text are read")
            contents = contents.rpartition("\n")[0] or contents
        for number, line in enumerate(contents.split("\n"), start=1):
            if line := line.strip():
                yield path, number, line
        if not left:
            return


def _parsed(name: str, line: str) -> Text:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON ({error}); write one record on each line") from error
    if isinstance(record, dict):
        strings = {field.casefold(): value for field, value in record.items() if isinstance(value, str)}
        known = [strings[field] for field in _FIELDS if field in strings][:2]
        record = known or [value for field, value in strings.items() if not _NO_TEXT.search(field)]
    if (text := as_text(record)) is None:
        raise InputError(f'{name} is no text and no pair; write ["first", "second"], or use the fields text, text_pair')
    return text


def as_text(item: Any) -> Text | None:
    parts = item if isinstance(item, list | tuple) else [item]
    if len(parts) not in (1, 2) or not all(isinstance(each, str) for each in parts):
        return None
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def tokenized(texts: Sequence[Named], model: ir.Model, *, is_quiet: bool = False) -> list[Sample]:
    """In batches that are padded to their longest text, if the model and the tokenizer have the means to pad."""
    roles = roles_of(model)
    if (tokens := input_of(model)) is None:
        raise InputError("the data is text, and the model takes no token ids; give other --data")
    path = preparing.require_config(model, TOKENIZER)
    tokenizer = _Tokenizer(path, model, fixed_size(tokens, -1))
    rows = [(name, tokenizer.encode(text)) for name, text in texts]
    for name, row in rows:
        if not row.ids:
            raise InputError(f"{name} has no tokens; correct it or leave it out")
        if 0 < roles[tokens].rows <= max(row.ids):
            raise InputError(
                f"{path} gives the id {max(row.ids)}, and the model knows {roles[tokens].rows}; use its own tokenizer"
            )
    if not is_quiet and any(row.overflowing and len(row) == _MOST_TOKENS for _, row in rows):
        warn(f"texts are cut to {_MOST_TOKENS} tokens; give longer ones as .npz")
    # A prompt runs alone, as it does in use, since not every form of cache takes padding.
    has_mask = any(role.kind == "mask" or value.name == "attention_mask" for value, role in roles.items())
    can_pad = has_mask and tokenizer.pad_id is not None and decoder_of(model, roles) is None

    def fit(group: list[tuple[str, Any]]) -> bool:
        return can_pad and len(group) * (tokenizer.length or max(len(row) for _, row in group)) <= _BATCH_TOKENS

    groups = batches(rows, tokens, 1, fit)
    feeds = [_feed(tokenizer.padded([row for _, row in group]), tokens, model) for group in groups]
    unit = "sentence" if any(isinstance(text, str) for _, text in texts) else "pair"
    return [
        Sample(group[0][0] + (f" and {len(group) - 1} more" if group[1:] else ""), feed, len(group), unit)
        for group, feed in zip(groups, completed(feeds, model, is_quiet=is_quiet), strict=True)
    ]


def _feed(rows: Sequence[Any], tokens: ir.Value, model: ir.Model) -> Feed:
    """The tokens come first. A second input of tokens, as an encoder-decoder has, gets the same ones."""
    ids, segments, real = (
        stacked([getattr(row, field) for row in rows], tokens) for field in ("ids", "type_ids", "attention_mask")
    )
    feed, positions = {str(tokens.name): ids}, np.maximum(real.cumsum(-1) - 1, 0)
    for value, role in roles_of(model).items():
        name = str(value.name)
        if rank(value) not in (None, ids.ndim) or fixed_size(value, -1) not in (None, ids.shape[-1]) or value is tokens:
            continue
        if role.kind == "mask" or name == "attention_mask":
            feed[name] = real != role.padding
        elif role.kind == "positions":
            feed[name] = positions[:1] if ids.ndim > 1 and fixed_size(value, 0) == 1 else positions
        elif name == "token_type_ids" or (role.kind == "ids" and role.rows <= _MOST_SEGMENTS):
            feed[name] = segments
        elif role.kind == "ids" and role.rows > ids.max():
            feed[name] = ids
    return feed


class _Tokenizer:
    """tokenizer_config.json says how transformers cuts and pads, and wins over what tokenizer.json was saved with."""

    def __init__(self, path: Path, model: ir.Model, length: int | None) -> None:
        """`length` is the only one that the model takes, if it is fixed."""
        self._path, self.length = path, length
        tokenizers = library("tokenizers", "text")
        config = read_config(path.with_name("special_tokens_map.json"))
        config |= read_config(path.with_name("tokenizer_config.json"))
        with following(path):
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
            longest = config.get("model_max_length", 1e30)
            if longest > 1e9:  # transformers' way of saying that it is not known.
                longest = truncation.get("max_length", _USUAL_TOKENS)
            if length is not None and length < _FEWEST_TOKENS:
                raise InputError(f"the model takes {length} tokens at a time, too few for text; give arrays as .npz")
            tables = [role.rows for role in roles_of(model).values() if role.kind == "positions" and role.rows]
            tokenizer.no_padding()
            tokenizer.enable_truncation(
                length or int(min(longest, _MOST_TOKENS, *tables)),
                direction=config.get("truncation_side", truncation.get("direction", "right")),
            )
            pad = config.get("pad_token", padding.get("pad_token"))
            names = [pad["content"] if isinstance(pad, dict) else pad] if pad else ["[PAD]", "<pad>"]
            self.pad_id = next((each for each in map(tokenizer.token_to_id, names) if each is not None), None)
            self._side = config.get("padding_side", padding.get("direction", "right"))

    def encode(self, text: Text) -> Any:
        # JSON can spell half of a surrogate pair, which is no character.
        parts = (text,) if isinstance(text, str) else text
        with following(self._path):
            return self._tokenizer.encode(*(re.sub("[\ud800-\udfff]", "", each[:_MOST_CHARACTERS]) for each in parts))

    def padded(self, rows: list[Any]) -> list[Any]:
        length = self.length or max(map(len, rows))
        with following(self._path):
            for row in rows:
                row.pad(length, direction=self._side, pad_id=self.pad_id or 0)
        return rows
