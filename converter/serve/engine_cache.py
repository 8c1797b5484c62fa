"""Where a provider that compiles a model keeps the result between sessions.

ONNX Runtime knows a cached engine by the model's file name and tensor names, and so would run one with other weights.
Each model therefore gets a folder by the digest of its files.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import CannotRunError
from ..targets import Provider


def with_cache(options: Mapping[str, Any], provider: Provider, files: Iterable[Path], release: str) -> dict[str, Any]:
    """The caller's options win. Any that shapes an engine, such as its profile, is part of the digest."""
    options = {**provider.cache_options, **options}
    # The runtime takes these only as True or False.
    options |= {name: str(options[name]).lower() not in ("0", "false") for name in provider.cache_options}
    is_off = not all(options[name] for name in provider.cache_options)
    if not provider.cache_folder or provider.cache_folder in options or is_off:
        return options
    settings = sorted((name, str(each)) for name, each in options.items() if "compute_stream" not in name)
    digest = hashlib.sha256(repr((release, settings)).encode())
    try:
        for path in files:
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := root / "amp-convert" / provider.name / digest.hexdigest()[:32]).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        remedy = f"set XDG_CACHE_HOME, or the provider option {provider.cache_folder}, to a folder that can be written"
        raise CannotRunError(f"there is no place for the engine cache ({error}): {remedy}") from error
    return options | {provider.cache_folder: str(folder)}
