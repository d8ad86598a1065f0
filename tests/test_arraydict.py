import copy
import gc
import multiprocessing
import pickle
import subprocess
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from obsbuf import ArrayDict, DTypeError, Field, Schema, ShapeError, StructureError
from obsbuf._memory import blocks
from tests.support import (
    DTYPES,
    START_METHODS,
    assert_same,
    linux_only,
    random_values,
    run_script,
)

pytestmark = pytest.mark.usefixtures("no_leaks")

SCHEMA = Schema({"rgb": Field("C=3 H=4 W=5", "uint8"), "agent": {"qpos": Field("2", "int16")}})
IMAGE = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
OBS = {"rgb": IMAGE, "agent": {"qpos": [1, 2]}}


@pytest.fixture(params=["memfd", "standard library"])
def backend(request, monkeypatch):
    """Other processes use /dev/shm too, so only the names made here are looked for."""
    names, new_name = [], blocks.new_name
    monkeypatch.setattr(blocks, "new_name", lambda: names.append(new_name()) or names[-1])
    if request.param != "memfd":
        monkeypatch.setattr(blocks, "_HAS_MEMORY_FILES", False)
    yield
    gc.collect()
    assert not [name for name in names if Path("/dev/shm", name).exists()]


def numbered(batch, shared=False):
    block = ArrayDict.zeros(SCHEMA, batch, shared=shared)
    for path in SCHEMA.fields:
        block[path].flat = np.arange(block[path].size) % 251
    return block


@pytest.mark.parametrize("shared", [False, True])
def test_it_is_a_mapping_of_views_that_conforms_what_is_assigned(shared):
    block = ArrayDict.zeros(SCHEMA, batch=12, shared=shared)
    view = block["rgb"]
    block[3] = OBS
    assert isinstance(block, Mapping)
    assert (len(block), list(block), block.batch_shape) == (2, ["rgb", "agent"], (12,))
    assert ("agent/qpos" in block, "qpos" in block, 3 in block) == (True, False, False)
    assert block["agent"]["qpos"] is block["agent/qpos"]
    assert_same(view[3], IMAGE.transpose(2, 0, 1))
    assert not np.delete(view, 3, 0).any()
    block["agent"][4] = {"qpos": [5, 6]}
    assert block["agent/qpos"][3:5].tolist() == [[1, 2], [5, 6]]
    block["rgb"] = np.stack([IMAGE] * 12)
    assert_same(view[0], IMAGE.transpose(2, 0, 1))
    with pytest.raises(KeyError):
        block["nothing"]


@pytest.mark.parametrize(
    "key",
    [
        *(1, -1, np.int64(2), slice(None, None, -2), [2, 0], [], (1, 2), ..., None, (..., 1)),
        *(np.array([True, False, True]), np.eye(3, 4, dtype=bool), ([0, 1], [3, 2])),
        (slice(1, None), None, [0]),
        torch.tensor([1]),
    ],
    ids=repr,
)
def test_it_indexes_along_the_batch_like_an_array(key):
    block = numbered((3, 4))
    rows = np.arange(12).reshape(3, 4)[np.asarray(key) if torch.is_tensor(key) else key]
    flat = block["agent/qpos"].reshape(12, 2)
    assert block[key].batch_shape == rows.shape
    assert_same(block[key]["agent/qpos"], flat[rows])

    expected = flat.copy()
    expected[rows] = 0
    block[key] = ArrayDict.zeros(SCHEMA, rows.shape)
    assert_same(flat, expected)


def test_an_index_never_reaches_into_a_field():
    for key in (3, -4, (0, 0)):
        with pytest.raises(IndexError):
            numbered(3)[key]
        with pytest.raises(IndexError):
            numbered(3)[key] = OBS


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        (0, {"rgb": IMAGE, "agent": {"qpos": np.array([1, 1 << 20])}}, DTypeError),
        (0, {"rgb": IMAGE}, StructureError),
        (slice(None), OBS, ShapeError),
        (slice(None), [OBS, {**OBS, "rgb": IMAGE / 255}], DTypeError),
    ],
)
def test_a_refused_assignment_changes_nothing(key, value, kind):
    block = numbered(2)
    with pytest.raises(kind):
        block[key] = value
    assert_same(block, numbered(2))


