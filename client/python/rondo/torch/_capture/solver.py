"""Finds sizes that meet conditions, or proves that there are none, by splitting their ranges."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from rondo.torch._capture.graph import symbols

LARGEST = 1 << 31  # No call has a larger size.
_MOST_BOXES = 600
Box = Mapping[sympy.Symbol, tuple[int, int]]


class UndecidedError(Exception):
    pass


def _range(expression: sympy.Basic, box: Box) -> Any:  # noqa: ANN401
    ranges = {one: ValueRanges(*box[one]) for one in expression.free_symbols}
    return sympy_interp(SymPyValueRangeAnalysis, ranges, expression)


def _within(condition: sympy.Basic, box: Box) -> sympy.Basic:
    """As simple as it is in that box. That is true or false, where the box settles it."""
    points = {one: sympy.Integer(low) for one, (low, high) in box.items() if low == high}
    condition = condition.xreplace(points)
    for part in condition.atoms(sympy.core.operations.LatticeOp):
        if (kind := type(part).__name__) in ("Min", "Max"):
            sign = 1 if kind == "Max" else -1
            for one in part.args:
                if all(_range(sign * (one - other), box).lower >= 0 for other in part.args):
                    condition = condition.xreplace({part: one})
    if not condition.free_symbols:
        return condition
    truth = _range(condition, box)
    return truth.lower if truth.is_singleton() else condition


def solve(conditions: Sequence[sympy.Basic]) -> dict[sympy.Symbol, int] | None:
    """Small sizes that meet the last condition, and the others as far as they bear on it."""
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
