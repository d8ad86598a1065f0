"""Mappings and their drafts, on the same three episodes laid out in many ways."""

import io
import re

import h5py
import numpy as np
import pytest
from PIL import Image

from obsbuf import DemoError, Demos, convert
from obsbuf._datasets import layouts
from tests.demos.files import (
    DATASET_MANIFEST,
    assert_same_episodes,
    dataset,
    frames,
    real,
    write,
)

LENGTHS = (4, 6, 5)
RNG = np.random.default_rng(0)
OBS = [RNG.normal(size=(n + 1, 3)) for n in LENGTHS]
ACT = [RNG.normal(size=(n, 2)) for n in LENGTHS]
REW = [RNG.normal(size=n) for n in LENGTHS]
END = [np.arange(n) == n - 1 for n in LENGTHS]
NOW, NEXT = [obs[:-1] for obs in OBS], [obs[1:] for obs in OBS]
STOPS, IDS = np.cumsum(LENGTHS), np.repeat([7, 3, 9], LENGTHS)
cat = np.concatenate
FLAT = {"obs": cat(NOW), "actions": cat(ACT), "rewards": cat(REW)}
ROLES = 'obs = "obs"\naction = "actions"\nreward = "rewards"\n'


def stack(arrays, width):
    return np.stack([cat([a, np.zeros((width - len(a), *a.shape[1:]), a.dtype)]) for a in arrays])


def pad(arrays, value, *, first=False):
    rows = [[a, np.full_like(a[:1], value)] for a in arrays]
    return [cat(each[:: -1 if first else 1]) for each in rows]


def each(pattern, **arrays):
    return {pattern.format(key=k, n=9 + i): v[i] for k, v in arrays.items() for i in range(3)}


def save(folder, tree, kind="h5"):
    path = folder / f"data.{kind}"
    if kind == "h5":
        write(path, tree)
    elif kind == "npz":
        np.savez(path, **tree)
    else:
        group = pytest.importorskip("zarr").open_group(path, mode="w")
        for name, array in tree.items():
            group[name] = array
    return path


def mapped(path, text, **options):
    (mapping := path.with_name("map.toml")).write_text(text)
    return Demos.open(path, mapping=mapping, **options)


def assert_right(demos):
    assert len(demos) == 3
    for episode, obs, action, reward in zip(demos, OBS, ACT, REW, strict=True):
        (found,) = episode.obs.values() if isinstance(episode.obs, dict) else [episode.obs]
        assert len(found) >= len(action)
        assert np.array_equal(found, obs[: len(found)])
        assert np.array_equal(episode.action, action)
        assert episode.reward is None or np.array_equal(episode.reward, reward)


STACKED = {"obs": stack(NOW, 7), "actions": stack(ACT, 7), "rewards": stack(REW, 7)}
SHIFTED = {"obs": OBS, "actions": pad(ACT, 0, first=True), "rewards": pad(REW, 0, first=True)}
LAYOUTS = {
    "ends": (FLAT | {"dones": cat(END)}, 'ends = "dones"'),
    "starts": (FLAT | {"episode_starts": np.roll(cat(END), 1)}, 'starts = "episode_starts"'),
    "stops": (FLAT | {"meta/episode_ends": STOPS}, 'offsets = "meta/episode_ends"'),
    "first rows": (FLAT | {"ep_starts": STOPS - LENGTHS}, 'offsets = "ep_starts"'),
    "lengths": (FLAT | {"traj_lengths": np.array(LENGTHS)}, 'lengths = "traj_lengths"'),
    "ids": (FLAT | {"episode_id": IDS}, 'ids = "episode_id"'),
    "last obs": (FLAT | {"obs": cat(OBS), "dones": cat(END)}, 'terminated = "dones"'),
    "stacked": (STACKED | {"len": np.array(LENGTHS)}, 'stacked = true\nlengths = "len"'),
    "stacked, last obs": (
        STACKED | {"obs": stack(OBS, 8), "len": np.array(LENGTHS)},
        'stacked = true\nlengths = "len"',
    ),
    "groups": (each("run_{n}/{key}", obs=OBS, actions=ACT, rewards=REW), 'episodes = "run_*"'),
    "suffixes": (each("{key}_{n}", obs=OBS, actions=ACT, rewards=REW), "_{n}"),
    "numbers": (each("{key}/{n}", obs=NOW, actions=ACT, rewards=REW), "/{n}"),
}
UNCLEAR = {
    "inner cuts": (FLAT | {"obs": cat(OBS), "indices": STOPS[:-1]}, 'offsets = "indices"'),
    "stacked, flags": (STACKED | {"dones": stack(END, 7)}, 'stacked = true\nends = "dones"'),
    "shifted": (
        {k: cat(v) for k, v in SHIFTED.items()} | {"is_last": cat(pad(END, 0, first=True))},
        'ends = "is_last"\nskip_first = ["action", "reward"]',
    ),
    "shifted groups": (
        each("ep{n}/{key}", **SHIFTED),
        'episodes = "ep*"\nskip_first = ["action", "reward"]',
    ),
    "NaN last": (
        each("Trial{n}/{key}", **SHIFTED | {"actions": pad(ACT, np.nan)}),
        'episodes = "Trial*"\nskip_last = "action"\nskip_first = "reward"',
    ),
    "splits": (
        {f"a/{k}": v[:10] for k, v in (FLAT | {"dones": cat(END)}).items()}
        | {f"b/{k}": v[10:] for k, v in (FLAT | {"dones": cat(END)}).items()},
        'episodes = "*"\nends = "dones"',
    ),
}


