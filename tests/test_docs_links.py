"""Every link among the Markdown pages leads somewhere. Links to other sites are not followed."""

import os
import re
import sys
from pathlib import Path

from harness import ROOT, run
from markdown_pages import anchors, in_the_source_tree, links

pytestmark = in_the_source_tree

BUILT = re.compile(r"\..*|bazel-.*|build|dist|out|models|shared|.*\.egg-info")


def pages():
    for folder, children, files in os.walk(ROOT):
        children[:] = [child for child in children if not BUILT.fullmatch(child)]
        yield from (Path(folder, name) for name in files if name.endswith(".md"))


def dead_links(page):
    for link in links(page.read_text()):
        if link.startswith(("https://", "http://")):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


def test_every_link_and_anchor_leads_somewhere():
    found = {str(page.relative_to(ROOT)): list(dead_links(page)) for page in pages()}
    assert {"README.md", "docs/glossary.md", "kernels/cuda/README.md"} <= found.keys()
    assert {page: dead for page, dead in found.items() if dead} == {}


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# C++\n## `x`'s [size](a.md)\n## C\n```sh\n# hidden\n```\n")
    good = ["other.md", "other.md#c", "other.md#c-1", "other.md#xs-size", "#top"]
    dead = ["gone.md", "other.md#hidden", "other.md#c-2", "#bottom"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n`f[0](x)`\n" + "\n".join(f"[`a` b]({to})" for to in good + dead))
    assert list(dead_links(page)) == dead


def test_the_readmes_index_has_every_page():
    index = (ROOT / "README.md").read_text().partition("\n## Documentation\n")[2]
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - set(links(index)) == set()


def test_the_charts_show_the_figures_of_their_tables(tmp_path):
    done = run(sys.executable, ROOT / "bench/table_charts.py", tmp_path)
    assert done.returncode == 0, done.stderr
    drawn = {chart.name: chart.read_text() for chart in tmp_path.iterdir()}
    assert drawn
    kept = {name: (ROOT / "docs" / name).read_text() for name in drawn}
    assert kept == drawn, "run `python bench/table_charts.py`"
