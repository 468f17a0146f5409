"""What a trace assumes of its inputs' memory, and Dynamo does not guard."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from stoker._torch.tensors import has_storage, storage_number


def signature_reader(
    tensors: Sequence[int], written: Collection[int], offsets: bool
) -> Callable[[Sequence[Any]], Hashable] | None:
    """A function of the inputs that must give what it gave for the trace. None if anything goes.

    A functional graph is right only if its written inputs share memory exactly as they did, and
    one that addresses storage only at the same offsets.
    """
    if not offsets and (not written or len(tensors) < 2):
        return None
    written_at = [at for at, place in enumerate(tensors) if place in written]

    def signature(args: Sequence[Any]) -> Hashable:
        storages = [storage_number(args[place]) for place in tensors] if written_at else []
        shared = []
        if len(set(storages)) < len(storages):
            targets = {storages[at] for at in written_at}
            for place, storage in zip(tensors, storages):
                if storage in targets and storages.count(storage) > 1:
                    shared.append((place, storages.index(storage), *layout(args[place])))
        starts = [args[place].storage_offset() for place in tensors] if offsets else ()
        return tuple(shared), tuple(starts)

    return signature


def may_overlap(a: Any, b: Any) -> bool:
    """Whether both are tensors, and the stretches of memory that they span meet."""
    if not (has_storage(a) and has_storage(b) and a.numel() and b.numel()):
        return False
    distance = b.data_ptr() - a.data_ptr()
    return -span(b) * b.itemsize < distance < span(a) * a.itemsize


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return last + 1 if tensor.numel() else 0


def copy_of(tensor: torch.Tensor, whole: bool = False) -> torch.Tensor:
    """With the same strides and bytes. A `whole` copy has all the storage, and its offset."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize if whole else span(tensor)
    with torch.inference_mode(False), torch.no_grad():
        memory = tensor.detach().as_strided([size], [1], 0 if whole else None)
        # `clone` would turn a boolean's byte of 255 into 1.
        bits = memory.view(torch.uint8) if memory.dtype == torch.bool else memory
        offset = tensor.storage_offset() if whole else 0
        return bits.clone().view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)


def layout(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and has_storage(value)
