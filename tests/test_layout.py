"""What depends on torch's version stays in `_torch`, so that a new torch is met in one folder."""

import ast
import re
from pathlib import Path

import pytest

import stoker

ROOT = Path(stoker.__file__).parent
OUTSIDE = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for path in sorted(ROOT.rglob("*.py"))
    if path.relative_to(ROOT).parts[0] != "_torch"
}
# Python's own, and those of IREE and XLA.
NOT_TORCHS = {"_bootstrap", "_module_locks", "_forkserver", "_forkserver_pid", "_fields"}
NOT_TORCHS |= {"_lru_cache_wrapper", "_asdict", "_replace", "_exit", "_binding"}
UNSTABLE = re.compile(r"torchgen|unittest\.mock|torch\.fx\.experimental|torch(\.\w+)*\._[^_]")
INNER = re.compile(r"\.node\.(hint|expr|shape_env)$|^torch\.(__version__|version)$")
SPELLED = re.compile(r"torch\._[\w.]+|_(torch)?dynamo_\w*|2\.1\d\.\d")


def own_names(trees):
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) in ("self", "runner"))


def private_uses(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            names = [f"{module}.{each.name}" if module else each.name for each in node.names]
            yield from filter(UNSTABLE.match, names)
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            # ATen's operators are the graph's vocabulary, which the allow-list governs.
            if re.search(r"\baten\.\w+$", text) or node.attr.startswith("_stoker"):
                continue
            private = re.match("_[^_]", node.attr) and node.attr not in own
            if private or UNSTABLE.match(text) or INNER.search(text):
                yield text
        elif isinstance(node, ast.Constant) and SPELLED.fullmatch(str(node.value)):
            yield node.value


def test_private_names_patches_and_versions_are_in_one_folder():
    own = {*own_names(OUTSIDE.values()), *NOT_TORCHS}
    found = {name: sorted(set(private_uses(tree, own))) for name, tree in OUTSIDE.items()}
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from torch._dynamo import config",
        "from torch.utils import _pytree",
        "import torch.fx.experimental.symbolic_shapes",
        "from unittest.mock import patch",
        "torch._C._storage_address(x)",
        "x._version",
        "size.node.hint",
        "torch.__version__ > '2.14'",
        "sys.modules['torch._dynamo']",
    ],
)
def test_each_way_to_reach_one_is_noticed(line):
    assert list(private_uses(ast.parse(line), NOT_TORCHS))
