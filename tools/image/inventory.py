"""Writes an image's bill of materials (SPDX 2.3), and collects the licences of what it holds."""

import argparse
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# Headers and static libraries, which leave no file of their own.
COMPILED_IN = {"cli11", "nlohmann_json", "cuda-cudart-static_linux-64"}


def installed(prefix: Path) -> list[Record]:
    records = sorted(prefix.glob("conda-meta/*.json"))
    return [json.loads(path.read_text()) | {"prefix": prefix.resolve()} for path in records]


def owner(library: str, folder: str, packages: list[Record]) -> Record:
    """The package with the file itself: another may own the link that gives it this name."""
    for package in packages:
        file = (package["prefix"] / folder / library).resolve()
        if str(file.relative_to(package["prefix"])) in package["files"]:
            return package
    sys.exit(f"no package provides {library}")


def copy_licences(package: Record, others: list[Record], folder: Path) -> None:
    files = Path(package["extracted_package_dir"])
    if "GCC-exception" not in package["license"]:
        shutil.copytree(files / "info/licenses", folder)
        return
    # GCC's libraries come with the exception alone. The linker has the GPL that it amends.
    shutil.copytree(files / "share/licenses", folder)
    (linker,) = (other for other in others if other["name"] == "ld_impl_linux-64")
    shutil.copy(Path(linker["extracted_package_dir"]) / "info/licenses/COPYING3", folder)


def identifier(name: str) -> str:
    return "SPDXRef-" + re.sub(r"[^A-Za-z0-9.]", "-", name)


def describe(package: Record, libraries: list[str]) -> Record:
    name, version = package["name"], package["version"]
    # Only what conda did not install comes with one.
    purl = package.get("purl") or (
        f"pkg:conda/{name}@{version}?build={package['build']}&channel=conda-forge"
    )
    return {
        "SPDXID": identifier(name),
        "name": name,
        "versionInfo": version,
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": False,
        "checksums": [{"algorithm": "SHA256", "checksumValue": package["sha256"]}],
        # Not all of conda-forge's licence fields are valid SPDX expressions.
        "licenseComments": package["license"],
        "comment": " ".join(libraries) or "compiled in",
        "externalRefs": [
            {
                "referenceCategory": "PACKAGE-MANAGER",
                "referenceType": "purl",
                "referenceLocator": purl,
            }
        ],
    }


def document(image: str, created: str, contents: list[Record]) -> Record:
    name, tag = image.split(":")
    own = {
        "SPDXID": identifier(name),
        "name": name,
        "versionInfo": tag,
        "licenseDeclared": "Apache-2.0",
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": False,
    }
    relations = [("SPDXRef-DOCUMENT", "DESCRIBES", identifier(name))]
    relations += [(identifier(name), "CONTAINS", package["SPDXID"]) for package in contents]
    digest = hashlib.sha256(json.dumps([created, contents]).encode()).hexdigest()
    keys = ("spdxElementId", "relationshipType", "relatedSpdxElement")
    return {
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": image,
        "documentNamespace": f"https://spdx.org/spdxdocs/{name}-{tag}-{digest}",
        "creationInfo": {"created": created, "creators": ["Tool: rondo-inventory"]},
        "packages": [own, *contents],
        "relationships": [dict(zip(keys, relation, strict=True)) for relation in relations],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="NAME:TAG")
    parser.add_argument("--created", required=True, help="as in 2030-01-31T12:00:00Z")
    parser.add_argument("--context", required=True, type=Path, help="the image's layers")
    parser.add_argument("--system", required=True, type=Path, help="the environment with glibc")
    parser.add_argument("--triplet", required=True, help="as in x86_64-conda-linux-gnu")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("prefixes", nargs="+", type=Path, help="the build's environments")
    options = parser.parse_args()

    built_with = [package for prefix in options.prefixes for package in installed(prefix)]
    used = {p["name"]: (p, list[str]()) for p in built_with[::-1] if p["name"] in COMPILED_IN}
    for pattern, origin, packages in (
        ("*/opt/rondo/lib/*", "lib", built_with),
        ("system/usr/lib64/*", f"{options.triplet}/sysroot/lib64", installed(options.system)),
    ):
        for library in sorted(options.context.glob(pattern)):
            package = owner(library.name, origin, packages)
            used.setdefault(package["name"], (package, []))[1].append(library.name)

    for name, (package, _) in used.items():
        copy_licences(package, built_with, options.output / "licenses" / name)
    bill = document(options.image, options.created, [describe(*used[n]) for n in sorted(used)])
    (options.output / "sbom.spdx.json").write_text(json.dumps(bill, indent=1) + "\n")


if __name__ == "__main__":
    main()
