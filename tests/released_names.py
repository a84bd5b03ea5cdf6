"""Prints every name that a program may depend on, but for the messages, which buf guards."""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import torch
from deployment import CHART, read_yaml
from harness import PROGRAMS, Server, run, save_model

import rondo
import rondo.torch

COMMANDS = ("models", "reload", "forward", "backward", "stream", "explain", "bench", "doctor")


def flags():
    for command in (["rondo-server"], ["rondo"], *(["rondo", own] for own in COMMANDS)):
        text = run(PROGRAMS / command[0], *command[1:], "--help").stdout
        for line in re.findall(r"^ {1,12}-.*", text, re.MULTILINE):
            for flag in re.findall(r"--?[a-z][-a-z]*", re.match(r"( +-\S+)+", line)[0]):
                yield " ".join([*command, flag])
        yield from (f"variable {name}" for name in re.findall(r"RONDO_\w+", text))


def metrics():
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), "gru", torch.nn.GRU(1, 1))
        with Server(folder, "--devices=cpu") as server, rondo.Client(server.address) as client:
            client.stream("gru").send(exports=[1])
            try:
                client.forward("gru", [1])
            except rondo.RondoError:
                page = server.metrics_page()
    for name, kind in re.findall(r"# TYPE (rondo_\w+) (\w+)", page):
        yield f"metric {name} is a {kind}"
    for name, labels in re.findall(
        r"^(rondo_\w+?)(?:_count|_sum|_bucket)?{(.*)}", page, re.MULTILINE
    ):
        for key, value in re.findall(r'(\w+)="(.*?)"', labels):
            yield f"metric {name} {key}" + f"={value}" * (
                key in ("method", "origin", "result", "state")
            )


def python_names(name, value):
    yield f"python {name}"
    if inspect.isclass(value):
        if hasattr(value, "DESCRIPTOR"):
            return
        if dataclasses.is_dataclass(value):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(value))
        for owner in (own for own in value.__mro__ if own.__module__.startswith("rondo")):
            for member in (own for own in vars(owner) if not own.startswith("_")):
                yield from python_names(f"{name}.{member}", getattr(value, member))
    # Only the package makes replies, sequences, streams and trainers.
    if callable(value) and not re.search(r"(Reply|Sequence|Stream|Trainer|Error)$", name):
        given = [own for own in inspect.signature(value).parameters.values() if own.name != "self"]
        for place, own in enumerate(given):
            where = "keyword" if own.kind == own.KEYWORD_ONLY else place
            yield f"python {name}({where}: {own.replace(annotation=own.empty)})"


def chart_keys(values, prefix=""):
    for key, value in values.items():
        yield f"chart {prefix}{key}"
        if isinstance(value, dict):
            yield from chart_keys(value, f"{prefix}{key}.")


def all_names():
    names = {*flags(), *metrics(), *chart_keys(read_yaml(CHART / "values.yaml"))}
    for name in (*rondo.__all__, "save"):
        names.update(python_names(name, getattr(rondo, name)))
    return names | set(python_names("torch.Remote", rondo.torch.Remote))


if __name__ == "__main__":
    print(*sorted(all_names()), sep="\n")
