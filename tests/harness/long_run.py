"""The long run: `python -m tests.harness.long_run`. It goes on from its log if it was stopped.

Each example is drawn from its own seed, so the examples are independent, and `--shrink SEED` replays one.
"""

import argparse
import gc
import json
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from tests.harness.properties import foreign_graph, round_trip

# A worker is replaced after this many, as torch's caches only grow.
BATCH = 2000


def property_for(seed):
    return foreign_graph if seed % 4 == 3 else round_trip


def outcome(seed):
    entry, start = {"seed": seed}, time.process_time()
    try:
        entry["result"] = "passed" if property_for(seed).try_seed(seed) else "discarded"
    except Exception as error:
        report = "".join(traceback.format_exception(error, limit=-4, chain=False))
        entry |= {"result": "failed", "error": f"{type(error).__name__}: {error}", "report": report}
    return entry | {"seconds": round(time.process_time() - start, 3)}


def work(seeds, log, current):
    torch.set_num_threads(1)
    # Else a tenth of the time goes on looking through torch's own objects.
    gc.freeze()
    for current.value in seeds:
        append(log, outcome(current.value))


def append(log, entry):
    with log.open("a") as file:
        print(json.dumps(entry), file=file)


def latest(log):
    lines = log.read_text().splitlines() if log.exists() else []
    return {entry["seed"]: entry for entry in map(json.loads, lines)}


def run_apart(seeds, log):
    """In a process of its own, so that a crash in a runtime is one more failure."""
    while seeds:
        current = multiprocessing.Value("q", seeds[0])
        worker = multiprocessing.Process(target=work, args=(seeds[:BATCH], log, current), daemon=True)
        worker.start()
        worker.join()
        if worker.exitcode:
            append(log, {"seed": current.value, "result": "failed", "error": f"exit code {worker.exitcode}"})
        seeds = seeds[seeds.index(current.value) + 1 :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=20_000, help="how many, not counting discarded ones")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--log", type=Path, default=Path("long-run.jsonl"))
    parser.add_argument("--shrink", type=int, metavar="SEED", help="shrink this failure and print its code")
    options = parser.parse_args()
    if options.shrink is not None:
        property_for(options.shrink).try_seed(options.shrink, shrink=True)
        return print("It passes.")
    run_apart(
        [seed for seed, entry in latest(options.log).items() if entry["result"] == "failed"], options.log
    )
    while True:
        entries = latest(options.log)
        counts = Counter(entry["result"] for entry in entries.values())
        if (missing := options.examples - counts["passed"] - counts["failed"]) <= 0:
            break
        start = max(entries, default=options.first - 1) + 1
        run_apart(list(range(start, start + missing)), options.log)
    for seed, entry in entries.items():
        if entry["result"] == "failed":
            print(f"seed {seed}: {entry['error'].splitlines()[0][:200]}")
    minutes = sum(entry.get("seconds", 0) for entry in entries.values()) / 60
    print(", ".join(f"{counts[result]} {result}" for result in ("passed", "failed", "discarded")), end="")
    print(f", in {minutes:.1f} minutes of CPU")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
