"""Writes tests/data/released with whichever obsbuf is installed."""

import json
import tempfile
from pathlib import Path

from tests.released import FOLDER, draws, pickles

lines = []
for name in draws.CASES:
    with tempfile.TemporaryDirectory() as folder:
        lines.append(f"{json.dumps(name)}: {json.dumps(draws.summaries(name, Path(folder)))}")
(FOLDER / "draws.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

for name in pickles.MAKERS:
    with tempfile.TemporaryDirectory() as folder:
        (FOLDER / f"{name}.pkl").write_bytes(pickles.dumped(name, Path(folder)))
