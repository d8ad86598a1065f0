"""Storage on a GPU beside a plain torch ring: the calls, and their count of device operations."""

import dataclasses
import functools

import torch
from torch.utils import backend_registration

import obsbuf
from benchmarks.contenders import Contender
from benchmarks.results import CannotRun, Figure, Row, under
from benchmarks.timing import in_turn, sized
from benchmarks.workloads import ACTION, Workload

RING = "plain ring"
ALPHA, BETA, EPS, GAMMA = 0.6, 0.4, 1e-6, 0.99
_SMALL = Workload("locomotion", obsbuf.Schema(obsbuf.Field("48", "float32")), 16, 32, 128)
LOCOMOTION = sized(dataclasses.replace(_SMALL, envs=4096, batch=8192, capacity=1 << 20), _SMALL)
_MOST_OPERATIONS = {
    "`add`": 12,
    "`sample`": 14,
    "`sample`, `n_step=3`": 30,
    "prioritized `sample`": 40,
    "`update_priorities`": 25,
}


class Ring:
    """A tensor for each column, as training scripts have it. It checks nothing.

    It must be full before it is sampled. Step `t` of an env is in row `t * envs + env`.
    """

    def __init__(self, capacity, step, n_step=1, prioritized=False):
        self.capacity, self.envs, self.head = capacity, len(step[0]), 0
        self.device = device = step[0].device
        self.columns = [part.new_zeros((capacity, *part.shape[1:])) for part in step]
        self.n_step, self.masses = n_step, None
        self.offsets = (torch.arange(n_step) * self.envs).to(device)
        self.powers = (GAMMA ** torch.arange(n_step)).to(device)
        if prioritized:
            self.masses = torch.zeros(capacity, device=device)
            self.max_mass = torch.ones((), device=device)

    def add(self, *step):
        rows = slice(self.head, self.head + self.envs)
        for column, part in zip(self.columns, step, strict=True):
            column[rows].copy_(part)
        if self.masses is not None:
            self.masses[rows].copy_(self.max_mass)
        self.head = rows.stop % self.capacity

    def _gather(self, index):
        return [column.index_select(0, index) for column in self.columns]

    def sample(self, size):
        if self.masses is not None:
            return self._prioritized(size)
        if self.n_step > 1:
            return self._returns(size)
        return self._gather(torch.randint(self.capacity, (size,), device=self.device))

    def _returns(self, size):
        obs, action, reward, next_obs, terminated, truncated = self.columns
        end = self.head + self.capacity - (self.n_step - 1) * self.envs
        rows = torch.randint(self.head, end, (size, 1), device=self.device) + self.offsets
        rows %= self.capacity
        ends = terminated[rows] | truncated[rows]
        counts = ends.cumsum(1) == ends  # no end before this step
        steps = counts.sum(1, keepdim=True)
        first, last = rows[:, 0], rows.gather(1, steps - 1)[:, 0]
        total = (reward[rows] * self.powers * counts).sum(1)
        final = next_obs[last], terminated[last], truncated[last]
        return [obs[first], action[first], total, *final, GAMMA ** steps[:, 0]]

    def _prioritized(self, size):
        sums = self.masses.cumsum(0)
        index = torch.searchsorted(sums, torch.rand(size, device=self.device) * sums[-1])
        index.clamp_(max=self.capacity - 1)
        weight = self.masses[index] ** -BETA
        return [*self._gather(index), weight / weight.max(), index]

    def update_priorities(self, index, priorities):
        masses = (priorities + EPS) ** ALPHA
        self.masses[index] = masses
        self.max_mass = torch.maximum(self.max_mass, masses.max())


def calls(workload, device):
    """Each call's name, with a function that makes it on obsbuf's full buffer and on the ring."""
    episode = workload.episode()
    steps = [[torch.from_numpy(part).to(device) for part in episode[t]] for t in (0, 1, 2, -1)]

    def filled(n_step=1, prioritized=False):
        ours = obsbuf.ReplayBuffer(
            workload.capacity,
            obs=workload.schema,
            action=ACTION,
            num_envs=workload.envs,
            device=device,
            storage=device,
            n_step=n_step,
            gamma=GAMMA,
            sampler=obsbuf.Prioritized(alpha=ALPHA, beta=BETA, eps=EPS) if prioritized else None,
        )
        buffers = {"obsbuf": ours, RING: Ring(workload.capacity, steps[0], n_step, prioritized)}
        return {
            name: Contender(
                buffer, adds(buffer, steps), functools.partial(buffer.sample, workload.batch)
            ).filled(workload)
            for name, buffer in buffers.items()
        }

    def adds(buffer, steps):
        return [functools.partial(buffer.add, *step) for step in steps]

    def samples(pair):
        return {name: each.sample for name, each in pair.items()}

    pair = filled()
    yield "`add`", {name: each.add for name, each in pair.items()}
    wide = [[*step[:4], step[4].long(), step[5].long()] for step in steps]
    yield "`add`, int64 flags", {n: in_turn(adds(each.buffer, wide)) for n, each in pair.items()}
    yield "`sample`", samples(filled())
    yield "`sample`, `n_step=3`", samples(filled(n_step=3))
    pair = filled(prioritized=True)
    yield "prioritized `sample`", samples(pair)
    errors = (torch.rand(workload.batch) * 2).to(device)
    indices = {"obsbuf": pair["obsbuf"].sample().index, RING: pair[RING].sample()[-1]}
    updates = {
        name: functools.partial(each.buffer.update_priorities, indices[name], errors)
        for name, each in pair.items()
    }
    yield "`update_priorities`", updates


def device_operations():
    """What a call queues on a simulated GPU. With thousands of envs, launches are its cost."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise CannotRun("this torch cannot host the simulated GPUs")
    from tests.gpu import simulator

    def count(call, repeats=8):
        call()  # the first may upload constants
        before = len(simulator.machine.operations)
        for _ in range(repeats):
            call()
        operations = len(simulator.machine.operations) - before
        torch.sim.synchronize(0)
        return Figure(operations / repeats)

    simulator.install()
    for name, pair in calls(_SMALL, "sim:0"):
        figures = {who: count(call) for who, call in pair.items()}
        goals = [under(_MOST_OPERATIONS[name])] if name in _MOST_OPERATIONS else []
        yield Row(f"{name}, `locomotion`", figures, goals, "operations", [RING])
