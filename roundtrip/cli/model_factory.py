"""A torch model, from a name on the command line and a file of weights."""

import ast
import inspect
import os
import pickle
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import typer

from roundtrip.errors import RoundtripError

if TYPE_CHECKING:
    from torch import nn


def make_model(target: str, arguments: list[str]) -> "nn.Module":
    return _make(_resolve(target), _keywords(arguments), target)


def _resolve(target: str) -> Any:
    home, _, name = target.rpartition(":")
    if not home or not all(part.isidentifier() for part in name.split(".")):
        raise typer.BadParameter(
            f"{target!r} does not say what to export. Write script.py:name or module:name."
        )
    # As `python script.py` and `python -m module` do.
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)) if home.endswith(".py") else os.getcwd())
    if not home.endswith(".py"):
        return pkgutil.resolve_name(target)
    script = _run(Path(home))
    try:
        return attrgetter(name)(script)
    except AttributeError:
        raise typer.BadParameter(f"{home} does not define {name!r} outside its `__main__` block.") from None


def _run(script: Path) -> ModuleType:
    """Run a script as a module that stays imported, since libraries look up a class's module."""
    if not script.is_file():
        raise typer.BadParameter(f"there is no script {script}.")
    name = "exported_script" if script.stem in sys.modules or "." in script.stem else script.stem
    spec = spec_from_file_location(name, script)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    # A script that parses its arguments would find ours.
    ours, sys.argv = sys.argv, [str(script)]
    try:
        spec.loader.exec_module(module)
    except SystemExit as error:
        raise typer.BadParameter(
            f"{script} exits. Put what it runs under `if __name__ == '__main__'`."
        ) from error
    finally:
        sys.argv = ours
    return module


def _keywords(arguments: list[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for argument in arguments:
        key, equals, keywords[key] = argument.partition("=")
        if not equals:
            raise typer.BadParameter(f"--arg {argument} has no value. Write KEY=VALUE.")
        # A value that is not a Python literal stays a string.
        with suppress(ValueError, SyntaxError):
            keywords[key] = ast.literal_eval(keywords[key])
    return keywords


def _make(found: Any, keywords: dict[str, Any], target: str) -> "nn.Module":
    from torch import nn

    if callable(found) and (keywords or not isinstance(found, nn.Module)):
        try:
            inspect.signature(found).bind(**keywords)
        except TypeError as error:
            raise typer.BadParameter(f"{target}: {error}. Give its keywords with --arg KEY=VALUE.") from error
        if isinstance(found, nn.Module):
            raise typer.BadParameter(f"{target} is a module already, so it takes no --arg.")
        found = found(**keywords)
    if not isinstance(found, nn.Module):
        raise typer.BadParameter(f"{target} gives a {type(found).__name__}, and not a torch.nn.Module.")
    return found


def load_checkpoint(model: "nn.Module", path: Path) -> None:
    import safetensors.torch
    import torch

    try:
        if path.suffix == ".safetensors":
            # This one knows that such files hold a tied weight once.
            safetensors.torch.load_model(model, path)
        else:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            model.load_state_dict(_state_in(checkpoint, list(model.state_dict()), path))
    except pickle.UnpicklingError as error:
        raise RoundtripError(
            f"cannot use the weights in {path}: it is no checkpoint, or holds objects that would have to be "
            "unpickled. Write it with `torch.save(model.state_dict(), path)`."
        ) from error
    except RoundtripError:
        raise
    except Exception as error:
        raise RoundtripError(f"cannot use the weights in {path}: {error}") from error


def _state_in(checkpoint: Mapping[str, Any], names: list[str], path: Path) -> Mapping[str, Any]:
    """A training checkpoint keeps the weights under some key, and wrappers put a prefix before each name."""
    inner = {key: item for key, item in checkpoint.items() if isinstance(item, Mapping)}
    fitting = {}
    for key, state in {"": checkpoint, **inner}.items():
        if names and len(state) == len(names) and all(isinstance(name, str) for name in state):
            prefix = max(state, key=len)[: -len(max(names, key=len))]
            if {prefix + name for name in names} == set(state):
                fitting[key] = {name: state[prefix + name] for name in names} if prefix else state
    if len(fitting) > 1:
        raise RoundtripError(f"{path} has weights under each of {list(fitting)}. Save the ones to use alone.")
    # If none fits, torch lists the names that are amiss.
    return next(iter(fitting.values()), inner.get("state_dict") or inner.get("model") or checkpoint)
