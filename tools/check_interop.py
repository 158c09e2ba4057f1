#!/usr/bin/env python3
"""Checks tightfit against transformers, PEFT, llama.cpp and Ollama. `cargo xtask interop` runs it."""

import argparse
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import interop_blocks
import interop_gguf
import interop_prompts
import interop_python
import transformers
from interop_tools import Tools


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for program in ("--xtask", "--llama-cpp", "--ollama"):
        parser.add_argument(program, type=Path, required=True)
    parser.add_argument("filter", nargs="?", default="", help="run only the checks whose names contain this")
    parser.add_argument("--quick", action="store_true", help="leave out the slow checks")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    all_checks = [*interop_python.CHECKS, *interop_gguf.CHECKS, *interop_prompts.CHECKS]
    if not args.quick:
        all_checks += [*interop_python.SLOW_CHECKS, *interop_gguf.SLOW_CHECKS, *interop_blocks.SLOW_CHECKS]
    checks = [check for check in all_checks if args.filter in check.__name__]
    # A filter that matches nothing counts as a failure.
    failures = 0 if checks else 1
    for check in checks:
        print(f"== {check.__name__}", flush=True)
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(Tools(args.xtask, args.llama_cpp, args.ollama, Path(folder)))
            except Exception:
                traceback.print_exc()
                failures += 1
        print(f"   {time.perf_counter() - started:.0f} s", flush=True)
    print(f"{len(checks)} checks, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
