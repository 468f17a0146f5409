"""A trace's guards, as one process runs them. Every one is checked at every call."""

import marshal
from typing import Any

from stoker._log import log
from stoker._targets.inductor.libraries import Helpers
from stoker._torch.guards import conditions, identity
from stoker._torch.guards.pins import Pins
from stoker._tracing.record import Record


class Guards:
    def __init__(self, record: Record, scope: dict[str, Any]) -> None:
        self.expected = record.assumptions
        self.identities = conditions.Identities(record.fingerprints)
        namespace = conditions.namespace(scope, record.constants, self.identities)
        exec(marshal.loads(record.guards), namespace)
        # Taken out, since a cycle would keep a dropped model until the next full collection.
        self._holds, self._failure, self._assumed = map(
            namespace.pop, ("holds", "failure", "assumed")
        )
        # The reads that the assumptions were last worked out from, and whether they held.
        self._latest: tuple[Pins, bool] | None = None

    def hold(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            # Only the lines in Python can tell which object a fingerprint stands for.
            call, run = (function, args, kwargs), Helpers.run_guards
            if not (self._latest and run and self._holds(run, *call)) and self._failure(*call):
                return False
            if (latest := self._latest) is None or not latest[0].hold():
                values = self._assumed(*conditions.pinning(pins := Pins()))
                found = [identity.fingerprint(value, pins) for value in values]
                latest = self._latest = pins, found == self.expected
            return latest[1]
        except Exception:
            # As in Dynamo, a value that cannot be reached fails its guard.
            log.debug("stoker: a guard could not be checked", exc_info=True)
            return False

    def failure(self, *call: Any) -> list[Any] | None:
        """The number of the first line that fails, and then the values that it is about."""
        try:
            return self._failure(*call)  # type: ignore[no-any-return]
        except (LookupError, AttributeError) as error:
            return [-1, f"{error.args[0] if error.args else error!r:.80}"]
