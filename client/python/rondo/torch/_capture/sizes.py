"""PyTorch's symbolic sizes, and the conditions on them that one run of a module relies on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from rondo.torch._capture.causes import frames, is_ours, is_pytorchs, located, source
from rondo.torch._capture.graph import Size, Value, substituted

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
READS_VALUES = "it branches on the values of a tensor, or reads them in Python"
_MACHINERY = ("sym_node.py", "symbolic_shapes.py", "recording.py", "torch/__init__.py", "sizes.py")


@dataclass(frozen=True)
class Guard:
    condition: sympy.Basic
    holds: bool
    source: str
    by_module: bool  # Otherwise an operator or a layer of PyTorch's asked.
    pins: bool  # A size became a Python number.


@dataclass
class Counter:
    """Of a loop's passes."""

    first: int
    count: Size
    branch: str | None = None  # Where the module asked about it.


class Sizes(ShapeEnv):
    """Answers each question about sizes for the present ones, and notes it as a guard.

    Unlike ShapeEnv, it never replaces a symbol by what a guard says of it. So two runs that differ
    only in their guards leave the same graph.
    """

    def __init__(self, note: Callable[[str], None], on_pin: Callable[[], None]) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.path: dict[sympy.Basic, Guard] = {}
        self.hints: dict[sympy.Symbol, Any] = {}
        self.counters: dict[sympy.Symbol, Counter] = {}
        self.finished: dict[sympy.Symbol, Size] = {}  # The last value of each past counter.
        self.scalars: dict[sympy.Symbol, Value] = {}  # Those that are read from tensors.
        # The longest of packed sequences, with the steps of the tensor that they came in.
        self.longest: dict[sympy.Symbol, Size] = {}
        self.asked_longest: set[sympy.Symbol] = set()
        self._note, self._on_pin = note, on_pin
        self._quiet = False

    def symbol(self, name: str, hint: int, least: int = 1) -> torch.SymInt:
        origin = ConstantSource(name)
        symbol = self.create_symbol(hint, origin, DimDynamic.DYNAMIC, positive=least > 0 or None)
        self.var_to_range[symbol] = ValueRanges(least, int_oo)
        self.hints[symbol] = hint
        return torch.SymInt(SymNode(symbol, self, int, hint))

    def scalar(self, value: Value, least: int = -sys.maxsize) -> Any:  # noqa: ANN401
        """Stands for the one element of a tensor."""
        name = f"scalar{len(self.hints)}"
        if value.dtype.is_floating_point:
            symbol = sympy.Symbol(name, real=True)
            self.var_to_range[symbol], self.hints[symbol] = ValueRanges.unknown(), 1.0
            self.scalars[symbol] = value
            return torch.SymFloat(SymNode(symbol, self, float, 1.0))
        number = self.symbol(name, 2, least)
        self.scalars[number.node.expr] = value
        return number == 1 if value.dtype == torch.bool else number

    def plain(self, number: Any) -> Size:  # noqa: ANN401
        if not isinstance(number, SYMBOLIC):
            return number
        return substituted(number.node.expr, self.finished)

    def number(self, size: Size) -> Any:  # noqa: ANN401
        """The reverse of `plain`."""
        size = substituted(size, self.finished)
        if not isinstance(size, sympy.Basic):
            return size
        if size.is_integer:
            return torch.SymInt(SymNode(size, self, int, int(self.hint(size))))
        return torch.SymFloat(SymNode(size, self, float, float(self.hint(size))))

    def hint(self, size: Size) -> Any:  # noqa: ANN401
        return substituted(size, self.hints)

    def at_least(self, larger: Any, smaller: Any) -> bool:  # noqa: ANN401
        """Whether that is so at every size. It leaves no guard."""
        return self._never_negative(sympy.sympify(self.plain(larger) - self.plain(smaller)))

    def _never_negative(self, size: sympy.Expr) -> bool:
        size = sympy.expand(size)
        if size.is_number:
            return bool(size >= 0)
        for symbol, counter in reversed(self.counters.items()):
            slope = size.coeff(symbol)
            if slope.is_number and slope != 0 and not (size - slope * symbol).has(symbol):
                extreme = counter.first if slope > 0 else counter.count - 1
                return self._never_negative(size.xreplace({symbol: sympy.sympify(extreme)}))
        for symbol, steps in self.longest.items():
            if (slope := size.coeff(symbol)).is_negative and not (size - slope * symbol).has(
                symbol
            ):
                return self._never_negative(size.xreplace({symbol: sympy.sympify(steps)}))
        for part in size.atoms(sympy.Function, sympy.core.operations.LatticeOp):
            kind, slope = type(part).__name__, size.coeff(part)
            if kind in ("Min", "Max") and slope.is_number and slope != 0:
                if (size - slope * part).has(part):
                    continue
                cases = (self._never_negative(size.xreplace({part: one})) for one in part.args)
                return all(cases) if (kind == "Min") == bool(slope > 0) else any(cases)
        return bool(self.bound_sympy(size).lower >= 0)

    def _decided(self, condition: sympy.Basic) -> bool | None:
        if not isinstance(condition, sympy.core.relational.Relational):
            return None
        gap = condition.lhs - condition.rhs
        if not gap.is_integer:
            return None
        above, below = self._never_negative(gap - 1), self._never_negative(-gap - 1)
        if condition.rel_op in ("==", "!="):
            return condition.rel_op == "!=" if above or below else None
        if condition.rel_op in (">", "<="):
            return (
                (condition.rel_op == ">") == above if above or self._never_negative(-gap) else None
            )
        return (condition.rel_op == "<") == below if below or self._never_negative(gap) else None

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """For questions whose answers change no shape and no value, as those about strides."""
        earlier, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = earlier

    def evaluate_expr(self, orig_expr: sympy.Basic, *_: object, **__: object) -> sympy.Basic:
        question = orig_expr.xreplace(self.finished)
        if not question.free_symbols or self._quiet:
            return sympy.sympify(self.hint(question))
        pins = isinstance(question, sympy.Expr)
        if not pins and (known := self._decided(question)) is not None:
            return sympy.sympify(known)
        answer = sympy.sympify(self.hint(question))
        if pins:
            self._on_pin()
        self._guard(sympy.Eq(question, answer) if pins else question, pins or bool(answer), pins)
        return answer

    def _guard(self, condition: sympy.Basic, holds: bool, pins: bool) -> None:
        asker = next(one for one in frames() if not one.f_code.co_filename.endswith(_MACHINERY))
        by_module = not is_ours(asker) and not is_pytorchs(asker)
        if longest := condition.free_symbols & self.longest.keys():
            self.asked_longest |= longest
            condition = sympy.sympify(substituted(condition, self.longest))
        if isinstance(condition, sympy.Ne):
            condition, holds = sympy.Eq(*condition.args), not holds
        if condition.free_symbols & self.scalars.keys():
            self._note(located(READS_VALUES, source()))
        elif counters := condition.free_symbols & self.counters.keys():
            for symbol in counters:
                self.counters[symbol].branch = source()
        elif condition.free_symbols:
            self.path.setdefault(condition, Guard(condition, holds, source(), by_module, pins))
