"""The process that runs one job for `_process.run`.

The caller writes one line of JSON to stdin, which says what to run. The worker answers on stdout with a line for each
event and one for the result, and after each event waits for the byte `GO_ON`, so that a callback can stop the job at
that very point. When the caller sends any other byte or dies, the job saves and stops.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading

from . import _native
from ._distributed import Group

# Starts a line of JSON, among the lines of progress that share its pipe. No text that is drawn holds this character.
RECORD_MARK = "\x1e"
GO_ON = b"."
STOP = b"!"


def _send(record: str) -> None:
    data = f"{RECORD_MARK}{record}\n".encode()
    # A caller that has died hears nothing, but its run must still save.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]


class _Caller:
    """Passes events to the calling process, and turns its stop, or the end of stdin, into SIGTERM."""

    def __init__(self) -> None:
        self._answers = threading.Semaphore(0)
        self._has_gone = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while os.read(sys.stdin.fileno(), 1) == GO_ON:
            self._answers.release()
        signal.raise_signal(signal.SIGTERM)
        self._has_gone = True
        self._answers.release()

    def report(self, event: str) -> None:
        _send(event)
        if not self._has_gone:
            self._answers.acquire()


def main() -> None:
    # Python's own handler would not run until the job had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # It is unbuffered, so that a stop which comes right after the request is left for `_Caller`.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        request = json.loads(stdin.readline())
    group = Group.from_environment() if request["job"] == "train" else None
    if group and sys.platform == "win32":
        # There, loading these libraries would wait for the thread that reads stdin.
        importlib.import_module("torch.distributed")

    result = _native.run_job(request["job"], request["options"], _Caller().report, request["draws_progress"], group)
    if group:
        group.close()
    _send(result)
