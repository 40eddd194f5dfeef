"""The one representation between torch modules and ONNX graphs: a tree of scopes and their graphs."""
