"""Places the actors of a buffer on the cluster, starts them and ends them."""

import math
from collections.abc import Mapping
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obsbuf._distributed.ledger import Ledger, Limit, Saved
from obsbuf._distributed.link import Link
from obsbuf._distributed.shard import Shard
from obsbuf._memory.blocks import new_name

_LEAST_START = 120.0  # seconds that the actors get to start, however short `timeout` is


def start(
    buffers: list[dict[str, Any]],
    placing: dict[str, Any],
    state: dict[str, Any],
    saves: list[Saved] | None,
    timeout: float,
) -> Link:
    """`buffers` has the options of each shard's `ReplayBuffer`, and `state` is as in a manifest."""
    lives, limit = state["lives"], state["limit"] and Limit(*state["limit"])
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    name = new_name()  # Ray warns of a handle among the arguments of an actor that restarts
    fixed = {"name": name, "num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 10**6}
    ledger = _actor(Ledger, **fixed)(lives, saves, limit, state["lead"])
    link = Link(ledger, [], list(lives), limit, timeout)
    try:
        for number, options in enumerate(buffers):
            link.shards.append(_actor(Shard, **placing)(name, number, options))
        calls = [link.send(shard, "measure", 0.0) for shard in range(len(buffers))]
        seconds = None if timeout == math.inf else max(timeout, _LEAST_START)
        if late := ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]:
            raise TimeoutError(f"No node has room for {len(late)} shards with {placing}.")
        for shard, call in enumerate(calls):
            if (reply := link.receive(shard, call)) is None:
                raise RuntimeError(f"Shard {shard} died as it started: see Ray's logs.")
            if reply.trouble:
                raise reply.trouble
    except BaseException:
        stop(link)
        raise
    return link


def stop(link: Link) -> None:
    if ray.is_initialized():
        for actor in (link.ledger, *link.shards):
            ray.kill(actor)


def placement(size: int, shards: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """A shard asks for its memory and no CPU, so that it never keeps a collector from starting."""
    if kept := sorted({"max_concurrency", "max_task_retries", "lifetime", "name"} & set(given)):
        raise ValueError(f"actor_options: obsbuf sets {kept} itself. Leave them out.")
    size = max(size, 1 << 20)
    nodes = cast(Any, ray).nodes()
    free = [node["Resources"].get("memory", 0) for node in nodes if node["Alive"]]
    if "memory" not in given and (fit := int(sum(each // size for each in free))) < shards:
        raise MemoryError(
            f"The cluster has room for {fit} of {shards} shards of {size / 1e9:,.2f} GB. Lower the "
            'capacity or add nodes. To wait for an autoscaler, set "memory" in actor_options.'
        )
    usual = {"num_cpus": 0, "memory": size, "scheduling_strategy": "SPREAD", "max_restarts": -1}
    return usual | dict(given)


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(**options)(kind).remote
