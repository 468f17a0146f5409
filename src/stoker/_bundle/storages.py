"""Tensors as views of storages, each of which is written once, and back."""

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch

from stoker._bundle import file
from stoker._bundle.manifest import View
from stoker._fx import names
from stoker._torch.tensors import storage_number


def to_views(
    tensors: Iterable[tuple[str, torch.Tensor]],
) -> tuple[dict[str, View], dict[str, memoryview]]:
    """The entries are the tensors' own memory, and keep it alive."""
    # Each storage is held here, or a tensor that is made later could come to have its address.
    groups: dict[int, tuple[torch.UntypedStorage, dict[str, View]]] = {}
    for name, tensor in tensors:
        tensor = tensor.resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        layout = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        view = View("", names.enum_name(tensor.dtype), *layout)
        groups.setdefault(storage_number(tensor), (storage, {}))[1][name] = view
    views: dict[str, View] = {}
    entries = {}
    for storage, own in groups.values():
        # Named after a tensor that is all of it, so that other readers find that tensor as it was.
        whole = [name for name in sorted(own) if file.is_whole(own[name], storage.nbytes())]
        entry = whole[0] if whole else f"stoker/storage/{min(own)}"
        entries[entry] = _memory(storage)
        views |= {name: msgspec.structs.replace(view, entry=entry) for name, view in own.items()}
    return views, entries


def _memory(storage: torch.UntypedStorage) -> memoryview:
    # Not through numpy, which would leave the user's storage unable to resize.
    array: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    array.owner = storage
    return memoryview(array).cast("B") if storage.nbytes() else memoryview(b"")


def from_views(
    views: Mapping[str, View], entries: Mapping[str, memoryview]
) -> dict[str, torch.Tensor]:
    storages: dict[str, torch.UntypedStorage] = {}
    tensors: dict[View, torch.Tensor] = {}
    # Outside inference mode, so that the tensors count their writes wherever they are used.
    with torch.inference_mode(False):
        for view in views.values():
            if view.entry not in storages:
                data = entries[view.entry]
                flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
                storages[view.entry] = flat.untyped_storage()
            tensor = torch.empty(0, dtype=getattr(torch, view.dtype), device="cpu")
            tensors[view] = tensor.set_(storages[view.entry], view.offset, view.sizes, view.strides)
    return {name: tensors[view] for name, view in views.items()}
