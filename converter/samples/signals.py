"""Pictures and sounds that are made up. A trained model sees nothing in noise, so noise says little about it."""

import numpy as np

_RATE = 16000


def picture(height: int, width: int, channels: int, rng: np.random.Generator, *, is_page: bool) -> np.ndarray:
    """[channels, height, width], within 0 and 1: lines of print on paper, or shaded and textured shapes."""
    y, x = np.ogrid[:height, :width]
    if is_page:
        # Strokes on a grid of letters, with gaps between words and lines, in print of any size and strength.
        zoom, paper, strength = rng.uniform(1, 3), rng.uniform(0.8, 1), rng.uniform(0.2, 1)
        y, x = (y / zoom).astype(int), (x / zoom).astype(int)
        dots = rng.random((height // 2 + 1, width // 2 + 1)) < 0.45
        words = rng.random((height // 24 + 1, width // 8 + 1)) < 0.85
        ink = dots[y // 2, x // 2] & words[y // 24, x // 8] & (y % 24 >= 6) & (y % 24 < 18) & (x % 8 < 6)
        canvas = np.broadcast_to(paper * (1 - strength * ink), (channels, height, width))
    else:
        y, x = y / height, x / width
        colours = rng.random((13, 2, channels, 1, 1))
        canvas = colours[0, 0] * y + colours[0, 1] * (1 - y) + 0 * x
        for first, second in colours[1:]:
            (top, left), (tall, wide), (down, across) = rng.random(2), rng.uniform(0.05, 0.35, 2), rng.normal(0, 20, 2)
            power = rng.choice([2, 8])  # An ellipse, or nearly a box.
            inside = ((y - top) / tall) ** power + ((x - left) / wide) ** power < 1
            stripes = 0.25 + 0.25 * np.sin(down * y + across * x)
            canvas = np.where(inside, first * (1 - stripes) + second * stripes, canvas)
        canvas = canvas + rng.normal(0, 0.02, canvas.shape)
    return np.clip(canvas, 0, 1)


def sound(length: int, rng: np.random.Generator, *, is_music: bool) -> np.ndarray:
    """Within -1 and 1: notes that fade, or a voice. Both have pauses, which hold only a faint hiss or nothing."""
    pieces, total = [], 0
    while total < length:
        size = max(min(int(rng.uniform(0.1, 0.3) * _RATE), length * 3 // 4), 1)
        time, pitch = np.arange(size) / _RATE, 110 * 2 ** (rng.integers(0, 36 if is_music else 14) / 12)
        harmonics = np.arange(1, 4 if is_music else 20)[:, None]
        if is_music:
            tone = (np.sin(2 * np.pi * pitch * harmonics * time) / harmonics**2).sum(0) * np.exp(-6 * time)
        else:
            formants = sum(1 / (1 + ((pitch * harmonics - each) / 120) ** 2) for each in rng.uniform(300, [900, 2500]))
            phase = 2 * np.pi * pitch * (time - 0.3 * time**2)
            tone = (np.sin(harmonics * phase) * formants).sum(0) + rng.normal(0, 0.03, size)
            tone *= np.sin(np.pi * (np.arange(size) + 0.5) / size)
        pause = rng.normal(0, rng.choice([0, 1e-4]), size // 3)
        pieces += [tone / max(np.abs(tone).max(), 1e-9) * rng.uniform(0.3, 1), pause]
        total += size + len(pause)
    return np.concatenate([*pieces, []])[:length]
