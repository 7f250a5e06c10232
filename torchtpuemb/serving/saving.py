"""Writing an exported program to a file."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torchtpuemb._paths import PathOrUrl, as_path, replacing


def save(program: ExportedProgram, path: PathOrUrl, *, extra_files: Mapping[str, str] | None = None) -> None:
    """`torch.export.save`, but the file appears whole or not at all, and a full disk is an `OSError`.

    The parameters that `program` never reads are first removed from it. `path` may be an fsspec URL.
    """
    path = as_path(path)
    _drop_unread_parameters(program)
    try:
        with replacing(path) as written, _DeferringFile(written, "xb") as file:
            torch.export.save(program, file, extra_files=dict(extra_files or {}))
            if file.error:
                raise file.error
    except OSError as error:
        if error.errno is None:  # a store's error, which names the URL
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


class _DeferringFile(io.FileIO):
    """A file that keeps its first error. Torch's writer would meet it in a destructor, and abort."""

    error: BaseException | None = None

    def write(self, data: Any, /) -> int:
        try:
            left = memoryview(data).cast("B")
            while left and not self.error:
                left = left[super().write(left) :]
        except BaseException as error:  # a signal's handler may raise here too
            self.error = error.with_traceback(None)
        return len(data)


def _drop_unread_parameters(program: ExportedProgram) -> None:
    inputs = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    for spec in list(specs):
        if spec.kind is InputKind.PARAMETER and not (node := inputs[spec.arg.name]).users:
            program.graph.erase_node(node)
            specs.remove(spec)
            del program.state_dict[str(spec.target)]
    program.graph_module.recompile()
