"""`load`: a model from its file's record, or else from the nodes."""

import warnings
from dataclasses import replace
from typing import Literal

import onnx
import torch
from torch import nn

from roundtrip.codegen.build import build
from roundtrip.errors import FileError, RoundtripWarning, UnsupportedError
from roundtrip.gc_pause import paused_collection
from roundtrip.ir.dataflow import calls_opaque_node
from roundtrip.ir.program import Header, Program
from roundtrip.onnx import io, record
from roundtrip.onnx.metadata import user_metadata
from roundtrip.progress import progress

_MOST_NAMED = 20


class _HasOpaqueNodes(Exception):
    """The record calls opaque nodes. The file is imported instead, since they may have rules by now."""


def load(
    source: io.Source,
    *,
    fuse: bool | None = None,
    device: str | torch.device = "cpu",
    dequantize: bool = False,
    unknown: Literal["refuse", "keep"] = "refuse",
) -> nn.Module:
    """Rebuild an editable, trainable model, in eval mode, from any ONNX file.

    Our own files come back identical. Other tools' files come back as real layers.

    Args:
        source: A path, bytes, a binary file, a `ModelProto`, or "hf://owner/repo/file.onnx".
        fuse: Whether to wrap each layer and its activation in `roundtrip.nn.Fused`. By default other
            tools' files are fused, and ours stay as they were saved.
        device: Where the weights go. With "meta", none are read.
        dequantize: Turn a quantised file's layers into trainable float ones.
        unknown: With "keep", a node that has no rule stays as an opaque step. The model cannot be called
            until that is cut off, but it can be edited and saved again.

    Raises:
        FileError: The file cannot be read, or is damaged.
        UnsupportedError: It has operators without a rule.

    >>> roundtrip.save(nn.Linear(4, 2), "m.onnx", torch.randn(3, 4))
    >>> roundtrip.load("m.onnx")
    Linear(in_features=4, out_features=2, bias=True)
    """
    if unknown not in ("refuse", "keep"):
        raise UnsupportedError(f'`unknown` is {unknown!r:.60}. Give "refuse" or "keep".')
    keep, was_opaque = unknown == "keep", False
    with progress("Loading"), paused_collection(), io.read(source) as file, torch.inference_mode(False):
        if record.has_record(file.proto) and not (dequantize and _is_quantised(file)):
            try:
                model, changed = _restored(file, fuse, torch.device(device), keep)
            except _HasOpaqueNodes:
                was_opaque = True
            except FileError:
                raise
            except Exception as error:
                # The nodes define the model, so they can replace a record with any kind of fault.
                reason = (
                    error if isinstance(error, record.UnusableRecord) else f"cannot be used ({error!r:.200})"
                )
                message = f"the record in {file.name} {reason}. The model is rebuilt from its nodes instead."
                warnings.warn(message, RoundtripWarning, stacklevel=2)
            else:
                if changed:
                    more = f" and {len(changed) - _MOST_NAMED} more" if changed[_MOST_NAMED:] else ""
                    names = ", ".join(f"`{name}`" for name in changed[:_MOST_NAMED]) + more
                    message = (
                        f"weights in {file.name} have changed since it was saved, and are read as they are"
                    )
                    warnings.warn(f"{message}: {names}.", RoundtripWarning, stacklevel=2)
                return model
        from roundtrip.importers.pipeline import import_program

        program = import_program(
            file, fuse=fuse is not False, dequantize=dequantize, device=device, keep_unknown=keep
        )
        if was_opaque:
            message = f"{file.name} was saved with opaque nodes, which now have rules."
            warnings.warn(f"{message} The model is rebuilt from its nodes.", RoundtripWarning, stacklevel=2)
        return _built(program, file.proto)


def _restored(
    file: io.OnnxFile, fuse: bool | None, device: torch.device, keep: bool
) -> tuple[nn.Module, list[str]]:
    program, changed = record.restore(file, device)
    if not keep and calls_opaque_node(program):
        raise _HasOpaqueNodes
    if fuse is not None:
        from roundtrip.ir import fusion

        (fusion.fuse if fuse else fusion.unfuse)(program)
    return _built(program, file.proto), changed


def _built(program: Program, proto: onnx.ModelProto) -> nn.Module:
    """The model, with the file's header and metadata in its interface."""
    graph = proto.graph
    texts = proto.doc_string, proto.domain, graph.name or Header.graph_name, graph.doc_string
    # Protobuf gives bytes for a string that is not UTF-8, and would not take them back.
    doc, domain, name, graph_doc = (x if isinstance(x, str) else x.decode(errors="replace") for x in texts)
    header = Header(doc, domain, proto.model_version, name, graph_doc)
    if program.interface is not None:
        program.interface = replace(program.interface, metadata=user_metadata(proto), header=header)
    return build(program)


def _is_quantised(file: io.OnnxFile) -> bool:
    marks = ("uantize", "QLinear", "Integer", "NBits", "QMoE", "Bnb4")
    return any(mark in node.op_type for node in file.proto.graph.node for mark in marks)
