import os

import hypothesis
import pytest
import torch
from support import Server, cli, forget

from deploy.local import tool

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")
for name in [name for name in os.environ if name.startswith("STOKER_")]:
    del os.environ[name]
# In a CUDA build, a first backward that came after some test's trace would start autograd's threads
# for a GPU, and no later test could have gradients traced in a fork.
torch.ones((), requires_grad=True).backward()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    # Collecting the tests has compiled what their modules decorate.
    forget()
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(autouse=True)
def home(server, tmp_path, monkeypatch):
    """Each test is a new client of the one warm server."""
    monkeypatch.setenv("STOKER_SERVER", server.url)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    yield tmp_path / "home"
    forget()


@pytest.fixture
def embedded(monkeypatch, home):
    monkeypatch.delenv("STOKER_SERVER")
    yield
    assert cli("stop", STOKER_HOME=home).returncode == 0


@pytest.fixture(scope="session")
def programs(request):
    """Skips a test whose programs are missing. A run of all tests may skip none."""

    def need(*names):
        for name in (name for name in names if not tool(name)):
            stop = pytest.skip if request.config.getoption("markexpr") else pytest.fail
            stop(f"{name} is not installed; see scripts/setup-tools")

    return need


@pytest.fixture
def warnings_given(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.name == "stoker"]
