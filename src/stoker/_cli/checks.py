"""What `stoker doctor` looks at."""

import shutil
import subprocess
import sys
import tempfile

import msgspec

from stoker import _settings, _targets
from stoker._errors import BuildError, SettingError, StokerError
from stoker._protocol import gpus, platform
from stoker._protocol.messages import no_worker_has
from stoker._settings import Settings
from stoker._supply.http import Client
from stoker._torch import versions
from stoker._worker import sandbox

_LOW_DISK = 200_000_000


class Finding(msgspec.Struct):
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def run_all() -> list[Finding]:
    try:
        settings = _settings.read()
    except SettingError as error:
        return [Finding("settings", False, str(error), "correct or unset that variable")]
    found = [_torch(), _compiler(settings), _server(settings), _store(settings), _platform()]
    builds_here = settings.server is None and settings.policy not in ("offline", "off")
    if builds_here or (settings.server and found[2].ok):
        found.append(_sandbox(settings))
    reason = _targets.missing(settings.target) or _targets.missing(settings.target, builds_here)
    if reason:
        found.append(Finding("target", False, *reason.split(": ", 1)))
    if builds_here or (settings.server and found[2].ok and versions.has_cuda() and gpus.present()):
        found.append(_gpu(settings))
    return found


def _gpu(settings: Settings) -> Finding:
    """Without a GPU, what `--gpu` would need is no fault."""
    own, lack = gpus.present() * versions.has_cuda(), gpus.lack(tunes=False)
    listed = ", ".join(map(gpus.dotted, own))
    if not own:
        detail = f"none in use; `--gpu` {f'would need {lack}' if lack else 'can build for any'}"
        return Finding("gpu", True, detail)
    if settings.server:
        try:
            served = Client(settings, start=False).health().gpus
        except StokerError as error:
            return Finding("gpu", False, str(error))
        if flags := " ".join(f"--gpu {gpus.dotted(gpu)}" for gpu in own if gpu not in served):
            return Finding(
                "gpu", False, f"the server does not build for {listed}", f"give it {flags}"
            )
    elif lack:
        return Finding("gpu", False, listed, f"it needs {lack}")
    elif lack := gpus.lack(tunes=True):
        return Finding("gpu", True, f"{listed}, with untuned kernels", f"tuning needs {lack}")
    return Finding("gpu", True, listed)


def _torch() -> Finding:
    found = versions.build() or "not installed"
    if versions.is_supported(found):
        return Finding("torch", True, found)
    return Finding("torch", False, found, f"install torch {versions.SUPPORTED}, or a newer stoker")


def _compiler(settings: Settings) -> Finding:
    if settings.server or settings.policy in ("offline", "off") or settings.target != "inductor":
        return Finding("compiler", True, "not needed on this machine")
    fix = "install g++ 11 or newer (apt-get install g++), set CXX, or set STOKER_SERVER"
    try:
        command = platform.compiler()
        probe = [*command, "-std=c++20", "-fopenmp", "-fsyntax-only", "-x", "c++", "-"]
        source = "#include <omp.h>\n#include <span>\n"
        subprocess.run(probe, input=source, text=True, capture_output=True, timeout=60, check=True)
    except BuildError:
        return Finding("compiler", False, "no C++ compiler was found", fix)
    except (OSError, subprocess.SubprocessError):
        return Finding("compiler", False, "the compiler cannot build C++20 with OpenMP", fix)
    return Finding("compiler", True, " ".join(command))


def _server(settings: Settings) -> Finding:
    client = Client(settings, start=False)
    try:
        health = client.health()
    except StokerError as error:
        if settings.server is None and "not running" in str(error):
            return Finding("server", True, "embedded; it starts with the first graph")
        fix = "run `stoker serve` there, or correct or unset STOKER_SERVER"
        if "STOKER_TOKEN" in str(error):
            fix = "set STOKER_TOKEN to one of the server's tokens"
        detail, _, advice = str(error).partition("); ")
        if advice and "STOKER_SERVER" not in advice:
            fix = advice
        detail += ")" * bool(advice)
        return Finding("server", False, detail, fix if settings.server else "run `stoker stop`")
    if health.broker is False:
        return Finding("server", False, f"{client.name} has lost its broker", "start Valkey again")
    if not health.workers:
        return Finding("server", False, f"{client.name} has no worker", "run `stoker worker`")
    if versions.build() not in (builds := health.torches or (health.torch,)):
        return Finding("server", False, *no_worker_has(versions.build(), builds).split("; "))
    if health.system != platform.system():
        detail = f"{client.name} builds for {health.system}"
        return Finding("server", False, detail, f"start a worker on {platform.system()}")
    if not health.compiler:
        return Finding("server", False, f"{client.name} has no C++ compiler", "install g++ there")
    return Finding("server", True, f"{client.name} is up")


def _sandbox(settings: Settings) -> Finding:
    """Its lack is no fault, since builds work without it."""
    lack, fix = sandbox.lack(), "use a kernel with Landlock and seccomp"
    if settings.server:
        try:
            is_there = Client(settings, start=False).health().sandboxed
        except StokerError as error:
            return Finding("sandbox", False, str(error))
        lack = None if is_there else "the server has a worker without one"
        fix += " there, and drop --no-sandbox"
    if lack:
        return Finding(
            "sandbox", True, f"none, so a build can do all that its user can: {lack}", fix
        )
    return Finding("sandbox", True, "builds are confined by Landlock and seccomp")


def _store(settings: Settings) -> Finding:
    home, fix = settings.home, "set STOKER_HOME to a writable folder with free space"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        if settings.policy == "offline" and home.is_dir():
            return Finding("store", True, f"{home}, read-only")
        return Finding("store", False, f"{home} cannot be written: {error.strerror}", fix)
    free = shutil.disk_usage(home).free
    detail = f"{home}, {free / 1e9:.1f} GB free"
    return Finding("store", free > _LOW_DISK, detail, None if free > _LOW_DISK else fix)


def _platform() -> Finding:
    if sys.platform == "linux" and platform.host_platforms():
        return Finding("platform", True, f"{platform.system()}, {platform.host_platforms()[0]}")
    return Finding("platform", False, platform.system(), "use Linux on x86-64 or Arm")
