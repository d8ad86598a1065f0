"""Signals at random moments of a job that collects, trains and saves."""

import atexit
import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from obsbuf import Field, Prioritized, ReplayBuffer, VectorEnv, with_final_obs
from obsbuf._vector import process, worker_pool
from tests.envs import WithSimulator
from tests.support import START_METHODS, is_running, wait_until

ENDING = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"]
STOPPING = ["SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU"]
TARGETS = ["parent", "group", "every process"]  # as `kill`, a terminal and Slurm send them
ENVS, ROWS, TIMEOUT = 4, 16, 2
COUNT = Field((), "int64")
STEPS, HANDLED, HANDLED_ELSEWHERE = range(3)


def counters():
    return np.memmap("counters", np.int64, "r+")


def verify(batch):
    counts = batch.obs["deep"]["count"]
    assert (batch.next_obs["deep"]["count"] == counts + 1).all(), "a torn row"
    assert (batch.obs["number"] == batch.action).all(), "a torn row"
    assert (batch.terminated == (counts[:, 0] == 2)).all(), "a torn row"
    return batch


def train(method, reaction, unprotected):
    """The job. It ends by itself once there is a file named `done`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    state, parent = counters(), os.getpid()
    options = {"action": COUNT, "extras": COUNT, "num_envs": ENVS, "sampler": Prioritized()}
    buffer = ReplayBuffer(ENVS * ROWS, obs=WithSimulator.observation_space, device=None, **options)

    def handle(*_):
        state[HANDLED if os.getpid() == parent else HANDLED_ELSEWHERE] += 1
        if reaction == "interrupt":
            raise KeyboardInterrupt
        if reaction != "save at exit":
            buffer.save("saved.h5")
        if reaction != "carry on":
            sys.exit(0)

    for name in ENDING + STOPPING[1:]:  # whatever this process inherited
        is_handled = name in ENDING and reaction != "none"
        signal.signal(getattr(signal, name), handle if is_handled else signal.SIG_DFL)
    if reaction == "save at exit":
        atexit.register(buffer.save, "saved.h5")
    if unprotected:
        process.python_handlers, process._job_signals = dict, list
        worker_pool.HeldSignals = contextlib.nullcontext

    factories = [lambda number=number: WithSimulator(number) for number in range(ENVS)]
    envs = VectorEnv(factories, num_workers=2, timeout=60, context=method)
    envs._pool._timeout = TIMEOUT  # making the envs may take longer
    print(*itertools.chain(*envs.get_attr("pids")), flush=True)
    batches, weights, numbers = buffer.prefetch(32), np.zeros(2), np.arange(ENVS)

    def run():
        nonlocal weights
        while not Path("done").exists():
            obs, _ = envs.reset()
            for _ in range(30):
                new, reward, terminated, truncated, info = envs.step(numbers % 3)
                step = obs, numbers, reward, with_final_obs(new, info), terminated, truncated
                buffer.add(*step, extras=np.full(ENVS, state[STEPS]))
                obs, batch = new, verify(next(batches))
                errors = (features := batch.obs["deep"]["count"]) @ weights - batch.reward
                weights -= 0.01 * errors @ features / len(errors)
                buffer.update_priorities(batch.index, abs(errors) + 1)
                state[STEPS] += 1
            buffer.save("saved.h5")

    while True:  # all the time that a signal can arrive in is within the block
        with contextlib.suppress(KeyboardInterrupt):
            run()
            break
    buffer.save("saved.h5")


class Job:
    def __init__(self, rng, method, reaction, unprotected=False):
        for name in ("done", "saved.h5"):
            Path(name).unlink(missing_ok=True)
        np.zeros(3, np.int64).tofile("counters")
        code = f"from {__name__} import train; train{method, reaction, unprotected}"
        with Path("errors").open("w") as errors:
            self.parent = subprocess.Popen(
                [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=errors, process_group=0
            )
        self.rng, self.state = rng, counters()

    def __enter__(self):
        self.pids = list(map(int, self.parent.stdout.readline().split()))
        self.wait_for(Path("saved.h5").exists, "the first save")
        return self

    def __exit__(self, *exception):
        for pid in filter(is_running, [self.parent.pid, *self.pids]):
            os.kill(pid, signal.SIGKILL)
        self.parent.communicate()

    def wait_for(self, condition, what):
        wait_until(lambda: condition() or self.parent.poll() is not None, what)
        assert not self.state[HANDLED_ELSEWHERE], "a worker ran the parent's handler"
        assert condition(), f"the job ended before {what}: {Path('errors').read_text()}"

    def send(self, name, target):
        """Returns the steps that had been added by then. Simulators take only stops."""
        time.sleep(self.rng.random() * 0.05)
        steps, number = int(self.state[STEPS]), getattr(signal, name)
        others = self.pids if name in ("SIGSTOP", "SIGCONT") else self.pids[::2]
        for pid in set(others) if target == "every process" else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        (os.kill if target == "parent" else os.killpg)(self.parent.pid, number)
        return steps

    def goes_on(self):
        steps = self.state[STEPS] + 2
        self.wait_for(lambda: self.state[STEPS] > steps, "further steps")

    def ends(self, status, steps_saved):
        assert self.parent.wait(30) == status, Path("errors").read_text()
        wait_until(lambda: not any(map(is_running, self.pids)), "its processes to end", 10)
        assert not self.state[HANDLED_ELSEWHERE], "a worker ran the parent's handler"
        saved = ReplayBuffer.load("saved.h5")
        assert len(saved) == ENVS * ROWS
        assert verify(saved.sample(9999)).extras.max() >= steps_saved - 1, "steps are lost"

    def finishes(self):
        steps = int(self.state[STEPS])
        Path("done").touch()
        self.ends(0, steps)


def handle_each(seed, method, reaction, rounds, unprotected=False):
    with Job(random.Random(seed), method, reaction, unprotected) as job:
        for sent, (name, target) in enumerate([*itertools.product(ENDING, TARGETS)] * rounds, 1):
            job.send(name, target)
            job.wait_for(lambda n=sent: job.state[HANDLED] == n, f"it handled {name} to {target}")
            job.goes_on()
        job.finishes()
    return sent


@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=[pytest.mark.slow] * (m != "fork")) for m in START_METHODS]
)
@pytest.mark.parametrize("reaction", ["carry on", "interrupt"])
def test_a_job_that_handles_a_signal_carries_on(campaign, method, reaction):
    sent = campaign.run(handle_each, campaign.seed, method, reaction, campaign.size(1, 10))
    campaign.counts["signals that a job handled"] += sent


def handle_each_unprotected():
    with pytest.raises(AssertionError, match="a worker ran the parent's handler"):
        handle_each(0, "fork", "carry on", 1, unprotected=True)


def test_if_workers_keep_the_handlers_that_test_fails(campaign):
    campaign.run(handle_each_unprotected)


def stop_by_each(seed, long_stops):
    cases, rng = list(itertools.product(STOPPING, TARGETS)), random.Random(seed)
    with Job(rng, "fork", "none") as job:
        for name, target in cases:
            job.send(name, target)
            status = os.waitid(os.P_PID, job.parent.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert status.si_code == os.CLD_STOPPED, Path("errors").read_text()
            if long_stops or (name, target) == ("SIGSTOP", "every process"):
                time.sleep(TIMEOUT)
            job.send("SIGCONT", target)
            job.goes_on()
        job.finishes()
    return len(cases)


@pytest.mark.slow
def test_a_stopped_job_resumes(campaign):
    campaign.counts["stops of a job"] += campaign.run(stop_by_each, campaign.seed, campaign.is_full)


def end_by(seed, cases):
    rng = random.Random(seed)
    for name, target, reaction in cases:
        print(name, target, reaction, file=sys.stderr)
        with Job(rng, rng.choice(START_METHODS), reaction) as job:
            steps = job.send(name, target)
            job.ends(*(-getattr(signal, name), 0) if reaction == "none" else (0, steps))


def test_a_job_that_a_signal_ends_keeps_its_steps_and_leaves_nothing_running(campaign):
    reactions = ["none", "save and exit", "save at exit"]
    kills = [("SIGKILL", target, "none") for target in TARGETS[:2]]
    each_once = list(zip(ENDING, TARGETS * 2, sorted(reactions * 2), strict=True))
    cases = kills + campaign.size(each_once, [*itertools.product(ENDING, TARGETS, reactions)])
    campaign.run(end_by, campaign.seed, cases)
    campaign.counts["jobs that a signal ended"] += len(cases)
