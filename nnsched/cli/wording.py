"""What the terminal and the page say of a report's operations, briefly enough for a large model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from nnsched.cli import terminal
from nnsched.cli.report import Json, operations_of

_NAME_LENGTH = 22
_FIGURE = re.compile(r"(\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?)(?= µs)")


def summary(plan: Json) -> str:
    text = f"{counted(len(plan['steps']), 'step')} by the {plan['placement']} placement"
    text += f", predicted to take {terminal.duration(plan['predicted_seconds'])}"
    if (measured := plan.get("measured_seconds")) is not None:
        text += f", measured at {terminal.duration(measured)}"
    return f"{text} (simulated)" if plan["simulated"] else text


def warnings_of(report: Json) -> list[str]:
    return [*report["warnings"], *("{error}; {remedy}".format_map(each) for each in report["fallbacks"])]


def short_name(tensor: Json) -> str:
    """Converters join the names of all that they fuse, into hundreds of characters."""
    name = str(tensor["name"] or tensor["tensor"])
    return name if len(name) <= _NAME_LENGTH else f"...{name[3 - _NAME_LENGTH :]}"


class Wording:
    """Its ranges of operations pass over those that were folded away."""

    def __init__(self, report: Json) -> None:
        self._report = report
        indices = sorted({(each["scope"], each["index"]) for each in operations_of(report)})
        self._positions = {key: position for position, key in enumerate(indices)}

    def android(self) -> str:
        android = self._report["android"]
        operations = android["operations"] and self.listing(android["operations"])
        if android["release"] is None:
            return f"No Android release takes the whole model: NNAPI cannot express {operations}"
        oldest = f"Android {android['release']} (feature level {android['feature_level']})"
        because = f", because of {operations}" if operations else ""
        return f"{oldest} is the oldest to take the whole model{because}"

    def reasons(self, operations: Iterable[Json]) -> Iterator[tuple[str, list[str]]]:
        """Operations that are on a device for the same reasons, but for their times, are told of once."""
        groups = defaultdict(list)
        for each in operations:
            groups[each["device"], each["scope"], _FIGURE.sub("", repr(_reasons(each)))].append(each)
        for (device, *_), group in groups.items():
            where = "Interpreted by the runtime"
            if device is not None:
                steps = {each["step"] for each in group}
                where = f"On {device}, step{'s' * (len(steps) > 1)} {ranges(steps)}"
            alike = zip(*map(_reasons, group), strict=True)
            yield f"{where}: {self.listing(group)}", [_merged(texts) for texts in alike]

    def listing(self, operations: Sequence[Json]) -> str:
        """Such as "operations 0-2, 5 (3 CONV_2D, ADD)"."""
        distinct = dict.fromkeys((*_key(each), each["name"]) for each in operations)
        counts = Counter(name for *_, name in distinct)
        names = ", ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items())
        return f"operation{'s' * (len(distinct) > 1)} {self.indices(map(_key, operations))} ({names})"

    def indices(self, operations: Iterable[tuple[str, int]]) -> str:
        """Takes scopes and indices."""
        parts = []
        for scope, group in groupby(sorted(set(operations)), lambda key: key[0]):
            placed = [(self._positions.get(key, -2), key[1]) for key in group]
            parts.append(_runs(placed) + within(scope))
        return "; ".join(parts) or "none"


def _key(operation: Json) -> tuple[str, int]:
    return operation.get("scope", "main"), operation["index"]


def _reasons(operation: Json) -> list[str]:
    rejections = (f"not {each['device']}: {each['reason']}" for each in operation["rejections"])
    return [f"here: {operation['reason']}", *rejections]


def _merged(texts: Sequence[str]) -> str:
    """Texts that differ only in their times, with the range of each."""
    parts = []
    for at, versions in enumerate(zip(*map(_FIGURE.split, texts), strict=True)):
        ordered = sorted(versions, key=lambda figure: float(figure.replace(",", ""))) if at % 2 else versions
        parts.append(" to ".join(dict.fromkeys((ordered[0], ordered[-1]))))
    return "".join(parts)


def ranges(numbers: Iterable[int]) -> str:
    return _runs([(number, number) for number in sorted(set(numbers))])


def _runs(placed: Sequence[tuple[int, int]]) -> str:
    """Takes positions and numbers, and joins the numbers whose positions follow one another."""
    gaps = groupby(enumerate(placed), lambda at: at[1][0] - at[0])
    runs = ([number for _, (_, number) in run] for _, run in gaps)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def within(scope: str) -> str:
    return "" if scope == "main" else f" in {scope}"
