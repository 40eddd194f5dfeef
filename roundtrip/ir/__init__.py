"""The intermediate representations between torch and ONNX: the stored Program, and the Tape of one run."""
