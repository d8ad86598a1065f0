"""The parts of `ShardedReplayBuffer`."""
