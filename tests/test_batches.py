"""`Batch` and `RolloutBatch` as values. tests/gpu/test_batches.py moves them to a device."""

import dataclasses
import importlib.util
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from obsbuf import Batch, DeviceError, RolloutBatch
from obsbuf._contract.nests import leaves_of, map_leaves
from tests.support import assert_same, run_script

TASKS = ["lift", None, "push", "lift"]
both_classes = pytest.mark.parametrize("cls", [Batch, RolloutBatch])
# JAX runs in other processes, as its threads would make later tests unsafe to fork.
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
wrappers = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])


def example(cls, wrap=np.asarray):
    """Four rows in five leaves, with None as a part and inside a tuple."""
    rows = np.arange(4)
    obs = {"rgb": rows.repeat(2).reshape(4, 2).astype("uint16"), "arm": (None, rows.astype("int8"))}
    parts = {"obs": obs, "action": (rows.astype("float32"),), "first": rows == 1}
    parts["mask"] = {"obs/rgb": rows > 0} if cls is Batch else rows > 0
    parts = map_leaves(lambda _, leaf: wrap(leaf), parts)
    absent = dict.fromkeys(field.name for field in dataclasses.fields(cls))
    return cls(**absent | parts | ({"task": list(TASKS)} if cls is Batch else {}))


def parts_of(batch):
    names = [field.name for field in dataclasses.fields(batch) if field.name != "task"]
    return {name: getattr(batch, name) for name in names}


def assert_holds(batch, original, rows=slice(None)):
    """The batch has these rows of an `example` of NumPy arrays, nested alike."""
    assert type(batch) is type(original)
    found = map_leaves(
        lambda _, x: np.asarray(x.cpu() if torch.is_tensor(x) else x), parts_of(batch)
    )
    assert_same(found, map_leaves(lambda _, leaf: leaf[rows], parts_of(original)))
    if type(batch) is Batch:
        assert batch.task == np.array(TASKS)[rows].tolist()


@both_classes
def test_torch_sees_the_arrays_and_nothing_else(cls):
    batch = example(cls, torch.from_numpy)
    leaves, spec = pytree.tree_flatten(batch)
    assert [type(leaf) for leaf in leaves] == [torch.Tensor] * 5
    assert_holds(pytree.tree_unflatten(leaves, spec), example(cls))
    assert_holds(pytree.tree_map(lambda a, b: b.clone(), batch, batch), example(cls))
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec


@both_classes
def test_a_torch_key_path_leads_to_its_leaf(cls):
    batch = example(cls, torch.from_numpy)
    for path, leaf in pytree.tree_leaves_with_path(batch):
        assert pytree.key_get(batch, path) is leaf


def check_key_order(cls, tree_map):
    batch = example(cls)
    other = dataclasses.replace(batch, obs=dict(reversed(batch.obs.items())))
    assert_holds(mapped := tree_map(lambda a, b: b, batch, other), batch)
    assert list(mapped.obs) == list(batch.obs)


@both_classes
def test_batches_whose_keys_differ_only_in_order_map_together(cls):
    check_key_order(cls, pytree.tree_map)


def check_with_jax(cls):
    import jax

    batch, traces = example(cls), []
    assert [type(leaf) for leaf in jax.tree.leaves(batch)] == [np.ndarray] * 5
    assert_holds(jax.tree.map(np.copy, batch), batch)
    check_key_order(cls, jax.tree.map)

    @jax.jit
    def same(batch):
        traces.append(batch)
        return batch

    for _ in range(2):
        assert_holds(same(example(cls)), batch)
    assert len(traces) == 1
    assert jax.vmap(lambda row: row.obs["rgb"].sum())(batch).tolist() == [0, 2, 4, 6]


@needs_jax
def test_jax_sees_the_arrays_and_traces_once(tmp_path):
    source = """
        from tests.test_batches import Batch, RolloutBatch, check_with_jax

        check_with_jax(Batch)
        check_with_jax(RolloutBatch)
    """
    run_script(tmp_path, source, env={"JAX_PLATFORMS": "cpu"})


@pytest.mark.parametrize(
    "library", ["torch.utils._pytree", pytest.param("jax.tree_util", marks=needs_jax)]
)
@pytest.mark.parametrize("comes_first", [False, True])
def test_either_import_order_registers_them_and_obsbuf_imports_neither(
    library, comes_first, tmp_path
):
    source = f"""
        import sys

        if {comes_first}:
            import {library}
        from obsbuf import Batch, RolloutBatch

        print(len({{"torch", "jax"}} & set(sys.modules)))
        import {library} as trees

        print(trees.tree_leaves(Batch((None, 1), 2, *[None] * 7, task=["lift"])))
        print(trees.tree_leaves(RolloutBatch(3, *[None] * 5)))
    """
    assert run_script(tmp_path, source)[0] == f"{comes_first:d}\n[1, 2]\n[3]\n"


ROWS = [
    *(slice(1, 3), slice(None, None, -1), slice(3, 0, -2), slice(0), slice(2, 99)),
    *([3, 0, 0, -1], [True, False, False, True], np.array([2], "uint8"), np.array([], int)),
]


@both_classes
@wrappers
@pytest.mark.parametrize("rows", ROWS, ids=str)
def test_rows_are_picked_as_in_numpy(cls, wrap, rows):
    batch = example(cls, wrap)
    assert_holds(picked := batch[rows], example(cls), rows)
    assert type(picked.first) is type(batch.first)
    if not isinstance(rows, slice):
        assert_holds(batch[torch.as_tensor(rows)], example(cls), rows)


@wrappers
@pytest.mark.parametrize(
    "rows", [0, np.int64(0), "obs", None, (0, 1), [[0]], [0.0], [[0], []], ...]
)
def test_anything_but_rows_is_refused(wrap, rows):
    with pytest.raises(TypeError, match="rows: expected a slice, or a 1-D array"):
        example(Batch, wrap)[rows]


@wrappers
@pytest.mark.parametrize("rows", [[4], [-5], [True, False], np.array([2**64 - 1], "uint64")])
def test_rows_outside_the_batch_are_an_index_error(wrap, rows):
    with pytest.raises(IndexError):
        example(RolloutBatch, wrap)[rows]


@both_classes
def test_a_batch_has_no_len_and_is_not_iterable(cls):
    for call in (len, iter, list, lambda batch: 0 in batch):
        with pytest.raises(TypeError):
            call(example(cls))
    assert example(cls)


@both_classes
@wrappers
def test_to_gives_tensors_and_copies_none_that_is_there(cls, wrap):
    batch = example(cls, wrap)
    moved = batch.to(torch.device("cpu"))
    assert_holds(moved, example(cls))
    assert all(map(torch.is_tensor, leaves_of(parts_of(moved)).values()))
    assert moved.to("cpu").first is moved.first
    assert_holds(batch[::-1].to("cpu"), example(cls), slice(None, None, -1))
    with pytest.raises(DeviceError, match="cuda:999"):
        batch.to("cuda:999")


@both_classes
def test_a_batch_pickles(cls):
    assert_holds(pickle.loads(pickle.dumps(example(cls))), example(cls))
