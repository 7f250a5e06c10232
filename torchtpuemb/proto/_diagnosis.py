"""Say in which table and field a file went wrong, which protobuf's own errors leave out."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from torchtpuemb.proto.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration

_PROGRAM_ADVICE = "the HLO in user_defined_program is readable only in binary; save the message as .pb"
_MAX_REASON_LENGTH = 500  # protobuf quotes the offending line, however long it is.


def refuse_unknown_fields(message: Message) -> None:
    """Binary parsing skips fields that it does not know, so almost any message passes for any other."""
    for path, part in _parts(message, ()):
        unknown = UnknownFieldSet(part)
        if len(unknown) == 0:
            continue
        place = ""
        if isinstance(message, TPUEmbeddingConfiguration) and path[:1] == ("table_descriptor",):
            place = _table(int(path[1]), message.table_descriptor[int(path[1])].name)
        raise ValueError(
            f"{place}field number {unknown[0].field_number} of {part.DESCRIPTOR.name} is unknown or has "
            "the wrong type; the file holds another kind of message, or was written by a newer release"
        )


def explain_text_error(error: text_format.ParseError, text: str, message: Message) -> str:
    """Describe `error`, given the `message` that the parser had filled when it stopped."""
    line, column = error.GetLine(), error.GetColumn()
    if line is None or column is None:
        return _shorten(str(error))
    blocks, field, closed_blocks = _text_position(text, line, column)
    place = ""
    if isinstance(message, TPUEmbeddingConfiguration) and blocks[:1] == ["table_descriptor"]:
        table_id = closed_blocks.count("table_descriptor")
        tables = message.table_descriptor
        place = _table(table_id, tables[table_id].name if table_id < len(tables) else "")
        blocks = blocks[1:]
    path = [*blocks, field] if field else blocks
    if path[-2:] == ["user_defined_program", "program"]:
        return place + _PROGRAM_ADVICE
    if path:
        place += f"field {'.'.join(path)}: "
    reason = str(error).removeprefix(f"{line}:{column} : ")
    reason = reason.removeprefix(f"'{_line(text, line)}': ")
    return _shorten(f"line {line}, column {column}: {place}{reason}")


def explain_json_error(error: json_format.ParseError, document: dict[str, Any], message: Message) -> str:
    """Describe `error`, which arose from parsing `document` into `message`."""
    place = ""
    tables = document.get("tableDescriptor", document.get("table_descriptor"))
    if isinstance(message, TPUEmbeddingConfiguration) and isinstance(tables, list):
        for table_id, table in enumerate(tables):
            if isinstance(table, dict) and not _is_table(table):
                place = _table(table_id, table.get("name"))
                break
    if "Failed to parse program field" in str(error):
        return place + _PROGRAM_ADVICE
    return _shorten(place + re.sub(r"\s+", " ", str(error)))


def _parts(message: Message, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Message]]:
    """`message` and every message inside it, each with the field names and positions that lead to it."""
    yield path, message
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _parts(value, (*path, field.name))
        elif field.message_type is not None:
            items = value.items() if field.message_type.GetOptions().map_entry else enumerate(value)
            for position, item in items:
                if isinstance(item, Message):
                    yield from _parts(item, (*path, field.name, position))


def _text_position(text: str, line: int, column: int) -> tuple[list[str], str, list[str]]:
    """The blocks open at a position, the field whose value is there, and the top-level blocks before it."""
    tokens = text_format.Tokenizer([*text.split("\n")[: line - 1], _line(text, line)[: column - 1]])
    blocks: list[str] = []
    closed_blocks: list[str] = []
    field = previous = ""
    while not tokens.AtEnd():
        token = tokens.token
        if token in ("{", "<"):
            blocks.append(field if previous in (":", "[", ",") else previous)
        elif token in ("}", ">") and blocks:
            field = blocks.pop()  # Names the next block too, in a list such as `name: [{...}, {...}]`.
            if not blocks:
                closed_blocks.append(field)
        elif token == ":" or (token == "[" and previous != ":"):
            field = previous
        previous = token
        tokens.NextToken()
    if previous in (":", "[", ","):
        return blocks, field, closed_blocks
    return blocks, previous if previous == "program" else "", closed_blocks


def _is_table(document: dict[str, Any]) -> bool:
    with contextlib.suppress(json_format.ParseError):
        json_format.ParseDict(document, TPUEmbeddingConfiguration.TableDescriptor())
        return True
    return False


def _line(text: str, number: int) -> str:
    return text.split("\n")[number - 1]


def _table(table_id: int, name: object) -> str:
    return f"table {name!r}: " if name else f"table {table_id}: "


def _shorten(reason: str) -> str:
    return reason if len(reason) <= _MAX_REASON_LENGTH else f"{reason[:_MAX_REASON_LENGTH]}..."
