"""Which of two calls is faster, and whether that is more than noise."""

import math
import statistics
from collections.abc import Callable
from typing import Literal, NamedTuple

Call = Callable[[], object]
Clock = Callable[[], float]

LEAST_GAIN = 0.02  # Less is not worth leaving the default, which is the best tested.
# The chance that a call with no such gain wins: at the first look, and at each later one. Together they make 1%.
DOUBTS = (0.008, *[0.0004] * 5)
LEAST_ROUNDS, USUAL_ROUNDS = 7, 40  # With fewer, even a win in each round would leave more doubt than that.
TURN_SECONDS = 0.01


class Result(NamedTuple):
    holder: float
    challenger: float
    """The seconds of one call."""
    speed_up: float
    outcome: Literal["faster", "slower", "within the noise"]
    """Of the challenger."""
    overtime: float
    """The seconds of the rounds that were added."""


def race(holder: Call, challenger: Call, seconds: float, clock: Clock, most_seconds: float = 0) -> Result:
    """Both are warm. They take turns, and go first in turn, so that a drift in clock speed or load hits both alike.

    While a gain shows but is not yet sure, as under load, the rounds are doubled, for up to `most_seconds` in all.
    """

    def turn(call: Call, count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return max(clock() - start, 1e-9) / count

    start = clock()
    count = math.ceil(min(TURN_SECONDS, seconds / (2 * LEAST_ROUNDS)) / max(turn(holder, 1), turn(challenger, 1))) or 1
    rounds: list[tuple[float, float]] = []

    def run_rounds(most: int, end: float) -> None:
        while len(rounds) < LEAST_ROUNDS or (len(rounds) < most and clock() < end):
            step = -1 if len(rounds) % 2 else 1
            held, challenged = [turn(call, count) for call in (holder, challenger)[::step]][::step]
            rounds.append((held, challenged))

    run_rounds(USUAL_ROUNDS, start + seconds)
    first_look = clock()
    for look, doubt in enumerate(DOUBTS):
        if look:
            run_rounds(2 * len(rounds), start + most_seconds)
        ratios = [held / challenged for held, challenged in rounds]
        is_faster, is_slower = _is_gain(ratios, doubt), _is_gain([1 / each for each in ratios], doubt)
        # Load only adds time, so a gain that the medians hide may show in the best turns.
        best = min(held for held, _ in rounds) / min(challenged for _, challenged in rounds)
        if is_faster or is_slower or max(statistics.median(ratios), best) <= 1 + LEAST_GAIN:
            break
    first, second = map(statistics.median, zip(*rounds, strict=True))
    return Result(
        first,
        second,
        statistics.median(ratios),
        "faster" if is_faster else "slower" if is_slower else "within the noise",
        clock() - first_look,
    )


def _is_gain(ratios: list[float], doubt: float) -> bool:
    """A sign test, which one stall cannot sway."""
    losses = sum(ratio <= 1 + LEAST_GAIN for ratio in ratios)
    return sum(math.comb(len(ratios), each) for each in range(losses + 1)) / 2 ** len(ratios) <= doubt
