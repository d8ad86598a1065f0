"""Memory and core limits, read from cgroup files laid out as the kernel does."""

import numpy as np
import pytest

from obsbuf import ArrayDict, Field, ReplayBuffer
from obsbuf._memory import limits
from tests.support import leak_counts, linux_only

pytestmark = linux_only

MB = 1_000_000
FRAME = {"rgb": Field("1000000", "uint8"), "state": Field("1000", "float32")}
ACTION = Field((), "int8")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    leak_counts()  # collects the buffers of earlier tests
    monkeypatch.setattr(limits, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_counted", type(limits._counted)())

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB"})
    return write


def test_a_version_2_ancestor_sets_the_limit(machine):
    machine(
        {
            "proc/self/cgroup": "0::/pod/job",
            "cgroup/pod/job/memory.max": "max",
            "cgroup/pod/job/memory.current": 100 * MB,
            "cgroup/pod/memory.max": 900 * MB,
            "cgroup/pod/memory.current": 500 * MB,
            "cgroup/pod/memory.stat": "file 300000000\nshmem 200000000\ninactive_file 100000000",
            "cgroup/pod/cpu.max": "150000 100000",
        }
    )
    assert (limits.available_memory(), limits.available_cores()) == (500 * MB, 1)


def test_version_1_in_a_container_that_sees_only_its_own_group(machine):
    machine(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
            "cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
            "cgroup/memory/memory.usage_in_bytes": 100 * MB,
            "cgroup/cpu,cpuacct/cpu.cfs_quota_us": 100000,
            "cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        }
    )
    assert (limits.available_memory(), limits.available_cores()) == (8000000 * 1024, 1)
    machine({"cgroup/memory/memory.limit_in_bytes": 300 * MB})
    with pytest.raises(MemoryError) as caught:
        ReplayBuffer(298, obs=FRAME, action=ACTION)
    assert str(caught.value).splitlines()[:4] == [
        "A buffer of 298 steps needs 304 MB, but 200 MB is available:",
        "  obs/rgb: 300 MB",
        "  first observations of episodes: 3.01 MB",
        "  obs/state: 1.2 MB",
    ]


@pytest.mark.parametrize(
    ("obs", "options", "named"),
    [
        (Field("C=4 H=84 W=84", "uint8"), {}, ["history=", "compress=True"]),
        (Field("84 84", "uint8"), {}, ["history=", "compress=True"]),
        (Field("84 84", "float32"), {}, ["history=", "compress=True"]),
        (Field("C=4 H=84 W=84", "uint8", history="C"), {}, ["compress=True"]),
        (Field("C=4 H=84 W=84", "uint8"), {"compress": True}, ["history="]),
        (Field("7056", "float32"), {}, []),
    ],
)
def test_a_shortage_over_images_names_the_options_that_are_left(machine, obs, options, named):
    with pytest.raises(MemoryError) as caught:
        ReplayBuffer(10**9, obs=obs, action=ACTION, **options)
    assert [way for way in ("history=", "compress=True") if way in str(caught.value)] == named


def test_buffers_that_are_still_empty_count(machine):
    first = ReplayBuffer(5000, obs=FRAME, action=ACTION)
    with pytest.raises(MemoryError):
        ReplayBuffer(5000, obs=FRAME, action=ACTION)
    first.close()
    assert ReplayBuffer(5000, obs=FRAME, action=ACTION).capacity == 5000


def test_add_raises_and_loses_nothing_when_unshared_observations_find_no_room(machine):
    buffer = ReplayBuffer(50, obs=FRAME["rgb"], action=ACTION, device=None)

    def add(obs, next_obs):
        frames = [np.full((1, MB), value, np.uint8) for value in (obs, next_obs)]
        buffer.add(frames[0], [0], [0], frames[1], [False], [False])

    add(0, 1)
    machine({"proc/meminfo": "MemAvailable: 1000 kB"})
    add(1, 2)
    with pytest.raises(MemoryError, match="not added"):
        add(50, 51)
    machine({"proc/meminfo": "MemAvailable: 8000000 kB"})
    add(60, 61)
    batch = buffer.sample(40)
    assert {*zip(batch.obs[:, 0], batch.next_obs[:, 0], strict=True)} == {(0, 1), (1, 2), (60, 61)}


def test_extend_may_borrow_the_envs_memory_and_then_both_are_checked_as_they_grow(machine):
    buffer = ReplayBuffer(100, obs=FRAME["rgb"], action=ACTION)
    frames, rest = (
        np.ones((1, MB), np.uint8),
        {"reward": 0, "terminated": False, "truncated": False},
    )
    piece = {"obs": frames, "next_obs": frames, "action": [0]}
    machine({"proc/meminfo": "MemAvailable: 120000 kB"})  # 20 MB beside the empty slots
    buffer.extend([piece] * 90, **rest)
    assert (len(buffer), buffer.nbytes // MB) == (90, 103)
    machine({"proc/meminfo": "MemAvailable: 30000 kB"})
    with pytest.raises(MemoryError, match="Extending"):
        buffer.extend([piece] * 10, **rest)
    with pytest.raises(MemoryError, match="from `extend` took"):  # noqa: PT012
        for _ in range(10):
            buffer.add(frames, [0], [0], frames, [False], [False])


def test_what_no_machine_holds_is_refused_on_this_one():
    with pytest.raises(MemoryError, match=r"obs/rgb: 1,000\.0 TB"):
        ReplayBuffer(10**9, obs=FRAME, action=ACTION)
    with pytest.raises(MemoryError, match=r"rgb: 1,000\.0 TB"):
        ArrayDict.zeros(FRAME, 10**9, shared=True)
    with pytest.raises(MemoryError, match="A batch of"):
        ReplayBuffer(1, obs=FRAME, action=ACTION).sample(10**9)
