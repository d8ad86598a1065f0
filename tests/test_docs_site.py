"""Builds the manual, and checks the site. It imports neither obsbuf nor torch."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mkdocs", reason="needs the docs group: run `nox -s docs`")

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/obsbuf"
API = (ROOT / "docs/api.md").read_text("utf-8")


def build(config, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", config, "-d", site]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    result = build("mkdocs.yml", folder := tmp_path_factory.mktemp("site"))
    assert result.returncode == 0, result.stderr
    return folder


def public_names():
    adapters = [path for path in (PACKAGE / "integrations").iterdir() if path.name[0] != "_"]
    for path in [PACKAGE, *adapters]:
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        source = (path / "__init__.py" if path.is_dir() else path).read_text("utf-8")
        names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1])
        yield from (f"{module}.{name}" for name in names)


def test_the_reference_is_that_of_the_source():
    """`python docs/write_api.py` writes it again."""
    assert runpy.run_path(ROOT / "docs/write_api.py")["page"]() == API


def test_the_reference_has_every_public_name_and_no_other():
    assert sorted(re.findall("^### `(.+)`", API, re.M)) == sorted(public_names())


def test_the_reference_has_every_pinned_method():
    shown = {
        f"{path.rpartition('.')[0]}.{method}"
        for path, text in re.findall(r"^### `(.+?)`(.*?)(?=^### |\Z)", API, re.M | re.S)
        for method in re.findall("^#### `(.+)`", text, re.M)
    }
    pin = (ROOT / "tests/data/public-api.txt").read_text("utf-8")
    methods = {
        f"{module}.{method}"
        for module, lines in re.findall(r"^\[(obsbuf.*)\]\n((?:.+\n)+)", pin, re.M)
        for method in re.findall(r"^(\w+\.[a-z]\w*)\(", lines, re.M)
        if not method.startswith(("Dict", "Padded"))  # whose methods stand under their bases
    }
    assert methods
    classes = set(public_names())
    assert {name for name in methods - shown if name.rpartition(".")[0] in classes} == set()


def test_the_reference_shows_no_private_name():
    assert set(re.findall(r"\b_\w+", API)) <= {"_final_obs"}  # a key of Gymnasium's


def test_no_page_loads_anything_from_the_network(site):
    remote = re.compile(r"""(?:src=|<link [^>]*href=|url\(|@import )["']?(?:https?:)?//[^>)]*""")
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert files
    assert [found for path in files for found in remote.findall(path.read_text("utf-8"))] == []


def test_no_table_or_list_is_left_as_plain_text(site):
    for path in site.glob("*.html"):
        for paragraph in re.findall("<p>(.*?)</p>", path.read_text("utf-8"), re.S):
            assert not re.search(r"^(\||- |\d\. |```)", paragraph, re.M), path.name


@pytest.mark.parametrize(
    ("text", "stray", "complaint"),
    [
        ("[a](nowhere.md)", False, "target is not found"),
        ("[a](#nowhere)", False, "no such anchor"),
        ("", True, 'not included in the "nav"'),
    ],
)
def test_a_broken_link_or_a_stray_page_fails_the_build(text, stray, complaint, tmp_path):
    (pages := tmp_path / "docs").mkdir()
    (pages / "index.md").write_text(f"# Home\n\n{text}\n")
    if stray:
        (pages / "stray.md").write_text("# Stray\n")
    config = f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\n"
    (tmp_path / "mkdocs.yml").write_text(config)
    result = build(tmp_path / "mkdocs.yml", tmp_path / "site")
    assert result.returncode != 0
    assert complaint in result.stderr
