"""Inequalities between sizes and indices, and what follows from them."""

from collections.abc import Iterable

from .dims import Dim, divide, is_size, product, symbol, terms

_MOST_STEPS = 5


class Facts:
    """Polynomials that are known not to be negative."""

    def __init__(self, known: Iterable[Dim] = ()) -> None:
        self.known = list(known)

    def prove(self, dim: Dim, steps: int = _MOST_STEPS) -> bool:
        """Whether it is never negative: each of its negative terms is cancelled by a multiple of some fact."""
        if is_size(dim):
            return True
        numbers, factor = max(each for each in terms(dim) if each[1] < 0)
        for fact in self.known if steps else ():
            for own, scale in terms(fact):
                if scale < 0 and bool(own) == bool(numbers):
                    times = divide(product(map(symbol, numbers)), product(map(symbol, own)))
                    if times is not None and self.prove(dim * -scale - fact * times * -factor, steps - 1):
                        return True
                    if times is not None and not own and self.prove(dim - fact, steps - 1):
                        return True
        return False

    @property
    def are_contradictory(self) -> bool:
        return any(self.prove(-fact - 1) for fact in self.known)
