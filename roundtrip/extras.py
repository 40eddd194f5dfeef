"""Dependencies that the user chooses."""

from types import ModuleType

from roundtrip.errors import RoundtripError


def import_onnxruntime() -> ModuleType:
    """Its CPU and GPU distributions overwrite each other's files, so neither can be a requirement."""
    try:
        import onnxruntime

        # Uninstalling one of the two can leave an empty folder, which still imports.
        from onnxruntime import InferenceSession  # noqa: F401
    except ImportError as error:
        raise RoundtripError(
            f"running a file needs onnxruntime, which cannot be imported ({error}). "
            "Run `pip install 'onnx-roundtrip[cpu]'`, or `pip install 'onnx-roundtrip[gpu]'` for CUDA."
        ) from error
    module: ModuleType = onnxruntime
    return module
