"""Fitting the cost model's constants to measured times."""

import re
from collections.abc import Sequence

import numpy as np

from blasplan.steps.machine import Machine
from blasplan.steps.step import Step, time_of

Sample = tuple[Sequence[Step], float]  # a plan's steps, and the microseconds that they took
Rates = dict[str, dict[str, float]]

_PRIOR = 0.1  # how much a constant that doubles counts, against an estimate that is twice too long
_OUTLIER = 0.2  # a larger error, as a logarithm, counts only in proportion


def errors(samples: Sequence[Sample], machine: Machine) -> np.ndarray:
    """The logarithm of each estimate over its time."""
    return np.log([time_of(steps, machine) / time for steps, time in samples])


def fit(samples: Sequence[Sample], machine: Machine, rounds: int = 8) -> None:
    """Change `machine.rates` in place, by Gauss-Newton steps in their logarithms.

    A constant that no sample depends on keeps its value.
    """
    places = [(table, name) for table in machine.rates.values() for name in table]
    start = np.log([table[name] for table, name in places])

    def errors_at(logs: np.ndarray) -> np.ndarray:
        for (table, name), value in zip(places, np.exp(logs), strict=True):
            table[name] = float(value)
        return errors(samples, machine)

    logs, unit = start, np.eye(len(start))
    for _ in range(rounds):
        found = errors_at(logs)
        slopes = np.stack([(errors_at(logs + 0.01 * row) - found) / 0.01 for row in unit], 1)
        weights = np.sqrt(_OUTLIER / np.maximum(abs(found), _OUTLIER))
        matrix = np.vstack([slopes * weights[:, None], _PRIOR * unit])
        wanted = -np.concatenate([found * weights, _PRIOR * (logs - start)])
        logs = logs + np.clip(np.linalg.lstsq(matrix, wanted)[0], -0.5, 0.5)
    errors_at(logs)


def with_rates(text: str, rates: Rates) -> str:
    """A file of rates with these numbers, and its own comments."""
    lines, table = [], {}
    for line in text.splitlines():
        if heading := re.match(r"\[(\w+)\]|(\w+) = \{", line):
            table = rates[heading[1] or heading[2]]
        for name, value in table.items():
            line = re.sub(rf"\b{name} = [\d.e+-]+", f"{name} = {value:.3g}", line)
        lines.append(line)
    return "\n".join(lines) + "\n"
