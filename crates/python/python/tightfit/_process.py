"""Runs a job in a process of its own, so that a budget counts that job alone. `_worker` is the other side."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ._errors import Error, Stopped, UsageError, exception_for
from ._worker import GO_ON, RECORD_MARK, STOP

Event = dict[str, Any]
"""Something that a job has done or found. Its `event` says what, such as "step" or "warning"."""

EventHandler = Callable[[Event], object]

# The worker must find the same package as the caller, wherever that came from.
_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from tightfit._worker import main
main()
"""


def _plain(value: object) -> object:
    """An option's value as a bool, text, a list or a dict. The library reads numbers from their text."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    return str(value)


def _request(job: str, options: Mapping[str, object], draws_progress: bool) -> bytes:
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    request = {"job": job, "options": given, "draws_progress": draws_progress}
    try:
        return json.dumps(request, default=str, allow_nan=False).encode() + b"\n"
    except (TypeError, ValueError) as cause:
        raise UsageError(f"a dict among the options cannot be used: {cause}") from cause


@contextmanager
def _postponing_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGTERM, and ends this process only afterwards, so that a restart finds the run saved."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = threading.Event()

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        received.set()
        stop()

    signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)


class _Worker:
    """A worker process, and what it has said of its result."""

    def __init__(self) -> None:
        # In a session of its own, Ctrl-C reaches it once, through stdin. A second signal would cut its saving short.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._result: dict[str, Any] = {}
        self._was_stopped = False
        _running.add(self)

    def send(self, data: bytes) -> None:
        assert self._process.stdin
        # Its stdin may be closed, or it may have ended. `outcome` then says why.
        with suppress(OSError, ValueError):
            while data:
                data = data[os.write(self._process.stdin.fileno(), data) :]

    def stop(self) -> None:
        assert self._process.stdin
        self._was_stopped = True
        self.send(STOP)
        self._process.stdin.close()

    def events(self) -> Iterator[Event]:
        """Yields the events until the process ends, and passes progress on to `sys.stderr`, which a notebook shows."""
        assert self._process.stdout
        for line in self._process.stdout:
            progress, _, text = line.decode(errors="replace").partition(RECORD_MARK)
            if progress:
                print(progress, end="", file=sys.stderr, flush=True)
            # A process that is killed may leave half a record.
            if not text.endswith("\n"):
                continue
            record = json.loads(text)
            if "event" in record:
                yield record
            else:
                self._result = record
        self._process.wait()

    def stop_and_wait(self) -> None:
        """Lets a run save, and says how far it got."""
        self.stop()
        for _ in self.events():
            pass
        if "error" in self._result:
            print(self._result["error"]["message"], file=sys.stderr)

    def close(self) -> None:
        _running.discard(self)
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()

    def let_go_after_fork(self) -> None:
        """Closes a forked process's copies of the pipes, with which the worker would not notice its caller's death."""
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            # Closing the raw file takes no lock, which a thread of the parent may have held as it forked.
            getattr(pipe, "raw", pipe).close()

    def outcome(self, job: str) -> dict[str, Any]:
        if "outcome" in self._result:
            outcome: dict[str, Any] = self._result["outcome"]
            return outcome
        if "error" in self._result:
            raise exception_for(self._result["error"])
        if self._was_stopped:
            raise Stopped("stopped before the work was done")
        raise Error(f"the process that ran `{job}` ended with code {self._process.returncode}")


_running: set[_Worker] = set()


def _let_go_of_workers() -> None:
    while _running:
        _running.pop().let_go_after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_of_workers)


def run(
    job: str, options: Mapping[str, object], on_event: EventHandler | None = None, stop: threading.Event | None = None
) -> dict[str, Any]:
    """Returns the job's outcome, or raises its error."""
    request = _request(job, options, draws_progress=on_event is None)
    worker = _Worker()
    try:
        with _postponing_sigterm(worker.stop):
            worker.send(request)
            for event in worker.events():
                if on_event:
                    on_event(event)
                if stop and stop.is_set():
                    worker.stop()
                worker.send(GO_ON)
    except BaseException:
        # Neither Ctrl-C nor a callback that raises may lose a run's work.
        worker.stop_and_wait()
        raise
    finally:
        worker.close()
    return worker.outcome(job)
