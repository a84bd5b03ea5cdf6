"""Writes the weights of a PyTorch checkpoint as safetensors, and runs none of its code."""

import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rondo.torch._files import replace, safetensors

# Earlier releases can be made to run a file's code, even with weights_only.
_SAFE_TORCH = "2.6"
_NOT_WEIGHTS = re.compile("optim|sched|callbacks|loops|rng|random", re.IGNORECASE)
_SAVE_ANEW = "load it where you trust it, and save its state_dict() with torch.save"


def convert(checkpoint: Path, output: Path | None = None, key: str | None = None) -> str:
    """Says what it wrote. A checkpoint that it cannot take is refused with ValueError."""
    stem = Path(re.sub(r"(?i)(\.(pth?|ckpt))\.tar$", r"\1", checkpoint.name)).stem
    output = output or checkpoint.with_name(f"{stem}.safetensors")
    if output.suffix != ".safetensors":
        raise ValueError(f'the output is "{output}"; it needs to end in .safetensors')
    if output.exists() and output.samefile(checkpoint):
        raise ValueError(f'the output would replace "{checkpoint}"; rename that to {stem}.pt')
    key, state = _choose(checkpoint, _load(checkpoint), key)
    weights, ties = _untie(state)
    output.parent.mkdir(parents=True, exist_ok=True)
    replace(output, safetensors(weights, ties))
    return f'wrote {len(state)} tensors of "{key or checkpoint}" to "{output}"'


class _Mapping:
    """Stands in for a class or a function that the file names, such as argparse.Namespace."""

    def __new__(cls, *_: object) -> Any:  # noqa: ANN401
        return OrderedDict()  # The loader fills only its own kinds of dict.


class _Opaque:
    """The same for NumPy's, whose state is no dict."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _named_code(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:
        # In the format before PyTorch 1.6, three pickles come before the checkpoint's own.
        steps = [step for _ in range(4) for step in pickletools.genops(file)]
    names = (str(name).replace(" ", ".") for code, name, _ in steps if code.name == "GLOBAL")
    return [name.replace("__builtin__.", "builtins.") for name in names]


def _load(path: Path) -> object:
    if torch.__version__ < _SAFE_TORCH:
        raise ValueError(
            f"PyTorch {torch.__version__} cannot load a checkpoint without trusting it; "
            f"install {_SAFE_TORCH} or later"
        )
    path.open("rb").close()  # For the system's own error.
    try:
        stand_ins: list[Any] = [
            (_Opaque if name.startswith("numpy") else _Mapping, name) for name in _named_code(path)
        ]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle raises any kind.
        if "torchscript" in str(error).lower():
            raise ValueError(f'"{path}" is TorchScript, which is code; {_SAVE_ANEW}') from None
        raise ValueError(
            f'"{path}" is no checkpoint that PyTorch loads without running its code. It may be '
            f"cut short, or of another framework. If it is PyTorch's, {_SAVE_ANEW}"
        ) from error


def _is_state_dict(value: dict[Any, Any]) -> bool:
    """It has a matrix, and besides tensors only plain values."""
    own = [item for name, item in value.items() if not str(name).endswith("_extra_state")]
    return (
        all(isinstance(name, str) for name in value)
        and all(isinstance(item, Tensor | int | float | str | None) for item in own)
        and any(isinstance(item, Tensor) and item.ndim >= 2 for item in own)
    )


def _state_dicts(value: object, keys: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
    """By the keys that lead to each, joined with dots."""
    if isinstance(value, dict) and _is_state_dict(value):
        return {".".join(keys): value}
    found: dict[str, dict[str, Any]] = {}
    if isinstance(value, dict | list | tuple) and len(keys) < 3:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not _NOT_WEIGHTS.search(str(name)):
                found |= _state_dicts(item, (*keys, str(name)))
    # In a list, an optimiser's state has no name but its own.
    return {} if isinstance(value, dict) and "param_groups" in value else found


def _choose(path: Path, loaded: object, key: str | None) -> tuple[str, dict[str, Tensor]]:
    found = _state_dicts(loaded)
    if not found:
        raise ValueError(
            f'"{path}" holds no state_dict of plain tensors. If it holds a whole module, which is '
            f"code, {_SAVE_ANEW}"
        )
    if key is None and len(found) == 1:
        [key] = found
    if key is None or key not in found:
        names = ", ".join(f'"{name}"' for name in found)
        raise ValueError(f'"{path}" has weights under {names}; choose one of those with --key')
    state = {name: item for name, item in found[key].items() if isinstance(item, Tensor)}
    for name, tensor in state.items():
        if tensor.is_quantized or tensor.is_complex() or tensor.is_meta or tensor.is_sparse:
            raise ValueError(f'"{name}" is no dense tensor of real numbers; save it as one')
    return key, state


def _untie(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and its other names as safetensors' save_model records them."""
    first: dict[object, str] = {}
    ties = {}
    for name, tensor in state.items():
        view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if (stored := first.setdefault(view, name)) != name:
            ties[name] = stored
    return {name: tensor for name, tensor in state.items() if name not in ties}, ties
