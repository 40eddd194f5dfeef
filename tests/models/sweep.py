"""Round-trips each family, and prints its row of docs/models.md: python -m tests.models.sweep [PATTERN]"""

import re
import sys
import warnings

import roundtrip
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import TensorSpec
from roundtrip.testing import assert_roundtrip
from roundtrip.tracer.containers import tensors_in
from tests.models.more_libraries import SWEEP


def check(name):
    """Every promise, also at the newest size that the file takes. Returns which axes are dynamic."""
    family = SWEEP[name]
    model, example = family.model(), family.inputs(2, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "axis .* is fixed")
        back = roundtrip.load(roundtrip.to_onnx(model, example, **family.options))
        shapes = [spec.shape for spec in leaves(interface_of(back).inputs, TensorSpec)]

        def is_new(inputs):
            sizes = [tensor.shape for tensor in tensors_in(inputs)]
            fits = (type(d) is not int or d == n for pair in zip(shapes, sizes) for d, n in zip(*pair))
            return len(sizes) == len(shapes) and all(fits) and sizes != [x.shape for x in tensors_in(example)]

        resized = family.inputs(2, 1)
        tries = {"batch and size": family.inputs(3, 1) if is_new(resized) else example}
        tries |= {"batch": family.inputs(3, 0), "size": resized}
        dynamic = next((dynamic for dynamic, inputs in tries.items() if is_new(inputs)), "none")
        assert_roundtrip(
            model, example, others=[tries[dynamic]] if dynamic in tries else [], **family.options
        )
    return dynamic


if __name__ == "__main__":
    for name in filter(re.compile(sys.argv[1] if sys.argv[1:] else "").search, SWEEP):
        try:
            outcome = check(name) + (", eval only" if SWEEP[name].options.get("training") is False else "")
        except Exception as error:
            outcome = (
                f"{'refused' if isinstance(error, roundtrip.RoundtripError) else 'FAILS'}: {error!r:.600}"
            )
        print(f"| {name} | {outcome} |", flush=True)
