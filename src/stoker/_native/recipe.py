"""Making a variant's prepared tensors from a model's weights.

Each weight is read from a copy, or from its file, and the checksum of that is compared. So whatever
is written meanwhile, the tensors are exactly those of the checksums that they are kept with.
"""

import itertools
import weakref
from collections.abc import Hashable, Mapping

import torch

from stoker._background.tasks import runner
from stoker._fx.interpret import Uncompiled
from stoker._graph import codec, model
from stoker._graph.model import Tensor
from stoker._kernels.formats.table import Packing
from stoker._native import mapped, overlap, pages
from stoker._native.weights import checksum, identity
from stoker._protocol import key
from stoker._targets.inductor.packer import Packer

# Prepared tensors by how and from what they were made, so that a model's graphs share them.
_shared: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()


class Recipe:
    def __init__(self, blobs: Mapping[str, bytes]) -> None:
        self._graph, self._pack = codec.decode(blobs["prepare"]), Packer(blobs["library"])
        self._packings = codec.unpack(blobs["packings"], tuple[Packing, ...], "list of packings")
        self.layouts = tuple(packing.layout for packing in self._packings)
        # Those of the graph's inputs that it reads.
        self.places = [at for at, spec in enumerate(self._graph.inputs) if isinstance(spec, Tensor)]

    def follow(
        self, weights: Mapping[int, torch.Tensor], sums: Mapping[int, int]
    ) -> list[torch.Tensor] | None:
        """None if a weight no longer has its checksum."""
        tensors, arena, outputs = [], pages.Arena(self.layouts), iter(self._graph.body.outputs)
        for packing in self._packings:
            places, block = model.cone(
                self._graph.body, (*itertools.islice(outputs, packing.parts),)
            )
            runner.give_way()
            used, expected = [weights[at] for at in places], [sums[at] for at in places]
            name = (key.digest(codec.pack((block, packing))), identity(used), *expected)
            if (tensor := _shared.get(name)) is None:
                sources = [*map(_source, used, expected)]
                if any(source is None for source in sources):
                    return None
                [parts], tensor = Uncompiled(block)(sources), arena.empty(packing.layout)
                if packing.format:
                    self._pack(parts, packing.format, packing.taps, tensor)
                else:
                    tensor.copy_(*parts)
                tensor = _shared.setdefault(name, tensor)
            tensors.append(tensor)
        return tensors


def _source(weight: torch.Tensor, expected: int) -> torch.Tensor | None:
    if expected < 0:
        return mapped.alias(weight) if checksum(weight) == expected else None
    copy = overlap.copy_of(weight)
    return copy if checksum(copy) == expected else None
