"""A module's graphs, for every size of its inputs."""

import sympy

from rondo.torch._capture.axes import Axes
from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import Graph, needed
from rondo.torch._capture.regions import Branch, Regions, Tree, alike, graphs
from rondo.torch._capture.run import Runner
from rondo.torch._capture.sizes import Guard


class Captured:
    """Raises Refusal, with all the causes that it finds.

    `switches` are arguments that are True or False. Those that change the values of the results,
    and not their form, become branches of the tree.
    """

    def __init__(self, runner: Runner, axes: Axes, switches: tuple[str, ...] = ()) -> None:
        self.runner, self.call, self.axes = runner, runner.call, axes
        regions = Regions(runner, axes, training=False)
        causes = self._hooks()
        try:
            self.tree = regions.capture()  # In evaluation mode.
        except Refusal as refusal:
            raise Refusal(*refusal.args, *causes) from None
        assert regions.first is not None
        self.first, self.symbols = regions.first, regions.symbols
        self.switches = [name for name in switches if self._switches_values(name)]
        if self.switches:
            self.tree = self._both_ways(runner, self.switches, training=False)
        causes += [
            f'it changes "{name}" in evaluation mode, so that one call bears on the next'
            for graph in graphs(self.tree)
            for name in graph.updates
            if _bears_on_outputs(graph, name)
        ]
        if causes:
            raise Refusal(*dict.fromkeys(causes))

    def in_training(self) -> Tree:
        return self._both_ways(self.runner, self.switches, training=True)

    def _switches_values(self, name: str) -> bool:
        other = self.runner.with_argument(name, not self.call.switches()[name])
        if other.call.failure_at(self.axes.at({})) is not None:
            return False
        tree = Regions(other, self.axes, training=False).capture()
        same_form = all(one.structure == self.first.structure for one in graphs(tree))
        return same_form and not alike(tree, self.tree)

    def _both_ways(self, runner: Runner, switches: list[str], training: bool) -> Tree:
        if not switches:
            return Regions(runner, self.axes, training).capture()
        name, *rest = switches
        sides = [
            self._both_ways(runner.with_argument(name, on), rest, training) for on in (True, False)
        ]
        return Branch(Guard(sympy.Symbol(name), True, "", True, False), *sides)

    def _hooks(self) -> list[str]:
        hooked = [name for name, one in self.call.weights.items() if one._backward_hooks]
        hooked += [
            name or type(one).__name__
            for name, one in self.call.module.named_modules()
            if one._backward_hooks or one._backward_pre_hooks
        ]
        return [f'it has a hook on the gradient of "{name}"' for name in hooked]


def _bears_on_outputs(graph: Graph, weight: str) -> bool:
    read = [*graph.outputs, *(value for node in needed(graph.outputs) for value in node.inputs())]
    return any(value.name == weight for value in read)
