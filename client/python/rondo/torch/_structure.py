"""Nested arguments and results as JSON, with a name for each tensor."""
# ruff: noqa: ANN401

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Path = tuple[str | int, ...]


def describe(value: Any, name: Callable[[Tensor, Path], Any], path: Path = ()) -> dict[str, Any]:
    def parts(items: Any) -> dict[Any, Any]:
        return {key: describe(part, name, (*path, key)) for key, part in items}

    if isinstance(value, Tensor):
        return {"tensor": name(value, path)}
    if isinstance(value, Mapping):
        return {"dict": [*map(list, parts(value.items()).items())]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((one.name, getattr(value, one.name)) for one in dataclasses.fields(value))
        return {"record": type(value).__name__, "fields": parts(fields)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        places = parts(enumerate(value)).values()
        return {
            "record": type(value).__name__,
            "fields": dict(zip(value._fields, places, strict=True)),
        }
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [*parts(enumerate(value)).values()]}
    if isinstance(value, bool | int | float | str | None):
        return {"value": value}
    return {"other": type(value).__name__}


def build(structure: dict[str, Any], tensor: Callable[[Any], Any]) -> Any:
    """The reverse. A dataclass comes back as a named tuple."""
    if "tensor" in structure:
        return tensor(structure["tensor"])
    if "dict" in structure:
        return {key: build(part, tensor) for key, part in structure["dict"]}
    if "record" in structure:
        fields = structure["fields"]
        kind = namedtuple(structure["record"], fields, rename=True)  # type: ignore[misc]
        return kind(*(build(part, tensor) for part in fields.values()))
    if "list" in structure:
        return [build(part, tensor) for part in structure["list"]]
    if "tuple" in structure:
        return tuple(build(part, tensor) for part in structure["tuple"])
    return structure.get("value")


def replace_tensors(value: Any, new: Callable[[Tensor], Any]) -> Any:
    """A copy with other tensors, which are asked for in the order of `describe`."""
    if isinstance(value, Tensor):
        return new(value)
    if isinstance(value, Mapping):
        return {key: replace_tensors(part, new) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [one.name for one in dataclasses.fields(value)]
        return dataclasses.replace(
            value, **{n: replace_tensors(getattr(value, n), new) for n in names}
        )
    if isinstance(value, list | tuple):
        parts = [replace_tensors(part, new) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value
