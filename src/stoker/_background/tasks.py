"""The one owner of the client's background work. It knows about threads, `fork` and exit."""

import atexit
import contextlib
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator

from stoker._background.forking import NICENESS
from stoker._errors import describe
from stoker._log import failed, log

# The range of pauses between attempts, and how many attempts are waited for.
_FIRST_PAUSE, _LAST_PAUSE = 0.5, 30.0
PATIENCE = 2
# The lane of the tasks that run torch's kernels.
COMPUTE = "compute"
# Only an import that needs a module which the forking thread is importing takes this long.
_FORK_SECONDS = 30
# Background threads work this long at a time, and then pause some times as long, up to a limit.
_STINT, _PAUSE_FACTOR, _LONGEST_PAUSE = 0.001, 2, 0.02


class Again(Exception):
    """Raised by a task that is to be tried again: after a pause, or at once in another lane."""


class Task:
    """A piece of background work. The tasks of one lane run one at a time, the most urgent first.

    `subject` is the row of `stats()` that is pending for as long as the task is, and `doing`
    is its reason meanwhile.
    """

    def __init__(
        self, lane: Hashable, subject: object, work: Callable[[], object], doing: str
    ) -> None:
        self.lane, self.subject, self.doing = lane, subject, doing
        self.work: Callable[[], object] | None = work
        self.urgency = 0
        self.attempts = 0
        self.running = self.stalled = False
        self.due = 0.0

    @property
    def done(self) -> bool:
        return self.work is None

    @property
    def held(self) -> bool:
        """A held task counts as work to come, but does not start."""
        return False

    def after_fork(self) -> None:
        """Called in a child, which runs the task anew unless this cancels it."""

    def at_exit(self) -> None:
        """Hand over unfinished work, without waiting."""


