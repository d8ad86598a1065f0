"""`obsbuf collect`: the whole path, from envs in workers to batches on a device."""

import contextlib
import functools
import json
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from obsbuf._cli.env_ids import make_env
from obsbuf._cli.mistakes import reported
from obsbuf._core import native
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._errors import DTypeError, ShapeError, StructureError, printable
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._vector.env import VectorEnv
from obsbuf._vector.final_obs import with_final_obs

_BATCH_SIZE = 32
_STEPS_PER_BATCH = 32


def collect(
    env_id: Annotated[str, typer.Argument(help="A Gymnasium id, or module:id.", metavar="ENV_ID")],
    envs: Annotated[int, typer.Option(min=1, max=65536, help="Envs to run.")] = 8,
    steps: Annotated[int, typer.Option(min=1, help="Steps to store, over all envs.")] = 10_000,
    device: Annotated[str, typer.Option(help="Where batches arrive.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="Save the buffer in this new file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    compress: Annotated[bool, typer.Option("--compress", help="Compress the frames.")] = False,
) -> None:
    """Run envs with random actions, store every step, and sample batches as a learner would."""
    with reported(ImportError, ValueError):
        parse_device(device)
        _check_out(out)
        vector = VectorEnv([functools.partial(make_env, env_id)] * envs)
    with vector, reported(), _advice_for_this_command():
        device = resolve_device(device)
        declared: dict[str, Any] = {"obs": vector.schema, "action": vector.single_action_space}
        buffer = ReplayBuffer(steps, **declared, num_envs=envs, device=device, compress=compress)
        seconds, batches = _fill(buffer, vector)
    if out is not None:
        with reported(OSError):
            buffer.save(out)

    results = {
        "env": env_id,
        "envs": envs,
        "schema": json.loads(vector.schema.to_json()),
        "steps": len(buffer),
        "steps_per_second": len(buffer) / seconds,
        "bytes_per_step": buffer.nbytes / len(buffer),
        "batches": batches,
        "device": device,
        "compress": compress,
        "kernel": native.KERNEL,
    }
    if as_json:
        print(json.dumps(results))
        return
    for path, field in vector.schema.fields.items():
        print(f"schema          {printable(path) + ': ' if path else ''}{field!r}")
    print(f"steps           {len(buffer):,} from {envs} envs")
    print(f"steps/s         {results['steps_per_second']:,.0f}")
    print(f"bytes per step  {results['bytes_per_step']:,.0f}")
    print(f"batches         {batches:,} of {_BATCH_SIZE}, on {device}")
    print(f"kernel          {native.KERNEL}")


@contextlib.contextmanager
def _advice_for_this_command() -> Iterator[None]:
    """The usual fixes name arguments of `Field` and `ReplayBuffer`, which its user cannot give."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* keeps shifting like a stack")
            yield
    except (ShapeError, DTypeError, StructureError) as error:
        for each in error.errors:
            each.fix = "Make the env and its spaces agree; `obsbuf check` lists where they do not."
        raise
    except MemoryError as error:
        facts = str(error).partition("Lower the capacity")[0]
        raise MemoryError(f"{facts}Lower --steps.") from None


def _check_out(out: Path | None) -> None:
    """Before the run, whose steps a later refusal would lose."""
    if out is not None and os.path.lexists(out):
        raise ValueError(f"--out: expected a new file, but {str(out)!r} exists. Name another.")
    if out is not None and not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(
            f"--out: expected a folder that can be written, found {str(out.parent)!r}."
        )


def _fill(buffer: ReplayBuffer, vector: VectorEnv) -> tuple[float, int]:
    """Step until the buffer is full. Returns the seconds taken and the batches drawn."""
    import torch  # noqa: F401  (now, so that the time of its import is not counted)

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    obs, _ = vector.reset()
    batches = 0
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("collecting", total=buffer.capacity)
        start = time.perf_counter()
        while (stored := len(buffer)) < buffer.capacity:
            actions = vector.action_space.sample()
            new_obs, reward, terminated, truncated, info = vector.step(actions)
            buffer.add(obs, actions, reward, with_final_obs(new_obs, info), terminated, truncated)
            obs = new_obs
            if stored >= batches * _STEPS_PER_BATCH:
                buffer.sample(_BATCH_SIZE)
                batches += 1
            progress.advance(task, vector.num_envs)
        return time.perf_counter() - start, batches
