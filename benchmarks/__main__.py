"""Time roundtrip beside its peers, and print the tables of docs/performance.md.

pip install -e ".[bench]"
python -m benchmarks [load] [others] [save] [run] [scale]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

from benchmarks import loading, running, saving, scaling
from benchmarks.chart import chart
from benchmarks.isolation import preload

PARTS = ("load", "others", "save", "run", "scale")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder, sections = Path(name), {}
        if {"load", "others"} & {*options.parts}:
            files = loading.files(folder)
            preload(loading.from_cold(files))
        if "load" in options.parts:
            sections["Load: roundtrip (blue), and the fastest right importer"] = loading.report(
                files, options.rounds
            )
        if "others" in options.parts:
            loading.report(loading.other_files(), options.rounds)
        if {"save", "run", "scale"} & {*options.parts}:
            preload(saving.from_cold(folder))
        if "save" in options.parts:
            sections["Save: roundtrip (blue), and torch's faster exporter"] = saving.report(
                folder, options.rounds
            )
        if "run" in options.parts:
            running.report(folder)
        if "scale" in options.parts:
            scaling.report(folder)
    if options.chart:
        options.chart.write_text(chart(sections))


if __name__ == "__main__":
    main()
