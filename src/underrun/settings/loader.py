"""Reads a YAML file into a record whose fields are declared as `schema` describes.

It walks YAML's nodes rather than loaded objects. Nodes keep their line, their duplicates and the
text as it was typed, where loading would turn `1:30` into 90 and `010` into 8.
"""

import difflib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import yaml
from msgspec.structs import FieldInfo, fields

from underrun.errors import UsageError
from underrun.records import Record
from underrun.settings import values
from underrun.settings.files import read_text
from underrun.text import printable

MAX_FILE_BYTES = 256 * 1024
MAX_QUOTED = 120
_NULL = "tag:yaml.org,2002:null"
R = TypeVar("R", bound=Record)


def read_record(path: Path, record: type[R], warn: Callable[[str], None] | None = None) -> R:
    """Without `warn`, an ambiguous value is a mistake. With it, a harmless one takes its place."""
    text = read_text(path, "settings file", MAX_FILE_BYTES)
    reader = _Reader(path, record, warn)
    document = reader.document(text.replace("\u00a0", " "))  # Web pages indent with those.
    return reader.section(document, record, "") if document else record()


@dataclass
class _Reader:
    """Turns the YAML of one file into records, and its mistakes into `UsageError`s."""

    path: Path
    root: type[Record]
    warn: Callable[[str], None] | None

    def document(self, text: str) -> yaml.Node | None:
        try:
            nodes = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL]
        except yaml.MarkedYAMLError as error:
            raise self._mistake(error.problem_mark, _syntax_advice(error, text)) from None
        except yaml.reader.ReaderError as error:
            mark = yaml.Mark("", 0, text.count("\n", 0, error.position), 0, None, 0)
            message = f"the character U+{error.character:04X} is not text. Remove it."
            raise self._mistake(mark, message) from None
        except (ValueError, OverflowError):  # PyYAML passes any "\U…" escape to chr().
            raise self._mistake(None, "a backslash escape is invalid. Use single quotes.") from None
        except RecursionError:
            raise self._mistake(None, "it is nested too deeply. Flatten it.") from None
        if len(nodes) > 1:
            raise self._mistake(nodes[1].start_mark, "a second document begins. Remove the `---`.")
        return nodes[0] if nodes else None

    def section(self, node: yaml.Node, record: type[R], name: str) -> R:
        known = _fields_by_key(record)
        if not isinstance(node, yaml.MappingNode):
            expected = f"`key: value` pairs with keys among {', '.join(known)}"
            raise self._unexpected(node, name or "the file", expected)
        given: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else _describe(key_node)
            full_key, mark = f"{name}.{key}" if name else key, key_node.start_mark
            if key not in known:
                advice = self._suggest(key, name, list(known))
                raise self._mistake(mark, f"unknown key {full_key[:MAX_QUOTED]}. {advice}")
            if key in lines:
                message = f"{full_key} is given twice, first on line {lines[key]}. Keep one."
                raise self._mistake(mark, message)
            lines[key] = mark.line + 1
            if value_node.tag != _NULL:
                given[known[key].name] = self._value(value_node, known[key].type, full_key)
        try:
            return record(**given)
        except ValueError as error:  # From a `__post_init__` that checks keys against each other.
            raise self._mistake(node.start_mark, f"{name or 'settings'}: {error}") from None

    def _value(self, node: yaml.Node, hint: Any, name: str) -> Any:
        if get_origin(hint) is tuple:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            return tuple(self._value(item, get_args(hint)[0], name) for item in items)
        if get_origin(hint) is not Annotated:
            return self.section(node, hint, name)
        # No parser takes empty text, so each says what it expected in place of a list.
        value = node.value.strip() if isinstance(node, yaml.ScalarNode) else ""
        if values.path in hint.__metadata__ and "$" in value and self._exists_as_written(value):
            value = value.replace("$", "$$")
        try:
            for parse in hint.__metadata__:
                value = parse(value)
                if isinstance(value, Path):
                    value = self.path.absolute().parent / value
        except ValueError as expected:
            mistake = self._unexpected(node, name, expected)
            if not (isinstance(expected, values.AmbiguousValue) and self.warn):
                raise mistake from None
            self.warn(f"{mistake} Until then, {expected.effect}.")
            return expected.harmless
        return value

    def _exists_as_written(self, path: str) -> bool:
        """A store that was made before variables were expanded must not go out of sight."""
        return os.path.lexists(self.path.absolute().parent / os.path.expanduser(path))

    def _suggest(self, key: str, section: str, siblings: list[str]) -> str:
        if ":" in key:
            return "Put a space after the colon."
        plain = key[:MAX_QUOTED].lower().replace("-", "_")
        everywhere = [full for full in all_keys(self.root) if f".{full}".endswith(f".{plain}")]
        if everywhere and plain not in siblings:
            return f"Did you mean {' or '.join(everywhere)}? Indent each key under its section."
        if close := difflib.get_close_matches(plain, siblings, n=1):
            return f"Did you mean {section}{'.' if section else ''}{close[0]}?"
        return f"The keys here are {', '.join(siblings)}."

    def _unexpected(self, node: yaml.Node, name: str, expected: object) -> UsageError:
        return self._mistake(node.start_mark, f"{name} is {_describe(node)}; expected {expected}.")

    def _mistake(self, mark: Any, message: str) -> UsageError:
        place = f"{self.path}, line {mark.line + 1}" if mark else self.path
        return UsageError(printable(f"{place}: {message}"))


def all_keys(record: type[Record]) -> Iterator[str]:
    for key, field in _fields_by_key(record).items():
        yield key
        if get_origin(field.type) is None:
            yield from (f"{key}.{inner}" for inner in all_keys(field.type))


def _fields_by_key(record: type[Record]) -> dict[str, FieldInfo]:
    return {field.name.removesuffix("_s").removesuffix("_bytes"): field for field in fields(record)}


def _syntax_advice(error: yaml.MarkedYAMLError, text: str) -> str:
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return "YAML does not allow a tab here. Use spaces."
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return (
        f"not valid YAML ({problem[:MAX_QUOTED]}). "
        "Check the indentation, and put quotes around a value that begins with [, {, * or %."
    )


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return f"'{node.value[:MAX_QUOTED]}'"
    return "a list" if isinstance(node, yaml.SequenceNode) else "a section"
