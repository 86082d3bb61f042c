"""A diagnosis as one HTML page, with no script and no outside asset. Every string goes through `escape`."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from tailcut.core.stats import in_words
from tailcut.router.explain.diagnosis import Diagnosis
from tailcut.router.explain.table import Floats, Table

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 760px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { font-size: 1.1em; margin: 1.6em 0 .4em } li { margin-bottom: .6em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2em .5em; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left }
svg { width: 100%; fill: #4878b8; font-size: 12px }
text { fill: currentColor } line { stroke: #8885 } .slow { fill: #d9542b }
"""
_LEFT, _WIDTH, _HEIGHT = 90, 640, 150
_MOST_DOTS = 1500


def html_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', heads)}{''.join(line('td', row) for row in rows)}</table>"


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _bar(x: float, y: float, width: float, height: float, slow: bool) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" class="{"slow" * slow}"/>'
    )


def _figure(title: str, height: float, marks: Iterable[str]) -> str:
    label = escape(title)
    opening = f'<svg role="img" aria-label="{label}" viewBox="0 -10 760 {height + 12}">'
    return f"<h2>{label}</h2>{opening}{''.join(marks)}</svg>"


def _stage_bars(diagnosis: Diagnosis) -> Iterable[str]:
    most = max(max(stage.median_s or 0, stage.slowest_s or 0) for stage in diagnosis.stages) or 1
    for row, stage in enumerate(diagnosis.stages):
        yield _text(_LEFT - 8, 30 * row + 16, stage.name.replace("_", " "), "end")
        for slow, value in enumerate((stage.median_s, stage.slowest_s)):
            width, y = (_WIDTH - 40) * (value or 0) / most, 30 * row + 12 * slow
            yield _bar(_LEFT, y, max(1, width), 11, bool(slow))
            yield _text(_LEFT + width + 6, y + 10, "unknown" if value is None else in_words(value), "start")


def _on_log_scale(total: Floats) -> tuple[Floats, list[tuple[float, str]]]:
    """Each time from 0 to 1, and the ticks."""
    logs = np.log(total + 1e-4)
    low, span = logs.min(), max(0.1, float(np.ptp(logs)))
    return (logs - low) / span, [(at, in_words(np.exp(low + at * span))) for at in np.linspace(0, 1, 5)]


def _histogram(table: Table) -> Iterable[str]:
    places, ticks = _on_log_scale(table.total)
    counts, edges = np.histogram(places, 50, (0, 1))
    first_slow = places[table.worst(table.total)].min()
    for count, left, right in zip(counts, edges, edges[1:], strict=False):
        height = _HEIGHT * np.sqrt(count / counts.max())
        yield _bar(
            _LEFT + _WIDTH * left, _HEIGHT - height, _WIDTH / 50 - 1, height, bool(right >= first_slow)
        )
    yield from (_text(_LEFT + _WIDTH * at, _HEIGHT + 16, words) for at, words in ticks)
    yield from (
        _text(_LEFT - 8, _HEIGHT * (1 - at) + 4, f"{counts.max() * at * at:.0f}", "end") for at in (0.5, 1)
    )


def _timeline(table: Table) -> Iterable[str]:
    (places, ticks), slowest, span = (
        _on_log_scale(table.total),
        table.worst(table.total),
        max(1e-3, table.arrival.max()),
    )
    for at, words in ticks:
        y = _HEIGHT * (1 - at)
        yield f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>' + _text(
            _LEFT - 8, y + 4, words, "end"
        )
        yield _text(_LEFT + _WIDTH * at, _HEIGHT + 18, in_words(span * at) if at else "0")
    for rows in (np.flatnonzero(~slowest), np.flatnonzero(slowest)):
        for row in rows[:: 1 + len(rows) // _MOST_DOTS]:
            x, y = _LEFT + _WIDTH * table.arrival[row] / span, _HEIGHT * (1 - places[row])
            yield _bar(x - 1.5, y - 1.5, 3, 3, bool(slowest[row]))


def page(title: str, diagnosis: Diagnosis, table: Table | None, above: str = "", refresh_s: int = 0) -> str:
    """`above` is HTML."""
    parts = [above, f"<h2>The tail</h2><p>{escape(diagnosis.summary)}</p>"]
    if others := ", ".join(f"{count} {ending}" for ending, count in diagnosis.other_endings.items()):
        parts.append(f"<p>Other endings: {escape(others)}.</p>")
    items = (
        f"<li><b>{escape(c.id)}</b>, {in_words(c.seconds)}: {escape(c.evidence)}.<br>{escape(c.change)}</li>"
        for c in diagnosis.causes
    )
    parts.append(f"<ol>{''.join(items)}</ol>")
    if table:
        parts += (
            _figure(
                "Stages: the median in blue, the slowest 1% in orange",
                30 * len(diagnosis.stages),
                _stage_bars(diagnosis),
            ),
            _figure(f"Requests by total time: {diagnosis.shape}", _HEIGHT + 20, _histogram(table)),
            _figure("Total time by time of arrival", _HEIGHT + 22, _timeline(table)),
        )
    refresh = f'<meta http-equiv="refresh" content="{refresh_s}">' * bool(refresh_s)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta '
        'name="viewport" content="width=device-width">'
        '<meta http-equiv="content-security-policy" '
        f'content="{POLICY}">{refresh}<title>{escape(title)}</title>'
        f"<style>{_STYLE}</style><body><h1>{escape(title)}</h1>{''.join(parts)}</body></html>"
    )
