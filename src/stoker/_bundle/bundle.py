"""The public face of a bundle. Importing this is cheap."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from stoker._paths import typed

if TYPE_CHECKING:
    from stoker._bundle.arrays import ArrayRunner
    from stoker._bundle.runner import Runner


class Bundle:
    """A model that needs no source, server or compiler. `export` and `load` make one."""

    def __init__(self, runner: Runner | ArrayRunner) -> None:
        self._runner = runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.call(args, kwargs)

    def state_dict(self) -> dict[str, Any]:
        """The parameters and persistent buffers. They are the bundle's own, not copies."""
        return {name: self._runner.weights[name] for name in self._runner.manifest.state}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. It may be the file that this bundle was loaded from.

        With STOKER_PUBLISH_KEY, the whole file is signed.
        """
        from stoker import _settings
        from stoker._bundle import file

        file.write(typed(path), self._runner.contents, _settings.publish_key())

    def __repr__(self) -> str:
        manifest = self._runner.manifest
        platforms = ", ".join(variant.platform for variant in manifest.variants)
        return f"<stoker.Bundle {manifest.name} for {platforms or 'no platform'}>"
