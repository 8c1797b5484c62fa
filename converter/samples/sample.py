"""A sample that is not generated, and how many of the user's sentences, pictures or rows it holds."""

from collections.abc import Sequence
from typing import TypeVar

from ..runtime.cpu import Feed
from ..spelling import warn

Item = TypeVar("Item")

ARRAYS = "sample"


class Sample(Feed):
    """The inputs of one run. It holds `count` of a `unit`, such as a picture."""

    def __init__(self, name: str, feed: Feed, count: int = 1, unit: str = ARRAYS) -> None:
        super().__init__(feed)
        self.name, self.count, self.unit = name, count, unit


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many, evenly spaced, since data is often sorted by class or by length."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // max(most - 1, 1)] for index in range(most)]


def at_most(items: Sequence[Item], most: int, unit: str) -> list[Item]:
    """As `spread`, with a note if some are left out."""
    if len(items) > most:
        warn(f"{most} of the {len(items)} {unit}s are used, evenly spaced; to choose them yourself, give fewer")
    return spread(items, most)
