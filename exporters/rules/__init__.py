"""The ONNX form of each torch call, by family. Importing a family registers its rules."""
