"""The `tightfit` command."""

import signal
import sys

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


if __name__ == "__main__":
    sys.exit(main())