@pytest.mark.parametrize("kind", ["h5", "npz", "zarr"])
@pytest.mark.parametrize("layout", LAYOUTS | UNCLEAR)
def test_every_layout_gives_the_same_episodes_in_every_container(tmp_path, layout, kind):
    tree, text = (LAYOUTS | UNCLEAR)[layout]
    text = ROLES.replace('"\n', f'{text}"\n') if "{n}" in text else ROLES + text
    demos = mapped(save(tmp_path, tree, kind), text)
    assert_right(demos)
    assert not demos.warnings
    has_last = re.search("last|shifted|groups|suffixes|inner", layout)
    assert len(demos[0].obs) == (5 if has_last else 4)


def test_stacked_episodes_are_sampled_and_converted(tmp_path):
    tree, text = LAYOUTS["stacked, last obs"]
    demos = mapped(write(tmp_path / "a.h5", tree, compression="gzip"), ROLES + text)
    batch = demos.sample(64)
    rows = np.abs(np.asarray(batch.reward)[:, None] - cat(REW)).argmin(1)
    assert np.array_equal(batch.next_obs, cat(NEXT)[rows])
    convert(tmp_path / "a.h5", tmp_path / "b.h5", mapping=tmp_path / "map.toml")
    assert_same_episodes(Demos.open(tmp_path / "b.h5"), demos)


def test_a_flag_or_a_success_may_be_one_for_a_whole_episode(tmp_path):
    lines = 'terminated = "won"\nsuccess = "won"\n'
    won = np.array([True, False, True])
    for tree, text in (
        (FLAT | {"won": won, "n": STOPS}, 'offsets = "n"'),
        (STACKED | {"won": won, "n": np.array(LENGTHS)}, 'stacked = true\nlengths = "n"'),
        (each("e{n}/{key}", obs=OBS, actions=ACT, rewards=REW, won=won), 'episodes = "e*"'),
    ):
        with mapped(save(tmp_path, tree), ROLES + lines + text) as demos:
            assert [e.success for e in demos] == won.tolist()
            assert [e.terminated.tolist() for e in demos] == [
                (end & flag).tolist() for end, flag in zip(END, won, strict=True)
            ]
            assert not demos.warnings


def test_skipping_a_flag_that_is_set_is_a_warning(tmp_path):
    text = 'action = "actions"\nterminated = "d"\nskip_last = ["action", "terminated"]'
    demos = mapped(save(tmp_path, FLAT | {"d": cat(END)}), text)
    assert "skip_last drops a flag" in demos.warnings[0]


def test_offsets_that_are_last_rows_are_a_warning(tmp_path):
    demos = mapped(save(tmp_path, FLAT | {"n": STOPS - 1}), f'{ROLES}offsets = "n"')
    assert "must not be last rows" in demos.warnings[0]


