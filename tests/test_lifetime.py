"""What becomes of buffers, workers and simulators at a signal, a fork or the end of the program."""

import os
import signal
import subprocess
import threading
import time

import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from obsbuf import Field, ReplayBuffer, RolloutBuffer, VectorEnv
from obsbuf._signals import HeldSignals
from tests.envs import Scripted, WithSimulator
from tests.support import (
    START_METHODS,
    in_fork,
    is_running,
    linux_only,
    run_script,
    start_script,
    wait_until,
)

pytestmark = linux_only
COUNT = Field((), "int64")


def in_worker(function):
    with VectorEnv([WithSimulator], context="fork") as envs:
        return envs.call("run", function)[0]


USES = {
    "len": lambda buffer, _: len(buffer),
    "sample": lambda buffer, _: buffer.sample(1),
    "prefetch": lambda buffer, _: next(buffer.prefetch(1)),
    "get": lambda buffer, _: buffer.get([0]),
    "add": lambda buffer, _: buffer.add([0], [0], [0], [0], [False], [False]),
    "clear": lambda buffer, _: buffer.clear(),
    "save": lambda buffer, _: buffer.save("saved.h5"),
    "extend": lambda buffer, _: ReplayBuffer(9, obs=COUNT, action=COUNT).extend(buffer),
    "minibatches": lambda _, rollout: next(rollout.minibatches(1)),
    "sequences": lambda _, rollout: next(rollout.sequence_minibatches(1)),
}


def test_a_buffer_that_a_worker_dropped_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer, shared = (
        ReplayBuffer(9, obs=COUNT, action=COUNT, device=None, shared=each) for each in (False, True)
    )
    rollout = RolloutBuffer(1, obs=COUNT, action=COUNT, device=None)
    for each in (buffer, shared):
        each.add([7], [7], [1.0], [8], [False], [False])
    rollout.add([7], [7], [1.0], [False], [False], value=[1.0], log_prob=[0.0])
    rollout.finish([0.0])
    buffer.save("saved.h5")

    class Env(WithSimulator):
        def use(self, name):
            return USES[name](buffer, rollout)

        def read_shared(self):
            return shared.sample(1).obs.item(), in_fork(lambda: shared.sample(1).obs.item())

    with VectorEnv([Env], context="fork") as envs:
        for name in USES:
            with pytest.raises(RuntimeError, match="belongs to the parent"):
                envs.call("use", name)
        assert envs.call("read_shared") == ((7, 7),)
    assert ReplayBuffer.load("saved.h5").sample(1).obs == buffer.sample(1).obs == 7


@pytest.mark.parametrize("method", START_METHODS)
def test_a_simulator_starts_with_the_signals_that_it_would_have_without_workers(tmp_path, method):
    source = f"""
        import pathlib, signal
        from obsbuf import VectorEnv
        from tests.envs import WithSimulator

        def masks(pid):
            lines = pathlib.Path(f"/proc/{{pid}}/status").read_text().splitlines()
            return [line for line in lines if line.startswith(("SigBlk", "SigIgn"))]

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
        signal.signal(signal.SIGWINCH, print)
        if __name__ == "__main__":
            alone = WithSimulator().simulator
            with VectorEnv([WithSimulator], context={method!r}) as envs:
                print(masks(envs.get_attr("pids")[0][1]) == masks(alone.pid))
                print(envs.call("run", lambda: signal.getsignal(signal.SIGWINCH).name))
            alone.kill()
    """
    out, _ = run_script(tmp_path, source, stdin=subprocess.DEVNULL)
    assert out.split() == ["True", "('SIG_DFL',)"]


