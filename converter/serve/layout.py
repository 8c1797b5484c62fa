"""Whether the runtime's channels-last layout would send tensors through the host.

It moves Transposes past Shape nodes, and gives the nodes that it adds there to the GPU. Its optimised graph is the only
place where that shows, so a model with no large weights is loaded both ways.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..files.load import load
from ..files.save import Scratch
from ..graph.nodes import op, walk
from ..runtime.providers import import_runtime, open_session
from ..runtime.settings import Settings
from ..runtime.traits import made_from
from ..targets import Provider

_LARGE = 4096  # Bytes.


def added_copies(
    model: ir.Model,
    provider: Provider,
    options: Mapping[str, Any],
    layout: Mapping[str, Any],
    libraries: tuple[str, ...],
) -> int:
    """How many more Memcpy nodes there are with the options `layout` than without."""

    def copies(path: Path, options: Mapping[str, Any]) -> int:
        given = Settings(libraries=libraries, has_threads=False).make(import_runtime(), optimise=True)
        given.optimized_model_filepath = str(optimised := path.with_name("optimised.onnx"))
        open_session(path, provider, options, settings=Settings(given, is_fixed=True))
        return sum(op(node).startswith("Memcpy") for node in walk(load(optimised).graph))

    with Scratch() as scratch:
        path = scratch.write(_without_weights(model))
        count = copies(path, {**options, **layout})
        return count and max(count - copies(path, options), 0)


def _without_weights(model: ir.Model) -> ir.Model:
    """The large ones are inputs, but for a ConvTranspose's, without which it would be left to the CPU."""
    model.graph.sort()
    model = model.clone()
    kept = made_from([each for node in walk(model.graph) if op(node) == "ConvTranspose" for each in node.inputs[1:]])
    for name, value in [each for each in model.graph.initializers.items() if each[1] not in kept]:
        if (tensor := value.const_value) is not None and tensor.nbytes > _LARGE and tensor.dtype.is_floating_point():
            model.graph.initializers.pop(name).const_value = None
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model
