"""Safety rules that need no data. A rule takes the model and yields each node that must stay fp32, with a reason."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from .angles import angles
from .biases import stored_biases
from .convergence import convergence
from .coordinates import coordinates
from .indices import indices, large_integers, lengths
from .probabilities import log_of_probabilities
from .spectra import spectra
from .sums import epsilons, sums

Rule = Callable[[ir.Model], Iterable[tuple[ir.Node, str]]]

# These guard the range of a computation. The others guard its digits, and so those of an input that it reads too.
RANGE_RULES: tuple[Rule, ...] = (sums, epsilons)
# Where two rules name a node, the first gives its reason.
RULES: tuple[Rule, ...] = (
    *(log_of_probabilities, angles, coordinates, indices, large_integers, spectra, stored_biases),
    *(*RANGE_RULES, lengths, convergence),
)
