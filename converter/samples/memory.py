"""Whether this machine has room to check a model."""

import shutil
from pathlib import Path

import psutil

from ..errors import CannotRunError

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WORKING_BYTES = 256 << 20


def available_memory() -> int:
    """A container's limit may be far below what the host has free."""
    texts = [path.read_text().strip() for path in map(Path, _GROUP_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().available, *(int(text) for text in texts if text.isdigit())])


def require_room(piece_bytes: int, weight_bytes: int, folder: Path) -> None:
    """The runtime maps the weights of one piece of the model. The scratch folder holds them all, and their copies."""
    if (needed := piece_bytes + _WORKING_BYTES) > (free := available_memory()):
        raise CannotRunError(
            f"the check needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free; free some"
        )
    if (needed := 2 * weight_bytes) > (free := shutil.disk_usage(folder).free):
        raise CannotRunError(
            f"the check needs {needed / 1e9:.1f} GB on disk, and {free / 1e9:.1f} GB are free; set TMPDIR"
        )
