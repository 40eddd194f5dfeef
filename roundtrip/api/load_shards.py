"""`load_shards`: filling a model on the meta device, a shard at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from roundtrip._torch import TorchDispatchMode, tree_leaves, tree_map_only
from roundtrip.api.load import load
from roundtrip.errors import RoundtripError
from roundtrip.ir.program import join
from roundtrip.onnx import io
from roundtrip.tracer.introspection.unwrapping import unwrapped_path


def load_shards(
    model: nn.Module,
    source: io.Source,
    *,
    device: str | torch.device | None = None,
    fuse: bool | None = None,
    dequantize: bool = False,
) -> None:
    """Give values to a model that was loaded with `device="meta"`. Each rank reads only its own shards.

    Tensors that have values already, such as a new head's, stay as they are. Make the optimiser afterwards.

    Args:
        device: Where the tensors go. By default the device mesh's type, or the CPU if nothing is sharded.
        fuse: What `load` was given.
        dequantize: What `load` was given.

    >>> roundtrip.save(nn.Linear(4, 2), "m.onnx", torch.randn(3, 4))
    >>> model = roundtrip.load("m.onnx", device="meta")
    >>> # Under torchrun, `fully_shard(model)` goes here.
    >>> roundtrip.load_shards(model, "m.onnx")
    """
    empty = [slot for slot in _slots(model) if slot[-1].is_meta]
    meshes = (tensor.device_mesh.device_type for *_, tensor in empty if isinstance(tensor, DTensor))
    target = torch.device(next(meshes, "cpu") if device is None else device)
    filled: dict[int, torch.Tensor] = {}
    with io.read(source) as file, torch.no_grad():
        with _Recorder(file) as recorder:
            again = load(file, fuse=fuse, device="meta", dequantize=dequantize)  # type: ignore[arg-type]
        _check_lists(model, again)
        originals = {path: tensor for path, *_, tensor in _slots(again)}
        for path, _, _, tensor in empty:
            if path not in originals or originals[path].shape != tensor.shape:
                raise RoundtripError(
                    f"{file.name} has no `{path}` of shape {tuple(tensor.shape)}. The model is unchanged. "
                    "Pass the options that `load` got, and give added or resized layers values of their own."
                )
            if id(tensor) not in filled:
                filled[id(tensor)] = _filled(tensor, partial(recorder.read_part, originals[path]), target)
    for _, home, name, tensor in empty:
        home[name] = filled[id(tensor)]


def _check_lists(model: nn.Module, original: nn.Module) -> None:
    """Tensors are found by path, and taking a block out of a list renumbers those after it."""
    lists = nn.Sequential | nn.ModuleList | nn.ParameterList
    lengths = {path: len(module) for path, module in original.named_modules() if isinstance(module, lists)}
    for path, module in model.named_modules():
        if isinstance(module, lists) and len(module) < lengths.get(unwrapped_path(path), 0):
            raise RoundtripError(
                f"`{path or 'the model'}` is shorter than in the file, so its weights cannot be matched. The "
                "model is unchanged. Edit a model that has its values, save it, and shard that file."
            )


def _slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    """Each parameter, buffer and constant: its path, the dict that holds it, its key there, and itself."""
    for path, module in model.named_modules():
        path = unwrapped_path(path)
        for home in (module._parameters, module._buffers, vars(module)):
            for name, item in home.items():
                if isinstance(item, torch.Tensor):
                    yield join(path, name), home, name, item


def _filled(
    empty: torch.Tensor, read: Callable[[list[slice], torch.Tensor], None], device: torch.device
) -> torch.Tensor:
    if isinstance(empty, DTensor):
        (chunk,) = empty.__create_chunk_list__()
        local = torch.empty_like(empty.to_local(), device=device)
        read([slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes)], local)
        result: torch.Tensor = DTensor.from_local(
            local, empty.device_mesh, empty.placements, shape=empty.shape, stride=empty.stride()
        )
    else:
        result = torch.empty_like(empty, device=device)
        read([slice(None)] * empty.ndim, result)
    return nn.Parameter(result, empty.requires_grad) if isinstance(empty, nn.Parameter) else result


class _Recorder(TorchDispatchMode):
    """Records how each meta tensor is computed during a load, so that it can be materialised alone."""

    def __init__(self, file: io.OnnxFile) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.file = file
        # For each storage: the operator that made it, its arguments, and which of its results it was.
        self.recipes: dict[torch.UntypedStorage, tuple[Any, Any, int] | None] = {}
        self.stored: dict[torch.UntypedStorage, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for index, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                if func._schema.is_mutable or "empty" in func.name():
                    self.recipes[tensor.untyped_storage()] = None
                else:
                    self.recipes.setdefault(tensor.untyped_storage(), (func, (args, kwargs or {}), index))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.stored = {entry[0].untyped_storage(): entry for entry in self.file.meta_tensors}

    def read_part(self, tensor: torch.Tensor, window: Sequence[slice], target: torch.Tensor) -> None:
        if entry := self.stored.get(tensor.untyped_storage()):
            whole, proto, axes = entry
            if (tensor.shape, tensor.stride(), tensor.dtype) == (whole.shape, whole.stride(), whole.dtype):
                stored_order = [list(axes).index(axis) if axes else axis for axis in range(whole.ndim)]
                self.file.read_part(proto, [window[at] for at in stored_order], target.permute(stored_order))
                return
        target.copy_(self.whole(tensor)[tuple(window)])

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        storage = tensor.untyped_storage()
        if storage in self.stored:
            _, proto, axes = self.stored[storage]
            (base,) = self.file.tensors([proto], "cpu", {0: axes} if axes else None)
        elif recipe := self.recipes.get(storage):
            func, arguments, index = recipe
            args, kwargs = tree_map_only(torch.Tensor, self.whole, arguments)
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
            base = tree_leaves(func(*args, **kwargs))[index]
        else:
            raise RoundtripError(
                f"cannot read {self.file.name} a tensor at a time. Load it whole once, and save it again."
            )
        real = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return real.set_(base.untyped_storage(), int(tensor.storage_offset()), tensor.shape, tensor.stride())
