"""Each bad input gets one message that names the cause, and leaves no output."""

import os
import zlib

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from tests.demos.files import (
    assert_same_episodes,
    demo,
    jpeg,
    maniskill,
    real,
    robomimic,
    run,
    write,
)

CASES = {}


def case(message):
    return lambda spoil: CASES.setdefault(spoil.__name__, (spoil, message)) and spoil


def _editing(path):
    return h5py.File(robomimic(path, demo(0, 4), demo(1, 4)), "a")


def _outside(path):
    return write(path.parent.parent / "secret.h5", {"x": np.full((4, 2), 7.0)})


def _replace(path, make):
    with _editing(path) as file:
        for episode in file["data"].values():
            del episode["obs/pos"]
            make(episode["obs"])


def _view(group, target, name):
    layout = h5py.VirtualLayout((4, 2), "f8")
    layout[:] = h5py.VirtualSource(target, name, (4, 2))
    group.create_virtual_dataset("pos", layout)


@case("No such file")
def missing(path):
    pass


@case("is truncated: it has 3,000 of")
def truncated(path):
    path.write_bytes(maniskill(path).read_bytes()[:3000])


@case("Git LFS pointer")
def pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


@case(r"not an HDF5 file \(it is perhaps a pickle")
def pickled(path):
    path.write_bytes(b"\x80\x04N.")


@case(r"not an HDF5 file \(it is empty")
def empty(path):
    path.touch()


@case("not a regular file")
def pipe(path):
    os.mkfifo(path)


@case("data_format is 'arrow'")
def arrow(path):
    (path / "data").mkdir(parents=True)
    (path / "data/metadata.json").write_text('{"data_format": "arrow"}')


@case("never closed")
def unfinished(path):
    with _editing(path) as file:
        places = [h5py.h5o.get_info(episode.id).addr for episode in file["data"].values()]
    data = bytearray(path.read_bytes())
    for place in places:
        data[place] = 0
    path.write_bytes(data)


@case(r"demo_1: it disagrees with .*demo_0: obs/pos is float64 \(3,\), not float64 \(2,\)")
def disagreeing(path):
    robomimic(path, demo(0, 4), demo(1, 4, obs={"pos": np.ones((4, 3))}))


@case("mismatched lengths: reward has 3 rows for 4 actions")
def short_rewards(path):
    robomimic(path, demo(0, 4, rewards=np.ones(3)))


@case("neither 0 nor 1")
def odd_flags(path):
    robomimic(path, demo(0, 2, dones=np.array([0, 0.5])))


@case(r"filter 32015 \(Zstandard\)")
def missing_filter(path):
    if h5py.h5z.filter_avail(32015):
        pytest.skip("hdf5plugin is installed")
    options = {"compression": 32015, "allow_unknown_filter": True}
    _replace(path, lambda obs: obs.create_dataset("pos", (4, 2), "f8", **options))


@case("is damaged near row 0")
def inflating_chunk(path):
    def make(obs):
        dataset = obs.create_dataset("pos", (4, 2), "f8", chunks=(4, 2), compression=1)
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(1 << 20)))

    _replace(path, make)


@case("outside the input's folder")
def external_link(path):
    _replace(path, lambda obs: obs.update(pos=h5py.ExternalLink(_outside(path), "x")))


@case("outside the input's folder")
def link_by_way_of_a_neighbour(path):
    _outside(path)
    write(path.with_name("near.dat"), {"x": h5py.ExternalLink("../secret.h5", "x")})
    _replace(path, lambda obs: obs.update(pos=h5py.ExternalLink("near.dat", "x")))


@case("outside the input's folder")
def link_by_way_of_a_symlink(path):
    path.with_name("near.dat").symlink_to(_outside(path))
    _replace(path, lambda obs: obs.update(pos=h5py.ExternalLink("near.dat", "x")))


@case("outside the input's folder")
def virtual_dataset(path):
    _outside(path)
    _replace(path, lambda obs: _view(obs, "../secret.h5", "x"))


@case("outside the input's folder")
def external_storage(path):
    (path.parent.parent / "secret.bin").write_bytes(np.full(8, 7.0).tobytes())
    _replace(path, lambda obs: obs.create_dataset("pos", (4, 2), "f8", external="../secret.bin"))


@case("which is missing")
def view_of_nothing(path):
    _replace(path, lambda obs: _view(obs, ".", "absent"))


@case("cycle")
def view_of_itself(path):
    _replace(path, lambda obs: _view(obs, ".", f"{obs.name}/pos"))


@case("cycle")
def hard_cycle(path):
    _replace(path, lambda obs: obs.update(pos=obs.parent))


@case("cycle")
def soft_cycle(path):
    _replace(path, lambda obs: obs.update(pos=h5py.SoftLink(f"{obs.name}/pos")))


@case("cycle")
def external_cycle(path):
    _replace(path, lambda obs: obs.update(pos=h5py.ExternalLink(path.name, "data")))


@case("more than 4,096 entries")
def doubling_links(path):
    def make(group):
        for _ in range(28):
            group["b"] = group.create_group("a")
            group = group["a"]

    _replace(path, make)


