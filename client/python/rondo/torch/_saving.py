"""Writes a PyTorch module as the files of a model."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rondo.torch._files import replace

_OLDEST_TORCH = "2.10"
_ENDINGS = (".safetensors", ".onnx")
# The config's keys that are a user's choice, and say nothing of the layers.
_SETTINGS = {"precision", "versions", "expectsSequences", "expects_sequences"}
_SETTINGS |= {"batchFirst", "batch_first"}
# Those that follow from the arguments of `save`. Any other is written by hand.
_DERIVED = {"precision", "before", "recurrent", "after", "ignore", "state", "held"}
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|(?://|#)[^\r\n]*|/\*.*?\*/', re.DOTALL)


def save(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    precision: Literal["f32", "f16", "bf16"] | None = None,
    example: Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    state: Mapping[str, str] | Sequence[str] = (),
    held: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes the module to `path`, and its config where the server looks. Returns that.

    `path` is DIR/NAME.onnx, or with versions DIR/NAME/VERSION/model.onnx. It may end in
    .safetensors where the module is one recurrent stack with plain layers around it. `example` has
    forward's arguments, in order or by name, and is needed where that takes more than a batch of
    sequences. For a module that computes one step, `state` maps inputs to the outputs that are
    their next values, or just lists the inputs. `held` lists the inputs that a sequence sets once.

    A version that does not fit the config of the model's others gets one in its own folder.
    ValueError refuses a module that branches on values or cannot be captured, and one that would
    lose a key of that config which was written by hand.
    """
    path = Path(path)
    if path.suffix not in _ENDINGS:
        raise ValueError(f'the path is "{path}"; it needs to end in .safetensors or .onnx')
    if precision not in (None, "f32", "f16", "bf16"):
        raise ValueError(f'the precision is {precision!r}; there are "f32", "f16" and "bf16"')
    if not isinstance(module, nn.Module):
        raise TypeError(f"save needs an nn.Module, not {type(module).__name__}")
    if (state or held) and path.suffix != ".onnx":
        raise ValueError("state and held are for a path that ends in .onnx")
    if torch.__version__ < _OLDEST_TORCH:
        raise ImportError(f"save needs PyTorch {_OLDEST_TORCH} or later, not {torch.__version__}")
    for name, weight in module.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f'"{name}" is not finite, so no server would load it')
    from rondo.torch import _formats  # It imports much of PyTorch, which Remote does not need.

    module = getattr(module, "_orig_mod", module)  # From torch.compile.
    config_path, shared = _find_config(path)
    present = _read_config(config_path)
    if path.suffix == ".onnx":
        parts, own = _formats.as_onnx(module, example, state, held)
    else:
        parts, own = _formats.as_safetensors(module, example, present if shared else {})
    config = ({"precision": precision} if precision else {}) | own
    if shared and _fits(path, config_path, present, config):
        config = present
    elif shared:
        config_path, shared = path.with_name("config.json"), False
        config = {key: present[key] for key in present if key in _SETTINGS - {"versions"}} | config
    else:
        config = {key: present[key] for key in present if key in _SETTINGS} | config
    path.parent.mkdir(parents=True, exist_ok=True)
    # The weights come last, since without a config they may load as another model.
    if not shared:
        replace(config_path, [json.dumps(config).encode(), b"\n"])
    replace(path, parts)
    return config


def _is_in_version_folder(weights: Path) -> bool:
    return weights.stem == "model" and weights.parent.name.isdecimal()


def _find_config(weights: Path) -> tuple[Path, bool]:
    """Where the server looks for it, and whether other versions depend on it."""
    versioned = _is_in_version_folder(weights)
    folder = weights.parent.parent.absolute() if versioned else weights.with_suffix("")
    flats = [one for one in _weights_in(folder.parent) if one.stem == folder.name]
    sharing = [one for one in folder.glob("[0-9]*") if not (one / "config.json").exists()]
    others = [*flats, *(one for version in sharing for one in _weights_in(version))]
    if versioned:
        clashes = int(weights.parent.name) <= 1 and bool(flats)
    else:
        clashes = (folder / "1").is_dir() or (folder / "config.json").exists()
    if clashes:
        raise ValueError(
            f'"{flats[0] if flats else weights}" would clash with the versions in "{folder}"; save '
            "it there under a later number, or under another name"
        )
    if (first := weights.with_suffix(".safetensors")) != weights and first.exists():
        raise ValueError(f'"{first}" would be served in place of "{weights}"; remove it first')
    if versioned and (own := weights.with_name("config.json")).exists():
        return own, False
    config = Path(f"{folder}.json") if flats or not versioned else folder / "config.json"
    replaced = {weights.absolute()}
    # It is served in place of an ONNX file of its name, but does not overwrite that one's config.
    if weights.exists() or not config.exists():
        replaced.add(weights.with_suffix(".onnx").absolute())
    return config, any(other.absolute() not in replaced for other in others)


def _weights_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in _ENDINGS]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig") if path.exists() else "{}"
        return dict(json.loads(_STRING_OR_COMMENT.sub(r"\1", text)))
    except (TypeError, ValueError) as error:
        raise ValueError(f'"{path}" is no config ({error}); mend or remove it') from None


def _fits(weights: Path, path: Path, present: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the shared config will do. Raises where one of the version's own would not either."""
    differing = [
        key
        for key in sorted(
            {key for key in present.keys() - _SETTINGS if present[key]} | config.keys()
        )
        if config.get(key) != present.get(key, "f32" if key == "precision" else None)
    ]
    for key in differing:
        if key not in _DERIVED or not _is_in_version_folder(weights):
            raise ValueError(
                f'the model\'s other versions share "{path}", whose "{key}" is {present.get(key)}; '
                f"this one needs {config.get(key)}, so change that, or save it under another name"
            )
    return not differing