@pytest.mark.parametrize("shared", [False, True])
def test_a_spawned_worker_reads_its_scripts_buffer_but_never_saves_it_at_exit(tmp_path, shared):
    source = f"""
        import atexit
        from obsbuf import Field, ReplayBuffer, VectorEnv
        from tests.envs import WithSimulator
        count = Field((), "int64")
        buffer = ReplayBuffer(9, obs=count, action=count, device=None, shared={shared})
        buffer.add([7], [0], [1.0], [8], [False], [False])
        atexit.register(buffer.save, "saved.h5")

        class Env(WithSimulator):
            def read(self):
                import __mp_main__
                return __mp_main__.buffer.sample(1).obs.item()

        if __name__ == "__main__":
            buffer.add([8], [0], [1.0], [9], [False], [False])
            envs = VectorEnv([Env], context="spawn")
            print(envs.call("read"))
    """
    assert run_script(tmp_path, source)[0] == "(7,)\n"
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 2


def test_an_exit_handler_that_outlasts_the_workers_gets_an_error(tmp_path):
    source = """
        import atexit
        atexit.register(lambda: envs.reset())
        from obsbuf import VectorEnv
        from tests.envs import Counter
        envs = VectorEnv([Counter], context="fork")
    """
    assert "as the program is ending" in run_script(tmp_path, source, seconds=30)[1]


@pytest.mark.parametrize("stubborn", [False, True])
@pytest.mark.parametrize("ending", ["close", "timeout", "crash", "terminate"])
def test_a_simulator_ends_with_its_worker(ending, stubborn):
    envs = VectorEnv(
        [lambda: WithSimulator(stubborn=stubborn)], timeout=1 + 9 * (ending != "timeout")
    )
    [(worker, simulator)] = envs.get_attr("pids")
    if ending == "close":
        envs.close()
    else:
        if ending != "timeout":
            os.kill(worker, signal.SIGKILL if ending == "crash" else signal.SIGTERM)
        with pytest.raises((RuntimeError, TimeoutError), match=r"was killed|timeout"):
            envs.call("run", lambda: time.sleep(99))
    wait_until(lambda: not is_running(simulator), "the simulator to end", 2)


def test_a_stubborn_simulator_ends_when_the_parent_is_killed(tmp_path):
    source = """
        import os
        from obsbuf import VectorEnv
        from tests.envs import WithSimulator
        envs = VectorEnv([lambda: WithSimulator(stubborn=True)], context="fork")
        print(*envs.get_attr("pids")[0], flush=True)
        os.kill(os.getpid(), 9)
    """
    pids = run_script(tmp_path, source, status=-9)[0].split()
    wait_until(lambda: not any(map(is_running, pids)), "both to end", 5)
    assert len(pids) == 2


