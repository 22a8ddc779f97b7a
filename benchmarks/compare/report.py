"""A run's samples, and the medians, ratios and verdicts that follow from them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.compare.load import Figures
from benchmarks.compare.proxies import PEERS
from benchmarks.compare.rows import FIGURES, Row, Target
from benchmarks.tables import markdown_table, rounded


@dataclass(frozen=True)
class Verdict:
    row: str
    proxy: str
    target: Target
    value: float | None
    outcome: str


@dataclass
class Results:
    rows: Sequence[Row]
    versions: dict[str, str]  # By proxy, in the order of the columns.
    conditions: str
    samples: dict[tuple[str, str], list[Figures]] = field(default_factory=lambda: defaultdict(list))
    errors: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def ours(self) -> list[str]:
        return [name for name in self.versions if name not in PEERS]

    def values(self, row: Row, proxy: str, figure: str) -> list[float]:
        """None at all if a round failed: the other rounds would flatter the proxy."""
        if (row.name, proxy) in self.errors:
            return []
        return [each[figure] for each in self.samples.get((row.name, proxy), ()) if figure in each]

    def median(self, row: Row, proxy: str, figure: str) -> float | None:
        values = self.values(row, proxy, figure)
        return statistics.median(values) if values else None

    def ratio(self, row: Row, proxy: str, peer: str, figure: str) -> float | None:
        ours, theirs = self.median(row, proxy, figure), self.median(row, peer, figure)
        return ours / theirs if ours is not None and theirs else None

    def verdicts(self) -> Iterator[Verdict]:
        for row in self.rows:
            for target in row.targets:
                for proxy in self.ours:
                    if target.peer:
                        value = self.ratio(row, proxy, target.peer, target.figure)
                    else:
                        value = self.median(row, proxy, target.figure)
                    if value is not None:
                        outcome = "met" if target.met_by(value) else "MISSED"
                    else:
                        outcome = "FAILED" if (row.name, proxy) in self.errors else "not measured"
                    yield Verdict(row.name, proxy, target, value, outcome)

    def as_json(self) -> dict[str, Any]:
        return {
            "conditions": self.conditions,
            "versions": self.versions,
            "units": FIGURES,
            "results": [
                {
                    "row": row.name,
                    "proxy": proxy,
                    "medians": {figure: self.median(row, proxy, figure) for figure in row.figures},
                    "rounds": self.samples.get((row.name, proxy), []),
                    "error": self.errors.get((row.name, proxy)),
                }
                for row in self.rows
                for proxy in self.versions
                if (row.name, proxy) in self.samples or (row.name, proxy) in self.errors
            ],
            "targets": [asdict(verdict) for verdict in self.verdicts()],
        }

    def as_markdown(self) -> str:
        versions = "; ".join(f"{name}: {version}" for name, version in self.versions.items())
        parts = [
            f"{self.conditions}\n{versions}.\nEach figure is a median (lowest-highest).",
            self._figures_table(),
        ]
        if self.ours:
            parts.append(self._targets_table())
        parts += (f"{row}, {proxy} failed: {why}" for (row, proxy), why in self.errors.items())
        return "\n\n".join(parts) + "\n"

    def _figures_table(self) -> str:
        pairs = [(ours, peer) for ours in self.ours for peer in self.versions if peer in PEERS]
        several = len(self.ours) > 1
        ratios = [f"{ours if several else 'ours'} ÷ {peer}" for ours, peer in pairs]
        lines = [
            (
                row.title if figure == row.figures[0] else "",
                FIGURES[figure],
                *(self._cell(row, proxy, figure) for proxy in self.versions),
                *(rounded(self.ratio(row, ours, peer, figure)) for ours, peer in pairs),
            )
            for row in self.rows
            for figure in row.figures
        ]
        return markdown_table(("Work", "Figure", *self.versions, *ratios), lines)

    def _cell(self, row: Row, proxy: str, figure: str) -> str:
        if (row.name, proxy) in self.errors:
            return "FAILED"
        median, values = rounded(self.median(row, proxy, figure)), self.values(row, proxy, figure)
        if len(values) < 2:
            return median
        return f"{median} ({rounded(min(values))}-{rounded(max(values))})"

    def _targets_table(self) -> str:
        titles = {row.name: row.title for row in self.rows}

        def line(verdict: Verdict) -> Iterable[str]:
            target = verdict.target
            bound = f"{'under' if target.strictly else 'at most'} {target.limit:g}"
            yield titles[verdict.row]
            yield FIGURES[target.figure]
            yield f"{bound} x {target.peer}" if target.peer else bound
            yield from (verdict.proxy, rounded(verdict.value), verdict.outcome)

        headings = ("Work", "Figure", "Target", "Proxy", "Result", "Verdict")
        return markdown_table(headings, map(line, self.verdicts()))
