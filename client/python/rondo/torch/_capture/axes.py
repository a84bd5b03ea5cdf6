"""Finds which axes of an example are open, and which of those go together."""

from collections import Counter

import sympy

from rondo.torch._capture.graph import symbols
from rondo.torch._capture.run import Outcome, Runner, Shapes

Axis = tuple[int, int]  # An input's place, and one of its dimensions.


class Axes:
    """Begins with every axis open and on its own. The guards of a run say where to look."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._names = list(runner.call.inputs)
        self._example = [tuple(one.shape) for one in runner.call.inputs.values()]
        own = [
            (place, dim) for place, shape in enumerate(self._example) for dim in range(len(shape))
        ]
        self._groups = {
            f"{self._names[at]}_{dim}": [(at, dim)] for at, dim in own if self._example[at][dim]
        }
        while self._learn(runner.run(self.shapes(), self.sizes(), training=False)):
            pass

    def sizes(self) -> dict[str, int]:
        """The open ones, in the example."""
        return {name: self._example[axes[0][0]][axes[0][1]] for name, axes in self._groups.items()}

    def shapes(self) -> Shapes:
        named = {axis: name for name, axes in self._groups.items() for axis in axes}
        return [
            [named.get((place, dim), size) for dim, size in enumerate(shape)]
            for place, shape in enumerate(self._example)
        ]

    def at(self, sizes: dict[str, int]) -> list[list[int]]:
        sizes = self.sizes() | sizes
        return [
            [sizes[one] if isinstance(one, str) else one for one in shape]
            for shape in self.shapes()
        ]

    def fix(self, name: str) -> None:
        del self._groups[name]

    def runs_at(self, sizes: dict[str, int]) -> bool:
        return self._runner.call.failure_at(self.at(sizes)) is None

    def _learn(self, outcome: Outcome) -> bool:
        """Whether another run may show more."""
        names = {symbol: name for name, symbol in outcome.symbols.items()}
        before = len(self._groups)
        suspects = symbols(
            [one.condition for one in outcome.guards if len(one.condition.free_symbols) == 1]
        )
        equalities = [
            one for one in outcome.guards if one.holds and isinstance(one.condition, sympy.Eq)
        ]
        for guard in equalities:
            sides = guard.condition.args
            if not all(side in names for side in sides):
                if any(side.is_number for side in sides):
                    suspects |= guard.condition.free_symbols
            elif (one := names[sides[0]]) != (other := names[sides[1]]):
                one, other = sorted((one, other), key=list(self._groups).index)
                if not guard.by_module or not self.runs_at({one: self.sizes()[one] + 1}):
                    self._groups[one] += self._groups.pop(other)
                    names = {key: one if name == other else name for key, name in names.items()}
        ended = outcome.graph is None
        for name in sorted({names[symbol] for symbol in suspects}):
            if not self._varies([name], together=ended):
                self.fix(name)
        if ended and len(self._groups) == before:
            for name in [name for name in self._groups if not self._varies([name], together=True)]:
                self.fix(name)
        return ended and len(self._groups) < before

    def _varies(self, names: list[str], together: bool) -> bool:
        """`together` also tries it with the other axes of its size, whose ties are not yet known."""
        size = self.sizes()[names[0]]
        others = [one for one in (size + 1, 2 * size, size - 1) if one > 1]
        if any(self.runs_at(dict.fromkeys(names, one)) for one in dict.fromkeys(others)):
            return True
        alike = [name for name, one in self.sizes().items() if one == size]
        return together and Counter(self.sizes().values())[size] > 1 and self._varies(alike, False)