def test_an_envs_own_alarm_and_children_behave_as_usual():
    def end_a_child():
        if not (child := os.fork()):
            time.sleep(9)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert in_worker(end_a_child) == -signal.SIGTERM

    def use_a_timer():
        signal.setitimer(signal.ITIMER_REAL, 0.01), time.sleep(9)

    earlier = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)  # as the env's module may have
    try:
        with pytest.raises(ZeroDivisionError):
            in_worker(use_a_timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        with pytest.raises(RuntimeError, match="killed by SIGALRM"):
            in_worker(use_a_timer)
    finally:
        signal.signal(signal.SIGALRM, earlier)


def test_an_env_may_write_to_the_terminal_and_set_it_up(tmp_path):
    source = """
        import os, pty, sys, termios
        from obsbuf import VectorEnv
        from tests.envs import WithSimulator

        def use_it():
            settings = termios.tcgetattr(1)
            settings[3] |= termios.TOSTOP
            termios.tcsetattr(1, termios.TCSANOW, settings)
            os.write(1, b"hello")

        child, terminal = pty.fork()
        if not child:
            with VectorEnv([WithSimulator], timeout=9, context="fork") as envs:
                envs.call("run", use_it)
            sys.exit()
        print(os.read(terminal, 5), os.waitpid(child, 0)[1])
    """
    assert run_script(tmp_path, source)[0] == "b'hello' 0\n"


def test_time_in_a_stop_or_a_handler_is_no_timeout(tmp_path):
    source = """
        import os, signal, time
        from obsbuf import VectorEnv
        from tests.envs import Scripted
        parent = os.getpid()

        def stop_both():
            print(os.getpid(), flush=True)
            os.kill(parent, signal.SIGSTOP), os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.1)

        def start_handler():
            os.kill(parent, signal.SIGUSR1), time.sleep(1.3)

        signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1.2))
        envs = VectorEnv([lambda: Scripted(start_handler, stop_both)], timeout=1, context="fork")
        envs.reset()
        envs.step([0])
    """
    with start_script(tmp_path, source) as job:
        worker = int(job.stdout.readline())
        time.sleep(1.5)
        os.kill(worker, signal.SIGCONT), job.send_signal(signal.SIGCONT)
        assert (job.communicate(timeout=30)[1], job.returncode) == ("", 0)


@pytest.mark.skipif(not hasattr(os, "getuid") or os.getuid(), reason="needs root, to drop it")
def test_workers_and_shared_buffers_work_after_root_is_dropped(tmp_path):
    source = """
        import os
        from obsbuf import Field, ReplayBuffer, VectorEnv
        from tests.envs import Counter
        def run():
            count = Field((), "int64")
            buffer = ReplayBuffer(9, obs=count, action=count, shared=True, device=None)
            buffer.writer().add([0], [0], [1.0], [1], [False], [False])
            with VectorEnv([Counter] * 2, groups=2, context="fork") as envs:
                envs.reset()
                print(envs.step([0, 0])[0]["deep"]["count"].sum(), len(buffer))
        run()  # imports everything while it can be read
        os.setgid(65534), os.setuid(65534)
        run()
    """
    assert run_script(tmp_path, source)[0] == "4.0 1\n" * 2


def test_a_python_without_the_newer_system_calls_uses_no_dev_shm(tmp_path):
    source = """
        import fcntl, os, pathlib
        for module in (os, fcntl):
            for name in dir(module):
                if name.startswith(("memfd_", "MFD_", "pidfd_", "F_SEAL", "F_ADD_SEALS", "F_OFD")):
                    delattr(module, name)
        from obsbuf import Field, ReplayBuffer, VectorEnv
        from tests.envs import Counter
        count = Field((), "int64")
        buffer = ReplayBuffer(9, obs=count, action=count, shared=True, device=None)
        buffer.writer().add([0], [0], [1.0], [1], [False], [False])
        with VectorEnv([Counter], context="fork") as envs:
            envs.reset()
            print(len(buffer), "/dev/shm" in pathlib.Path("/proc/self/maps").read_text())
    """
    assert run_script(tmp_path, source)[0] == "1 False\n"


FILLED = """
        import atexit, sys, threading, time
        import numpy as np
        from obsbuf import Demos, Field, ReplayBuffer, convert
        fields = {"obs": Field("5000", "float32"), "action": Field((), "int64")}
        buffer = ReplayBuffer(900, **fields, device=None)
        obs, steps = np.random.rand(901, 5000), np.arange(900)
        buffer.extend(obs[:-1], steps, steps, obs[1:], steps == 899, steps < 0)

        def last_wishes():
            buffer.save("saved.h5")
            convert("saved.h5", "out.h5", to="robomimic", force=True)
            assert len(ReplayBuffer.load("saved.h5")) == len(next(buffer.prefetch(900)).obs)
            print(len(Demos.open("out.h5", device=None).sample(7).action))
"""


@pytest.mark.parametrize(
    "source",
    [
        FILLED + "        atexit.register(last_wishes)",
        FILLED + "        atexit.register(last_wishes); import h5py",
        FILLED + "        atexit.register(last_wishes); buffer.save('saved.h5')",
        "\n        import atexit; atexit.register(lambda: last_wishes())" + FILLED,
        FILLED + "        threading.Timer(0.1, last_wishes).start()",
    ],
    ids=["first use", "h5py comes later", "after a save", "before the import", "in a thread"],
)
def test_files_and_batches_can_be_had_after_the_main_thread_has_returned(tmp_path, source):
    assert run_script(tmp_path, source) == ("7\n", "")
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 900


def test_a_save_in_a_daemon_thread_is_finished_at_exit(tmp_path):
    source = """
        from obsbuf._replay import saving
        write, has_begun = saving.write, threading.Event()
        saving.write = lambda *a: (has_begun.set(), time.sleep(0.3), write(*a))
        threading.Thread(target=buffer.save, args=["saved.h5"], daemon=True).start()
        has_begun.wait()
    """
    assert run_script(tmp_path, FILLED + source) == ("", "")
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 900


def test_ctrl_c_gives_up_that_save(tmp_path):
    source = """
        import os, signal
        from obsbuf._replay import saving
        signal.signal(signal.SIGINT, signal.default_int_handler)
        has_begun = threading.Event()

        def write_for_ever(*arguments):
            has_begun.set(), time.sleep(0.5), os.kill(os.getpid(), signal.SIGINT)
            while True:
                arguments[-1]()

        buffer.save("saved.h5")
        saving.write = write_for_ever
        threading.Thread(target=buffer.save, args=["saved.h5"], daemon=True).start()
        has_begun.wait()
    """
    assert run_script(tmp_path, FILLED + source, seconds=30) == ("", "")
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 900


def test_daemon_threads_that_never_stop_do_not_spoil_the_exit(tmp_path):
    source = """
        last_wishes()
        batches, demos = buffer.prefetch(99), Demos.open("out.h5", device=None)
        def repeat(call):
            while True:
                call()
        for call in (
            lambda: buffer.save("other.h5"),
            lambda: ReplayBuffer.load("saved.h5"),
            lambda: next(batches),
            lambda: demos.sample(64),
            lambda: Demos.open("out.h5")[0].obs,
        ):
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        time.sleep(0.2)
    """
    assert run_script(tmp_path, FILLED + source, seconds=60) == ("7\n", "")


def test_held_signals_all_arrive_even_if_a_handler_raises():
    arrived = []
    old = signal.signal(signal.SIGUSR1, lambda *_: arrived.append("handler"))
    try:
        with pytest.raises(KeyboardInterrupt), HeldSignals():  # noqa: PT012
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGUSR1)
            arrived.append("block")
    finally:
        signal.signal(signal.SIGUSR1, old)
    assert arrived == ["block", "handler"]


