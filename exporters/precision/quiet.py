"""Calling onnxruntime's 4-bit quantiser, which logs to the root logger and configures it on import."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from roundtrip.errors import ExportError, RoundtripError
from roundtrip.onnx.runtime import import_onnxruntime

_LOCK = threading.RLock()


@contextmanager
def quietly(action: str) -> Iterator[None]:
    """Nothing is logged, logging stays as the user set it up, and a failure becomes a refusal."""
    import_onnxruntime()
    root, handler = logging.getLogger(), logging.NullHandler()
    with _LOCK:
        level = root.manager.disable
        # `basicConfig` leaves alone a logger that has a handler.
        root.addHandler(handler)
        logging.disable(logging.CRITICAL)
        try:
            # A block of zeros has it divide by zero, though it then drops that result.
            with np.errstate(all="ignore"):
                yield
        except (RoundtripError, MemoryError, OSError):
            raise
        except Exception as error:  # Its errors share no base class.
            reason = " ".join(str(error).split())[:400] or type(error).__name__
            raise ExportError(f"onnxruntime cannot {action}: {reason}") from error
        finally:
            logging.disable(level)
            root.removeHandler(handler)