def test_an_action_is_joined_from_several_arrays(tmp_path):
    tree = {"pos": cat(ACT).astype("f4"), "grip": IDS.astype("u1"), "short": np.ones(3)}
    path = save(tmp_path, tree)
    action = mapped(path, 'action = ["grip", "pos"]')[0].action
    assert action.dtype == "f4"
    assert np.array_equal(action, np.column_stack([IDS, tree["pos"]]))
    with pytest.raises(DemoError, match=r"equal rows: pos is \(15, 2\) float32, but short"):
        mapped(path, 'action = ["pos", "short"]')


@pytest.mark.parametrize(
    ("value", "tasks"),
    [
        ('"@goal"', ["lift"] * 3),
        ('{ text = "push" }', ["push"] * 3),
        ('"one"', ["öffne"] * 3),
        ('"per_episode"', ["a", "b", "c"]),
        ('"per_step"', ["7", "3", "9"]),
    ],
)
def test_a_task_is_a_dataset_an_attribute_or_a_text(tmp_path, value, tasks):
    texts = {"@goal": "lift", "one": "öffne", "per_episode": ["a", "b", "c"]}
    path = save(tmp_path, FLAT | texts | {"per_step": IDS.astype("S"), "n": STOPS})
    assert [e.task for e in mapped(path, f'{ROLES}offsets = "n"\ntask = {value}')] == tasks


def test_a_verdict_for_each_episode_needs_the_episodes(tmp_path):
    path, text = save(tmp_path, FLAT | {"won": [1, 0, 1], "n": STOPS}), f'{ROLES}success = "won"\n'
    assert [e.success for e in mapped(path, f'{text}offsets = "n"')] == [True, False, True]
    with pytest.raises(DemoError, match="success has 3 rows for 15 actions"):
        mapped(path, text)


def test_a_task_is_read_from_the_bytes_of_an_npz(tmp_path):
    path = save(tmp_path, FLAT | {"t": np.array([b"a", b"bb", b"c"]), "n": STOPS}, "npz")
    assert [e.task for e in mapped(path, f'{ROLES}offsets = "n"\ntask = "t"')] == ["a", "bb", "c"]


def encoded(form, kind="PNG"):
    strings = []
    for frame in frames(range(4)):
        Image.fromarray(frame).save(out := io.BytesIO(), kind)
        strings.append(out.getvalue())
    decoded = np.stack([np.asarray(Image.open(io.BytesIO(string))) for string in strings])
    fixed = np.array(strings, f"S{max(map(len, strings)) + 5}")
    if form == "varying":
        return np.array([*(np.frombuffer(s, "u1") for s in strings), None], "O")[:-1].astype(
            h5py.vlen_dtype("u1")
        ), decoded
    forms = {"S": fixed, "V": fixed.view(f"V{fixed.itemsize}")}
    return forms.get(form, fixed.view("u1").reshape(4, -1)), decoded


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    ("form", "container"),
    [*((form, "h5") for form in ("S", "V", "padded", "varying")), ("S", "npz"), ("padded", "zarr")],
)
def test_a_draft_decodes_frames_however_they_are_stored(tmp_path, form, container, kind):
    stored, expected = encoded(form, kind)
    path = save(tmp_path, {"action": np.ones((4, 2)), "rgb": stored}, container)
    assert np.array_equal(mapped(path, drafted(path))[0].obs["rgb"], expected)