def test_a_child_that_is_forked_while_a_thread_uses_a_rollout_can_use_it():
    rollout = RolloutBuffer(1, obs=COUNT, action=COUNT, device=None)
    inside, forked = threading.Event(), threading.Event()

    def hold():
        with rollout._columns.in_order():
            inside.set(), forked.wait()

    threading.Thread(target=hold).start()
    inside.wait()
    status = in_fork(rollout.clear, seconds=3)
    forked.set()
    assert status == 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("target", ["group", "worker"])
def test_a_signal_while_a_worker_imports_the_script_spoils_no_file(tmp_path, method, target):
    source = f"""
        import os, signal, subprocess, time
        from obsbuf import Field, ReplayBuffer, VectorEnv
        from tests.envs import Counter
        count = Field((), "int64")
        buffer = ReplayBuffer(9, obs=count, action=count, device=None)
        signal.signal(signal.SIGUSR1, lambda *_: buffer.save("saved.h5"))
        job = int(os.environ.setdefault("JOB", str(os.getpid())))
        if __name__ == "__main__":
            buffer.add([0], [0], [1.0], [1], [False], [False])
            buffer.save("saved.h5")
            with VectorEnv([Counter], context={method!r}) as envs:
                envs.reset()
        else:
            display = subprocess.Popen(["sleep", "99"])
            print(display.pid, flush=True)
            time.sleep(0.1)
            os.kill(-job if {target == "group"} else os.getpid(), signal.SIGUSR1)
            time.sleep(0.3)
    """
    out, errors = run_script(tmp_path, source, seconds=60)
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 1
    assert ("did not save" in errors) == (target == "worker")
    wait_until(lambda: not is_running(int(out)), "what the import started to end", 2)


