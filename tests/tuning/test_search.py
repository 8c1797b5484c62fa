"""The search, on a clock that only the candidates move."""

from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest

from amp_convert import CannotRunError
from amp_convert.tuning.race import race
from amp_convert.tuning.search import Choice, Search


class Track:
    """A call takes 5 ms times each choice's factor. Opening takes a second."""

    def __init__(self, factors, noise=0.0, seed=0, wrong=(), broken=(), lucky=()):
        self.factors, self.noise, self.wrong, self.broken, self.lucky = factors, noise, wrong, broken, set(lucky)
        self.now, self.rng, self.held, self.most_held, self.verified = 0.0, np.random.default_rng(seed), 0, 0, []

    def call(self, seconds):
        def run():
            self.now += seconds * self.rng.lognormal(0, self.noise)

        return run

    def open(self, candidate, stack):
        names = ["fp32"] if candidate is None else [each.name for each in candidate]
        self.now += 1
        if set(names) & set(self.broken):
            raise CannotRunError("no kernel")
        luck, self.lucky = 0.8 ** len(self.lucky & set(names)), self.lucky - set(names)
        self.held += 1
        self.most_held = max(self.most_held, self.held)
        stack.callback(lambda: setattr(self, "held", self.held - 1))
        return self.call(0.005 * luck * np.prod([self.factors.get(name, 2) for name in names]))

    def differs(self, first, second):
        return second[-1].name != "moot"

    def objection(self, candidate):
        self.verified.append(candidate[-1].name)
        return "it is off" * (candidate[-1].name in self.wrong)

    def search(self, budget=1000):
        search, choices = Search(self, budget, lambda: self.now), [Choice(n) for n in self.factors if n != "fp32"]
        with ExitStack() as held:
            search.run(self.open((), held), held, choices, self.now)
        assert self.held == 0 and self.most_held <= 2
        return [each.name for each in search.best], {row.choice: row for row in search.rows}


def test_gains_add_up_and_only_winners_are_verified():
    track = Track({"a": 0.8, "slow": 1.3, "tiny": 0.99, "moot": 0.1, "b": 0.5}, noise=0.02)
    best, rows = track.search()
    assert best == track.verified == ["a", "b"]
    assert {name: row.outcome for name, row in rows.items()} == {
        "a": "kept",
        "slow": "slower",
        "tiny": "within the noise",
        "b": "kept",
        "all that were kept": "kept",
        "fp32": "slower",
    }
    assert [rows[name].speed_up for name in ("a", "b", "all that were kept")] == pytest.approx([1.25, 2, 2.5], rel=0.02)


def test_a_fast_choice_that_is_wrong_or_does_not_load_is_refused():
    best, rows = Track({"wrong": 0.1, "broken": 0.1, "a": 0.9}, wrong=["wrong"], broken=["broken"]).search()
    assert best == ["a"]
    assert [(rows[name].outcome, rows[name].why) for name in ("wrong", "broken")] == [
        ("refused", "it is off"),
        ("refused", "no kernel"),
    ]


def test_noise_alone_never_displaces_the_default():
    assert [Track(dict.fromkeys("abcdefgh", 1), noise=0.3, seed=seed).search()[0] for seed in range(20)] == [[]] * 20


def test_a_win_that_does_not_repeat_falls_back_to_the_default():
    best, rows = Track({"a": 1.1, "fp32": 1.05}, lucky=["a"]).search()
    assert best == [] and "won once" in rows["a"].why
    assert rows["fp32"].speed_up == pytest.approx(1 / 1.05)


def test_fp32_is_held_against_the_best():
    assert [Track({"a": 0.5, "fp32": each}).search()[1]["fp32"].outcome for each in (0.4, 0.7)] == ["faster", "slower"]


@pytest.mark.parametrize("budget", [1.5, 4, 8, 12, 20])
def test_the_budget_is_kept(budget):
    track = Track(dict.fromkeys("abcdefghijklmnop", 0.9))
    best, rows = track.search(budget)
    assert track.now <= budget and rows["p"].outcome == "out of time"
    assert bool(best) == (budget >= 8) == ("all that were kept" in rows)


def test_a_machine_that_speeds_up_favours_neither():
    now, calls = [0.0], count()

    def call():
        now[0] += 0.02 * 0.97 ** next(calls)

    assert race(call, call, 10, lambda: now[0]).outcome == "within the noise"


def test_under_load_a_gain_gets_the_rounds_that_it_needs():
    found = [Track({"a": 1 / 1.3}, noise=0.8, seed=seed).search(300)[0] for seed in range(10)]
    assert found == [["a"]] * 10


def test_each_row_has_both_times_of_its_own_race():
    rows = Track({"a": 0.5, "b": 1.5}).search()[1]
    assert [(rows[name].against_ms, rows[name].ms) for name in "ab"] == [
        pytest.approx((5, 2.5)),
        pytest.approx((2.5, 3.75)),
    ]
