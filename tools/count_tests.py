"""Prints "N passed, N failed" for the reports that `./dev test` leaves in a folder.

The second argument is the tests' exit status. A sanitizer or a compiler fails with no failing case.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def junit_files(reports: Path) -> Iterator[Path]:
    yield from reports.glob("*.xml")
    for line in (reports / "bazel.json").read_text().splitlines():
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                yield Path(unquote(urlparse(output["uri"]).path))


def verdict(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def main() -> None:
    counts = Counter(
        verdict(case)
        for report in junit_files(Path(sys.argv[1]))
        for case in ElementTree.parse(report).iter("testcase")
    )
    print(f"{counts['skipped']} skipped")
    print(f"{counts['passed']} passed, {max(counts['failed'], int(sys.argv[2]))} failed")


if __name__ == "__main__":
    main()
