"""What tests/test_released.py compares with, and the program that wrote it. Public names only."""

from tests.support import ROOT

DATA = ROOT / "tests/data"
FOLDERS = ("released", "pickles-1")
ADAPTERS = ("maniskill-learn", "rsl-rl", "sb3-rollout", "tianshou", "torchrl")
