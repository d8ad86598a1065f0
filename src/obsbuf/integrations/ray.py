"""A replay buffer whose steps are spread over the nodes of a Ray cluster."""

try:
    from obsbuf._distributed.buffer import ShardedReplayBuffer
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ImportError('ShardedReplayBuffer needs Ray: pip install "obsbuf[ray]"') from None

__all__ = ["ShardedReplayBuffer"]

ShardedReplayBuffer.__module__ = __name__