@case("an item of 1.0 TB, which is too large")
def huge_item(path):
    _replace(path, lambda obs: obs.create_dataset("pos", (4, 10**6, 10**6), "u1", chunks=True))


@case("never written of 1.0 TB, which is too large")
def endless_rows(path):
    with h5py.File(path, "w") as file:
        for name in ("observations", "actions", "terminals"):
            file.create_dataset(name, (10**12,), "u1", chunks=(1 << 20,))


@case("frame 1 is not a JPEG")
def broken_frame(path):
    frame = jpeg(np.zeros((8, 8, 3), "u1"))
    images = {"top": np.stack([frame, frame * 0])}
    write(path, {"action": np.ones((2, 1)), "observations": {"images": images}})


@pytest.mark.parametrize("name", CASES)
def test_one_message_names_the_cause(name, tmp_path):
    spoil, message = CASES[name]
    (folder := tmp_path / "data").mkdir()
    spoil(path := folder / "in.h5")
    before = sorted(folder.iterdir())
    with pytest.raises(DemoError, match=message) as caught:
        [episode.obs for episode in Demos.open(path)]
    for command in (["convert", path, folder / "out.h5"], ["inspect", path]):
        result = run(*command)
        assert (result.exit_code, result.stdout, result.stderr.count("obsbuf:")) == (2, "", 1)
        assert str(caught.value)[:80] in result.stderr
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("spoil", [external_link, virtual_dataset, external_storage])
def test_a_flag_allows_other_folders(spoil, tmp_path):
    (tmp_path / "data").mkdir()
    spoil(path := tmp_path / "data" / "in.h5")
    assert (Demos.open(path, allow_external=True)[1].obs["pos"] == 7).all()


def test_links_within_the_folder_are_followed(tmp_path):
    write(tmp_path / "parts" / "one.h5", {"episode": demo(5, 2)})
    link = h5py.ExternalLink("parts/one.h5", "episode")
    path = robomimic(tmp_path / "in.h5", link, h5py.SoftLink("/data/demo_0"))
    assert [episode.action[0, 0] for episode in Demos.open(path)] == [5000, 5000]


def test_skip_bad_reports_what_it_skipped(tmp_path):
    path = real("bad/robomimic_disagreeing.hdf5")
    with pytest.raises(DemoError, match=r"demo_11.*--skip-bad"):
        Demos.open(path)
    with pytest.warns(UserWarning, match="Skipped .*demo_11"):
        assert len(Demos.open(path, skip_bad=True).skipped) == 8
    lines = run("convert", path, tmp_path / "out.h5", "--skip-bad").stdout.splitlines()
    assert [line.split(":")[1] for line in lines[:-1]] == [f"demo_{i}" for i in range(11, 19)]
    assert Demos.open(tmp_path / "out.h5").steps == 1320


def test_skip_bad_also_skips_files_and_damage_that_shows_late(tmp_path):
    path = maniskill(tmp_path / "in" / "a.h5", compression=1)
    with h5py.File(path, "a") as file:
        file["traj_1/obs/state"].id.write_direct_chunk((0, 0), b"garbage")
    pointer(path.with_name("b.h5"))
    result = convert(path.parent, tmp_path / "out.h5", skip_bad=True)
    assert [line.split(": ")[0] for line in result.skipped] == ["b.h5", "a.h5:traj_1"]
    assert [episode.name for episode in Demos.open(tmp_path / "out.h5")] == ["traj_0", "traj_2"]


def test_a_flipped_bit_in_a_converted_file_is_never_read_as_data(tmp_path):
    path = robomimic(tmp_path / "in.h5", demo(0, 4, **{"@seed": 3}))
    convert(path, tmp_path / "out.h5", compression=0)
    expected, data, refusals = list(Demos.open(path)), (tmp_path / "out.h5").read_bytes(), 0
    for at in (places := [at for at, byte in enumerate(data) if byte][::7]):
        (damaged := tmp_path / f"{at}.h5").write_bytes(
            data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        )
        try:
            with Demos.open(damaged) as demos:
                assert_same_episodes(demos, expected)
        except DemoError:
            refusals += 1
    assert refusals > len(places) / 2


def test_a_file_that_changes_is_not_mixed_with_its_old_self(tmp_path):
    for number in range(20):  # more than stay open
        robomimic(tmp_path / f"{number}.h5", demo(number, 2))
    demos = Demos.open(tmp_path)
    robomimic(tmp_path / "new", demo(9, 30)).replace(tmp_path / "0.h5")
    with pytest.raises(DemoError, match="has changed"):
        demos[0]


def test_names_from_a_file_stay_text(tmp_path):
    name = "[red]\x1b[2J\nwarning"
    odd = demo(1, 2, obs={name: np.ones((2, 1))})
    known = robomimic(tmp_path / "a.h5", odd, mask={name: np.array([b"demo_0", b"\x1b\xff"])})
    others = (
        write(tmp_path / "b.h5", {name: np.ones(2)}),
        robomimic(tmp_path / "c.h5", demo(0, 2), odd),
    )
    for path in (known, *others):
        result = run("inspect", path)
        assert r"[red]\x1b[2J\nwarning" in result.output
        assert "\x1b" not in result.output + run("convert", path, tmp_path / "out.h5").output
