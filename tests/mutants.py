"""A build of the C core that can switch a protection off, or kill its process at a point.

The switch is the variable in `SWITCH`, read at each use. It holds a name from the lists below, or
the message of a `require`. The product has no such hooks: they go into a copy of its source.
"""

import os
import shutil
import subprocess
import sysconfig

import pytest

from tests.support import ROOT, run_script

SWITCH = "OBSBUF_TEST_MUTATION"
_UNSANITIZED = {"LD_PRELOAD": ""}  # ASan would slow the compiler, and does not watch this build
_PRELUDE = f"""#include <signal.h>
#include <stdlib.h>
#define ON(name) (getenv("{SWITCH}") && !strcmp(getenv("{SWITCH}"), name))
#define DIE(name) if (ON(name)) raise(SIGKILL);
"""
# A place in the source, and what goes in front of it.
_CONTROLS = [
    ("gather.c", "return pick->step + (uint64_t)", 'if (ON("no second look")) return 1;'),
    ("gather.c", "return pick->step + (uint64_t)",
     'if (ON("only the drawn step")) return pick->step + capacity_of(store, pick->lane) >= count;'),
    ("gather.c", "if (store->updates != updates)", 'if (!ON("no second copy"))'),
    ("add.c", "pending->shared = pending->", 'if (ON("publish before copying")) head->count++;'),
    ("add.c", "pending->record[store->first_offset] = first",
     'step -= ON("publish before copying");'),
    ("add.c", "Walk walk = walk_from(", 'if (ON("share unseen")) return true;'),
    ("segments.c", "if (track->writers[lane].count == DRAFTED)",
     'if (ON("give back early")) lifetime -= track->depth + 1;'),
    ("store.h", "return (Bytes){segment_at(", 'if (ON("no clamp of handles")) end = handle.end, '
     "start = MIN_OF(end, handle.start), segment = handle.segment;"),
    ("add.c", "find_free_entries(store, lane);", 'if (!ON("no repair"))'),
    ("priorities.c", "if (step < span->oldest) continue;",
     'while (ON("slot as index") && step < span->oldest) step += capacity_of(store, lane);'),
    ("priorities.c", "tree->levels[level][node] = ",
     'if (ON("keep old sums") && tree->levels[level][node] > 1e20) return;'),
    ("store.c", "store->all_slots = ", 'store->slots -= ON("no spare slot");'),
    ("store.h", "return store->rings + ", 'if (ON("32 bits")) return store->rings + '
     "(uint32_t)(place_of(store, lane, slot) * store->record_bytes);"),
    ("store.h", "return store->overflow + ", 'if (ON("no clamp")) entry = link - FIRST_ENTRY;'),
    ("module.c", "Py_REFCNT(PyList_GetItem(shelf, j)) == 1", 'ON("take held") ||'),
    ("module.c", "if (!condition) PyErr_SetString(", "if (ON(message)) return true;"),
]  # fmt: skip
KILL_POINTS = {
    "among the frames": ("add.c", "if (!put_frame(store, lane, track, pending->following"),
    "before the fields": ("add.c", "for (ptrdiff_t leaf = terminated_leaf(store); leaf < step->c"),
    "after taking entries": ("add.c", "head->ended = ends_episode(store, pending->record);"),
    "before the count": ("add.c", "atomic_store_explicit(&head->count, step + 1"),
    "after the count": ("add.c", "free_entries(store, lane, record_at("),
    "while freeing": ("overflow.c", "entries->free = link;"),
}
SEGMENT_POINTS = {
    "in a segment": ("segments.c", "*last = (Handle){last->segment, is_patch"),
    "opening a segment": ("segments.c", "*last = (Handle){.segment = segment};"),
    "giving one back": ("segments.c", "circle->oldest = notes[circle->oldest].next;"),
}
LOG_POINTS = {
    "before the log": ("priorities.c", "uint64_t ticket = atomic_fetch_add("),
    "in the log": ("priorities.c", "Mass kept = "),
}


def build(folder):
    if not (compiler := shutil.which("gcc") or shutil.which("clang")):
        pytest.skip("needs gcc or clang")
    sources = {path.name: path.read_text() for path in (ROOT / "src/obsbuf/_core").glob("*.[ch]")}
    places = KILL_POINTS | SEGMENT_POINTS | LOG_POINTS
    points = [(*place, f'DIE("{name}")') for name, place in places.items()]
    for name, place, code in _CONTROLS + points:
        assert sources[name].count(place) == 1, f"{name} no longer has {place!r}"
        sources[name] = sources[name].replace(place, f"{code} {place}")
    sources["kernels.h"] += _PRELUDE
    for name, text in sources.items():
        (folder / name).write_text(text)
    include = sysconfig.get_paths()["include"]
    flags = ["-O0", "-shared", "-fPIC", "-w", f"-I{include}", "-o", library := folder / "native.so"]
    command = [compiler, *flags, *folder.glob("*.c"), "-lm", "-lpthread"]
    subprocess.run(command, check=True, env=os.environ | _UNSANITIZED)
    return library


def run(library, call, mutation="", status=0):
    """Evaluate `call`, which may name modules of `tests`, in a process that uses this build."""
    source = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("obsbuf._core.native", {str(library)!r})
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        import {call.partition("(")[0].rpartition(".")[0]}
        {call}
    """
    return run_script(library.parent, source, env={SWITCH: mutation} | _UNSANITIZED, status=status)
