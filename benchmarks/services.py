"""The traffic of an embedding service and of a generation, and the ways to serve it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from decode import by_hand, inputs_of, through_decode
from workloads import Feed

from amp_convert import Session
from amp_convert.runtime.providers import open_session
from amp_convert.targets import PROVIDERS

MOST_TEXTS = 32
MEDIAN, SIGMA, SHORTEST, LONGEST = 40, 0.9, 4, 512  # Of a text's length in tokens, which is log-normal.
PROMPT = 32
BUCKETS = ((8, 16, 32), (128, 256, 512))  # Of the batch and of the length.
FIRST_LENGTHS = (24, 17)  # The request that every server gets before the traffic.

Lengths = Sequence[int]
Serve = Callable[[Any], object]


class Request(NamedTuple):
    lengths: Lengths
    payload: Any
    """What a server is called with."""


def batch_lengths(batches: int) -> list[Lengths]:
    """Fewer batches are the first of more."""
    rng, found = np.random.default_rng(0), []
    for _ in range(batches):
        lengths = rng.lognormal(np.log(MEDIAN), SIGMA, rng.integers(1, MOST_TEXTS + 1))
        found.append(lengths.round().clip(SHORTEST, LONGEST).astype(int).tolist())
    return found


def texts(lengths: Lengths, inputs: Sequence[str]) -> Request:
    """Random tokens, padded on the right to the longest."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    tokens = np.random.default_rng(lengths).integers(1000, 20000, mask.shape) * mask
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return Request(lengths, {name: feed[name] for name in inputs})


def generation(prompt: int, tokens: int) -> list[Request]:
    """The prompt's step gives the first token. Which tokens they are changes no work, so they are random."""
    rng = np.random.default_rng(0)
    return [Request((new,), rng.integers(1, 32, (1, new))) for new in (prompt, *[1] * (tokens - 1))]


def requests(original: Path, is_generation: bool, count: int) -> tuple[list[Request], list[Request]]:
    """Those of the start-up, and the traffic."""
    if is_generation:
        return generation(PROMPT // 2, 2), generation(PROMPT, count)
    inputs = [value.name for value in inputs_of(original)]
    return [texts(FIRST_LENGTHS, inputs)], [texts(lengths, inputs) for lengths in batch_lengths(count)]


def add_pooling(source: Path, target: Path) -> None:
    """The encoder with one result for each text: the mean of its real tokens, as in sentence-transformers."""
    model = onnx.load(source)
    graph, tokens = model.graph, model.graph.output[0]
    opset = next(each.version for each in model.opset_import if not each.domain)

    def along(op: str, value: str, axis: str, number: int) -> str:
        return f"{op}({value}, {axis})" if opset >= 13 else f"{op}<axes=[{number}]>({value})"

    head = onnx.parser.parse_graph(
        f"""pooling () => (float[1, 1] embedding) <int64[1] token_axis = {{1}}, int64[1] width_axis = {{2}}> {{
            pool_mask = Cast<to=1>(attention_mask)
            pool_weights = {along("Unsqueeze", "pool_mask", "width_axis", 2)}
            pool_terms = Mul({tokens.name}, pool_weights)
            pool_sums = {along("ReduceSum", "pool_terms", "token_axis", 1)}
            pool_counts = {along("ReduceSum", "pool_weights", "token_axis", 1)}
            embedding = Div(pool_sums, pool_counts) }}"""
    )
    for node in head.node:
        if node.op_type == "ReduceSum":
            node.attribute.append(onnx.helper.make_attribute("keepdims", 0))
    batch, _, width = tokens.type.tensor_type.shape.dim
    for dim, size in zip(head.output[0].type.tensor_type.shape.dim, (batch, width), strict=True):
        dim.CopyFrom(size)
    graph.node.extend(head.node)
    graph.initializer.extend(head.initializer if opset >= 13 else [])
    del graph.output[:]
    graph.output.extend(head.output)
    onnx.save(model, target)


class Deployment(NamedTuple):
    """What a server is made from."""

    model: Path
    first: Feed
    longest: int
    """The tokens of a whole generation."""
    head_size: int
    """Of a decoder's cache."""


def plain(deployment: Deployment) -> Serve:
    return partial(open_session(deployment.model, PROVIDERS["cuda"]).run, None)


def session(deployment: Deployment, **options: Any) -> Serve:
    opened = Session(deployment.model, "cuda", cuda_graphs="auto", **options)
    opened.warm_up(deployment.first)
    return opened.run


def with_buckets(deployment: Deployment) -> Serve:
    axes = [dim.dim_param for dim in inputs_of(deployment.model)[0].type.tensor_type.shape.dim]
    return session(deployment, buckets=dict(zip(axes, BUCKETS, strict=True)))


def plain_steps(deployment: Deployment, *, shares: bool = False) -> Serve:
    return by_hand(deployment.model, deployment.longest, deployment.head_size, shares=shares)


def decoding(deployment: Deployment) -> Serve:
    return through_decode(deployment.model, deployment.longest)


class Row(NamedTuple):
    converter: tuple[str, ...]
    """Its name in peers.py, and its flags. Empty for the original."""
    server: Callable[[Deployment], Serve]

    @property
    def is_ours(self) -> bool:
        return self.converter[:1] == OURS


OURS, PEERS = ("amp-convert",), ("occ", "ort", "ort-opt", "onnxscript", "modelopt")
ENCODER_ROWS = {
    "fp32": Row((), plain),
    **{peer: Row((peer,), plain) for peer in PEERS},
    "ort-packing": Row(("ort-opt", "--packing"), plain),
    "amp-convert": Row(OURS, plain),
    "Session": Row(OURS, session),
    "Session-buckets": Row(OURS, with_buckets),
    "Session-skip-padding": Row(OURS, partial(session, skip_padding=True)),
}
DECODER_ROWS = {
    "fp32": Row((), plain_steps),
    **{peer: Row((peer,), plain_steps) for peer in PEERS},
    "genai": Row(("genai",), partial(plain_steps, shares=True)),
    "amp-convert": Row(OURS, plain_steps),
    "Session": Row(OURS, decoding),
    "Session-shared-cache": Row((*OURS, "--cache=shared"), decoding),
}


class Service(NamedTuple):
    model: str
    """Its name in models/fetch.py."""
    workload: str
    """Its name in workloads.py."""
    is_pooled: bool = False
    is_generation: bool = False

    @property
    def rows(self) -> dict[str, Row]:
        return DECODER_ROWS if self.is_generation else ENCODER_ROWS


SERVICES = {
    "bert": Service("bert", "bert"),
    "bert-pooled": Service("bert", "bert", is_pooled=True),
    "minilm": Service("minilm", "minilm"),
    "minilm-pooled": Service("minilm", "minilm", is_pooled=True),
    "smollm2": Service("smollm2_past", "smollm2", is_generation=True),
}
