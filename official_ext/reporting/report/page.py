"""Fills the templates. Everything put into them is escaped."""

import datetime
import functools
from typing import Any

import jinja2

import official_ext
from official_ext.reporting.sweep_summary import format_setting


def _score(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if abs(value) < 100 else f"{value:.5g}"


def _compact(count: int) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= max(size, 1e4) * 0.9995:
            return f"{count / size:.3g} {letter}"
    return f"{count:,}"


def _share(value: float) -> str:
    return "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min " * (minutes > 0) + f"{rest} s"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(score=_score, compact=_compact, share=_share, duration=_duration, setting=format_setting)
    return templates


def render(template: str, **values: Any) -> str:
    written = f"{datetime.datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    page = _templates().get_template(f"{template}.html.j2")
    return str(page.render(version=official_ext.__version__, written=written, **values))
