"""Runs every Python example in the docs. A `text` block right after one is what it must print."""

import contextlib
import importlib.util
import io
import re
import traceback

import pytest

from tests.support import ROOT, run_script

EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = {"jax", "rsl_rl", "stable_baselines3", "tensordict", "tianshou", "torchrl"}


def is_of_a_missing_framework(error):
    cause = error.__cause__ or error
    return isinstance(cause, ModuleNotFoundError) and cause.name in FRAMEWORKS


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "\nimport jax\n" in page.read_text("utf-8") and importlib.util.find_spec("jax"):
        # In another process, as JAX's threads would make later tests unsafe to fork.
        source = (
            f"from tests.test_docs import PAGES, run_page; run_page(PAGES[{PAGES.index(page)}])"
        )
        run_script(tmp_path, source, env={"JAX_PLATFORMS": "cpu"})
    else:
        run_page(page)


def run_page(page):
    names = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exec(code, names)
            except Exception as error:
                if isinstance(error, ImportError) and is_of_a_missing_framework(error):
                    pytest.skip(f"needs its framework: {error}")
                if type(error).__name__ not in shown:
                    raise
                print(*traceback.format_exception_only(error))
        assert output.getvalue().split() == shown.split(), output.getvalue()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
