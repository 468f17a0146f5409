"""From a file to a Bundle."""

from collections.abc import Mapping
from pathlib import Path

from stoker import _settings
from stoker._bundle import file
from stoker._bundle.bundle import Bundle
from stoker._errors import BundleError, FormatError
from stoker._graph import codec
from stoker._log import warn_once
from stoker._protocol import messages
from stoker._torch import versions


def load(path: Path, options: Mapping[str, object] | None) -> Bundle:
    contents = file.read(path, public_keys := _settings.public_keys())
    manifest = contents.manifest
    # What the bundle was built with beats the environment, or its code would go unused.
    own = {"target": manifest.target, "precision": "full", **manifest.options}
    settings = _settings.for_running({**own, **(options or {})})
    if public_keys and not contents.signed:
        # A file that was stripped of its signature looks the same as one that never had any.
        message = (
            f"{path} is not signed, so nothing vouches for its weights and its graph;"
            " save it with STOKER_PUBLISH_KEY set"
        )
        if settings.strict:
            raise BundleError(message)
        warn_once(message, message)
    blobs = [name for variant in manifest.variants for name in variant.blobs.values()]
    notes = [name for variant in manifest.variants for name in variant.notes.values()]
    blobs += [name for name in notes if file.blob_name(name) in contents.entries]
    try:
        code = {name: contents.entries[name] for name in (file.GRAPH, *map(file.blob_name, blobs))}
        graph = codec.decode(messages.decompress(bytes(code[file.GRAPH]), codec.MAX_BYTES))
        if missing := {*filter(None, manifest.weights), *manifest.state} - contents.views.keys():
            raise KeyError(min(missing))
        if not versions.build():
            from stoker._bundle.arrays import ArrayRunner

            return Bundle(ArrayRunner(contents, graph, public_keys))
        from stoker._bundle import runner, storages

        weights = storages.from_views(contents.views, contents.entries)
        return Bundle(runner.Runner(manifest, graph, code, weights, settings))
    except KeyError as error:
        raise BundleError(f"{path} is malformed: it lacks {error}") from None
    except (FormatError, ValueError) as error:
        raise BundleError(f"{path} is malformed: {error}") from None
