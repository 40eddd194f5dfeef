"""The modules that stored pickles of loaded models name, and where their contents are now."""

import sys

from roundtrip.codegen import classes
from roundtrip.ir import file_names, program

sys.modules[f"{__name__}.classes"] = classes
sys.modules[f"{__name__}.file_names"] = file_names
sys.modules[f"{__name__}.scope"] = program
