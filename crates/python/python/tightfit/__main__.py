"""The `tightfit` command."""

import importlib
import os
import signal
import sys
import threading

from . import _native
from ._distributed import Group


def main() -> int:
    # Python's own handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    group = Group.from_environment()
    code = _native.run(["tightfit", *sys.argv[1:]], group)
    if group:
        group.close()
    return code


def main_for_caller() -> int:
    """The command as `tightfit.train` runs it. When the caller closes stdin or dies, it saves and stops."""

    if sys.platform == "win32" and Group.from_environment():
        # There, loading these libraries would wait for the read below.
        importlib.import_module("torch.distributed")

    def stop_with_caller() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=stop_with_caller, daemon=True).start()
    return main()


if __name__ == "__main__":
    sys.exit(main())
