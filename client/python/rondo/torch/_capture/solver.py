"""Finds sizes that meet conditions, or proves that there are none, by splitting their ranges."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from rondo.torch._capture.graph import symbols

LARGEST = 1 << 31  # No call has a larger size.
_MOST_BOXES, _LONGEST_PERIOD = 600, 4096
_GAP = sympy.Symbol("gap", integer=True)
Box = Mapping[sympy.Symbol, tuple[Any, Any]]


class UndecidedError(Exception):
    pass


def _range(expression: sympy.Basic, box: Box) -> Any:  # noqa: ANN401
    ranges = {one: ValueRanges(*box.get(one, (-int_oo, int_oo))) for one in expression.free_symbols}
    return sympy_interp(SymPyValueRangeAnalysis, ranges, expression)


def _with_remainders(size: sympy.Expr) -> tuple[sympy.Expr, Box]:
    """With each a // d as (a - remainder) / d, so that a may cancel with other terms."""
    remainders = {}

    def is_division(part: sympy.Basic) -> bool:
        named = type(part).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
        return named and part.args[1].is_Integer and bool(part.args[1] > 0)

    def relaxed(part: sympy.Basic) -> sympy.Basic:
        top, bottom = part.args
        remainder = sympy.Symbol(f"{top} % {bottom}", integer=True)
        remainders[remainder] = (0, int(bottom) - 1)
        return (top - remainder) / bottom if "Div" in type(part).__name__ else remainder

    return (size if size.has(Min, Max) else size.replace(is_division, relaxed)), remainders


def bounds(size: sympy.Expr, box: Box) -> tuple[Any, Any]:
    """The least and the most that it can be. A symbol that is not in the box can be anything."""
    plain, (linear, remainders) = _range(size, box), _with_remainders(size)
    if not remainders:
        return plain.lower, plain.upper
    top, bottom = sympy.fraction(sympy.together(sympy.expand(linear)))
    own = _range(top, {**box, **remainders})
    if not bottom.is_Integer or not own.is_int:
        return plain.lower, plain.upper
    low = sympy.ceiling(own.lower / bottom) if own.lower.is_Integer else own.lower
    high = sympy.floor(own.upper / bottom) if own.upper.is_Integer else own.upper
    return max(plain.lower, low), min(plain.upper, high)


def _within(condition: sympy.Basic, box: Box) -> sympy.Basic:
    """As simple as it is in that box. That is true or false, where the box settles it."""
    points = {one: sympy.Integer(low) for one, (low, high) in box.items() if low == high}
    condition = condition.xreplace(points)
    for part in condition.atoms(sympy.core.operations.LatticeOp):
        if (kind := type(part).__name__) in ("Min", "Max"):
            sign = 1 if kind == "Max" else -1
            for one in part.args:
                if all(bounds(sign * (one - other), box)[0] >= 0 for other in part.args):
                    condition = condition.xreplace({part: one})
    if not condition.free_symbols:
        return condition
    if (
        isinstance(condition, sympy.core.relational.Relational)
        and (gap := condition.lhs - condition.rhs).is_integer
    ):
        truth = _range(condition.func(_GAP, 0), {_GAP: bounds(gap, box)})
    else:
        truth = _range(condition, box)
    return truth.lower if truth.is_singleton() else condition


def _remainders_clash(conditions: Sequence[sympy.Basic]) -> bool:
    """Whether those on the remainders of the last one's size fail throughout their period."""
    if len(own := conditions[-1].free_symbols) != 1:
        return False
    periodic = []
    divisors: dict[sympy.Symbol, tuple[int, int]] = {}
    for one in conditions:
        if one.free_symbols == own and isinstance(one, sympy.core.relational.Relational):
            linear, remainders = _with_remainders(one.lhs - one.rhs)
            if not sympy.expand(linear).has(*own) and remainders:
                periodic.append(one)
                divisors |= remainders
    if conditions[-1] not in periodic:
        return False
    period = math.prod(most + 1 for _, most in divisors.values())
    points = (dict.fromkeys(own, sympy.Integer(size)) for size in range(1, period + 1))
    return period <= _LONGEST_PERIOD and not any(
        all(one.xreplace(point) for one in periodic) for point in points
    )


def solve(conditions: Sequence[sympy.Basic]) -> dict[sympy.Symbol, int] | None:
    """Small sizes that meet the last condition, and the others as far as they bear on it."""
    if _remainders_clash(conditions):
        return None
    related = symbols(conditions[-1])
    for _ in conditions:
        related |= symbols([one for one in conditions if one.free_symbols & related])
    order = itertools.count()
    first = dict.fromkeys(sorted(related, key=str), (1, LARGEST))
    pending = [(0, next(order), first, [one for one in conditions if one.free_symbols & related])]
    for _ in range(_MOST_BOXES):
        if not pending:
            return None
        *_, box, open_ones = heapq.heappop(pending)
        open_ones = [simple for one in open_ones if (simple := _within(one, box)) != sympy.true]
        if any(one == sympy.false or sympy.Not(one) in open_ones for one in open_ones):
            continue
        corner = {one: sympy.Integer(low) for one, (low, _) in box.items()}
        if all(one.xreplace(corner) == sympy.true for one in open_ones):
            return {one: int(size) for one, size in corner.items()}
        widest = max(sorted(symbols(open_ones), key=str), key=lambda one: box[one][1] / box[one][0])
        low, high = box[widest]
        middle = min(math.isqrt(low * high), 4 * low)
        for half in ((low, middle), (middle + 1, high)):
            part = box | {widest: half}
            heapq.heappush(
                pending, (sum(one for one, _ in part.values()), next(order), part, open_ones)
            )
    raise UndecidedError
