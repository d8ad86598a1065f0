"""Writes the results into the docs, between each page's two markers."""

from collections import Counter

from benchmarks.jobs import GPU_JOBS, JOBS, SECTIONS
from benchmarks.results import GPU_RESULTS, ROOT, Row, load, times

DOCS = ROOT / "docs"
START, END = "<!-- Written by `python -m benchmarks`, from here -->", "<!-- to here -->"
HEADER = ["Job", "obsbuf", "Others, best first", "Against the best peer"]
VERDICTS = {
    "right": "right",
    "refused": "refused",
    "documented": "wrong, as its docs warn",
    "warned": "wrong, with a warning",
    "hung": "hangs",
    "damaged": "refused, but data changed",
    "wrong": "**silently wrong**",
    "none": "n/a",
}


def write(results, docs=DOCS):
    from benchmarks.plot import draw

    write_pages(pages(results) | gpu_page(load(GPU_RESULTS)), docs)
    draw([row for rows in sections(results).values() for row in rows], docs / "benchmarks.svg")


def write_pages(texts, docs=DOCS):
    for name, text in texts.items():
        before, rest = (docs / name).read_text("utf-8").split(START)
        after = rest.split(END)[1]
        (docs / name).write_text(f"{before}{START}\n\n{text}\n\n{END}{after}", "utf-8")


def pages(results):
    return {"benchmarks.md": _speed_page(results), "corruption.md": _corruption_page(results)}


def gpu_page(results):
    """From the file that `python -m benchmarks.on_gpu` writes."""
    if not results:
        text = "No test or benchmark has been run on GPU hardware, and the docs give no GPU figure."
        return {"platforms.md": text}
    tests = results["tests"]
    versions = {k: v for result in results.values() for k, v in result.get("versions", {}).items()}
    rows = [_line(Row(**row)) for job in GPU_JOBS for row in results[job]["rows"]]
    parts = _setups({"tests": tests | {"versions": versions}})
    parts += [_table(HEADER, rows)] if rows else []
    parts += _unfinished(results, GPU_JOBS, "These jobs did not finish:")
    parts.append(f"Of the tests, {count_outcomes(tests['rows'])}.")
    names = {}
    for row in tests["rows"]:
        if row["outcome"] != "passed":
            test = f"`{row['test'].partition('[')[0].removeprefix('tests/gpu/')}`"
            names.setdefault((row["outcome"], row["reason"]), {})[test] = None
    body = [_cells(*why, "<br>".join(names[why])) for why in sorted(names)]
    parts += [_table(["Outcome", "Reason", "Tests"], body)] if body else []
    return {"platforms.md": "\n\n".join(parts)}


def count_outcomes(tests):
    counts = Counter(test["outcome"] for test in tests)
    return f"{counts['passed']} passed, {counts['failed']} failed and {counts['skipped']} skipped"


def lines(job, result):
    """One job's rows, for the terminal. Only there are they held against the project's goals."""
    if job == "corruption":
        return [_fault_line(fault) for fault in result["rows"]]
    rows = [Row(**row) for row in result["rows"]]
    return [f"{_line(row)} {'; '.join(_goal(row, g) for g in row.goals)}".strip() for row in rows]


def sections(results):
    """The rows of speed and memory, by their section's title."""
    stored = {f"{JOBS[job]}.{job}": result["rows"] for job, result in results.items()}
    return {
        title: [Row(**row) for job in jobs for row in stored.get(job, [])]
        for title, jobs in SECTIONS.items()
    }


