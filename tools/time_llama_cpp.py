#!/usr/bin/env python3
"""Prints the tokens a second at which llama.cpp decodes, without and with flash attention, as a JSON list.

Usage: time_llama_cpp.py GGUF_FILE TOKENS THREADS

It uses llama-cpp-python, which pip compiles for this CPU. No token is sampled, as in llama-bench.
"""

import json
import sys
import time

from llama_cpp import Llama


def rate(path: str, tokens: int, threads: int, flash_attention: bool) -> float:
    model = Llama(path, n_ctx=2 * tokens, n_threads=threads, flash_attn=flash_attention, verbose=False)
    model.eval([1] * 10)
    started = time.perf_counter()
    for token in range(tokens):
        model.eval([token])
    return tokens / (time.perf_counter() - started)


def main() -> None:
    path = sys.argv[1]
    tokens = int(sys.argv[2])
    threads = int(sys.argv[3])
    print(json.dumps([rate(path, tokens, threads, flash_attention) for flash_attention in (False, True)]))


if __name__ == "__main__":
    main()
