"""Runs one case: checks each contender, then samples them in turn. A failure is recorded, never raised."""

import statistics
from collections.abc import Callable
from typing import TypeVar

from benchmarks.case import Case
from benchmarks.results import Figure, Outcome

T = TypeVar("T")


def measure(
    table: str, case: Case, wanted: Callable[[str], bool], passes: list[str] | None, rounds: int
) -> Outcome:
    units = {name: unit for name, unit in case.passes.items() if not passes or name in passes}
    outcome = Outcome(table, case.name, {name: unit.name for name, unit in units.items()})

    def attempt(who: str, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except Exception as error:
            outcome.failures[who] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            return None

    contenders = attempt("inputs", case.contenders) or {}
    probes = {who: attempt(who, prepare) or {} for who, prepare in contenders.items() if wanted(who)}
    for name, unit in units.items():
        samples: dict[str, list[float]] = {who: [] for who in probes if name in probes[who]}
        for number in range(rounds):
            # Reversing the order cancels a drift in clock speed.
            for who in reversed(samples) if number % 2 else samples:
                if who not in outcome.failures and (sample := attempt(who, probes[who][name])):
                    samples[who].append(sample)
        for who, taken in samples.items():
            if len(taken) == rounds:
                cost = statistics.median(taken)
                outcome.figures.append(Figure(name, who, unit.show(cost), cost, taken))
    return outcome
