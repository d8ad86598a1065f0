"""The rollout buffer, on the host or on a device."""
