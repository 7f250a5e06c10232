"""Read and write messages as binary, text or JSON, chosen by the file's suffix."""

import json
import re
from typing import Any, Literal

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from torchtpuemb._paths import AnyPath, PathOrUrl, as_path, reaching
from torchtpuemb.proto import _diagnosis, checks
from torchtpuemb.proto.optimization_parameters_pb2 import OptimizationParameters
from torchtpuemb.proto.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration

Format = Literal["binary", "text", "json"]

_FORMATS: dict[str, Format] = {
    ".pb": "binary",
    ".binpb": "binary",
    ".pbtxt": "text",
    ".txtpb": "text",
    ".textproto": "text",
    ".prototxt": "text",
    ".json": "json",
}
# Far above any configuration, and far below a table or data set that was passed by mistake.
_MAX_BYTES = 64 * 2**20

# TensorFlow 1.14 had another name for field 18 of OptimizationParameters.
_RENAMED_FIELDS = {
    "hot_id_optimizer_configuration": "hot_id_replication_configuration",
    "hotIdOptimizerConfiguration": "hotIdReplicationConfiguration",
}
# Comments and strings are matched whole so that the words inside them are left alone.
_TEXT_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|\w+""")


def read[MessageT: Message](path: PathOrUrl, message_type: type[MessageT]) -> MessageT:
    """Parse the file at `path`, which may be a URL, as a `message_type`.

    The suffix gives the format: `.pb` or `.binpb` for binary, `.pbtxt`, `.txtpb`, `.textproto` or
    `.prototxt` for text, and `.json`. Ranges are checked where the values are used, not here.

    Raises:
        ValueError: The file does not hold such a message, or holds a field that the message lacks, or
            an optimizer without an algorithm or a rate, or dynamic tags with a gap.
    """
    path = as_path(path)
    parse = {"binary": _parse_binary, "text": _parse_text, "json": _parse_json}[_format_of(path)]
    with reaching(path), path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    message = message_type()
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB; check that it is the right file")
        parse(content, message)
        if isinstance(message, TPUEmbeddingConfiguration):
            checks.check_optimizers(message)
        elif isinstance(message, OptimizationParameters):
            checks.check_parameters(message)
    except (ValueError, OverflowError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"{path}: cannot read it as {message_type.__name__}: {cause}") from None
    return message


def write(path: PathOrUrl, message: Message) -> None:
    """Write `message` to `path`, in the format that `read` expects of its suffix."""
    path = as_path(path)
    match _format_of(path):
        case "binary":
            content = message.SerializeToString(deterministic=True)
        case "text":
            content = text_format.MessageToString(message, as_utf8=True).encode()
        case "json":
            content = f"{json_format.MessageToJson(message)}\n".encode()
    with reaching(path):
        path.write_bytes(content)


def _format_of(path: AnyPath) -> Format:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"{path}: the suffix {path.suffix!r} names no proto format; "
            "use .pb for binary, .pbtxt for text or .json for JSON"
        )
    return _FORMATS[path.suffix.lower()]


def _parse_binary(content: bytes, message: Message) -> None:
    try:
        message.ParseFromString(content)
    except DecodeError:
        raise ValueError(
            "it is cut short, damaged or not binary; if it is text or JSON, name it .pbtxt or .json"
        ) from None
    _diagnosis.refuse_unknown_fields(message)


def _parse_text(content: bytes, message: Message) -> None:
    text = _TEXT_TOKEN.sub(lambda token: _RENAMED_FIELDS.get(token[0], token[0]), _decode(content))
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        raise ValueError(_diagnosis.explain_text_error(error, text, message)) from None


def _parse_json(content: bytes, message: Message) -> None:
    document = json.loads(_decode(content), object_pairs_hook=_json_object)
    if not isinstance(document, dict):
        raise ValueError("the JSON must be one object, {...}")
    # A lone surrogate raises ValueError here, but SystemError inside protobuf.
    json.dumps(document, ensure_ascii=False).encode()
    try:
        json_format.ParseDict(document, message)
    except json_format.ParseError as error:
        raise ValueError(_diagnosis.explain_json_error(error, document, message)) from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        name = _RENAMED_FIELDS.get(name, name)
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice in one object; remove one")
        fields[name] = value
    return fields


def _decode(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not UTF-8; save the file as UTF-8 or, if it is binary, name it .pb"
        ) from None