def test_a_value_may_share_memory_with_its_target():
    block = ArrayDict.zeros({"a": Field("40", "int32"), "b": Field("40", "int32")}, 3)
    a, b = np.arange(240).reshape(2, 3, 40)
    block[:] = {"a": a, "b": b}
    block[:] = {"a": block["b"][::-1], "b": block["a"]}
    block[1:] = block[:-1]
    assert block["a"].tolist() == b[[2, 2, 1]].tolist()
    assert block["b"].tolist() == a[[0, 0, 1]].tolist()


def test_a_cube_copied_between_blocks_is_not_transposed_again():
    block = ArrayDict.zeros({"x": Field("C=3 H=3 W=3", "uint8", source="H W C")}, 2)
    block[0] = {"x": IMAGE[:3, :3]}
    block[1] = block[0]
    assert_same(block["x"][1], IMAGE[:3, :3].transpose(2, 0, 1))
    assert_same(block.schema.conform([block[0]], batch=1)["x"][0], block["x"][0])
    assert_same(block.schema.conform(block[0].to("cpu"))["x"], block["x"][0])


def test_a_block_in_the_source_layout_is_transposed():
    cube = IMAGE[:3, :3]
    block = ArrayDict.zeros({"x": Field("H=3 W=3 C=3", "uint8", source="H W C")})
    block["x"] = cube
    schema = Schema({"x": Field("C=3 H=3 W=3", "uint8", source="H W C")})
    assert_same(schema.conform(block)["x"], cube.transpose(2, 0, 1))


def test_a_field_changed_in_place_is_not_transposed_again():
    block = ArrayDict.zeros({"x": Field("H=2 W=2", "uint8", source="W H")})
    block["x"] = [[0, 1], [2, 3]]
    block["x"] += 1
    assert block["x"].tolist() == [[1, 3], [2, 4]]


def test_a_lone_fields_values_are_bare_arrays():
    block = ArrayDict.zeros(Field("2", "int16"), 3)
    block[1] = [4, 5]
    assert block[1].tolist() == [4, 5]
    assert block.to("cpu").tolist() == block[:].tolist() == [[0, 0], [4, 5], [0, 0]]


def test_cpu_tensors_share_the_memory():
    block = numbered(2)
    tensors = block.to("cpu")
    tensors[1] = OBS
    assert tensors["agent"]["qpos"].dtype == torch.int16
    assert block["agent/qpos"][1].tolist() == [1, 2]
    assert block[::-1].to("cpu")["agent/qpos"].tolist() == [[1, 2], [0, 1]]


def test_it_is_a_torch_pytree():
    block = numbered(4)
    assert [leaf.shape for leaf in pytree.tree_leaves(block)] == [(4, 2), (4, 3, 4, 5)]
    half = pytree.tree_map(lambda leaf: torch.from_numpy(leaf[:2]), block)
    assert (type(half), half.batch_shape) == (ArrayDict, (2,))
    assert pytree.tree_map(np.ndim, block) == {"rgb": 4, "agent": {"qpos": 2}}


def test_tree_map_pairs_fields_by_key():
    x, y = Field((), "int8"), Field((), "int8")
    first, second = ArrayDict.zeros({"x": x, "y": y}), ArrayDict.zeros({"y": y, "x": x})
    second[...] = {"x": 1, "y": 100}
    assert dict(pytree.tree_map(np.add, first, second)) == {"x": 1, "y": 100}


