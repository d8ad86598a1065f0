"""Imports h5py when it is first needed, and keeps it usable until the program has really ended."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from obsbuf._signals import HeldSignals
from obsbuf._threads import after_exit_handlers, delaying_exit


@contextlib.contextmanager
def using_h5py() -> Iterator[Any]:
    """Gives the module. The block may run in a daemon thread, or in an `atexit` handler."""
    with delaying_exit():
        yield _h5py()


@functools.cache
def _h5py() -> Any:
    """h5py takes its converters out of HDF5 in an `atexit` handler, and HDF5 crashes if they stay.

    That handler never runs if h5py is first imported in another, and otherwise may run before one
    that saves, or under a daemon thread. So it is moved to the very end.
    """
    with HeldSignals():  # an extension that is half imported cannot be imported again
        import h5py
        from h5py import _conv

        atexit.unregister(_conv.unregister_converters)
        after_exit_handlers(_conv.unregister_converters)
        if not threading.main_thread().is_alive():  # it may have run already
            _conv.unregister_converters()
            _conv.register_converters()
    return h5py
