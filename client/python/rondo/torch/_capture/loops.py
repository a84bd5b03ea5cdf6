"""Python loops over an open size.

Such a loop runs three passes: its first, and two with symbolic counters. Suppose that the last two
ask nothing about their counters, record the same nodes, and leave Python's state the same but for
their own tensors and one more item in a list. A body is a function of that state and the counter, so
by induction every later pass is like them. Where the first pass is not, the capture begins again
with that one taken out of the loop.
"""
# ruff: noqa: ANN401

import ctypes
import dis
import gc
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rondo.torch._capture.causes import Refusal, Restart, frames, located, source
from rondo.torch._capture.graph import Value, leaves
from rondo.torch._capture.induction import Match, MismatchError
from rondo.torch._capture.recorder import Recorder
from rondo.torch._capture.rolling import Rolled
from rondo.torch._capture.sizes import SYMBOLIC, Counter
from rondo.torch._capture.snapshot import Listed, Snapshot
from rondo.torch._capture.steps import Run, Steps, joined, set_class

_MOST_PEELED = 3


@dataclass
class Lesson:
    """What earlier runs have shown of a loop."""

    peeled: int = 0  # Passes that come before it.
    strides: dict[str, int] = field(default_factory=dict)  # Of variables that count its passes.


class Loops:
    def __init__(self, r: Recorder, lessons: dict[object, Lesson]) -> None:
        self._r, self._lessons = r, lessons
        self._open: deque[_Loop] = deque()

    def __enter__(self) -> "Loops":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for loop in self._open:
            loop.release()
        if self._open and (kind is None or issubclass(kind, Exception)):
            self._open[-1].fail("it ends early")

    def iterate(self, run: Run) -> Iterator[Any]:
        caller = sys._getframe(2)
        caller = caller.f_back if caller.f_code is Tensor.__iter__.__code__ else caller  # type: ignore[assignment]
        return (
            self._passes(run) if _instructions(caller)[0].opname == "GET_ITER" else _unrolled(run)
        )

    def _passes(self, run: Run) -> Iterator[Any]:
        frame = sys._getframe(1)
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Its consumer's state cannot be seen.
            yield from _unrolled(run)
            return
        lesson = self._lessons.setdefault((frame.f_code, frame.f_lasti), Lesson())
        loop = _Loop(self._r, frame, lesson, run.count)
        for at in range(lesson.peeled + 1):
            if not at < run.count:
                return
            if at == lesson.peeled:
                loop.end_pass()
            yield run.item(at)
        self._open.append(loop)
        for _ in range(2):
            loop.end_pass()
            yield run.item(loop.begin_general_pass())
        loop.end_pass()
        self._open.pop()
        loop.finish()


def _unrolled(run: Run) -> Iterator[Any]:
    return map(run.item, range(int(run.count)))


def _instructions(frame: FrameType) -> list[dis.Instruction]:
    """From the one that is running."""
    all_ones = dis.get_instructions(frame.f_code)
    return [one for one in all_ones if one.offset >= frame.f_lasti and one.opname != "EXTENDED_ARG"]


