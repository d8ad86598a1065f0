"""A vector env whose envs, workers or parent go wrong."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from obsbuf import ContractError, DeviceError, DTypeError, ShapeError, VectorEnv
from tests.envs import Counter, Scripted
from tests.support import (
    START_METHODS,
    is_running,
    linux_only,
    run_script,
    start_script,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("no_leaks")


class Fussy(Exception):
    """Does not survive pickling."""

    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


def throw(error):
    raise error


def die_leaving_a_child():
    if os.fork() == 0:
        time.sleep(3)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def with_env_3(**script):
    return [Scripted] * 3 + [lambda: Scripted(**script)]


@pytest.mark.parametrize("call", ["reset", "step"])
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: throw(ZeroDivisionError("boom")), ZeroDivisionError, "env 3: boom"),
        (lambda: throw(OSError(2, "boom")), RuntimeError, "env 3: FileNotFoundError.*boom"),
        (lambda: throw(Fussy("a", "boom")), RuntimeError, "env 3: .*Fussy: a boom"),
        (lambda: sys.exit(4), RuntimeError, "env 3: SystemExit: 4"),
        (lambda: (np.zeros(2), 0.0, False, {}), TypeError, "env 3: .* old Gym"),
        (lambda: os._exit(5), RuntimeError, "exited with status 5 during {}.* env 3"),
        (die_leaving_a_child, RuntimeError, "killed by SIGKILL.* during {}.* env 3"),
        (lambda: time.sleep(99), TimeoutError, "did not finish {} within .* env 3"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), TimeoutError, "did not finish {}.* env 3"),
    ],
)
def test_a_failing_env_is_named(call, fault, kind, message):
    timeout = 1 if kind is TimeoutError else None
    with VectorEnv(with_env_3(**{f"on_{call}": fault}), num_workers=2, timeout=timeout) as envs:
        with pytest.raises(kind, match=message.format(call)):  # noqa: PT012
            envs.reset()
            envs.step([0] * 4)
        with pytest.raises((ResetNeeded, ClosedEnvironmentError)):
            envs.step([0] * 4)


def test_an_error_carries_the_workers_traceback_and_a_reset_recovers():
    with VectorEnv(with_env_3(on_step=lambda: 1 / 0), num_workers=2) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step([0] * 4)
        assert "envs.py" in caught.value.__notes__[0]
        envs.set_attr("on_step", None)
        envs.reset()
        assert envs.step([0] * 4)[0].shape == (4, 2)


@pytest.mark.parametrize(
    ("obs", "reward", "terminated", "kind", "path"),
    [
        ({"rgb": np.zeros((8, 8), "uint8")}, 0, False, ShapeError, "rgb"),
        ({"rgb": np.full((8, 8, 3), 0.5)}, 0, True, DTypeError, "rgb"),
        ({}, 0, False, ContractError, "rgb"),
        ({"rgb": np.zeros((8, 8, 3), "uint8")}, None, False, ContractError, "reward"),
        ({"rgb": np.zeros((8, 8, 3), "uint8")}, 0, np.ones(2, bool), ShapeError, "terminated"),
    ],
)
def test_a_wrong_result_names_the_env_and_the_field(obs, reward, terminated, kind, path):
    space = spaces.Dict(rgb=spaces.Box(0, 255, (8, 8, 3), np.uint8))
    factories = [lambda: Scripted(space=space)] * 2
    factories.insert(1, lambda: Scripted(lambda: (obs, reward, terminated, False, {}), None, space))
    with VectorEnv(factories, num_workers=2) as envs:
        envs.reset()
        with pytest.raises(kind, match=f"^env 1: {path}: ") as caught:
            envs.step([0] * 3)
    assert caught.value.path == path


def test_bad_actions_seeds_and_masks_reach_no_env():
    with VectorEnv([Counter] * 2, autoreset_mode="Disabled") as envs:
        with pytest.raises(ResetNeeded):
            envs.reset(options={"reset_mask": np.array([True, False])})
        envs.reset()
        for actions in (0, [0], [0.5, 0], np.zeros((2, 2), int)):
            with pytest.raises(ContractError, match="action"):
                envs.step(actions)
        for arguments in ({"seed": [1]}, {"seed": -1}, {"options": {"reset_mask": [False] * 2}}):
            with pytest.raises(ValueError, match=r"seed|reset_mask"):
                envs.reset(**arguments)
        assert [envs.step([0, 0])[0]["deep"]["count"][0, 0] for _ in range(3)] == [1, 2, 3]
        with pytest.raises(ResetNeeded, match=r"Envs \[0, 1\] have ended"):
            envs.step([0, 0])
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize(
    ("factories", "options", "kind", "message"),
    [
        ([Scripted, lambda: throw(ImportError("no sim"))], {}, ImportError, "env 1: no sim"),
        ([Scripted, lambda: time.sleep(99)], {"timeout": 1}, TimeoutError, "making the envs"),
        ([Scripted, Counter], {}, ValueError, "env 1: expected env 0's space"),
        ([lambda: Scripted(space=spaces.Sequence(spaces.Discrete(2)))], {}, ContractError, "obs="),
        ([Scripted], {"device": "cuda:99"}, DeviceError, "cuda:99"),
        ([Scripted], {"num_workers": -1}, ValueError, "num_workers"),
        ([Scripted()], {}, ValueError, "env_fns"),
        ([], {}, ValueError, "env_fns"),
    ],
)
def test_a_failed_construction_leaves_no_worker(factories, options, kind, message):
    with pytest.raises(kind, match=message):
        VectorEnv(factories, **options)
    assert not multiprocessing.active_children()


def test_a_death_is_noticed_while_another_worker_is_awaited():
    with VectorEnv([Scripted] * 2, num_workers=2) as envs:
        os.kill(envs.call("pid")[1], signal.SIGKILL)
        with pytest.raises(RuntimeError, match="worker for env 1 was killed"):
            envs.call("nap", 999)


def test_after_ctrl_c_no_stale_reply_is_taken_for_a_new_one():
    with VectorEnv([lambda: Scripted(lambda: time.sleep(1))] * 2, num_workers=2) as envs:
        envs.reset()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            envs.step([0, 0])
        assert envs.call("echo", "fresh") == ("fresh", "fresh")
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])


def test_envs_are_closed_even_when_the_vector_env_is_only_dropped(tmp_path):
    VectorEnv([lambda i=i: Scripted(on_close=(tmp_path / str(i)).touch) for i in range(3)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_a_worker_never_collects_the_parents_garbage(tmp_path):
    class Litter:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        litter = Litter()
        litter.cycle = litter
        del litter
        with VectorEnv([lambda: Scripted(on_reset=lambda: gc.collect() and None)]) as envs:
            envs.reset()
        assert not list(tmp_path.iterdir())
    finally:
        gc.enable()


def test_one_failing_close_skips_no_other(tmp_path):
    closers = [(tmp_path / "a").touch, lambda: 1 / 0, (tmp_path / "b").touch]
    VectorEnv([lambda c=c: Scripted(on_close=c) for c in closers], num_workers=1).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("number", "handler", "fault", "message"),
    [
        (
            "SIGTERM",
            "lambda *_: envs.close()",
            "os.kill(parent, 15) or time.sleep(99)",
            "is closed",
        ),
        ("SIGCHLD", "signal.SIG_IGN", "os._exit(3)", "env 0 ended during step"),
    ],
)
def test_signal_handlers_cause_no_hang(tmp_path, number, handler, fault, message):
    source = f"""
        import os, signal, time
        from obsbuf import VectorEnv
        from tests.envs import Scripted
        parent = os.getpid()
        envs = VectorEnv([lambda: Scripted(lambda: {fault})], context="fork")
        signal.signal(signal.{number}, {handler})
        envs.reset()
        envs.step([0])
    """
    assert message in run_script(tmp_path, source, status=1)[1].splitlines()[-1]


def test_an_env_may_start_processes_and_outlive_the_thread_that_made_it():
    def make():
        child = multiprocessing.Process(target=time.sleep, args=(0,))
        child.start()
        child.join()
        return Counter()

    made = []
    thread = threading.Thread(target=lambda: made.append(VectorEnv([make])))
    thread.start()
    thread.join()
    with made.pop() as envs:
        assert envs.reset()[0]["number"].tolist() == [0]


@linux_only
def test_idle_workers_sleep():
    def wakeups(pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

    with VectorEnv([Scripted] * 2, num_workers=2) as envs:
        pids = envs.call("pid")
        wait_until(lambda: all("sleeping" in wakeups(pid)[0] for pid in pids), "workers to sleep")
        before = list(map(wakeups, pids))
        time.sleep(0.5)
        assert list(map(wakeups, pids)) == before


SCRIPT = """
    import ctypes, sys, time
    from obsbuf import VectorEnv
    from tests.envs import Scripted

    def hold_the_gil():
        print("stuck", flush=True)
        ctypes.PyDLL(None).sleep(99)

    if __name__ == "__main__":
        method, ending = sys.argv[1:]
        on_step = hold_the_gil if ending == "stuck" else None
        factories = [Scripted, Scripted, lambda: Scripted(on_step)]
        envs = VectorEnv(factories, num_workers=3, context=method)
        envs.reset()
        print(*envs.call("pid"), flush=True)
        while ending != "raise":
            envs.step([0, 0, 0])
        raise KeyError("the user's own")
"""


@linux_only
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("ending", ["stuck", "interrupt", "raise"])
def test_workers_end_with_their_parent(tmp_path, method, ending):
    with start_script(tmp_path, SCRIPT, method, ending, start_new_session=True) as parent:
        try:
            pids = parent.stdout.readline().split()
            if ending == "stuck":
                assert parent.stdout.readline() == "stuck\n"
                parent.kill()
            elif ending == "interrupt":
                os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
            _, errors = parent.communicate(timeout=30)
        finally:
            parent.kill()
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_running, pids)), "the workers to end")
    assert parent.returncode == {"stuck": -9, "interrupt": -2, "raise": 1}[ending]
    assert errors.count("Traceback") == (ending != "stuck")


def test_a_missing_main_guard_is_explained(tmp_path):
    source = """
        from obsbuf import VectorEnv
        from tests.envs import Scripted
        VectorEnv([Scripted], context="spawn")
    """
    _, errors = run_script(tmp_path, source, status=1)
    assert 'needs `if __name__ == "__main__":`' in errors.splitlines()[-1]
