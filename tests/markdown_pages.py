"""Reads the Markdown pages: their headings, links and blocks of code."""

import re
from collections import Counter
from dataclasses import dataclass

import pytest
from harness import ROOT

in_the_source_tree = pytest.mark.skipif(
    not (ROOT / "docs").is_dir(), reason="not in the source tree"
)

FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    section: str  # The heading above it.
    line: int


def prose(text):
    """With each block of code blanked, so that all else keeps its place."""
    return FENCED.sub(lambda found: re.sub(r".", " ", found[0]), text)


def anchors(text):
    """As GitHub makes them. A heading that is repeated gets a number."""
    seen, found = Counter(), set()
    for heading in HEADING.findall(prose(text)):
        words = re.sub(r"\]\(.*?\)", "", heading).lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def links(text):
    without_code = re.sub(r"`[^`]*`", "code", prose(text))
    return re.findall(r"\]\(([^)\s]*)", without_code)


def blocks(text):
    outside = prose(text)
    return [
        Block(
            language=found[2],
            code=re.sub(rf"(?m)^{found[1]}", "", found[3]),
            section=HEADING.findall(outside, 0, found.start())[-1],
            line=text.count("\n", 0, found.start(3)) + 1,
        )
        for found in FENCED.finditer(text)
    ]
