"""From a file to a Bundle."""

from collections.abc import Mapping
from pathlib import Path

from stoker import _settings
from stoker._bundle import file, storages
from stoker._bundle.bundle import Bundle
from stoker._bundle.runner import Runner
from stoker._errors import BundleError, FormatError
from stoker._graph import codec, protocol


def load(path: Path, options: Mapping[str, object] | None) -> Bundle:
    contents = file.read(path)
    manifest = contents.manifest
    settings = _settings.read({"target": manifest.target, **manifest.options, **(options or {})})
    blobs = [name for v in manifest.variants for name in (*v.blobs.values(), *v.notes.values())]
    try:
        code = {name: contents.entries[name] for name in (file.GRAPH, *map(file.blob_name, blobs))}
        graph = codec.decode(protocol.decompress(bytes(code[file.GRAPH]), codec.MAX_BYTES))
        weights = storages.from_views(contents.views, contents.entries)
        if missing := {*filter(None, manifest.weights), *manifest.state} - weights.keys():
            raise KeyError(min(missing))
        return Bundle(Runner(manifest, graph, code, weights, settings))
    except KeyError as error:
        raise BundleError(f"{path} is malformed: it lacks {error}") from None
    except (FormatError, ValueError) as error:
        raise BundleError(f"{path} is malformed: {error}") from None
