"""Which rows of an output belong to padding. A kernel may fill those as it likes, if all their keys are masked.

An axis of the mask's length need not be one of tokens. It is if its rows change with what the padding holds.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.roles import Role
from ..runtime.cpu import Feed
from .compare import real_rows


def real_tokens(feed: Feed, roles: Mapping[ir.Value, Role]) -> np.ndarray | None:
    """None if nothing is padded. With several masks, there is no telling which one an output follows."""
    masks = [
        contents != role.padding
        for value, role in roles.items()
        if role.is_proven and (contents := feed[str(value.name)]).ndim == 2 and np.isin(contents, (0, 1)).all()
    ]
    return masks[0] if len(masks) == 1 and masks[0].any() and not masks[0].all() else None


def with_other_padding(feed: Feed, roles: Mapping[ir.Value, Role], real: np.ndarray) -> Feed:
    changed = dict(feed)
    for value, role in roles.items():
        contents = feed[str(value.name)]
        if role.kind in ("ids", "other") and isinstance(contents, np.ndarray) and contents.dtype.kind in "fi":
            tokens = real[:, -contents.shape[1] :] if contents.ndim > 1 else real
            if contents.shape[:2] == tokens.shape:
                other = (contents + 1) % role.rows if role.rows else contents + np.sin(contents.cumsum(-1))
                is_real = tokens.reshape(*tokens.shape, *[1] * (contents.ndim - 2))
                changed[str(value.name)] = np.where(is_real, contents, other).astype(contents.dtype)
    return changed


def follows_padding(result: Any, changed: Any, real: np.ndarray) -> bool:
    """Whether some of the rows that would be excused did change, and none of the others."""
    if not isinstance(result, np.ndarray) or result.shape != changed.shape or result.dtype.kind not in "biuf":
        return False
    if (rows := real_rows(real, result.shape)) is None:
        return False
    moved, rows = (
        ~np.isclose(result, changed, rtol=1e-3, atol=1e-4, equal_nan=True),
        np.broadcast_to(rows, result.shape),
    )
    return bool(moved[~rows].any() and not moved[rows].any())
