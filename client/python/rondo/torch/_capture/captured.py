"""A module's graphs, for every size of its inputs."""

from rondo.torch._capture.axes import Axes
from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import Graph, needed
from rondo.torch._capture.regions import Regions, Tree, graphs
from rondo.torch._capture.run import Runner


class Captured:
    """Raises Refusal, with all the causes that it finds."""

    def __init__(self, runner: Runner, axes: Axes | None = None) -> None:
        self.runner, self.call, self.axes = runner, runner.call, axes or Axes(runner)
        regions = Regions(runner, self.axes, training=False)
        causes = self._hooks()
        try:
            self.tree = regions.capture()  # In evaluation mode.
        except Refusal as refusal:
            raise Refusal(*refusal.args, *causes) from None
        assert regions.first is not None
        self.first, self.symbols = regions.first, regions.symbols
        for graph in graphs(self.tree):
            causes += [
                f'it changes "{name}" in evaluation mode, so that one call bears on the next'
                for name in graph.updates
                if _bears_on_outputs(graph, name)
            ]
        if causes:
            raise Refusal(*dict.fromkeys(causes))

    def in_training(self) -> Tree:
        return Regions(self.runner, self.axes, training=True).capture()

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
