"""Safety rules that need no data. A rule takes the model and yields each node that must stay fp32, with a reason."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from .angles import angles
from .coordinates import coordinates
from .indices import indices, large_integers, lengths
from .probabilities import log_of_probabilities
from .sums import epsilons, sums

Rule = Callable[[ir.Model], Iterable[tuple[ir.Node, str]]]

# Where two rules name a node, the first gives its reason.
RULES: tuple[Rule, ...] = (log_of_probabilities, angles, coordinates, indices, large_integers, sums, epsilons, lengths)
