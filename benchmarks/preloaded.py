"""Imports the modules that `isolation.preload` has listed. They are too many for a command line."""

import importlib
import os
from contextlib import suppress
from pathlib import Path

for name in Path(os.environ["BENCHMARK_MODULES"]).read_text().split():
    with suppress(ImportError):
        importlib.import_module(name)
