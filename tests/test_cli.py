import json
import subprocess
import sys

import pytest

from obsbuf import ReplayBuffer
from obsbuf._core import native


def obsbuf(*arguments):
    command = [sys.executable, "-m", "obsbuf", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=170)


def test_collect_runs_pong_and_shows_progress_then_results():
    result = obsbuf("collect", "ALE/Pong-v5", "--envs", "2", "--steps", "400")
    assert result.returncode == 0, result.stderr
    assert "400/400" in result.stderr
    lines = dict(line.split("  ", 1) for line in result.stdout.splitlines())
    assert lines["schema"].strip() == "Field('C=3 H=210 W=160', 'uint8')"
    assert lines["kernel"].strip() == native.KERNEL
    assert 100_800 < float(lines["bytes per step"].replace(",", "")) < 1.05 * 100_800


def test_collect_compresses():
    arguments = "ALE/Pong-v5", "--envs", "2", "--steps", "600", "--compress", "--json"
    report = json.loads(obsbuf("collect", *arguments).stdout)
    assert (report["compress"], report["steps"]) == (True, 600)
    assert report["bytes_per_step"] < 100_800 / 40


def test_collect_prints_only_json_on_stdout():
    result = obsbuf("collect", "Blackjack-v1", "--envs", "3", "--steps", "100", "--json")
    report = json.loads(result.stdout)
    assert (report["steps"], report["kernel"]) == (102, native.KERNEL)
    assert min(report["steps_per_second"], report["bytes_per_step"], report["batches"]) > 0


def test_collect_saves_a_buffer_and_never_overwrites(tmp_path):
    arguments = "collect", "CartPole-v1", "--steps", "200", "--out", str(tmp_path / "steps.h5")
    assert obsbuf(*arguments).returncode == 0
    again = obsbuf(*arguments)
    assert (again.returncode, "exists" in again.stderr) == (2, True)
    assert len(ReplayBuffer.load(tmp_path / "steps.h5")) == 200


def test_doctor_measures_this_machine():
    report = json.loads(obsbuf("doctor", "--json").stdout)
    assert report["kernel"] == native.KERNEL
    assert min(report["bytes_per_second"].values()) > 0
    assert not any(device["touched"] for device in report["devices"])
    assert "shared memory" in obsbuf("doctor").stdout
    assert obsbuf("doctor", "--device", "cuda:99").returncode == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean"),
        (["[bold]x[/red]\x1b[2J"], "[bold]x[/red]"),
        ([".a:x"], "module:Env-v0"),
        (["no_such_module:Env-v0"], "no_such_module"),
        (["CartPole-v1", "--device", "cuda:99"], "cuda:99"),
        (["CartPole-v1", "--envs", "0"], "envs"),
        (["CartPole-v1", "--out", "no/such/folder.h5"], "no/such"),
        (["CartPole-v1", "--steps", "1000000000000000"], "is available"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, message):
    result = obsbuf("collect", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "\x1b[2J" not in result.stderr
