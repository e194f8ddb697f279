"""The fastest setting of a chip's knobs, on this machine, that keeps a model within some accuracy."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from numbers import Real
from statistics import median
from typing import cast

from pydantic import BaseModel, JsonValue

from numerics import ShimsError, whole
from registry.rewrites.canonical import CANONICAL
from shims import progress
from shims.chips import catalog
from shims.chips.knobs import validated
from shims.models.model import Model
from shims.planner.split import CalibrationSource, with_calibration
from shims.protocol import Shim
from shims.tools.check.trial import ModelTrial
from shims.tools.tune.report import Attempt, TuneReport
from shims.tools.tune.space import choices
from shims.tools.tune.timing import Runner, race

__all__ = ["TuneReport", "tune"]

PROMPT, ANSWER, ROUNDS = 256, 128, 5
CLOSER = 0.9
"""A change that leaves the KL too great is kept if it takes it below this share of what it was."""


def tune(
    model: Model,
    chip: str = "lane",
    *,
    max_kl: float,
    fixed: Mapping[str, object] | None = None,
    prompt: int | None = None,
    answer: int = ANSWER,
    context: int | None = None,
    rounds: int = ROUNDS,
    calibration: CalibrationSource = None,
) -> TuneReport:
    """Change one knob, or hold one rule, at a time, and keep each change that is faster and within `max_kl`.

    What is timed is a request of `prompt` tokens with an `answer` of so many. The `fixed` knobs stay as they are given.
    """
    if not isinstance(model, Model):
        raise ShimsError(f"tune() takes a language model, whose KL divergence can be measured, not {model!r:.60}")
    if not (isinstance(max_kl, Real) and 0 < float(max_kl) < math.inf):
        raise ShimsError(f"the greatest KL divergence is a positive number, such as 1e-3, not {max_kl!r}")
    kind, context = catalog.find(chip), model.context(context)
    if kind.knobs is None:
        raise ShimsError(f"{chip} has no knobs to tune")
    prompt = max(2, min(PROMPT, context // 2)) if prompt is None else whole("prompt", prompt, least=2)
    trial, start = ModelTrial(model, prompt, context, seed=0), validated(kind.knobs, fixed or {})

    def build(knobs: Mapping[str, object]) -> Shim:
        return with_calibration(kind.build(knobs), calibration)

    search = _Search(build, trial, start, max_kl, whole("answer", answer, least=0), whole("rounds", rounds, least=3))
    best = search.run()
    return TuneReport(
        model=model.name,
        chip=search.best.run.plans["narrow"].chip,
        max_kl=max_kl,
        prompt=trial.prompt,
        answer=answer,
        attempts=tuple(search.attempts),
        best=best,
    )


class _Search:
    """Until the accuracy is met, a change is kept for being more accurate. From then on, for being faster."""

    def __init__(
        self,
        build: Callable[[Mapping[str, object]], Shim],
        trial: ModelTrial,
        start: BaseModel,
        max_kl: float,
        answer: int,
        rounds: int,
    ) -> None:
        self.build, self.trial, self.start = build, trial, start
        self.max_kl, self.answer, self.rounds = max_kl, answer, rounds
        self.given: dict[str, JsonValue] = start.model_dump(mode="json", exclude_unset=True)
        self.knobs, self.best = self.given, self._runner(self.given)
        self.best.lap()
        self.attempts = [self._attempt(self.knobs, "none", self.best, 1, "the start")]

    def run(self) -> Attempt:
        free = [name for name in type(self.start).model_fields if name not in self.given]
        changes = [{name: cast(JsonValue, value)} for name in free for value in choices(self.start, name)]
        while self.best.kl > self.max_kl:
            if not any(self._try(change) for change in changes):
                raise ShimsError(f"no setting keeps the KL within {self.max_kl:g}: the least is {self.best.kl:.2g}")
        rules = self._fired() if "held" in free else []
        with progress.task("trying settings", len(changes) + len(rules)) as advance:
            for change in chain(changes, self._holding(rules)):
                self._try(change)
                advance(1)
        return self._outcome()

    def _outcome(self) -> Attempt:
        """The best beside the start once more: the rounds in which it won may have flattered it."""
        speedup = 1.0
        if self.knobs != self.given:
            first = self._runner(self.given)
            speedup = median(first.lap() / self.best.lap() for _ in range(self.rounds))
            if speedup <= 1 and first.kl <= self.max_kl:
                self.knobs, self.best, speedup = self.given, first, 1.0
        return self._attempt(self.knobs, "all that were kept", self.best, speedup, "the best")

    def _fired(self) -> list[str]:
        decisions = (each for plan in self.best.run.plans.values() for each in plan.decisions)
        canonical = {(rule.stage, rule.name) for rule in CANONICAL}
        fired = (each for each in decisions if each.outcome == "fired" and (each.stage, each.subject) not in canonical)
        return list(dict.fromkeys(each.subject for each in fired))

    def _holding(self, rules: list[str]) -> Iterator[dict[str, JsonValue]]:
        for rule in rules:
            if rule in self._fired():  # a change that was kept may have left it nothing to match
                yield {"held": [*cast(list[JsonValue], self.knobs.get("held", [])), rule]}

    def _try(self, change: dict[str, JsonValue]) -> bool:
        knobs, ((name, value),) = self.knobs | change, change.items()
        if (self.start.model_dump(mode="json") | self.knobs)[name] == value:
            return False
        label = f"hold {value[-1]}" if name == "held" and isinstance(value, list) else f"{name}={value}"
        speedup, seeking = None, self.best.kl > self.max_kl
        try:
            with progress.listening(None):
                runner = self._runner(knobs)
            if seeking or runner.kl > self.max_kl:
                runner.lap()
                kept = seeking and (runner.kl <= self.max_kl or runner.kl < CLOSER * self.best.kl)
                verdict = "kept: more accurate" if kept else "not accurate enough"
            else:
                speedup, kept = race(self.best, runner, self.rounds)
                verdict = "kept: faster" if kept else "no faster"
        except ShimsError as error:
            self.attempts.append(Attempt(knobs=knobs, change=label, verdict=str(error).splitlines()[0]))
            return False
        self.attempts.append(self._attempt(knobs, label, runner, speedup, verdict))
        if kept:
            self.knobs, self.best = knobs, runner
        return kept

    def _runner(self, knobs: Mapping[str, object]) -> Runner:
        run = self.trial.on(self.build(knobs), ())
        return Runner(run, self.answer, kl=max(each.kl or 0 for each in run.agreements().values()))

    def _attempt(
        self, knobs: Mapping[str, JsonValue], change: str, runner: Runner, speedup: float | None, verdict: str
    ) -> Attempt:
        prompt, decode = self.trial.prompt / median(runner.prompts), 1 / median(runner.steps)
        return Attempt(
            knobs=knobs,
            change=change,
            kl=runner.kl,
            prompt_rate=prompt,
            decode_rate=decode,
            speedup=speedup,
            verdict=verdict,
        )
