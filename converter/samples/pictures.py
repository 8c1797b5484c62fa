"""Pictures, as the model's own preprocessor_config.json prepares them, or timm's config.json."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.roles import roles_of
from ..errors import InputError, one_line
from ..graph.nodes import rank
from ..spelling import listed, warn
from . import preparing
from .preparing import Config, batches, completed, following, library, read_config, stacked
from .sample import Sample, at_most
from .sizes import fixed_size

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MOST = 64
_BATCH_PIXELS, _MOST_PIXELS, _MOST_RESIZED = 1 << 18, 1 << 22, 1 << 26
_BILINEAR, _BICUBIC = 2, 3

# A config leaves out what its class in transformers has by default. The classes go by the start of their names.
_USUAL: Config = {
    "do_resize": True, "resample": _BILINEAR, "do_center_crop": False, "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True,
}  # fmt: skip
_IMAGENET: Config = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CROPPED: Config = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
_BY_CLASS: dict[tuple[str, ...], Config] = {
    ("bit", "chineseclip", "clip", "dinov2"): _CROPPED | {
        "resample": _BICUBIC, "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
    ("convnext", "cvt", "regnet", "resnet"): {"resample": _BICUBIC, "default_to_square": False, "crop_pct": 0.875},
    ("conditionaldetr", "deformabledetr", "detr", "yolos"): _IMAGENET | {"default_to_square": False, "max_size": 1333},
    ("deit",): {"resample": _BICUBIC, "do_center_crop": True, "crop_size": 224},
    ("beit", "siglip"): {"resample": _BICUBIC},
    ("mobilenet",): _CROPPED,
    ("mobilevit",): _CROPPED | {"resample": _BICUBIC, "do_normalize": False, "do_flip_channel_order": True},
    ("segformer",): _IMAGENET,
}  # fmt: skip
_NOT_FOLLOWED = (
    "do_align_long_axis", "do_crop_margin", "do_image_splitting", "do_thumbnail", "ensure_multiple_of", "include_top",
    "keep_aspect_ratio", "rescale_offset", "size_divisor",
)  # fmt: skip


def input_of(model: ir.Model) -> ir.Value | None:
    value = preparing.input_for(model, "pixel_values", "image")
    return value if value is not None and rank(value) in (None, 3, 4) else None


def read(files: Sequence[Path], model: ir.Model) -> list[Sample]:
    if (value := input_of(model)) is None:
        raise InputError("the data is pictures, and the model takes none; give other --data")
    path, config = _settings(model)
    role = roles_of(model)[value]
    is_last = role.kind == "image" and role.channel_axis + 1 == rank(value)
    channels, height, width = (fixed_size(value, axis) for axis in ((-1, -3, -2) if is_last else (-3, -2, -1)))
    rows = []
    for file in at_most(files, _MOST, "picture"):
        picture = _opened(file, "L" if channels == 1 else "RGB")
        with following(path):
            picture = _sized(picture, config, file)
            if (taken := (width or picture.width, height or picture.height)) != picture.size:
                warn(f"the model's input has a fixed size, so pictures are scaled to that, unlike in {path.name}")
                picture = picture.resize(taken, config["resample"])
            pixels = np.atleast_3d(picture) if value.dtype == ir.DataType.UINT8 else _numbers(picture, config)
        rows.append((file, pixels if is_last else pixels.transpose(2, 0, 1)))

    def fit(group: list[tuple[Path, np.ndarray]]) -> bool:
        first, last = group[0][1], group[-1][1]
        return first.shape == last.shape and len(group) * last.size <= 3 * _BATCH_PIXELS

    groups = batches(rows, value, 3, fit)
    if any(len({pixels.shape for _, pixels in group}) > 1 for group in groups):
        raise InputError("the model takes pictures in batches, and these differ in size; give pictures of one size")
    feeds = [{str(value.name): stacked([pixels for _, pixels in group], value)} for group in groups]
    return [
        Sample(f"{group[0][0]}" + (f" and {len(group) - 1} more" if group[1:] else ""), feed, len(group), "picture")
        for group, feed in zip(groups, completed(feeds, model), strict=True)
    ]


def _settings(model: ir.Model) -> tuple[Path, Config]:
    nearest = preparing.find_config(model, *preparing.PROCESSORS, "config.json")
    if nearest is not None and (timm := read_config(nearest).get("pretrained_cfg")):
        with following(nearest):
            return nearest, _USUAL | _from_timm(timm)
    path, config = preparing.preprocessor(model, "image_processor")
    name = config.get("image_processor_type") or config.get("feature_extractor_type")
    name = str(name or read_config(path.with_name("config.json")).get("model_type")).lower().replace("_", "")
    own = next((each for starts, each in _BY_CLASS.items() if name.startswith(starts)), {})
    if "crop_pct" not in own:  # Other classes mean other things by it.
        config.pop("crop_pct", None)
    if ignored := [key for key in _NOT_FOLLOWED if config.get(key)]:
        warn(f"pictures are prepared without {listed(ignored)} of {path.name}; for exact inputs, give arrays as .npz")
    return path, _USUAL | own | config


def _from_timm(config: Config) -> Config:
    """Its models have no preprocessor config."""
    height, width = config["input_size"][1:]
    scaled = {"height": int(height / config["crop_pct"]), "width": int(width / config["crop_pct"])}
    mode = config.get("crop_mode", "center")
    if mode != "squash" and (mode != "center" or height != width):
        raise ValueError(f"its crop_mode is {mode!r}, for {height}x{width} pixels")
    return {
        "size": scaled if mode == "squash" else {"shortest_edge": scaled["height"]},
        "resample": {"bilinear": _BILINEAR, "bicubic": _BICUBIC}[config["interpolation"]],
        "do_center_crop": True,
        "crop_size": [height, width],
        "rounds_margins": True,
        "image_mean": config["mean"],
        "image_std": config["std"],
    }


def _opened(file: Path, mode: str) -> Any:
    """As a viewer shows it: upright, and on white where it is transparent."""
    images, operations = library("PIL.Image", "pictures"), library("PIL.ImageOps", "pictures")
    try:
        with images.open(file) as stored:
            picture = operations.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            picture = images.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
        if picture.mode == "F":
            raise ValueError("its pixels are floats, of no known range")
        if picture.has_transparency_data:
            picture = images.alpha_composite(images.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert(mode)
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(f"{file} is not a readable picture ({one_line(error):.200}); leave it out") from error


def _sized(picture: Any, config: Config, file: Path) -> Any:
    crop = _size(config["crop_size"], is_square=True) if config["do_center_crop"] else None
    if config["do_resize"]:
        size = _size(config["size"], is_square=config["default_to_square"])
        if "max_size" in config and isinstance(config["size"], int):
            size["longest_edge"] = config["max_size"]
        if "crop_pct" in config and (side := size.get("shortest_edge")):
            crop = {"height": side, "width": side}  # From 384 pixels, it is stretched and nothing is cut off.
            size = {"shortest_edge": int(side / config["crop_pct"])} if side < 384 else crop
        resized = _resized(picture.size, size)
        _require_small(file, resized, _MOST_RESIZED)
        picture = picture.resize(resized, config["resample"])
    _require_small(file, (crop["width"], crop["height"]) if crop else picture.size, _MOST_PIXELS)
    if crop is None:
        return picture
    margins = ((picture.width - crop["width"]) / 2, (picture.height - crop["height"]) / 2)
    left, top = (round(each) if config.get("rounds_margins") else math.floor(each) for each in margins)
    return picture.crop((left, top, left + crop["width"], top + crop["height"]))


def _require_small(file: Path, size: tuple[int, int], most: int) -> None:
    if size[0] * size[1] > most:
        raise InputError(f"{file} comes to {size[0]}x{size[1]} pixels, which is too large to check; crop it")


def _size(setting: Any, *, is_square: bool) -> dict[str, int]:
    """Older configs give a number or a list."""
    if isinstance(setting, int):
        return {"height": setting, "width": setting} if is_square else {"shortest_edge": setting}
    pairs = zip(("height", "width"), setting, strict=True) if isinstance(setting, list) else setting.items()
    return {name: each for name, each in pairs if each is not None}


def _resized(old: tuple[int, int], size: dict[str, int]) -> tuple[int, int]:
    """The width and the height, rounded as transformers does."""
    if "shortest_edge" not in size and "longest_edge" not in size:
        return size["width"], size["height"]
    short, long = sorted(old)
    exact = min(size.get("shortest_edge", np.inf), size.get("longest_edge", np.inf) * short / long)
    new = max(round(exact), 1)
    sides = (short, long) if new == short else (new, int(exact * long / short))
    return sides if old[0] <= old[1] else sides[::-1]


def _numbers(picture: Any, config: Config) -> np.ndarray:
    """[height, width, channels]"""
    pixels = np.atleast_3d(picture).astype(np.float64)
    if config["do_rescale"]:
        pixels = pixels * config["rescale_factor"]
    if config["do_normalize"]:
        mean, deviation = (np.ravel(config[name])[: pixels.shape[-1]] for name in ("image_mean", "image_std"))
        with np.errstate(all="raise"):
            pixels = (pixels - mean) / deviation
    if config.get("do_pad") and isinstance(size := config.get("pad_size"), dict):
        pixels = np.pad(pixels, ((0, size["height"] - picture.height), (0, size["width"] - picture.width), (0, 0)))
    return (pixels[..., ::-1] if config.get("do_flip_channel_order") else pixels).astype(np.float32)
