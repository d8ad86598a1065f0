"""What tests/test_released.py compares with, and the program that wrote it. Public names only."""

from tests.support import ROOT

FOLDER = ROOT / "tests/data/released"
