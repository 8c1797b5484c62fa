"""Symbolic shapes: sizes as sums and products of the inputs' dynamic axes, followed through shape arithmetic."""

from .build import ShapeBuilder
from .dims import Dim, Dims, Symbolic, divide, is_size, product
from .infer import Shapes, shapes_of

__all__ = ["Dim", "Dims", "ShapeBuilder", "Shapes", "Symbolic", "divide", "is_size", "product", "shapes_of"]
