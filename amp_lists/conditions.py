"""The entries of the conditional-fp32 list: an op is fp32 when an attribute has one of some values."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .names import ListError, op_name, pick

PLAIN_TYPES = {"INT": "an integer", "FLOAT": "a number", "STRING": "text"}
_COMMA = r",(?![^\[(]*[\])])"  # A comma outside brackets.


class Condition(NamedTuple):
    """The values are text in one spelling, so that `1`, `"1"` and `True` are the same value."""

    op: str
    attribute: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.op}:{self.attribute}={','.join(self.values)}"

    def holds(self, attributes: Mapping[str, object], opset: int) -> bool:
        from .signatures import signature

        schema = signature(self.op, opset)
        if schema is None or self.attribute not in schema.attributes:
            return False
        formal = schema.attributes[self.attribute]
        value = attributes.get(self.attribute, formal.default)
        return value is not None and _spell(value, formal.type) in self.values


def _spell(value: Any, attribute_type: str) -> str:
    if attribute_type.endswith("S"):
        items = re.findall(r"[^\[\](),\s'\"]+", value) if isinstance(value, str) else value
        items = items if isinstance(items, Iterable) else [items]
        return f"[{','.join(_spell(item, attribute_type[:-1]) for item in items)}]"
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip().lower()
    if attribute_type == "INT":
        return str(int({"true": "1", "false": "0"}.get(text, text)))
    # Six digits are what survives a float attribute's 32 bits.
    return f"{float(text):.6g}" if attribute_type == "FLOAT" else text


def _checked(op: object, attribute: object, values: Any) -> Condition:
    from .signatures import versions

    op = op_name(op)
    usable = [
        (name, formal)
        for schema in versions(op)
        for name, formal in schema.attributes.items()
        if formal.type.removesuffix("S") in PLAIN_TYPES
    ]
    if not usable:
        raise ListError(f"{op} has no attribute that a condition can test; move it to the fp32 list instead")
    attribute = pick(attribute, dict(usable), f"{op} attribute")
    formals = [formal for name, formal in usable if name == attribute]
    kind = formals[0].type
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    try:
        spelled = tuple(_spell(value, kind) for value in values)
    except ValueError:
        wanted = PLAIN_TYPES[kind.removesuffix("S")]
        raise ListError(f"{op}'s {attribute} takes {wanted}, got {', '.join(map(repr, values))}") from None
    if not spelled or "" in spelled:
        raise ListError(f"the condition on {op}'s {attribute} lacks a value; write {op}:{attribute}=VALUE")
    if kind.endswith("S") and len(values) > 1 and all(str(each).strip().lstrip("-").isdigit() for each in values):
        raise ListError(f"{op}'s {attribute} is a list; put each value in brackets, as in {op}:{attribute}=[3,3]")
    if kind == "STRING" and formals[0].default and formals[0].description:
        _check_choices(op, attribute, spelled, " ".join(f"{each.default} {each.description}" for each in formals))
    return Condition(op, attribute, spelled)


def _check_choices(op: str, attribute: str, values: Iterable[str], description: str) -> None:
    """A misspelt value would never match. A schema names its choices in prose only, so look for the value there."""
    named = set(re.findall(r"\w+", description.lower()))
    for value in set(values) - named:
        nearest = difflib.get_close_matches(value, named, n=1)
        remedy = f"did you mean {nearest[0]}?" if nearest else "see the op's page in the ONNX specification"
        raise ListError(f"{op}'s {attribute} is never {value!r}; {remedy}")


def _parse(text: str) -> Iterable[Condition]:
    """`Resize:mode=cubic,linear`. A comma may also start the next condition."""
    for part in re.split(r",(?=[^,=]*:[^,=]*=)", text):
        match = re.fullmatch(r"(.+):([^:=]+)=(.*)", part.strip())
        if not match:
            raise ListError(f"malformed condition {part!r}; write OP:ATTRIBUTE=VALUE, as in Resize:mode=cubic")
        is_equation = "equation" in match[2].lower()  # Einsum's has commas of its own.
        yield _checked(match[1], match[2], match[3] if is_equation else re.split(_COMMA, match[3]))


def conditions(given: Any) -> tuple[Condition, ...]:
    """Checked conditions from strings or `(op, attribute, values)` triples."""
    found: list[Condition] = []
    is_one = isinstance(given, str | Condition | dict) or not isinstance(given, Iterable)
    for item in [given] if is_one else given:
        if isinstance(item, str):
            found += _parse(item) if item.strip() else []
        elif isinstance(item, tuple | list) and len(item) == 3:
            found.append(_checked(*item))
        else:
            raise ListError(f'malformed condition {item!r}; write "Resize:mode=cubic" or (op, attribute, values)')
    return merged(found)


def merged(found: Iterable[Condition]) -> tuple[Condition, ...]:
    """One condition for each op and attribute, in a fixed order, so that equal lists compare equal."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for each in found:
        values[each.op, each.attribute].update(each.values)
    return tuple(Condition(op, name, tuple(sorted(values[op, name]))) for op, name in sorted(values))