def _cells(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _table(header, body):
    return "\n".join([_cells(*header), "|---" * len(header) + "|", *body])


def _amount(value, unit):
    if unit == "B":
        return f"{value / 1e6:,.0f} MB" if value >= 1e7 else f"{value:,.0f} B"
    if unit == "operations":
        return f"{value:g} {unit}"
    if unit != "s":
        return f"{1 / value:,.{int(1 / value < 100)}f} {unit}"
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def _figure(figure, unit):
    spread = "" if figure.spread is None else f" ±{figure.spread:.0%}"
    return _amount(figure.median, unit) + spread


def _ratio(row):
    if not (peer := row.best()):
        return ""
    text = f"{times(row.gain(peer))} {peer}"
    return {"win": text, "tie": f"{text}: a tie", "loss": f"**{text}: a loss**"}[row.outcome()]


def _goal(row, goal):
    value, is_met = row.judge(goal)
    other = f" {row.best(goal.against)}" if goal.against else ""
    text = {
        "faster": lambda: f"≥ {goal.bound:g}×{other}: {times(value)}",
        "within": lambda: f"≤ {goal.bound:g}× the cost of{other}: {times(value)}",
        "under": lambda: f"≤ {_amount(goal.bound, row.unit)}",
        "hides": lambda: f"≥ {goal.bound:.0%} hidden: {value:.1%}",
    }[goal.kind]()
    text = f"{'aim' if goal.is_aim else 'goal'} {text}"
    return f"{text}, met" if is_met else f"**{text}, missed**"


def _line(row):
    others = sorted((f.median, name) for name, f in row.figures.items() if name != "obsbuf")
    others = [f"{name}: {_figure(row.figures[name], row.unit)}" for _, name in others]
    others += [f"{name}: not run, {reason}" for name, reason in row.absent.items()]
    ours = _figure(row.figures["obsbuf"], row.unit)
    return _cells(row.label, ours, "<br>".join(others), _ratio(row))


def _headline(row):
    ours, theirs = (_amount(row.figures[name].median, row.unit) for name in ("obsbuf", row.best()))
    return _cells(row.headline, ours, theirs, _ratio(row))


def _setups(results):
    """A sentence for each machine that ran something."""
    machines = {}
    for job, result in results.items():
        if result["rows"] and "machine" in result:
            jobs, versions = machines.setdefault(result["machine"], ([], {}))
            jobs.append(f"`{job}`")
            versions |= dict.fromkeys(map(" ".join, result["versions"].items()))
    return [
        f"Measured{' (' + ', '.join(jobs) + ')' if len(machines) > 1 else ''} on {machine}, "
        f"with {', '.join(sorted(versions, key=str.lower))}."
        for machine, (jobs, versions) in machines.items()
    ]


def _unfinished(results, jobs, heading="## Not measured"):
    problems = {job: results.get(job, {"problem": "not run yet"}).get("problem") for job in jobs}
    body = [_cells(f"`{job}`", problem) for job, problem in problems.items() if problem]
    return [heading, _table(["Job", "Reason"], body)] if body else []


def _speed_page(results):
    results = {job: result for job, result in results.items() if job != "corruption"}
    rows = [row for rows in sections(results).values() for row in rows]
    parts = []
    if compared := [row for row in rows if row.best()]:
        counts = Counter(row.outcome() for row in compared)
        header = ["Job", "obsbuf", "The best peer", "Ratio"]
        parts += [
            _table(header, [_headline(row) for row in compared if row.headline]),
            f"Of all {len(compared)} comparisons below, obsbuf wins {counts['win']}, "
            f"ties {counts['tie']} and loses {counts['loss']}.",
        ]
    parts += _setups(results)
    for title, rows in sections(results).items():
        parts += [f"## {title}", _table(HEADER, map(_line, rows)) if rows else "Not measured."]
    return "\n\n".join(parts + _unfinished(results, [job for job in JOBS if job != "corruption"]))


def _fault_line(fault):
    def cell(outcome):
        verdict, detail, note = outcome
        text = VERDICTS[verdict] + (f": {detail}" if detail else "")
        return f"{text}<br>*{note}*" if note else text

    right = f"`{fault['right']}`" if "right" in fault else "a refusal"
    return _cells(
        f"**{fault['name']}.** {fault['given']}", right, *map(cell, fault["did"].values())
    )


def _corruption_page(results):
    faults = results.get("corruption", {}).get("rows", [])
    parts = []
    if faults:
        libraries = list(faults[0]["did"])
        counts = [
            _cells(text, *(str(sum(f["did"][x][0] == key for f in faults)) for x in libraries))
            for key, text in VERDICTS.items()
        ]
        versions = results["corruption"].get("versions", {})
        parts += [f"Observed with {', '.join(map(' '.join, versions.items()))}."]
        parts += [_table([f"Of {len(faults)} inputs", *libraries], counts)]
        for section in dict.fromkeys(fault["section"] for fault in faults):
            body = [_fault_line(fault) for fault in faults if fault["section"] == section]
            parts += [f"## {section}", _table(["Input", "Right", *libraries], body)]
    return "\n\n".join(parts + _unfinished(results, ["corruption"]))
