"""The headline plot: obsbuf's ratio to the best peer, for each row that has a headline."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import times

_COLOURS = {"win": "#1f6fb5", "tie": "#8c959f", "loss": "#c2410c"}
_TEXT, _FAINT = "#1f2328", "#e3e6ea"
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "obsbuf",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "text.color": _TEXT,
    "figure.constrained_layout.w_pad": 0.2,
    "figure.constrained_layout.h_pad": 0.1,
}


def draw(rows, path):
    """It has a white card of its own, to read on light and dark pages."""
    rows = [row for row in rows if row.headline and row.best()]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 1.2 + 0.22 * len(rows)), facecolor="white", layout="constrained")
        figure.suptitle("obsbuf against the best peer at each job", fontweight="bold")
        if rows:
            _bars(figure.subplots(), rows)
            figure.supxlabel("Times faster, or less memory; log scale", fontsize=9)
        else:
            figure.text(0.5, 0.4, "Not run yet", ha="center")
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )


def _bars(axes, rows):
    gains = [row.gain(row.best()) for row in rows]
    for place, (row, gain) in enumerate(zip(rows, gains, strict=True)):
        outcome = row.outcome()
        axes.barh(place, gain - 1, 0.7, left=1, color=_COLOURS[outcome])
        text = f"{times(gain)} {row.best()}" + f": a {outcome}" * (outcome != "win")
        axes.text(1.05 * max(gain, 1), place, text.replace("`", ""), va="center")
    low, high = min(0.6, *gains), max(20, *gains)
    axes.set(xscale="log", xlim=(low / 1.1, high * 6), ylim=(len(rows) - 0.3, -0.7))
    axes.set_yticks(range(len(rows)), [row.headline.replace("`", "") for row in rows])
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.tick_params(length=0, labelcolor=_TEXT)
    axes.grid(axis="x", color=_FAINT)
    axes.set_axisbelow(True)
    axes.axvline(1, color=_TEXT, linewidth=1)
    axes.spines[:].set_visible(False)
