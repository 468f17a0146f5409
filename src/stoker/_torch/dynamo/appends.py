"""Lists that a call only appends to, as a hook does that collects activations.

Dynamo guards such a list's length, and so would trace again at every call. Here it never sees the
contents: the appends are replayed, and any other use of the list ends the attempt.
"""

from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ListVariable, base, builder

from stoker._torch.patches import Patch


class WasRead(BaseException):
    """Its argument is the id of the list."""


class _Unseen:
    """Stands in for the list's items."""

    def __init__(self, address: int, source: Any, output: Any) -> None:
        self._address, self._source, self._output = address, source, output

    def append(self, item: Any) -> None:
        # Dynamo makes these calls after the graph, in order.
        self._output.root_tx.debug_locals.append((AttrSource(self._source, "append"), [item]))

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def _read(self, *_: Any) -> NoReturn:
        raise WasRead(self._address)

    __len__ = __iter__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = _read
    __eq__ = __iadd__ = __add__ = clear = copy = insert = pop = remove = reverse = sort = _read
    __hash__ = object.__hash__


def changed_lists() -> set[int]:
    """The ids of the lists that the call being traced has found, and changed."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return {
        address
        for address, variable in effects.id_to_variable.items()
        if type(variable) is ListVariable and variable.source and effects.is_modified(variable)
    }


def unseen(lists: Collection[int]) -> Patch:
    def wrapping(wrap: Any) -> Any:
        def wrapped(self: Any, value: Any) -> Any:
            if type(value) is not list or id(value) not in lists:
                return wrap(self, value)
            self.install_guards(GuardBuilder.TYPE_MATCH)
            variable: Any = ListVariable(
                [], source=self.source, mutation_type=base.ValueMutationExisting()
            )
            variable.items = _Unseen(id(value), self.source, self.tx.output)
            return variable

        return wrapped

    return Patch(builder.VariableBuilder, ("_wrap",) * bool(lists), wrapping)
