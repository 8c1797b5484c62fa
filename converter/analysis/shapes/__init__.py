"""Symbolic shapes: sizes as sums and products of the inputs' dynamic axes, followed through shape arithmetic."""

from .build import Builder
from .dims import Dim, Dims, Symbolic, divide, is_size, product
from .infer import Shapes

__all__ = ["Builder", "Dim", "Dims", "Shapes", "Symbolic", "divide", "is_size", "product"]
