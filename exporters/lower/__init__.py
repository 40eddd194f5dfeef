"""From a tape to an ONNX graph: the engine that applies the rules, and what they write with."""