def test_torch_is_imported_late_and_still_learns_the_pytree(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import sys, gymnasium, obsbuf
        block = obsbuf.ArrayDict.zeros({"a": obsbuf.Field("2", "int8")}, 3)
        with obsbuf.VectorEnv([lambda: gymnasium.make("CartPole-v1")], context="fork") as envs:
            obs, _ = envs.reset()
        obsbuf.ReplayBuffer(9, obs=envs.schema, action=envs.single_action_space)
        print("torch" in sys.modules)
        import torch
        print(torch.utils._pytree.tree_leaves(block)[0].shape, torch.cuda.is_initialized())
        """,
    )
    assert out.split("\n")[:2] == ["False", "(3, 2) False"]


def test_every_dtype_is_aligned_and_crosses_bit_for_bit(backend):
    fields = {"odd": Field("3", "uint8")} | {dtype: Field("5", dtype) for dtype in DTYPES}
    rng = np.random.default_rng(0)
    values = {key: random_values(rng, (3, *f.shape), f.dtype.name) for key, f in fields.items()}
    block = ArrayDict.zeros(fields, 3, shared=True)
    block[:] = values
    for key, leaf in pickle.loads(pickle.dumps(block)).items():
        assert leaf.flags.aligned
        assert leaf.tobytes() == values[key].tobytes()


def fill(first, second, queue):
    first[0] = second[0] = queue.get(timeout=60)[0] = OBS


@pytest.mark.parametrize("method", START_METHODS)
def test_views_travel_as_handles(method, backend):
    context = multiprocessing.get_context(method)
    block, later = (ArrayDict.zeros(SCHEMA, 10_000, shared=True) for _ in range(2))
    assert len(pickle.dumps(block)) < 2000
    queue = context.Queue()
    process = context.Process(target=fill, args=(block[3:], block[::-1], queue))
    process.start()
    queue.put(later[7:])
    process.join(60)
    assert process.exitcode == 0
    assert np.flatnonzero(block["agent/qpos"][:, 0]).tolist() == [3, 9999]
    assert np.flatnonzero(later["agent/qpos"][:, 0]).tolist() == [7]


def test_an_unrelated_process_opens_a_handle_and_leaves_the_block_alone(tmp_path, backend):
    block = ArrayDict.zeros(SCHEMA, 2, shared=True)
    for row in range(2):
        source = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))['rgb'][...] = 9"
        assert run_script(tmp_path, source, pickle.dumps(block[row]).hex()) == ("", "")
    assert (block["rgb"] == 9).all()


def test_a_stale_handle_says_so_and_never_opens_another_block(backend):
    handle = pickle.dumps(numbered(2, shared=True))
    successor = numbered(2, shared=True)  # takes over its descriptor
    with pytest.raises(RuntimeError, match="must still be running and hold it"):
        pickle.loads(handle)
    assert_same(successor, numbered(2))


def test_copies_and_private_blocks_carry_their_data(backend):
    block = numbered(3, shared=True)
    copies = [copy.deepcopy(block), block[[0, 1, 2]], numbered(3)]
    saved = pickle.dumps(copies)
    view = block["rgb"]
    view[:] = 7
    del block
    assert (view == 7).all()  # a view outlives its block
    for each in (*copies, *pickle.loads(saved)):
        assert_same(each, numbered(3))


@linux_only
def test_it_works_where_dev_shm_is_small(tmp_path):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    small_shm = ("unshare", "-rm", "sh", "-c", mount, "sh")
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        import os, obsbuf
        def fill():
            block = obsbuf.ArrayDict.zeros(obsbuf.Field("1000000", "uint8"), 200, shared=True)
            block[:].fill(1)
            print(block[:].sum())
        vars(os).pop("memfd_create", None)  # as in conda
        fill()
        obsbuf._memory.blocks._HAS_MEMORY_FILES = False
        try:
            fill()
        except OSError as error:
            print(error.strerror, end=" ")
        print(os.listdir("/dev/shm"))
    """
    out, _ = run_script(tmp_path, source, prefix=small_shm)
    assert out.splitlines() == ["200000000", "No space left on device []"]
