"""Follows a page as its reader would, in a folder that stands for a checkout after `./dev build`.

It departs from the page only to keep to this machine. A server takes free ports, and GitHub's
files come from a folder. `./dev` and `pip` have tests of their own, so those are only checked.
"""

import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

from harness import PROGRAMS, ROOT, Server, reserve_address, run
from markdown_pages import blocks

GITHUB = "https://raw.githubusercontent.com"
DEFAULT_ADDRESS, USUAL_HTTP_ADDRESS = "127.0.0.1:50051", "127.0.0.1:8000"
STATED_SHAPE = re.compile(r"^( *(\w+) = .*)  # (\[[\d, ]+\])$", re.MULTILINE)


class Reader(ExitStack):
    """Its Python blocks share `variables`, and its last command's output is `printed`.

    Leaving its `with` block stops its server.
    """

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.mirror, self.variables, self.server = folder / "mirror", {}, None
        self.printed, self._monkeypatch = "", monkeypatch
        (folder / "dist").mkdir()
        (folder / "dist/bin").symlink_to(PROGRAMS.resolve())
        monkeypatch.chdir(folder)
        monkeypatch.setenv("RONDO_SERVER", reserve_address())  # Never the default port.
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    def follow(self, page, *sections):
        """Runs the blocks of those sections, or of all."""
        found = [
            block
            for block in blocks((ROOT / page).read_text())
            if block.language in ("sh", "python") and (not sections or block.section in sections)
        ]
        assert found
        assert {block.section for block in found} >= set(sections)
        for block in found:
            if block.language == "python":
                self._run_python(page, block)
            else:
                for line in re.sub(r"\\\n|\n +", " ", block.code).splitlines():
                    self.run_command(line)

    def _run_python(self, page, block):
        code = block.code.replace(DEFAULT_ADDRESS, os.environ["RONDO_SERVER"])
        code = STATED_SHAPE.sub(r"\1; assert list(\2.shape) == \3, \2.shape", code)
        # So that a traceback shows the page's own line.
        exec(compile("\n" * (block.line - 1) + code, ROOT / page, "exec"), self.variables)
        if client := self.variables.get("client"):
            self.callback(client.close)

    def run_command(self, line):
        match shlex.split(line, comments=True):
            case ["./dev", "serve", *flags]:
                self._serve(flags)
            case [program, *flags] if Path(program).name == "rondo-server":
                self._serve(flags)
            case ["./dev", *words]:
                assert f"\n  {' '.join(words)} " in run(ROOT / "dev", "help").stdout, line
            case ["pip", *words]:
                _check_package(words)
            case ["cd", folder]:
                self._monkeypatch.chdir(folder)
            case ["export", assignment]:
                name, _, value = assignment.partition("=")
                self._monkeypatch.setenv(name, _shell(f'printf %s "{value}"'))
            case _:
                assert "://" not in line.replace(GITHUB, ""), "tests download nothing"
                if USUAL_HTTP_ADDRESS in line:
                    line = line.replace(USUAL_HTTP_ADDRESS, self.server.http_address)
                self.printed = _shell(line.replace(GITHUB, self.mirror.as_uri()))

    def _serve(self, flags):
        assert self.server is None
        at = flags.index("--models")
        others = [
            re.sub(r"^[\d.]+:\d+$", "127.0.0.1:0", own) for own in flags[:at] + flags[at + 2 :]
        ]
        self.server = self.enter_context(Server(flags[at + 1], "--devices=cpu", *others))
        self._monkeypatch.setenv("RONDO_SERVER", self.server.address)


def _shell(line):
    done = run("bash", "-c", line)
    assert done.returncode == 0, f"{line}\n{done.stderr}"
    return done.stdout


def _check_package(words):
    """That the folder holds the package, with any extra that is named."""
    found = re.search(r"(?:\./|subdirectory=)([\w/]+)(?:\[(\w+)\])?", " ".join(words))
    project = (ROOT / found[1] / "pyproject.toml").read_text()
    assert 'name = "rondo"' in project
    assert not found[2] or f"{found[2]} = [" in project
