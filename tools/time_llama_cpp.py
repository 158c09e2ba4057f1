#!/usr/bin/env python3
"""Prints the tokens a second at which llama.cpp decodes, with and without flash attention, as a JSON list.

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


if __name__ == "__main__":
    print(json.dumps([rate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), flash) for flash in (False, True)]))
