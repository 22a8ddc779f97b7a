"""Figures as text."""

from collections.abc import Iterable


def rounded(value: float | None) -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return ""
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 3}f}"


def markdown_table(headings: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    table = [list(headings), *map(list, lines)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)
