"""Everything that roundtrip raises or warns of."""


class RoundtripError(Exception):
    """The base of every refusal. Its message gives the cause and the way forward.

    >>> try:
    ...     roundtrip.load(b"not a model")
    ... except roundtrip.RoundtripError as error:
    ...     reason = str(error)
    """


class FileError(RoundtripError):
    """A file cannot be read or written, is not ONNX, is damaged, or is past a stated limit."""


class UnsupportedError(RoundtripError):
    """A valid file uses an operator, attribute or type that has no rule."""


class ExportError(RoundtripError):
    """A model cannot be saved so that it would come back identical."""


class EditError(RoundtripError):
    """An edit cannot be made. The model is unchanged."""


class CallError(RoundtripError):
    """A loaded model was called in a way that was not saved."""


class RoundtripWarning(UserWarning):
    """The result is right, but differs from what was probably expected."""
