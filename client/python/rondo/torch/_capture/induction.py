"""Compares one pass of a loop with another."""
# ruff: noqa: ANN401

from collections.abc import Container, Mapping
from typing import Any

import sympy

from rondo.torch._capture.graph import Node, Size, Value, substituted
from rondo.torch._capture.recorder import concretely
from rondo.torch._capture.snapshot import Listed


class MismatchError(Exception):
    pass


class Match:
    """Shows that another pass computes what the general one does, but for its counter and states.

    The states are the values that the general pass reads of the pass before it.
    """

    def __init__(
        self,
        general: Container[Node],
        before: Container[Node],
        other: Container[Node],
        counter: Mapping[sympy.Symbol, Size],
    ) -> None:
        self._general, self._before, self._other, self._counter = general, before, other, counter
        self.twins: dict[Value, Value] = {}  # For each value of the general pass, the other's.
        self.states: dict[Value, Value] = {}  # For each state, what the other pass reads.
        self.grown: list[tuple[Listed, Listed]] = []
        self._pending: list[tuple[Value, Value]] = []

    def check(self, general: Any, other: Any, name: str = "") -> None:
        self._compare(general, other, name)
        while self._pending:
            self._compare_values(*self._pending.pop())

    def _compare(self, general: Any, other: Any, name: str) -> None:
        if isinstance(general, Value) and isinstance(other, Value):
            self._pending.append((general, other))
        elif isinstance(general, Listed) and isinstance(other, Listed):
            if len(general.items) == len(other.items):
                self._compare(general.items, other.items, name)
            else:
                self.grown.append((general, other))
        elif (
            isinstance(general, dict) and isinstance(other, dict) and general.keys() == other.keys()
        ):
            for key, part in general.items():
                self._compare(
                    part, other[key], key if isinstance(key, str) and key != "contents" else name
                )
        elif (
            isinstance(general, list | tuple)
            and isinstance(other, list | tuple)
            and len(general) == len(other)
        ):
            for pair in zip(general, other, strict=True):
                self._compare(*pair, name)
        elif not _equal(substituted(general, self._counter), other):
            raise MismatchError(
                f'"{name}" changes from pass to pass' if name else "its passes differ"
            )

    def _compare_values(self, general: Value, other: Value) -> None:
        if general.shape != other.shape or general.dtype != other.dtype:
            raise MismatchError("a tensor's shape changes from pass to pass")
        node, twin = general.node, other.node
        if node in self._before:
            same = self.states.setdefault(general, other) is other
        elif node is None or node not in self._general:
            same = general is other or _equal_constants(general, other)
        elif general in self.twins:
            same = self.twins[general] is other
        else:
            same = twin is not None and twin in self._other and twin.op == node.op
            same = (
                same
                and twin is not None
                and node.outputs.index(general) == twin.outputs.index(other)
            )
            if same and twin is not None:
                self.twins |= zip(node.outputs, twin.outputs, strict=True)
                self._compare(list(node.args.values()), list(twin.args.values()), "")
        if not same:
            raise MismatchError("its passes differ")


def _equal(one: object, other: object) -> bool:
    return bool(one == other) or (one != one and other != other)  # As NaN is.


def _equal_constants(one: Value, other: Value) -> bool:
    if one.constant is None or other.constant is None:
        return False
    with concretely():
        return one.constant.equal(other.constant)
