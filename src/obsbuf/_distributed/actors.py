"""Places the actors of a buffer on the cluster, starts them and ends them."""

import math
from collections.abc import Mapping
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obsbuf._distributed.connection import Connection
from obsbuf._distributed.coordinator import Coordinator, Limit, Saved
from obsbuf._distributed.shard import Shard
from obsbuf._memory.blocks import new_name

_LEAST_START = 120.0  # seconds that the actors get to start, however short `timeout` is
# Ray sends a result above 100 kB through its object store. Up to 1 MB, the reply itself is faster.
_INLINE_REPLIES = {"RAY_max_direct_call_object_size": str(1 << 20)}


def start(
    buffers: list[dict[str, Any]],
    placing: dict[str, Any],
    state: dict[str, Any],
    saves: list[Saved] | None,
    timeout: float,
) -> Connection:
    """`buffers` has the options of each shard's `ReplayBuffer`, and `state` is as in a manifest."""
    generations, limit = state["lives"], state["limit"] and Limit(*state["limit"])
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    name = new_name()  # Ray warns of a handle among the arguments of an actor that restarts
    fixed = {"name": name, "num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 10**6}
    coordinator = _actor(Coordinator, **fixed)(generations, saves, limit, state["lead"])
    connection = Connection(coordinator, [], list(generations), limit, timeout)
    try:
        for number, options in enumerate(buffers):
            connection.shards.append(_actor(Shard, **placing)(name, number, options))
        calls = [connection.send(shard, "measure", 0.0) for shard in range(len(buffers))]
        seconds = None if timeout == math.inf else max(timeout, _LEAST_START)
        if late := ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]:
            raise TimeoutError(f"No node has room for {len(late)} shards with {placing}.")
        for shard, call in enumerate(calls):
            if (reply := connection.receive(shard, call)) is None:
                raise RuntimeError(f"Shard {shard} died as it started: see Ray's logs.")
            if reply.trouble:
                raise reply.trouble
    except BaseException:
        stop(connection)
        raise
    return connection


def stop(connection: Connection) -> None:
    if ray.is_initialized():
        for actor in (connection.coordinator, *connection.shards):
            ray.kill(actor)


def placement(size: int, shards: int, given: Mapping[str, Any], advice: str = "") -> dict[str, Any]:
    """A shard asks for its memory and no CPU, so that it never keeps a collector from starting."""
    if kept := sorted({"max_concurrency", "max_task_retries", "lifetime", "name"} & set(given)):
        raise ValueError(f"actor_options: obsbuf sets {kept} itself. Leave them out.")
    size = max(size, 1 << 20)
    nodes = cast(Any, ray).nodes()
    free = [node["Resources"].get("memory", 0) for node in nodes if node["Alive"]]
    if "memory" not in given and (fit := int(sum(each // size for each in free))) < shards:
        raise MemoryError(
            f"The cluster has room for {fit} of {shards} shards of {size / 1e9:,.2f} GB. Lower the "
            f'capacity or add nodes.{advice} To wait for an autoscaler, set "memory" in '
            "actor_options."
        )
    usual = {"num_cpus": 0, "memory": size, "scheduling_strategy": "SPREAD", "max_restarts": -1}
    runtime = dict(given.get("runtime_env") or {})
    runtime["env_vars"] = _INLINE_REPLIES | (runtime.get("env_vars") or {})
    return usual | dict(given) | {"runtime_env": runtime}


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(**options)(kind).remote