@pytest.mark.parametrize("form", ["S", "padded"])
def test_stacked_frames_are_decoded(tmp_path, form):
    stored, expected = encoded(form)
    tree = {"action": np.ones((2, 2, 3)), "rgb": stored.reshape(2, 2, *stored.shape[1:])}
    path = save(tmp_path, tree | {"lengths": np.array([2, 1])})
    assert np.array_equal(cat([e.obs["rgb"] for e in mapped(path, drafted(path))]), expected[:3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('offsets = "lengths"', "some fall"),
        ('offsets = "rewards"', "whole numbers from 0 to 15"),
        ('offsets = "obs"', "a number for each episode"),
        ('lengths = "stops"', "add up to 29, for 15 actions"),
        ('ends = "stops"', "use `offsets`"),
        ('starts = "rewards"', "neither 0 nor 1"),
        ('ends = "stops"\nids = "stops"', "not both"),
        ('stacked = true\nlengths = "lengths"', "from 0 to 2"),
        ('stacked = true\noffsets = "stops"', "take `lengths` or `ends`"),
        ('stacked = "yes"', "true or false"),
        ('skip_last = ["actions"]', "found 'actions'"),
        ('skip_last = ["action"]', "reward has 15 rows for 14 actions"),
        ('task = "lift the cube"', "is not there, or is not text"),
        ('encoded = ["obs"]', "does not hold a JPEG or a PNG"),
        ('next_obs = "x_{n}"', "is not there"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(tmp_path, text, message):
    path = save(tmp_path, FLAT | {"stops": STOPS, "lengths": np.array(LENGTHS)})
    with pytest.raises(DemoError, match=message):
        mapped(path, ROLES + text)


def drafted(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layouts, "_LAYOUTS", dict.fromkeys(layouts._LAYOUTS, ""))
        with pytest.raises(DemoError, match="unknown layout") as caught:
            Demos.open(path)
    return str(caught.value).partition("start from:\n")[2]


DONE = FLAT | {"dones": cat(END)}
CLOCK = cat([np.arange(n) for n in LENGTHS])
GROUPS = {"obs": OBS, "actions": ACT, "rewards": REW}
SURE = {name: tree for name, (tree, _) in LAYOUTS.items()} | {
    "letters": {"s": cat(NOW), "a": cat(ACT), "r": cat(REW), "s2": cat(NEXT), "d": cat(END)},
    "camel case": {"State": cat(NOW), "NextState": cat(NEXT), "Action": cat(ACT), "Done": cat(END)},
    "baselines": {"obs_t": cat(NOW), "obs_tp1": cat(NEXT), "acs": cat(ACT), "dones": cat(END)},
    "bookkeeping": DONE | {"timestep": CLOCK, "returns": cat(REW) * 2, "infos/qpos": cat(NEXT)},
    "three flags": DONE | {"terminated": cat(END) & (IDS > 5), "truncated": cat(END) & (IDS < 5)},
    "dones and timeouts": FLAT | {"dones": cat(END) & (IDS > 5), "timeouts": cat(END) & (IDS < 5)},
    "deep": each("data/task/demo_{n}/{key}", **GROUPS),
    "bare numbers": each("{n}/{key}", **GROUPS),
    "prefixes": each("ep{n}_{key}", **GROUPS),
    "roles above": each("{key}/episode_{n}", **GROUPS),
    "odd names": DONE | {'info/"a"\\\n\x7f\U000e0001': CLOCK},
}
UNSURE = {name: tree for name, (tree, _) in UNCLEAR.items()} | {
    "no ends": FLAT,
    "envs in turn": FLAT | {"episode_id": np.arange(15) // 3 % 2},
    "time last": {"qpos": RNG.random((7, 99)), "action": RNG.random((7, 99))},
    "a set point": {"qpos": cat(NOW), "action": cat(ACT), "qpos_des": -cat(NOW)},
    "only a clock": {"obs": cat(NOW), "action": cat(ACT), "step": CLOCK},
    "not done": FLAT | {"not_done": ~cat(END)},
    "masks": {"obs": cat(NOW), "action": cat(ACT), "masks": 1.0 - cat(END)},
    "last rows": FLAT | {"episode_ends": STOPS - 1},
    "cuts disagree": DONE | {"episode_ends": np.array([7, 15])},
    "unflagged end": DONE | {"dones": cat(END) & (IDS > 5), "next_obs": cat(NEXT)},
    "done and timeouts": DONE | {"terminals": cat(END), "timeouts": cat(END)},
    "only a boundary": {"obs": cat(OBS), "act": cat(pad(ACT, 1)), "terminals": cat(pad(END, 1))},
    "unfilled": {key: cat([rows, np.zeros_like(rows)]) for key, rows in DONE.items()},
    "a pointer": DONE | {"ptr": 7},
    "a successor by another name": DONE | {"obs_b": cat(NEXT)},
    "a reward by another name": DONE | {"obs_c": cat(REW)},
    "numbered successors": DONE | {"obs2": cat(NEXT), "obs1": cat(NOW)[::-1]},
    "a marked successor": DONE | {"obs_": cat(NEXT)[::-1]},
    "next frames": {
        "rgb": frames(range(5), (48, 48, 3)),
        "rgb_b": frames(range(1, 6), (48, 48, 3)),
        "action": ACT[2],
    },
    "frames in another codec": {"rgb": frames(range(5), (300,)), "action": ACT[2]},
    "a clock among the actions": {f"actions/{k}": cat(REW) for k in ("arm", "hand", "timestamp")},
    "dones that include timeouts": DONE | {"timeouts": cat(END) & (IDS < 5)},
    "a time limit": {"obs": np.ones(60), "act": np.ones(60), "done": np.arange(60) % 20 == 19},
    "a reward in obs": {"obs/q": cat(NOW), "obs/reward": cat(REW), "action": cat(ACT)},
    "a flag in obs": {"obs/q": cat(NOW), "obs/is_last": cat(END), "action": cat(ACT)},
    "a clock in obs": {"obs/q": cat(NOW), "obs/step": CLOCK, "action": cat(ACT)},
    "a target": {"qpos": cat(NOW), "target_qpos": cat(NEXT), "action": cat(ACT)},
    "an unknown array": DONE | {"xyz": cat(NEXT)},
    "two actions": DONE | {"base_action": cat(ACT)},
    "no action": {"obs": cat(NOW), "action_mask": cat(ACT)},
    "robots": {f"robot{i}/{key}": rows for i in range(2) for key, rows in DONE.items()},
    "arms": {f"{arm}/{k}": v for arm in ("left", "right") for k, v in FLAT.items()},
    "components": {"obs": cat(NOW), "action_0": cat(REW), "action_1": cat(REW)},
    "a group for each step": {f"step_{t}/{k}": FLAT[k][t] for t in range(4) for k in FLAT},
    "envs": STACKED,
    "a camera at another rate": DONE | {"rgb": frames(range(7))},
    "frames outside": each("ep{n}/{key}", **GROUPS) | {"rgb": frames(range(15))},
    "one episode has more": each("ep{n}/{key}", **GROUPS) | {"ep11/depth": OBS[2]},
    "records": DONE | {"obs2d": np.zeros(15, "f4,i4")},
}


@pytest.mark.parametrize("layout", SURE)
def test_a_draft_that_is_sure_is_right_and_names_every_array(tmp_path, layout):
    text = drafted(path := save(tmp_path, SURE[layout]))
    assert_right(demos := mapped(path, text))
    assert not demos.warnings
    for name in SURE[layout] if layout != "odd names" else ():
        assert re.sub("9|10|11", "{n}", name) in text or f'"{name.rpartition("/")[2]}"' in text


@pytest.mark.parametrize("layout", UNSURE)
def test_a_draft_that_is_unsure_is_refused_until_it_is_edited(tmp_path, layout):
    text = drafted(path := save(tmp_path, UNSURE[layout]))
    with pytest.raises(DemoError, match="line 1 is an open question"):
        mapped(path, text)


def answered(text):
    return re.sub(r"(?m)^ *EDIT:.*$", "", text)


def test_the_guess_below_a_question_works_once_the_question_is_deleted(tmp_path):
    path = save(tmp_path, UNSURE["inner cuts"])
    assert_right(mapped(path, answered(drafted(path))))


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("gail_reacher.h5", None),
        ("igibson_behavior.hdf5", ""),
        ("robohive_trace.h5", 'skip_last = ["action"]\nskip_first = ["reward", "terminated"]\n'),
    ],
)
def test_real_home_made_files(tmp_path, name, answer):
    text = drafted(path := dataset(f"home_made/{name}"))
    assert ("EDIT:" in text) == (answer is not None)
    (mapping := tmp_path / "map.toml").write_text((answer or "") + answered(text))
    (truth,) = (entry for entry in DATASET_MANIFEST if entry["dir"].endswith(name))
    demos = Demos.open(path, mapping=mapping)
    assert (len(demos), demos.steps) == (truth["episodes"], truth["steps"])
    assert sum(episode.action.sum() for episode in demos) == pytest.approx(truth["action_sum"])


@pytest.mark.slow
def test_drafts_of_known_files_ask_or_agree_with_their_readers(tmp_path):
    sure = 0
    for path in real("").glob("**/*.h*5"):
        if path.parent.name != "bad" and "EDIT:" not in (text := drafted(path)):
            (mapping := tmp_path / "map.toml").write_text(text)
            for found, expected in zip(
                Demos.open(path, mapping=mapping), Demos.open(path), strict=True
            ):
                assert np.array_equal(found.action, expected.action)
            sure += 1
    assert sure >= 5
