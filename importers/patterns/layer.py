"""`RecognisedLayer`, which recognition passes to translation, and translation to the hierarchy.

Recognition replaces ONNX nodes by one node of the domain `RECOGNISED`, whose `rule` is a function
of the node's inputs. Translation runs it on proxies like any other rule. Calling a layer in it adds
that layer to the root as a child, once, and a call of it to the graph.

The result of translation is a flat Program. Its root has one graph, all layers as children under
placeholder names, and all other weights as parameters and buffers. Each node's `origin` is the file's node.
"""

from dataclasses import dataclass, field
from typing import Any

from torch.overrides import handle_torch_function

from roundtrip.ir.program import ModuleSpec

RECOGNISED = "roundtrip.recognised"


@dataclass(eq=False)
class RecognisedLayer:
    """A stock layer found in a file."""

    spec: ModuleSpec
    # The file's name for each of the spec's tensors that has one: {"bias": "encoder.dense.bias"}.
    file_names: dict[str, str] = field(default_factory=dict)
    # How many tensors a call returns, as a nesting of None: `(None, (None, None))` for an LSTM.
    returns: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(self, args, *args, **kwargs)
