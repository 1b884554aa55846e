"""A race's results as Markdown."""

from collections.abc import Collection, Mapping, Sequence

from ..report import Outcome, summary, table
from .race import OURS, Results, Row


def _speedups(results: Results, rivals: Collection[str]) -> dict[Row, float]:
    return {
        row: min(theirs) / times[OURS]
        for row, times in results.times.items()
        if OURS in times and (theirs := [times[name] for name in rivals if name in times])
    }


def _summary(title: str, speedups: Mapping[Row, float]) -> str:
    groups: dict[str, list[Outcome]] = {"All": []}
    for row, speedup in speedups.items():
        for name in ("All", row.kind):
            groups.setdefault(name, []).append(Outcome(str(row), speedup, None))
    return summary(title, groups)


def text_of(
    title: str, names: Sequence[str], results: Results, rivals: Mapping[str, Collection[str]]
) -> str:
    """Times, speed-ups over the fastest of each set of rivals, and why cells are empty."""
    over = {f"Over {name}": _speedups(results, each) for name, each in rivals.items()}
    lines = [
        (row, *(times.get(name, "") for name in names), *(x.get(row, "") for x in over.values()))
        for row, times in results.times.items()
    ]
    notes = "\n".join(
        f"- {name} misses {len(rows)} of its rows, first ({rows[0]}): {reason}"
        for (name, reason), rows in results.absences.items()
    )
    summaries = [_summary(*item) for item in over.items() if item[1]]
    return "\n\n".join([table([title, *names, *over], lines), *summaries, notes]).rstrip()


def if_complete(text: str, results: Results) -> str:
    """If one of blasplan's cells is empty, this prints what there is, and raises."""
    if any(name == OURS for name, _ in results.absences):
        print(text, end="\n\n", flush=True)
        raise RuntimeError("blasplan has no time for some rows")
    return text


def report(
    title: str, names: Sequence[str], results: Results, rivals: Mapping[str, Collection[str]]
) -> str:
    return if_complete(text_of(title, names, results, rivals), results)
