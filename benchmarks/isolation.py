"""Measuring one call in a process of its own."""

import atexit
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cost:
    seconds: float
    # The most memory that the call added, in MiB. Pages of shared libraries are left out.
    peak: float


def measured(call):
    """The cost of a call, and its result. Linux only."""

    def memory(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("RssAnon"), time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return Cost(seconds, memory("VmHWM") - memory("RssFile") - before), result


def _quietly(function, *arguments):
    warnings.simplefilter("ignore")
    return function(*arguments), list(sys.modules)


def _elsewhere(method, function, arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def cold(function, *arguments):
    """The result in a new interpreter, and the modules that it had imported by the end."""
    return _elsewhere("spawn", function, arguments)


def preload(*imported):
    """Have these modules, lazy ones included, imported in every later `fresh` process."""
    modules = dict.fromkeys(name for names in imported for name in names if not name.startswith("__"))
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("\n".join(modules))
    atexit.register(os.unlink, file.name)
    os.environ["BENCHMARK_MODULES"] = file.name
    multiprocessing.set_forkserver_preload(["benchmarks.preloaded"])


def fresh(function, *arguments):
    """The result in a new process that has done nothing but the imports."""
    return _elsewhere("forkserver", function, arguments)[0]


def best_in_turns(calls, rounds, seconds=0):
    """Each call's shortest time in this process, over at least so many rounds and seconds."""
    times, start = [], time.perf_counter()
    while len(times) < rounds or time.perf_counter() - start < seconds:
        times.append([timeit.timeit(call, number=1) for call in calls])
    return list(map(min, zip(*times)))


def in_turns(function, tools, *arguments, rounds):
    """Each tool's median cost."""
    costs = {tool: [] for tool in tools}
    for tool in [*tools] * rounds:
        costs[tool].append(fresh(function, tool, *arguments))
    return {
        tool: Cost(statistics.median(c.seconds for c in found), statistics.median(c.peak for c in found))
        for tool, found in costs.items()
    }


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
