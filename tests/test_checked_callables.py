"""Every kind of callable, with annotations that are text."""
# ruff: noqa: F821

from __future__ import annotations

import asyncio
import functools
import inspect
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NotRequired, Required, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Float32

import obsbuf
from obsbuf import ContractError, On, ShapeError, shape_checked
from tests.support import run_script
from tests.test_checked import Row, f32, refusal


@shape_checked
def same_size(x: Row, size: int) -> Later:
    return {"row": f32(size)}


class Later(TypedDict):
    row: Row
    extra: NotRequired[Row]


class Loose(TypedDict, total=False):
    row: Required[Row]
    extra: Row


def test_names_may_be_defined_after_the_function_and_it_pickles_by_name():
    assert same_size(f32(2), 2)["row"].shape == (2,)
    assert refusal(same_size, f32(2), 3).path == "result/row"
    assert pickle.loads(pickle.dumps(same_size)) is same_size


def test_methods_of_every_kind_see_the_names_around_them():
    Pair = Float32[np.ndarray, "2"]

    @dataclass
    class State:
        pair: Pair

    class Arm:
        Own = Float32[np.ndarray, "2"]

        @shape_checked
        def method(self, x: Own, loose: Loose | None = None) -> State:
            return State(x)

        @shape_checked
        @classmethod
        def outer_class(cls, x: Pair) -> Arm:
            return cls()

        @classmethod
        @shape_checked
        def inner_class(cls, x: Pair) -> Arm:
            return cls()

        @shape_checked
        @staticmethod
        def static(x: Pair) -> None:
            pass

        @shape_checked
        @torch.no_grad()
        def decorated(self, x: Pair) -> bool:
            return True

        @shape_checked
        @property
        def wrong(self) -> Pair:
            return f32(3)

    arm = Arm()
    for method in (arm.method, Arm.outer_class, Arm.inner_class, arm.static, arm.decorated):
        method(f32(2))
        assert refusal(method, x=f32(3)).path == "x"
    arm.method(f32(2), {"row": f32(1)})
    assert refusal(arm.method, f32(2), {}).path == "loose/row"
    assert refusal(getattr, arm, "wrong").path == "result"
    partial = shape_checked(functools.partial(same_size.__wrapped__, size=2))
    assert refusal(partial, f32(3)).path == "result/row"


def test_interleaved_coroutines_keep_their_own_sizes():
    @shape_checked
    async def function(x: Row, size) -> Row:
        await asyncio.sleep(0)
        return f32(size)

    async def main():
        calls = [function(f32(n), size) for n, size in [(1, 1), (2, 2), (1, 2), (3, 3)]]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert inspect.iscoroutinefunction(function)
    assert list(map(type, asyncio.run(main()))) == [np.ndarray, np.ndarray, ShapeError, np.ndarray]


@pytest.mark.core
def test_threads_and_recursion_keep_their_own_sizes():
    @shape_checked
    def function(x: Annotated[Row, On("D")], size, depth) -> Float32[np.ndarray, "N+{depth}"]:
        if depth:
            function(f32(len(x) + 1), len(x) + 1, depth - 1)
        return f32(size + depth)

    def work(seed):
        for given, size in np.random.default_rng(seed).integers(1, 4, (600, 2)):
            try:
                function(f32(given), size, 2)
            except ContractError:
                assert given != size
            else:
                assert given == size

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_torch_compile_has_no_graph_break_and_export_keeps_a_size_free():
    class Policy(torch.nn.Module):
        @shape_checked(finite=True)
        def forward(self, x: Float32[torch.Tensor, "N 3"]) -> Float32[torch.Tensor, "N"]:
            return x.sum(1)

    def make(number):
        source = f"def f(x: Float32[torch.Tensor, 'N 3'], k=1): return x + {number}"
        exec(source, globals(), names := {})
        return shape_checked(names["f"])

    x, policy = torch.ones(2, 3), Policy()
    for _ in range(2):  # before and after its first plain call
        assert torch.compile(policy, fullgraph=True, backend="eager")(x).tolist() == [3, 3]
        policy(x)
    for number in range(10):
        assert torch.compile(make(number), fullgraph=True, backend="eager")(x)[0, 0] == number + 1
    free = {"x": {0: torch.export.Dim("N")}}
    exported = torch.export.export(policy, (x,), dynamic_shapes=free, strict=False)
    assert exported.module()(torch.ones(5, 3)).shape == (5,)
    assert refusal(policy, torch.ones(2, 4)).path == "x"


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_fixes_no_size():
    @shape_checked(finite=True)
    def function(x: Float32[torch.Tensor, "N 3"]) -> Float32[torch.Tensor, "N"]:
        return x.sum(1)

    assert torch.jit.trace(function, torch.ones(2, 3))(torch.ones(5, 3)).shape == (5,)


