"""Reading a pickle as data: nothing that it names is imported or called."""

import functools
import io
import pickle
import zipfile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb._paths import AnyPath, reaching

_CHUNK_BYTES = 1 << 24
_FROM_A_TENSOR = ("_rebuild_parameter", "_rebuild_device_tensor_from_")  # how these functions' names begin
_STORAGE_DTYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
}


class Pickled:
    """A record of an object that a pickle asks for, in place of the object.

    Attributes:
        module, name: Of the class or function that would make it. Each has a subclass of this one.
        arguments: What that would be called with.
        state: What the object would be given afterwards. For most, it is their attributes by name.
        items: Its entries, if it is a mapping.
    """

    module = name = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Pickled":
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, {}, {}
        return self

    def __call__(self, *arguments: Any) -> "Pickled":
        return Pickled(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state[0] if _has_slots(state) else state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    @functools.cached_property
    def value(self) -> Any:
        """The tensor, array or container that this stands for. It is made once, so ties are kept."""
        match self.module, self.name, self.arguments:
            case "torch._utils", "_rebuild_tensor_v2", (storage, offset, shape, strides, *_):
                return plain(storage).as_strided(shape, strides, offset)
            case "torch._utils", "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *_):
                return plain(storage).view(getattr(torch, dtype.name)).as_strided(shape, strides, offset)
            case "torch._utils", "_rebuild_sparse_tensor", (_, (indices, values, shape, *_)):
                return torch.sparse_coo_tensor(*plain([indices, values, shape]), check_invariants=True)
            case "torch._utils", name, (tensor, *_) if name.startswith(_FROM_A_TENSOR):
                return plain(tensor)
            case "torch._tensor", "_rebuild_from_type_v2", (rebuild, _, arguments, _):
                return plain(rebuild(*arguments))
            case "torch.storage", "_load_from_bytes", (content,):  # in the files of `pickle.dump`
                return _lone_storage(plain(content))
            case "torchtpuemb.engines.stack", "_parameter", (stack, number, _):  # one of several in a buffer
                buffer, layout, _ = stack.arguments
                rows = layout.state["rows"]
                return plain(buffer).narrow(0, sum(rows[:number]), rows[number])
            case _, "_reconstruct", _ if self.module.startswith("numpy."):
                _, shape, dtype, is_fortran, content = self.state
                return _array(content, dtype).reshape(shape, order="F" if is_fortran else "C")
            case _, "_frombuffer", (content, dtype, shape, order) if self.module.startswith("numpy."):
                return _array(content, dtype).reshape(shape, order=order)
            case _, "scalar", (dtype, content) if self.module.startswith("numpy."):
                return _array(content, dtype)[0]
            case "_codecs", "encode", (text, "latin1"):
                return text.encode("latin1")
            case ("torch", "Size", (items,)) | ("__builtin__" | "builtins", "set", (items,)):
                return (tuple if self.name == "Size" else set)(items)
            case "collections", "OrderedDict" | "defaultdict", _:
                return plain(self.items)
        raise ValueError(f"it holds a {self.module}.{self.name}, which cannot be read without running it")


def _has_slots(state: Any) -> bool:
    return isinstance(state, tuple) and len(state) == 2 and isinstance(state[0], dict)


def _array(content: Any, dtype: Pickled) -> np.ndarray:
    return np.frombuffer(plain(content), dtype.state[1] + dtype.arguments[0]).copy()


def _lone_storage(content: bytes) -> Tensor:
    """A storage in torch's format from before zip files: five pickles, a count, and then the values."""
    file = io.BytesIO(content)
    *_, (_, kind, *_), _ = (_NamesStorages(file).load() for _ in range(5))
    count, dtype = int.from_bytes(file.read(8), "little"), _dtype_of(kind)
    values = torch.from_numpy(np.frombuffer(content, np.uint8, count * dtype.itemsize, file.tell()).copy())
    return values.view(dtype) if count else torch.empty(0, dtype=dtype, device="cpu")


def _dtype_of(storage_class: Any) -> torch.dtype:
    return _STORAGE_DTYPES[storage_class.name.removesuffix("Storage")]


def plain(value: Any) -> Any:
    """`value`, with the data that each record in it stands for."""
    if isinstance(value, Pickled):
        return value.value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def entries(mapping: Any) -> dict[Any, Any]:
    """The entries of a dict, or of the record of another kind of mapping."""
    return mapping.items if isinstance(mapping, Pickled) else mapping


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile | None = None, folder: str = "") -> None:
        super().__init__(file)
        self._archive, self._folder = archive, folder
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("Pickled", (Pickled,), {"module": module, "name": name})

    def persistent_load(self, saved: Any) -> Tensor:
        """One of the storages that `torch.save` keeps beside the pickle."""
        _, kind, key, *_ = saved
        if self._archive is None:
            raise ValueError("it refers to tensors outside it")
        if key not in self._storages:
            member = self._archive.getinfo(f"{self._folder}data/{key}")
            dtype = _dtype_of(kind)
            storage = torch.empty(member.file_size // dtype.itemsize, dtype=dtype, device="cpu")
            with self._archive.open(member) as file:  # it checks the CRC
                for chunk in storage.view(torch.uint8).split(_CHUNK_BYTES):
                    chunk.numpy()[:] = np.frombuffer(file.read(len(chunk)), np.uint8)
            self._storages[key] = storage
        return self._storages[key]


class _NamesStorages(_Unpickler):
    """An unpickler that gives what a pickle says of a storage, in place of the storage."""

    def persistent_load(self, saved: Any) -> Any:
        return saved


def read(path: AnyPath) -> Any:
    """What `torch.save` or `pickle.dump` wrote, with a `Pickled` in place of each object."""
    with reaching(path), path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return _Unpickler(file).load()
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0] + "/"
            return _Unpickler(io.BytesIO(archive.read(f"{folder}data.pkl")), archive, folder).load()
