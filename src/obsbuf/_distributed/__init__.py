"""A replay buffer in shards on Ray. `obsbuf.integrations.ray` is its public face."""
