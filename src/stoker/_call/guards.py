"""A trace's guards, as one process runs them."""

import contextlib
import marshal
import os
from pathlib import Path
from typing import Any

from stoker._log import log
from stoker._torch.guards import conditions, identity
from stoker._torch.guards.watch import Watch
from stoker._tracing.record import Record


class Guards:
    def __init__(self, record: Record, scope: dict[str, Any], path: Path | None = None) -> None:
        self.expected, self.path = record.assumptions, path
        self.identities = conditions.Identities(record.fingerprints)
        namespace = conditions.namespace(scope, record.constants, self.identities)
        exec(marshal.loads(record.guards), namespace)
        # Taken out, since a cycle would keep a dropped model until the next full collection.
        self._arguments, self._model = namespace.pop("arguments"), namespace.pop("model")
        self._unsteady, self._assumed = namespace.pop("unsteady", None), namespace.pop("assumed")
        # They are about the objects that the guards find, so they wait until the guards first hold.
        self._assumptions_hold: bool | None = None
        self._watch: Watch | None = None
        # Making a watch takes as long as several checks, so each waits for more of those.
        self._unwatched, self._patience = 0, 2

    def hold(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            found = self._arguments(function, args, kwargs)
            if type(found) is list or not self._model_holds(function, args, kwargs, *found):
                return False
            if self._assumptions_hold is None:
                values = self._assumed(function, args, kwargs)
                self._assumptions_hold = [*map(identity.fingerprint, values)] == self.expected
                if self._assumptions_hold and self.path:
                    # The least recently used traces are evicted first.
                    with contextlib.suppress(OSError):
                        os.utime(self.path)
            return self._assumptions_hold
        except Exception:
            # As in Dynamo, a value that cannot be reached fails its guard.
            log.debug("stoker: a guard could not be checked", exc_info=True)
            return False

    def failure(self, *call: Any) -> list[Any] | None:
        """The number of the first line that fails, and then the values that it is about."""
        try:
            found = self._arguments(*call)
            found = found if type(found) is list else self._model(*call, *found)
        except (LookupError, AttributeError) as error:
            return [-1, f"{error.args[0] if error.args else error!r:.80}"]
        return found if type(found) is list else None

    def _model_holds(self, *given: Any) -> bool:
        if self._unsteady is None:
            return type(self._model(*given)) is not list
        state = (watch := self._watch) and watch.read()
        if watch and state == watch.trusted and self._unsteady(watch, *given) is True:
            return True
        if type(found := self._model(*given)) is list:
            return False
        if watch is None or not watch.adopt(state, *found):
            self._watch, self._unwatched = None, self._unwatched + 1
            if self._unwatched >= self._patience:
                self._watch, self._unwatched = Watch(*found), 0
                self._patience = min(2 * self._patience, 256)
        return True