def test_a_worker_that_dies_before_it_has_read_large_factories_is_an_error(tmp_path):
    source = """
        from obsbuf import VectorEnv
        from tests.envs import Counter
        VectorEnv([lambda scene=bytes(10**6): Counter()], context="spawn")
    """
    assert "exited with status 1" in run_script(tmp_path, source, status=1, seconds=60)[1]


def test_what_a_closed_env_has_left_may_finish(tmp_path):
    def start_encoder():
        subprocess.Popen(["sh", "-c", "sleep 0.2; touch video"], cwd=tmp_path)

    VectorEnv([lambda: Scripted(on_close=start_encoder)]).close()
    assert (tmp_path / "video").exists()


def test_close_takes_gymnasiums_options(tmp_path):
    def make():
        return Scripted(on_close=lambda: (time.sleep(0.5), (tmp_path / "closed").touch()))

    VectorEnv([make]).close(terminate=True)
    VectorEnv([make]).close(timeout=0.05)
    assert not (tmp_path / "closed").exists()
    with pytest.warns(UserWarning, match="force= has no effect"):
        VectorEnv([make]).close(force=True)
    assert (tmp_path / "closed").exists()


def test_another_thread_may_close_the_envs_during_a_step():
    for _ in range(3):
        envs = VectorEnv([lambda: Scripted(lambda: time.sleep(0.3))] * 2, num_workers=2)
        envs.reset()
        (watchdog := threading.Timer(0.05, envs.close, kwargs={"timeout": 0.1})).start()
        with pytest.raises(ClosedEnvironmentError), envs:
            envs.step([0, 0])
        watchdog.join()


def test_a_handler_cannot_spoil_the_step_that_it_interrupts():
    def handle(*_):
        for call in (envs.reset, envs.render, lambda: envs.step([0])):
            with pytest.raises(AlreadyPendingCallError, match="during step"):
                call()
        handled.append(True)

    def signal_the_parent():
        time.sleep(0.1), os.kill(parent, signal.SIGUSR1), time.sleep(0.2)
        return [1.0, 2.0], 3.0, False, False, {"level": 4}

    handled, parent, earlier = [], os.getpid(), signal.signal(signal.SIGUSR1, handle)
    with VectorEnv([lambda: Scripted(signal_the_parent)]) as envs:
        envs.reset()
        obs, *_, info = envs.step([0])
    signal.signal(signal.SIGUSR1, earlier)
    assert (handled, obs.tolist(), info["level"]) == ([True], [[1, 2]], [4])


def test_a_librarys_own_c_handler_is_kept(tmp_path):
    source = """
        import faulthandler, signal
        from obsbuf._signals import HeldSignals
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        with HeldSignals():
            pass
        signal.raise_signal(signal.SIGUSR1)
    """
    out, errors = run_script(tmp_path, source)
    assert (out, "most recent call first" in errors) == ("handled\n", True)


def test_a_finalizer_may_use_a_buffer_that_was_prefetching(tmp_path):
    source = """
        import os
        from obsbuf._replay.host import HostStorage
        names = {"sleep": time.sleep, "gather": HostStorage._gather}  # and not this script's
        HostStorage._gather = eval("lambda *a: (sleep(0.1), gather(*a))", names)

        class Learner:
            def __del__(self, write=os.write):
                self.buffer.gamma = 0.5
                write(1, b"%d" % sum(len(next(self.batches).obs) for _ in range(4)))

        learner = Learner()
        learner.buffer, learner.batches = buffer, buffer.prefetch(2)
        next(learner.batches)
    """
    assert run_script(tmp_path, FILLED + source, seconds=30) == ("8", "")
