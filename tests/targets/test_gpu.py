"""What can be checked of CUDA graphs without a GPU."""

import pytest
import torch
from msgspec.structs import replace
from support import graph_of, native, only_native_calls, request_for

from stoker import _settings, _targets
from stoker._client.fetch import Fetch
from stoker._client.http import Client
from stoker._errors import BuildError
from stoker._graph.expr import Sym
from stoker._graph.model import Tensor


def test_a_cuda_graph_is_keyed_by_capability_and_needs_that_gpu():
    request = request_for(replace(graph_of(), inputs=(Tensor("float32", (4,), (1,), "cuda"),)))
    old, new = (replace(request.parts, gpu=gpu) for gpu in ("sm_10", "sm_11"))
    assert old.key != new.key
    client, request = Client(_settings.read()), replace(request, parts=old)
    with pytest.raises(BuildError, match="needs a worker with a GPU of capability sm_10"):
        Fetch(client, request, [request.platform], lambda: 0, lambda *_: None).run()


@pytest.mark.slow
def test_the_runtime_that_gpus_use_works_on_a_cpu(monkeypatch, tmp_path):
    from stoker._targets.inductor import build

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graph = replace(graph_of(), symbols=(2,), inputs=(Tensor("float32", (Sym(0),), (1,)),))
    built = build.build_with_stock_runtime(graph, request_for(graph, (5,)))
    run, x = _targets.load("inductor", graph, built.blobs)((9,)), torch.randn(9)
    torch.testing.assert_close(run([x]), [x.sin()])
    assert run([x.double()]) is None and run([torch.randn(18)[::2]]) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    x = torch.randn(64, 64, device="cuda")
    with only_native_calls():
        torch.testing.assert_close(native(lambda x: (x @ x).relu())(x), (x @ x).relu())
