"""Speech, music and print models of models/fetch.py, on which noise says nothing."""

import numpy as np
import pytest
from conversions import converted

from helpers import fetched, relative_error, run_emulated, run_plain

# The least count of heavy ops in 16 bits, and the status with no data.
EXPECTED = {
    "nemo80": (0, "passed"),
    "wespeaker": (0, "passed"),
    "basic_pitch": (6, "passed"),
    "ocr_detector": (58, "unchecked"),
    "silero": (13, "passed"),
}
# Repair keeps more in fp32 for generated pictures, and Silero's Fourier transform for generated music.
LOW_WITHOUT_DATA = {"ocr_detector": 55, "silero": 12}

pytestmark = pytest.mark.real


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_right_on_real_input_whatever_its_status(name, has_data):
    (low, status), feed = EXPECTED[name], dict(np.load(fetched(name).with_suffix(".npz")))
    result = converted(fetched(name), *(("--data", f"{name}.npz") if has_data else ()))
    assert result.summary["check"]["status"] == ("passed" if has_data else status)
    assert result.summary["heavy_ops"]["low"] >= (low if has_data else LOW_WITHOUT_DATA.get(name, low))
    assert ("Nothing in this model can be 16-bit" in result.out) == (low == 0)
    actual = run_emulated(result.output, feed)
    assert max(relative_error(actual[each], wanted) for each, wanted in run_plain(fetched(name), feed).items()) < 1e-2


@pytest.mark.parametrize("pitches", [(120,), (350, 440)], ids=["hum", "dial tone"])
def test_silero_is_right_on_steady_tones(pitches):
    """Most of their spectrum lies below the noise of a 16-bit Fourier transform."""
    tones = np.sin(2 * np.pi * np.outer(pitches, np.arange(64 * 576) / 16000)).mean(0)
    feed = dict(np.load(fetched("silero").with_suffix(".npz")), input=np.float32(0.9 * tones).reshape(64, 576))
    actual, wanted = run_emulated(converted(fetched("silero")).output, feed), run_plain(fetched("silero"), feed)
    assert max(relative_error(actual[each], wanted[each]) for each in wanted) < 1e-2
