"""Writes the folder of tests/data that the argument names, with whichever obsbuf is installed."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import obsbuf
from tests.released import ADAPTERS, DATA, draws, pickles

target = DATA / sys.argv[1]
target.mkdir(exist_ok=True)

for name in pickles.names_in(target.name):
    with tempfile.TemporaryDirectory() as folder:
        made = pickles.MAKERS[name][0](Path(folder))
        data = pickles.dumped(name, made)
    for root in (DATA.parent.parent, Path(obsbuf.__file__).parent.parent, sys.base_prefix):
        data = data.replace(path := os.fsencode(root), b"." * len(path))  # bytecode names its files
    (target / f"{name}.pkl").write_bytes(data)

for name in ADAPTERS:
    buffer = pickle.loads((DATA / f"{name}.pkl").read_bytes())
    (target / f"{name}.pkl").write_bytes(pickle.dumps(buffer, 4))

if target.name == "released":
    lines = []
    for name in draws.CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(name)}: {json.dumps(draws.summaries(name, Path(folder)))}")
    (target / "draws.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
