"""Names and globs as they are written after a flag."""

from collections.abc import Iterable


def split_names(texts: Iterable[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]
