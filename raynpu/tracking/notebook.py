"""What a notebook shows of a run: its progress, its loss curve and its summary."""

from __future__ import annotations

import base64
import html
import io
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_REDRAW_EVERY_S = 2
_MAX_POINTS = 1000

Curves = dict[str, dict[int, float]]


class LiveView:
    """A notebook cell's output with a progress bar and a loss curve, which is redrawn in place."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle: DisplayHandle = display({"text/plain": ""}, raw=True, display_id=True)
        self._curves: Curves = {}
        self._state = (0, 1, "")
        self._drawn_at = -float("inf")

    def update(self, step: int, last_step: int, text: str, metrics: dict[str, float]) -> None:
        self._state = step, last_step, text
        for name in filter(is_loss, metrics):
            self._curves.setdefault(name, {})[step] = metrics[name]
        if time.monotonic() - self._drawn_at > _REDRAW_EVERY_S:
            self.draw()

    def draw(self) -> None:
        step, last_step, text = self._state
        bar = f'<progress value="{step}" max="{last_step}"></progress> <code>{html.escape(text)}</code><br>'
        self._handle.update({"text/plain": text, "text/html": bar + _loss_plot_html(self._curves)}, raw=True)
        self._drawn_at = time.monotonic()


def is_loss(metric: str) -> bool:
    return metric in ("train/loss", "val/loss", "test/loss")


def _loss_plot_html(curves: Curves) -> str:
    from matplotlib.figure import Figure

    if not curves:
        return ""
    figure = Figure((6.4, 2.6), layout="tight")
    png = io.BytesIO()
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    for name, curve in curves.items():
        points = sorted(curve.items())[:: -(-len(curve) // _MAX_POINTS)]
        axes.plot(*zip(*points, strict=True), "-" if name == "train/loss" else "o--", label=name)
    axes.legend()
    figure.savefig(png, format="png")
    return f'<img alt="The loss by step" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def table(rows: dict[str, str | None]) -> str:
    """Returns the rows that have a text as an HTML table."""
    style = 'style="text-align: left; white-space: pre-wrap"'
    cells = (f"<tr><th>{label}</th><td {style}>{html.escape(text)}</td></tr>" for label, text in rows.items() if text)
    return f"<table>{''.join(cells)}</table>"
