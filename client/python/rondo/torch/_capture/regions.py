"""Captures a module once for each region of sizes in which it takes one path."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import sympy

from rondo.torch._capture.axes import Axes
from rondo.torch._capture.causes import Refusal, located
from rondo.torch._capture.graph import Graph, Numbering
from rondo.torch._capture.run import Outcome, Runner, cause_of
from rondo.torch._capture.sizes import Guard
from rondo.torch._capture.solver import UndecidedError, solve

_MOST_RUNS = 256
_MOST_PINS = 8  # Values of one size that a line is seen to take as Python numbers.
_MOST_ELEMENTS = 1 << 22  # Of inputs with which the module itself is asked whether it raises.


@dataclass
class Branch:
    guard: Guard
    then: "Tree"
    otherwise: "Tree"


@dataclass
class Unknown:
    """No sizes were found that lead here, and no proof that none do. The file fails here."""


Tree: TypeAlias = Graph | Branch | Unknown


def graphs(tree: Tree) -> Iterator[Graph]:
    if isinstance(tree, Branch):
        yield from graphs(tree.then)
        yield from graphs(tree.otherwise)
    elif isinstance(tree, Graph):
        yield tree


def alike(one: Tree, other: Tree, numbering: Numbering | None = None) -> bool:
    numbering = numbering or Numbering()
    if isinstance(one, Branch) and isinstance(other, Branch):
        pairs = ((one.then, other.then), (one.otherwise, other.otherwise))
        same = one.guard.condition == other.guard.condition
        return same and all(alike(*pair, numbering) for pair in pairs)
    if isinstance(one, Graph) and isinstance(other, Graph):
        return numbering.of(one) == numbering.of(other)
    return isinstance(one, Unknown) and isinstance(other, Unknown)


class Regions:
    """For each guard of a run, finds sizes that meet the earlier ones but not that, and runs again."""

    def __init__(self, runner: Runner, axes: Axes, training: bool) -> None:
        self._runner, self._axes, self._training = runner, axes, training
        self._causes: dict[str, None] = {}
        self._runs = 0
        self._pins: Counter[tuple[str, sympy.Basic]] = Counter()
        self.symbols: dict[str, sympy.Symbol] = {}
        self.first: Graph | None = None  # At the example's sizes.

    def capture(self) -> Tree:
        tree = self._explore(self._axes.sizes(), [])
        if self._causes or tree is None:
            raise Refusal(*self._causes or ["it raises at every size"])
        return tree

    def _explore(self, sizes: dict[str, int], path: list[sympy.Basic]) -> Tree | None:
        """Of all sizes on that path, as these are. None is where the module raises."""
        self._runs += 1
        outcome = self._runner.run(self._axes.shapes(), sizes, self._training)
        self.symbols, self.first = outcome.symbols, self.first or outcome.graph
        tree: Tree | None = self._graph_of(outcome, sizes)
        guards = [one for one in outcome.guards if _as_met(one) not in path]
        others = []
        for place, guard in enumerate(guards):
            earlier = [*path, *map(_as_met, guards[:place])]
            others.append(self._other_side(sizes, earlier, guard))
        for guard, other in reversed(list(zip(guards, others, strict=True))):
            tree = _joined(guard, *((tree, other) if guard.holds else (other, tree)))
        return tree

    def _graph_of(self, outcome: Outcome, sizes: dict[str, int]) -> Graph | None:
        self._causes |= dict.fromkeys(outcome.causes)
        if outcome.error is not None and not outcome.causes:
            shapes = self._axes.at(sizes)
            small = sum(map(math.prod, shapes)) <= _MOST_ELEMENTS
            if small and self._runner.call.failure_at(shapes, self._training) is None:
                self._causes[cause_of(outcome.error)] = None
        return outcome.graph

    def _other_side(
        self, sizes: dict[str, int], path: list[sympy.Basic], guard: Guard
    ) -> Tree | None:
        path = [*path, sympy.Not(_as_met(guard))]
        try:
            found = solve(path)
        except UndecidedError:
            return Unknown()
        if found is None:
            return None
        key = guard.source, guard.condition.args[0]
        self._pins[key] += guard.pins
        if self._pins[key] > _MOST_PINS:
            cause = "it needs an open size as a Python number, other than in a plain for loop"
            self._causes[located(cause, guard.source)] = None
        elif self._runs >= _MOST_RUNS:
            self._causes[f"it takes more than {_MOST_RUNS} paths, by the sizes of its inputs"] = (
                None
            )
        else:
            moved = {name: found[one] for name, one in self.symbols.items() if one in found}
            return self._explore(sizes | moved, path)
        return None


def _as_met(guard: Guard) -> sympy.Basic:
    return guard.condition if guard.holds else sympy.Not(guard.condition)


def _joined(guard: Guard, then: Tree | None, otherwise: Tree | None) -> Tree | None:
    if then is None or otherwise is None:
        return then or otherwise
    sizes = {}
    if isinstance(guard.condition, sympy.Eq):
        one, other = sorted(guard.condition.args, key=lambda side: not side.is_Symbol)
        sizes = {one: other} if one.is_Symbol and other.is_Atom else {}
    return otherwise if alike(then, otherwise, Numbering(sizes)) else Branch(guard, then, otherwise)