def test_a_graph_break_inside_is_harmless_and_other_threads_check_meanwhile():
    @shape_checked
    def function(x: Float32[torch.Tensor, "N"]) -> Float32[torch.Tensor, "N"]:
        torch._dynamo.graph_break()
        return x + 1

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            paths.append(pool.submit(refusal, same_size, f32(2), 3).result().path)
        return graph

    paths = []
    assert torch.compile(function, backend=backend)(torch.ones(2)).tolist() == [2, 2]
    assert paths == ["result/row"]


def test_a_script_decorates_without_torch_and_pickles_by_value_to_a_bare_process(tmp_path):
    source = """
        from __future__ import annotations
        import subprocess, sys
        import obsbuf
        print([name for name in ("torch", "jaxtyping", "beartype") if name in sys.modules])
        from typing import TypedDict
        import cloudpickle, gymnasium, numpy as np
        from jaxtyping import Shaped, UInt8

        class Obs(TypedDict):
            rgb: Shaped[UInt8[np.ndarray, "3"], "N"]

        @obsbuf.shape_checked
        def look(x, depth=1) -> Obs:
            return look(x, 0) if depth else {"rgb": x}

        @obsbuf.shape_checked
        class Env(gymnasium.Env):
            action_space = observation_space = gymnasium.spaces.Discrete(2)
            def reset(self, *, seed: int | None = None, options=None):
                return seed, {}

        (env := Env()).reset(seed=0)
        child = '''if True:
            import pickle, sys, numpy as np
            look, env = pickle.load(sys.stdin.buffer)
            look(np.zeros((2, 3), "uint8")), env.reset(seed=1)
            for call in (lambda: look(np.zeros((2, 3))), lambda: env.reset(seed=2)):
                try: call()
                except ValueError as error: print(error.path)
            print("torch" in sys.modules)
        '''
        sys.stdout.flush()
        sent = cloudpickle.dumps((look, env))
        subprocess.run([sys.executable, "-c", child], input=sent, check=True)
        import torch
        print(torch.compile(look, fullgraph=True, backend="eager")(torch.ones(1), 0)["rgb"].item())
    """
    assert run_script(tmp_path, source)[0].split() == ["[]", "result/rgb", "obs", "False", "1.0"]


def test_mypy_sees_through_the_decorator(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "from obsbuf import shape_checked\n"
        "@shape_checked\n"
        "def plain(x: int, *, y: str = '') -> bytes: ...\n"
        "@shape_checked\n"
        "class Env:\n"
        "    @shape_checked(conform=True)\n"
        "    async def step(self, action: float) -> int: ...\n"
        "reveal_type(plain)\n"
        "reveal_type(Env().step)\n"
    )
    # Only the decorator's own file is followed: torch's stubs would take a minute.
    shutil.copytree(Path(obsbuf.__file__).parent, tmp_path / "obsbuf")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n"
        "[mypy-obsbuf,obsbuf._checked,obsbuf._checked.decorator]\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "use.py"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    shown = shown.replace("builtins.", "")
    assert "def (x: int, *, y: str =) -> bytes" in shown
    assert "def (action: float) -> typing.Coroutine[Any, Any, int]" in shown
