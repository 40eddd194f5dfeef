"""Measuring one call in a process of its own."""

import gc
import importlib
import multiprocessing
import re
import statistics
import sys
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PRELOADED = []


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
    gc.collect()  # The imports leave a full pass due, which would fall to whichever call comes next.
    before, start = memory("RssAnon"), time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return Cost(seconds, memory("VmHWM") - memory("RssFile") - before), result


def _with_modules(function, *arguments):
    return function(*arguments), list(sys.modules)


def _import(names):
    warnings.simplefilter("ignore")
    for name in names:
        with suppress(ImportError):
            importlib.import_module(name)


def cold(function, *arguments, imports=()):
    """The result in a new interpreter, and the modules that it had imported by the end."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import, (imports,)) as pool:
        return pool.submit(_with_modules, function, *arguments).result()


def preload(*imported):
    """Have these modules, lazy ones included, imported in every later `fresh` process."""
    _PRELOADED[:] = dict.fromkeys(name for names in imported for name in names if not name.startswith("__"))


def fresh(function, *arguments):
    """The result in a new interpreter that has done nothing but the imports."""
    return cold(function, *arguments, imports=_PRELOADED)[0]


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
