"""What the release at commit cc6e68b drew under a seed, and what it pickled, both still hold.

The files in tests/data/released were written by that release: in an environment with Python 3.11
that has it installed, run `python -m tests.released` from this checkout. Never write them with
later code.
"""

import json

import numpy as np
import pytest

from tests.released import FOLDER, draws

DRAWS = json.loads((FOLDER / "draws.json").read_bytes())


@pytest.mark.parametrize("name", DRAWS)
def test_seeded_batches_are_those_of_the_release(name, tmp_path):
    for found, expected in zip(draws.summaries(name, tmp_path), DRAWS[name], strict=True):
        assert found.get("index") == expected.get("index")
        assert found.keys() == expected.keys()
        for part in expected.keys() - {"index", "digest"}:
            np.testing.assert_allclose(found[part], expected[part], 1e-6, 1e-6, err_msg=part)
        assert found["digest"] == expected["digest"]