class _Runner:
    # The system's ids of threads that have done their last task.
    _ending: set[int]

    def __init__(self) -> None:
        self.tasks: tuple[Task, ...] = ()
        self._locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
        self._exiting = False
        self._forget_threads()

    def add(self, task: Task) -> Task:
        """Queue a task. It waits for `start`, so that it does not slow the call that asked."""
        with self._changed:
            if task not in self.tasks:
                self.tasks += (task,)
        return task

    def start(self) -> bool:
        """False if a thread was refused. Its tasks then wait for the next start."""
        if not self.tasks:
            return True
        with self._changed:
            self._changed.notify_all()
            for lane in {task.lane for task in self.tasks if not task.held} - self._lanes:
                # A daemon, so that exit is not held up by a build.
                thread = threading.Thread(
                    target=self._work, args=[lane], name="stoker", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:
                    return False
                self._lanes.add(lane)
        return True

    def cancel(self, task: Task) -> None:
        with self._changed:
            task.work = None
            self.tasks = tuple(other for other in self.tasks if other is not task)
            self._changed.notify_all()

    def finish(self, task: Task) -> None:
        """Run a task in this thread, or wait for the thread that is running it."""
        with self._awaited():
            self._changed.wait_for(lambda: not task.running)
            if task.done or task.stalled:
                return
            self.add(task).running = True
        self._run(task)

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """The condition is looked at again whenever a task ends or stalls."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            if not self.start():
                for task in (task for task in self.tasks if not task.held):
                    self.finish(task)
            left = deadline - time.monotonic()
            with self._awaited():
                if (met := self._changed.wait_for(condition, min(left, 1))) or left <= 1:
                    return bool(met)

    def give_way(self) -> None:
        """Pause a background thread that has had its share, unless someone is waiting.

        While another thread runs Python, a call waits for the GIL after each of its operators. So
        without pauses, all of the work would land in one call.
        """
        used = time.thread_time() - getattr(self._stint, "began", math.inf)
        if used > _STINT:
            pause = min(used * _PAUSE_FACTOR, _LONGEST_PAUSE)
            with self._forkable(), self.blocked(), self._changed:
                self._changed.wait_for(lambda: self._waiters, pause)
            self._stint.began = time.thread_time()

    def idle(self) -> bool:
        return all(task.stalled for task in self.tasks)

    def retry_now(self) -> None:
        with self._changed:
            for task in self.tasks:
                task.stalled, task.due = False, 0.0

    def lock(self) -> threading.Lock:
        """A lock that is free in a forked child, whoever held it in the parent."""
        self._locks.add(lock := threading.Lock())
        return lock

    @contextlib.contextmanager
    def unforkable(self) -> Iterator[None]:
        """Around an import, whose locks a child would inherit for good. A fork waits for it."""
        with self._importing:
            yield

    @contextlib.contextmanager
    def between_kernels(self, seconds: float) -> Iterator[None]:
        """Around a snapshot, which waits this long for a moment when no task is in a kernel and no
        thread is ending. Either may hold a lock of MKL's or malloc's, though it has not the GIL."""
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            if self._computing.acquire(timeout=seconds):
                stack.callback(self._computing.release)
            stack.enter_context(self._importing)
            while self._still_ending() and time.monotonic() < deadline:
                time.sleep(0.0002)
            yield

    def _still_ending(self) -> set[int]:
        self._ending = {each for each in self._ending if os.path.exists(f"/proc/self/task/{each}")}
        return self._ending

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Around a wait of unknown length, which exit does not wait for.

        Exit does wait for all other work, since a daemon thread that comes out of a call into torch
        during shutdown aborts the process. Even freeing a tensor is such a call.
        """
        with self._changed:
            was_busy = threading.get_ident() in self._busy
            self._rest()
        try:
            yield
        finally:
            if was_busy:
                self._resume()

    @contextlib.contextmanager
    def _forkable(self) -> Iterator[None]:
        if computes := getattr(self._stint, "computes", False):
            self._computing.release()
        try:
            yield
        finally:
            if computes:
                self._computing.acquire()

    def _rest(self) -> None:
        self._busy.discard(threading.get_ident())
        self._changed.notify_all()

    def _resume(self) -> None:
        with self._changed:
            # A handler that runs at exit may still wait for work.
            self._changed.wait_for(lambda: not self._exiting or self._waiters)
            self._busy.add(threading.get_ident())

    @contextlib.contextmanager
    def _awaited(self) -> Iterator[None]:
        with self.blocked(), self._changed:
            self._waiters += 1
            self._changed.notify_all()
            try:
                yield
            finally:
                self._waiters -= 1

    def _work(self, lane: Hashable) -> None:
        # On Linux this is the thread's own priority.
        os.nice(max(NICENESS - os.nice(0), 0))
        self._stint.began, self._stint.computes = time.thread_time(), lane == COMPUTE
        while task := self._next(lane):
            self._resume()
            with self._computing if lane == COMPUTE else contextlib.nullcontext():
                self._run(task)
            del task
            # Its end may have freed others, or it may have moved.
            self.start()
        with self._importing:
            self._still_ending().add(threading.get_native_id())

    def _next(self, lane: Hashable) -> Task | None:
        with self._changed:
            self._rest()
            while own := [t for t in self.tasks if t.lane == lane and not (t.held or t.running)]:
                now = time.monotonic()
                if due := [task for task in own if task.due <= now]:
                    task = max(due, key=lambda task: task.urgency)
                    task.running = True
                    return task
                self._changed.wait(min(task.due for task in own) - now)
            self._lanes.remove(lane)
            return None

    def _run(self, task: Task) -> None:
        again, lane = False, task.lane
        try:
            task.attempts += 1
            # Not through a variable, so that what the work holds is freed before anyone is told.
            if task.work is not None:
                task.work()
        except Again:
            again = True
        except Exception as error:
            log.info("stoker: background work failed", exc_info=True)
            failed(describe(error), f"background work failed: {describe(error)}")
        finally:
            pause = min(_FIRST_PAUSE * 2 ** min(task.attempts - 1, 16), _LAST_PAUSE)
            with self._changed:
                task.running, task.stalled = False, again and task.attempts >= PATIENCE
                # Not the global generator, whose stream is the user's.
                task.due = time.monotonic() + pause * random.SystemRandom().uniform(0.5, 1)
                if task.lane != lane:
                    task.stalled, task.due = False, 0
                if not again:
                    self.cancel(task)
                self._changed.notify_all()

    def _forget_threads(self) -> None:
        self._changed = threading.Condition()
        self._importing = threading.RLock()
        # Held around torch's kernels, since a child would spin for ever on a lock of MKL's.
        self._computing = threading.RLock()
        self._lanes: set[Hashable] = set()
        self._busy: set[int] = set()
        self._ending = set()
        self._waiters, self._stint = 0, threading.local()

    def _before_fork(self) -> None:
        for lock in (self._computing, self._importing):
            lock.acquire(timeout=_FORK_SECONDS)

    def _in_parent(self) -> None:
        for lock in (self._computing, self._importing):
            with contextlib.suppress(RuntimeError):
                lock.release()

    def _in_child(self) -> None:
        self._forget_threads()
        for lock in self._locks:
            if lock.locked():
                lock.release()
        for task in self.tasks:
            task.running = False
            task.after_fork()

    def _at_exit(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._busy)
        for task in self.tasks:
            task.at_exit()


runner = _Runner()
os.register_at_fork(
    before=runner._before_fork, after_in_parent=runner._in_parent, after_in_child=runner._in_child
)
atexit.register(runner._at_exit)
