"""`stoker run`: a script, with every one of its graphs traced and built."""

import os
import runpy
import sys
import threading
from pathlib import Path

from stoker import _settings
from stoker._log import counts
from stoker._report.ledger import stats, wait


def run(script: Path, arguments: list[str]) -> int:
    # Each call waits for its native code, so that no case is passed over while another is traced.
    os.environ.setdefault("STOKER_POLICY", "sync")
    _settings.read()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    done = threading.Event()
    threading.Thread(target=_show_progress, args=(done,), daemon=True).start()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    native = wait()
    done.set()
    print(stats(), file=sys.stderr)
    return 0 if native and not counts["missing_platforms"] + counts["unpublished"] else 1


def _show_progress(done: threading.Event) -> None:
    """Whole lines, which read well in a CI log and beside the script's own output."""
    shown = ""
    while not done.wait(0.5):
        now = stats()
        states = [graph.state for graph in now.graphs]
        line = (
            f"stoker: {now.traces} traced, {states.count('native')} native,"
            f" {states.count('pending')} under way, {states.count('eager')} uncompiled"
        )
        if states and line != shown:
            print(shown := line, file=sys.stderr, flush=True)
