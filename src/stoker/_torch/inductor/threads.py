"""Which of Inductor's loops are shared out among threads."""

import math
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_utils import cexpr_index

from stoker._torch.patches import patching, replaced

_REGION = "#pragma omp parallel"
# Fewer elements are done sooner than another thread could take its share.
_LEAST_ELEMENTS = 16384


@patching(cpp.CppKernel, "decide_parallel_depth")
def _sharing_only_long_loops(decide: Any) -> Any:
    """Dynamic threads would share out even a loop of eight elements. Where sizes vary, any of them
    may be the long one, and the outermost is often a batch of 1."""

    def parallel_depth(kernel: Any, most: Any, threads: int) -> Any:
        sizes = enumerate(kernel.call_ranges, 1)
        varying = [level for level, size in sizes if sympy.sympify(size).free_symbols]
        with config.patch({"cpp.dynamic_threads": bool(varying)}):
            found = decide(kernel, most, threads)
        if varying and not found.start_depth:
            wanted = min(varying[-1], len(kernel.call_ranges) - 1, most.parallel_depth)
            found.parallel_depth = max(found.parallel_depth, wanted)
        return found

    return parallel_depth


@patching(cpp.CppKernel, "codegen_loops_impl")
def _waking_threads_by_size(write_loops: Any) -> Any:
    """Loops whose sizes vary decide at each call whether they are worth the threads."""

    def loops(kernel: Any, nest: Any, code: Any, sharing: Any) -> None:
        fused = isinstance(nest.kernel, cpp.OuterLoopFusedKernel)
        kernels = [inner.get_kernel() for inner in nest.kernel.inner] if fused else [kernel]
        elements = sympy.sympify(sum(math.prod(each.call_ranges) for each in kernels))
        clause = ""
        if elements.free_symbols:
            clause = f" if ({cexpr_index(kernel.rename_indexing(elements))} >= {_LEAST_ELEMENTS})"
        # Loops that follow one another share a region, but only under the same condition.
        if clause != getattr(sharing, "clause", ""):
            sharing.close()
        sharing.clause, write = clause, sharing.code.writeline
        with replaced(
            sharing.code, "writeline", lambda t: write(t + clause if t == _REGION else t)
        ):
            write_loops(kernel, nest, code, sharing)

    return loops


PATCHES = (_sharing_only_long_loops, _waking_threads_by_size)
