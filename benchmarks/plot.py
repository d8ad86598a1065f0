"""The headline plot: obsbuf's ratio to the best peer, for each row that has a headline."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import times

_WIN, _LOSS, _TEXT, _FAINT = "#1f6fb5", "#c2410c", "#1f2328", "#e3e6ea"
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "obsbuf",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "text.color": _TEXT,
    "figure.constrained_layout.w_pad": 0.2,
    "figure.constrained_layout.h_pad": 0.1,
}


def draw(sections, path):
    """From rows by section. It has a white card of its own, to read on light and dark pages."""
    lines = []  # a section's title with None, or a headline with its row
    for title, rows in sections.items():
        if shown := [(row.headline, row) for row in rows if row.headline and row.best()]:
            lines += [(title, None), *shown]
    wins = [row.gain(row.best()) >= 1 for rows in sections.values() for row in rows if row.best()]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 1.2 + 0.2 * len(lines)), facecolor="white", layout="constrained")
        figure.suptitle("obsbuf against the best peer at each job", fontweight="bold")
        if lines:
            _bars(figure.subplots(), lines)
            note = f"In the full tables it is ahead in {sum(wins)} of {len(wins)} rows."
            figure.supxlabel(f"Times faster, or less memory; log scale. {note}", fontsize=9)
        else:
            figure.text(0.5, 0.4, "Not run yet", ha="center")
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )


def _bars(axes, lines):
    gains = {place: row.gain(row.best()) for place, (_, row) in enumerate(lines) if row}
    for place, gain in gains.items():
        peer = lines[place][1].best().replace("`", "")
        axes.barh(place, gain - 1, 0.7, left=1, color=_WIN if gain >= 1 else _LOSS)
        text, colour = (peer, _TEXT) if gain >= 1 else (f"{peer}: a loss", _LOSS)
        axes.text(1.05 * max(gain, 1), place, f"{times(gain)} {text}", va="center", color=colour)
    low, high = min(0.6, *gains.values()), max(20, *gains.values())
    axes.set(xscale="log", xlim=(low / 1.1, high * 3.5), ylim=(len(lines) - 0.3, -0.5))
    axes.set_yticks(range(len(lines)), [name for name, _ in lines])
    for label, (_, row) in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("normal" if row else "bold")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.tick_params(length=0, labelcolor=_TEXT)
    axes.grid(axis="x", color=_FAINT)
    axes.set_axisbelow(True)
    axes.axvline(1, color=_TEXT, linewidth=1)
    axes.spines[:].set_visible(False)
