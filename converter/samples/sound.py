"""Recordings, as the model's own preprocessor_config.json prepares them: a waveform, or Whisper's spectrogram."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..analysis.roles import roles_of
from ..errors import InputError, one_line
from ..graph.nodes import FLOAT, is_tensor, rank
from ..runtime.cpu import Feed
from ..spelling import warn
from . import preparing
from .preparing import Config, batches, completed, following, library, stacked
from .sample import Sample, at_most
from .sizes import fixed_size

SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
_MOST, _MOST_SECONDS = 16, 30
_WHISPER: Config = {"feature_size": 80, "hop_length": 160, "n_fft": 400, "chunk_length": 30}


def input_of(model: ir.Model) -> ir.Value | None:
    """A spectrogram looks like any other features, so it goes by its name, or by being the only input."""
    roles = roles_of(model)
    features = (each for each in roles if each.name == "input_features" or (len(roles) == 1 and rank(each) == 3))
    value = preparing.input_for(model, "input_values", "audio") or next(features, None)
    return value if value is not None and is_tensor(value, FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else None


def read(files: Sequence[Path], model: ir.Model) -> list[Sample]:
    if (value := input_of(model)) is None:
        raise InputError("the data is sound, and the model takes none; give other --data")
    path, config = preparing.preprocessor(model, "feature_extractor")
    kind = str(config.get("feature_extractor_type", "Wav2Vec2"))
    is_whisper = kind.startswith("Whisper")
    if not is_whisper and (config.get("feature_size", 1) != 1 or "num_mel_bins" in config):
        raise InputError(f"{path} asks for features other than a waveform or Whisper's; give arrays as .npz")
    rows = []
    with following(path):
        for file in at_most(files, _MOST, "recording"):
            wave = _opened(file, config["sampling_rate"])[: None if is_whisper else fixed_size(value, -1)]
            if config.get("do_normalize", kind.startswith("Wav2Vec2")):
                wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
            rows.append((file, _log_mel(wave, _WHISPER | config) if is_whisper else wave))
    groups = batches(rows, value, 1 + is_whisper, lambda _: False)  # Many such models take no mask, and hear padding.
    feeds = [_feed([row for _, row in group], value, model) for group in groups]
    return [
        Sample(str(group[0][0]), feed, len(group), "recording")
        for group, feed in zip(groups, completed(feeds, model), strict=True)
    ]


def _feed(rows: list[np.ndarray], value: ir.Value, model: ir.Model) -> Feed:
    if rows[0].ndim > 1:
        return {str(value.name): stacked(rows, value)}
    length = fixed_size(value, -1) or max(map(len, rows))
    waves = stacked([np.pad(row, (0, length - len(row))) for row in rows], value)
    feed = {str(value.name): waves[:, None] if rank(value) == 3 else waves}
    for other, role in roles_of(model).items():
        if rank(other) == waves.ndim and (role.kind == "mask" or other.name == "attention_mask"):
            feed[str(other.name)] = stacked([np.arange(length) < len(row) for row in rows], value) != role.padding
    return feed


def _opened(file: Path, rate: int) -> np.ndarray:
    """One channel, at this rate."""
    soundfile, soxr = library("soundfile", "sound"), library("soxr", "sound")
    try:
        with soundfile.SoundFile(file) as stored:
            own_rate, most = stored.samplerate, _MOST_SECONDS * stored.samplerate
            if stored.frames > most:
                warn(f"recordings are cut to their first {_MOST_SECONDS} seconds")
            wave = stored.read(most, "float32", always_2d=True).mean(1)
    except (RuntimeError, OSError, ValueError, MemoryError) as error:
        raise InputError(f"{file} is not readable sound ({one_line(error):.200}); save it as WAV or FLAC") from error
    if not wave.size or not np.isfinite(wave).all():
        raise InputError(f"{file} is empty, or holds values that are not finite; leave it out")
    return wave if own_rate == rate else soxr.resample(wave, own_rate, rate)


def _log_mel(wave: np.ndarray, config: Config) -> np.ndarray:
    """[bands, frames], of a recording that is cut or padded to one chunk."""
    rate, width = config["sampling_rate"], config["n_fft"]
    length = config["chunk_length"] * rate
    wave = np.pad(wave[:length].astype(np.float64), (0, max(length - len(wave), 0)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(wave, width // 2, "reflect"), width)
    power = np.abs(np.fft.rfft(windows[:: config["hop_length"]][:-1] * np.hanning(width + 1)[:-1])) ** 2
    bands = _mel_filters(np.fft.rfftfreq(width, 1 / rate), config["feature_size"]) @ power.T
    levels = np.log10(np.maximum(bands, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def _mel_filters(frequencies: np.ndarray, count: int) -> np.ndarray:
    """Triangles of equal area up to 8 kHz, on Slaney's scale: linear below 1 kHz, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, count + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    triangles = (corners[index : index + 3] for index in range(count))
    return np.array([np.interp(frequencies, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles])
