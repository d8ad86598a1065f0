"""Runs a command where it can reach nothing but loopback: `python loopback.py COMMAND ...`.

Even with its dashboard and statistics off, a Ray head node queries cloud metadata addresses and may
post a report. Here both are turned off, and a network namespace makes sure of it. A namespace for
processes ends whatever the command leaves running.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_UNSHARE = ["unshare", "-rnpf", "--kill-child", "--mount-proc"]
_ENTER = [*_UNSHARE, "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"]
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # not a URL, so no request is made
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, keeps Ray on 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo",
}
_CONFIG = "ray_bootstrap_config.yaml"  # with this in the home folder, Ray asks no cloud


def is_inside():
    return (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and _SETTINGS.items() <= os.environ.items()
        and (Path.home() / _CONFIG).exists()
    )


def obstacle():
    """Why no such namespace can be made here, or None."""
    try:
        trial = subprocess.run([*_ENTER, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"no loopback-only namespace can be made: {error}"
    failure = f"no loopback-only namespace can be made: {trial.stderr.strip()}"
    return failure if trial.returncode else None


def run(command, **options):
    """As `subprocess.run`."""
    # Not in TMPDIR: Ray keeps its sockets there, and their paths may have 107 bytes at most.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        (Path(home) / _CONFIG).write_text("{}")
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        env |= _SETTINGS | {"HOME": home, "RAY_TMPDIR": home}
        env.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        return subprocess.run([*_ENTER, *map(str, command)], env=env, **options)


def enter(command=None):
    """Unless this process is inside already, run it again there and exit with its status."""
    if command or not is_inside():
        if reason := obstacle():
            sys.exit(f"Skipped: {reason}")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that `run` ends its child
        sys.exit(run(command or [sys.executable, *sys.orig_argv[1:]]).returncode)


if __name__ == "__main__":
    enter(sys.argv[1:] or sys.exit(__doc__))