class _Growing(list[Any]):
    """A list that each pass adds to. Its length is a counter, so a pass may only read an item."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, torch.SymInt):  # It must keep its distance from the end.
            sizes, index = at.node.shape_env, at.node.expr
            [*_, counter] = sizes.counters
            at = sizes.hint(index) if (index - counter).is_number else at
        return list.__getitem__(self, at) if isinstance(at, int) else self._refuse()

    def __add__(self, other: Any) -> "_Growing":
        return _Growing(list.__add__(self, other))

    def __radd__(self, other: Any) -> "_Growing":
        return _Growing(list.__add__(other, self))

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal.here("a loop over an open size reads the whole of a list that it adds to")

    __len__ = __iter__ = __reversed__ = __contains__ = __eq__ = __ne__ = _refuse
    copy = count = index = __mul__ = __rmul__ = _refuse


class _Loop:
    def __init__(self, r: Recorder, frame: FrameType, lesson: Lesson, count: Any) -> None:
        self._r, self._frame, self._lesson, self._count = r, frame, lesson, r.sizes.plain(count)
        self._source = source()
        # Before the first pass, and after each: Python's state, and how many nodes there are.
        self._ends: deque[tuple[Snapshot, int]] = deque()
        self._counters: deque[Any] = deque()
        self._watched: deque[list[Any]] = deque()
        start, *rest = _instructions(frame)
        body = [one for one in rest if one.offset < start.argval]
        appends = sum(one.opname == "LIST_APPEND" for one in body)
        self._comprehends = appends > sum(
            one.opname == "BUILD_LIST" and not one.arg for one in body
        )
        # A comprehension's list has no name yet. It is the empty one that the first pass adds to.
        self._hidden = (
            [one for one in gc.get_objects() if type(one) is list and not one]
            if self._comprehends
            else []
        )

    def end_pass(self) -> None:
        if len(self._ends) == 1:
            self._hidden = [one for one in self._hidden if len(one) == self._lesson.peeled + 1]
        hidden = self._hidden if self._ends else []
        self._ends.append((Snapshot(self._r, self._frame, frames(), hidden), len(self._r.nodes)))
        if len(self._ends) == 2:
            lengths = {id(one.original): len(one.items) for one in self._ends[0][0].lists}
            roots = [self._ends[at][0].state["frame 0"] for at in (0, 1)]
            for name, one in roots[1].items():  # As in y = y + [h].
                if isinstance(one, Listed) and isinstance(roots[0].get(name), Listed):
                    lengths[id(one.original)] = len(roots[0][name].items)
            for one in self._ends[1][0].lists:
                if (
                    len(one.items) > lengths.get(id(one.original), sys.maxsize)
                    and type(one.original) is list
                ):
                    set_class(one.original, _Growing)
                    self._watched.append(one.original)

    def release(self) -> None:
        for one in self._watched:
            if type(one) is _Growing:
                set_class(one, list)

    def begin_general_pass(self) -> Any:
        sizes, first = self._r.sizes, self._lesson.peeled + 1
        counter = sizes.symbol(f"pass{len(sizes.hints)}", first + len(self._counters), first)
        sizes.counters[counter.node.expr] = Counter(first, self._count)
        self._counters.append(counter.node.expr)
        start = self._ends[1][0].state["frame 0"]
        for name, stride in self._lesson.strides.items():
            _set_local(self._frame, name, start[name] + stride * (counter - first))
        return counter

    def fail(self, why: str) -> None:
        branches = [self._r.sizes.counters[one].branch for one in self._counters]
        if self._lesson.peeled < _MOST_PEELED and not self._r.causes:
            self._lesson.peeled += 1
            raise Restart
        where = next((one for one in branches if one is not None), None)
        why = why if where is None else "it branches on its counter, or needs that as a number"
        cause = f"a loop over an open size cannot be kept, since {why}"
        self._r.causes[located(cause, where or self._source)] = None

    def finish(self) -> None:
        self.release()
        self._learn_strides()
        try:
            self._roll()
        except MismatchError as mismatch:
            self.fail(str(mismatch))
        for one in self._counters:
            del self._r.sizes.counters[one]
            self._r.sizes.finished[one] = self._count - 1

    def _learn_strides(self) -> None:
        first, second, third = (self._ends[at][0].state["frame 0"] for at in (1, 2, 3))
        for name in self._frame.f_code.co_varnames:
            seen = [one.get(name) for one in (first, second, third)]
            counts = (
                all(type(one) is int for one in seen)
                and seen[2] - seen[1] == seen[1] - seen[0] != 0
            )
            if counts and name not in self._lesson.strides:
                self._lesson.strides[name] = seen[1] - seen[0]
                raise Restart

    def _roll(self) -> None:
        r, peeled = self._r, self._lesson.peeled
        earlier, counter = self._counters
        if any(r.sizes.counters[one].branch is not None for one in self._counters):
            raise MismatchError
        marks = [mark for _, mark in self._ends]
        first, before, general = (
            set(itertools.islice(r.nodes, *span)) for span in itertools.pairwise(marks)
        )
        _, after_first, after_before, after_general = (one.state for one, _ in self._ends)
        for name, stride in self._lesson.strides.items():
            if after_general["frame 0"][name] != after_first["frame 0"][name] + stride * (
                counter - peeled
            ):
                raise MismatchError(f'"{name}" changes from pass to pass')
        steady = Match(general, before, before, {counter: earlier})
        opening = Match(general, before, first, {counter: peeled})
        steady.check(after_general, after_before)
        opening.check(after_general, after_first)
        if len(steady.grown) != len(opening.grown) or (
            self._comprehends and len(self._hidden) != 1
        ):
            raise MismatchError("its passes add different numbers of items to a list")
        lists = [
            (longest, self._added(steady, opening, longest, middle, shortest))
            for (longest, middle), (_, shortest) in zip(steady.grown, opening.grown, strict=True)
        ]
        nexts = {twin: value for value, twin in steady.twins.items()}
        if not steady.states.keys() <= nexts.keys():
            raise MismatchError("it keeps a tensor where that cannot be seen")
        opening.check([nexts[one] for one in steady.states], list(steady.states.values()))
        states = {one: (opening.states[one], nexts[one]) for one in steady.states}
        stacked = [
            one
            for longest, at in lists
            for one in leaves(_plain(longest.items[at]))
            if isinstance(one, Value)
        ]
        with torch.enable_grad():
            rolled = Rolled(
                r, general, states, counter, peeled, self._count, [*steady.twins], stacked
            )
            for node in before:
                r.after_loop |= dict.fromkeys(node.outputs)
            for longest, at in lists:
                self._replace(longest, at, rolled)
            r.after_loop |= rolled.lasts()

    def _added(
        self, steady: Match, opening: Match, longest: Listed, middle: Listed, shortest: Listed
    ) -> int:
        """Where each pass adds its item: -1 for the end, or 0 for the front."""
        watched = type(longest.original) is _Growing or any(
            longest.original is one for one in (*self._watched, *self._hidden)
        )
        if not watched or not len(longest.items) - 2 == len(middle.items) - 1 == len(
            shortest.items
        ):
            raise MismatchError("its passes add other than one item each to a list")
        for at, rest in ((-1, slice(-1)), (0, slice(1, None))):
            if _plain([longest.items[rest], middle.items[rest]]) == _plain(
                [middle.items, shortest.items]
            ):
                steady.check(longest.items[at], middle.items[at])
                opening.check(longest.items[at], shortest.items[at])
                return at
        raise MismatchError("it changes the earlier items of a list")

    def _replace(self, listed: Listed, at: int, rolled: Rolled) -> None:
        r, items = self._r, list.copy(listed.original)

        def whole(one: Any) -> Tensor:
            if isinstance(one, Tensor):
                return r.tensor(rolled.whole(r.slot(one).value))
            numbers = torch.arange(self._lesson.peeled, r.sizes.number(self._count))
            size = r.sizes.plain(one)
            slope = size.coeff(self._counters[1])
            if not slope.is_Integer or (size - slope * self._counters[1]).has(self._counters[1]):
                raise MismatchError("it lists numbers that do not count evenly")
            return numbers * int(slope) + r.sizes.number(size - slope * self._counters[1])  # type: ignore[no-any-return]

        item, count = items[at], r.sizes.number(self._count - self._lesson.peeled)
        if any(isinstance(one, (Tensor, *SYMBOLIC)) for one in leaves(item)):
            steps = Steps([Run.of(tree_map_only((Tensor, *SYMBOLIC), whole, item))])
        else:
            steps = Steps([Run(count, lambda _: item)])
        if others := items[3:] if at == 0 else items[:-3]:
            steps = joined(steps[::-1], others) if at == 0 else joined(others, steps)
        elif at == 0:
            steps = Steps([Run.of(tree_map_only(Tensor, lambda one: one.flip(0), steps.whole()))])
        list.__setitem__(listed.original, slice(None), [steps.run])
        set_class(listed.original, Steps)


def _plain(state: Any) -> Any:
    if isinstance(state, Listed):
        return _plain(state.items)
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    return [*map(_plain, state)] if isinstance(state, list) else state


def _set_local(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
