"""Which torch is installed, and whether stoker knows it. Importing this does not import torch."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 16)
SUPPORTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


@functools.cache
def _fields() -> dict[str, str]:
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.origin is None:
        return {}
    source = Path(spec.origin).with_name("version.py").read_text()
    found = re.findall(r"^(__version__|git_version|cuda)\b.*?= (.*)$", source, re.MULTILINE)
    return {name: ast.literal_eval(value) for name, value in found}


def build() -> str:
    """The installed torch's version and commit, or "" if there is none."""
    fields = _fields()
    return f"{fields['__version__']}@{fields['git_version'][:12]}" if fields else ""


def has_cuda() -> bool:
    return bool(_fields().get("cuda"))


def since(minor: int) -> bool:
    """Whether the installed torch is 2.`minor` or later."""
    return tuple(map(int, re.findall(r"\d+", build())[:2])) >= (2, minor)


def is_supported(build: str) -> bool:
    """Patch releases are. A nightly or a release candidate is not yet the version that it names."""
    found = re.match(r"(\d+)\.(\d+)\.\d+(\.post\d+)?[+@]", build)
    return found is not None and OLDEST <= (int(found[1]), int(found[2])) <= NEWEST
