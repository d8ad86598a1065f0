"""Envs in worker processes, behind the interface of a Gymnasium vector env."""
