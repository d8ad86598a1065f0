"""Builds the manual, and checks the site. It imports neither obsbuf nor torch."""

import ast
import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mkdocs", reason="needs the docs group: run `nox -s docs`")

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/obsbuf"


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


def test_the_reference_has_every_public_name_and_no_other(site):
    page = (site / "api.html").read_text("utf-8")
    shown = re.findall(r'doc-(?:class|function)">\s*<h3 id="([\w.]+)"', page)
    assert sorted(shown) == sorted(public_names())


def test_the_reference_has_every_pinned_method(site):
    shown = set(re.findall(r'<h4 id="([\w.]+)"', (site / "api.html").read_text("utf-8")))
    pin = (ROOT / "tests/data/public-api.txt").read_text("utf-8")
    methods = {
        f"{module}.{method}"
        for module, lines in re.findall(r"^\[(obsbuf.*)\]\n((?:.+\n)+)", pin, re.M)
        for method in re.findall(r"^(\w+\.[a-z]\w*)\(", lines, re.M)
        if not method.startswith("Dict")  # SB3's, which are shown as the same as their bases
    }
    assert methods
    classes = set(public_names())
    assert {name for name in methods - shown if name.rpartition(".")[0] in classes} == set()


def test_the_reference_shows_no_private_name(site):
    page = (site / "api.html").read_text("utf-8").partition("<article")[2].partition("</article")[0]
    assert "ReplayBuffer" in page
    assert re.findall(r"obsbuf[\w.]*\._[\w.]+", page) == []  # in anchors and tooltips too
    words = re.findall(r"\w+", html.unescape(re.sub("<[^>]+>", " ", page)))
    assert {word for word in words if word[0] == "_"} <= {"_final_obs"}  # a key of Gymnasium's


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
    config = f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\nplugins: []\n"
    (tmp_path / "mkdocs.yml").write_text(config)
    result = build(tmp_path / "mkdocs.yml", tmp_path / "site")
    assert result.returncode != 0
    assert complaint in result.stderr
