"""CPU per request as an SVG bar chart: a panel for each kind of work, each with its own scale."""

from collections.abc import Iterator
from html import escape

from benchmarks.compare.report import Results
from benchmarks.compare.rows import Row
from benchmarks.tables import rounded

_MARGIN = 20
_HEADING = 72
_PANEL_WIDTH = 420
_LABEL_WIDTH = 125
_LONGEST_BAR = 220
_LINE = 20
_OURS, _THEIRS, _INK, _FAINT = "#0b6bcb", "#b4bcc6", "#1f2328", "#59636e"


def chart(results: Results) -> str | None:
    """None if the run measured no CPU per request."""
    rows = [row for row in results.rows if row.figures[0] == "cpu"]
    if not rows:
        return None
    panel_height = _LINE * (len(results.versions) + 2)
    width = 2 * (_MARGIN + _PANEL_WIDTH)
    height = _HEADING + panel_height * ((len(rows) + 1) // 2) + _MARGIN
    title = "The proxy's own CPU time per request, in µs (shorter is better)"
    note = "Bars are medians; whiskers span the rounds. Each panel has its own scale."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="13">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',  # Legible on a dark page too.
        _text(_MARGIN, 32, title, 'font-size="17" font-weight="600"'),
        _text(_MARGIN, 52, note, fill=_FAINT),
    ]
    for index, row in enumerate(rows):
        x, y = _MARGIN + index % 2 * _PANEL_WIDTH, _HEADING + index // 2 * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(results, row), "</g>"]
    parts += [_text(_MARGIN, height - 14, results.conditions, 'font-size="11"', _FAINT), "</svg>"]
    return "\n".join(parts) + "\n"


def _panel(results: Results, row: Row) -> Iterator[str]:
    yield _text(0, 14, row.title, 'font-weight="600"')
    values = {proxy: results.values(row, proxy, "cpu") for proxy in results.versions}
    scale = _LONGEST_BAR / max((max(each) for each in values.values() if each), default=1)
    for line, proxy in enumerate(results.versions, start=1):
        top = line * _LINE + 3
        yield _text(_LABEL_WIDTH - 8, top + 11, proxy, 'text-anchor="end"', _FAINT)
        median = results.median(row, proxy, "cpu")
        if median is None:
            why = "failed" if (row.name, proxy) in results.errors else "not measured"
            yield _text(_LABEL_WIDTH, top + 11, why, 'font-style="italic"', _FAINT)
            continue
        low, high = (_LABEL_WIDTH + pick(values[proxy]) * scale for pick in (min, max))
        colour = _OURS if proxy in results.ours else _THEIRS
        yield (
            f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{median * scale:.1f}" height="14" '
            f'fill="{colour}"/>'
        )
        yield f'<path d="M{low:.1f} {top + 4}v6m0 -3H{high:.1f}m0 -3v6" stroke="{_INK}"/>'
        yield _text(high + 6, top + 11, rounded(median))


def _text(x: float, y: float, text: str, style: str = "", fill: str = _INK) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {style}>{escape(text)}</text>'
