"""One setting, ready to be timed beside another."""

from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

from numpy.typing import ArrayLike

from shims.tools.check.trial import ModelRun

STEPS = 12
"""Single tokens that are timed in a round."""
MARGIN = 1.03
"""A change is taken if it is this much faster, and loses no more than one round."""
HOPELESS = 0.85
"""A race ends early when no round has reached this speedup."""


@dataclass
class Runner:
    run: ModelRun
    answer: int
    kl: float
    prompts: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)

    def lap(self) -> float:
        """The seconds of a whole request."""
        trial = self.run.trial
        prompt, after = trial.tokens[: trial.prompt], trial.tokens[trial.prompt :][:STEPS]
        self.run.decoder.reset()
        self.prompts.append(self._feed(prompt))
        self.steps.append(median(self._feed([token]) for token in after))
        return self.prompts[-1] + self.answer * self.steps[-1]

    def _feed(self, tokens: ArrayLike) -> float:
        began = perf_counter()
        self.run.decoder.feed(tokens)
        return perf_counter() - began


def race(holder: Runner, challenger: Runner, rounds: int) -> tuple[float, bool]:
    """How many times as fast the challenger is, and whether that is more than noise.

    Among dozens of challengers some win by luck, so a winner must win again.
    """
    speedup, won = _heat(holder, challenger, rounds)
    return _heat(holder, challenger, rounds) if won else (speedup, False)


def _heat(holder: Runner, challenger: Runner, rounds: int) -> tuple[float, bool]:
    """They take turns to go first."""
    ratios: list[float] = []
    for number in range(rounds):
        first, second = (holder, challenger)[:: -1 if number % 2 else 1]
        ratio = first.lap() / second.lap()
        ratios.append(1 / ratio if number % 2 else ratio)
        if len(ratios) > 1 and (max(ratios) < HOPELESS or sum(ratio <= 1 for ratio in ratios) > 1):
            break
    return median(ratios), median(ratios) >= MARGIN and sum(ratio <= 1 for ratio in ratios) <= 1
