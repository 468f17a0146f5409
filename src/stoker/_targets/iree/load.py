"""The client's half, which needs only IREE's runtime. Imports no torch."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from iree import runtime

from stoker._targets.mlir.plan import Executable

_instance: Any = runtime.VmInstance()
_creating = threading.Lock()
# DLPack's number for a CPU.
_CPU = 1


@functools.cache
def _device(process: int, threads: int) -> Any:
    """One for each process, since a forked child has none of its parent's threads."""
    if threads == 1:
        return runtime.get_device("local-sync")
    with _creating:
        runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
        return runtime._binding.create_hal_driver("local-task").create_default_device()


def executable(blobs: Mapping[str, bytes], threads: int) -> Executable:
    module = runtime.VmModule.copy_buffer(_instance, blobs["module.vmfb"])
    main = module.lookup_function("main")
    # A context serves one call at a time, so there are as many as calls have overlapped.
    idle: dict[Any, list[Any]] = {}

    def context_for(device: Any) -> Any:
        try:
            return idle.setdefault(device, []).pop()
        except IndexError:
            return runtime.VmContext(
                _instance, [runtime.create_hal_module(_instance, device), module]
            )

    def run(sizes: Sequence[int], tensors: Sequence[Any], threads: int) -> list[Any]:
        device = _device(os.getpid(), threads)
        given, results = runtime.VmVariantList(len(sizes) + len(tensors)), runtime.VmVariantList(8)
        for size in sizes:
            given.push_int(size)
        for tensor in tensors:
            given.push_ref(device.from_dlpack_capsule(tensor.__dlpack__()))
        context = context_for(device)
        context.invoke(main, given, results)
        idle[device].append(context)
        views = (results.get_as_object(at, runtime.HalBufferView) for at in range(len(results)))
        return [device.create_dlpack_capsule(view, _CPU, 0) for view in views]

    first = _device(os.getpid(), threads)
    idle[first] = [context_for(first)]
    return run
