"""Granite as a quantised GGUF: ours and llama.cpp on the same files, taking turns."""

from argparse import Namespace
from typing import Any

from benchmarks import cpu
from tests.models import GRANITE


def run(options: Namespace) -> dict[str, Any]:
    if not cpu.has_llama_cpp():
        return {}
    wanted, pairs = {}, []
    for kind in options.kinds.split(","):
        own = (GRANITE, "int8") if kind == "int8" else (cpu.granite_gguf(kind), "bfloat16")
        peer = "Q8_0" if kind == "int8" else kind
        pairs.append((f"ours, {kind}", f"llama.cpp, {peer}"))
        wanted |= {pairs[-1][0]: [("ours", *own)], pairs[-1][1]: cpu.llama_cpp_ways(peer)}
    return cpu.compare(wanted, pairs, options.threads)
