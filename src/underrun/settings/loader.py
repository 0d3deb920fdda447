"""Reads a YAML file into a record of the `schema`.

It walks YAML's nodes rather than loaded objects. Nodes keep their line, their duplicates and the
text as it was typed, where loading would turn `1:30` into 90 and `010` into 8.
"""

import difflib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import yaml

from underrun.errors import UsageError
from underrun.records import Record
from underrun.settings.files import read_text
from underrun.settings.values import Ambiguous
from underrun.text import printable

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 16
"""Far deeper than any setting, and far short of where YAML's parser overflows the stack."""
MAX_QUOTED_CHARACTERS = 120

R = TypeVar("R", bound=Record)


class _Mistake(Exception):
    def __init__(self, mark: Any, message: str) -> None:
        super().__init__(message)
        self.line: int = mark.line + 1

    def located(self, path: Path) -> str:
        return printable(f"{path}, line {self.line}: {self}")


def read_record(path: Path, record: type[R], warn: Callable[[str], None] | None = None) -> R:
    """Without `warn`, an ambiguous value is a mistake. With it, a harmless one takes its place."""
    text = read_text(path, "settings file", MAX_FILE_BYTES)
    try:
        document = _compose(text)
        reader = _Reader(path, record, warn)
        return record() if document is None else reader.section(document, record, "")
    except _Mistake as mistake:
        raise UsageError(mistake.located(path)) from None


def _compose(text: str) -> yaml.Node | None:
    text = text.replace("\u00a0", " ")  # Web pages indent with no-break spaces.
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _Mistake(event.start_mark, f"nested more than {MAX_DEPTH} deep. Flatten it.")
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        raise _Mistake(error.problem_mark, _syntax_advice(error, text)) from None
    except yaml.reader.ReaderError as error:
        mark = yaml.Mark("", 0, text.count("\n", 0, error.position), 0, None, 0)
        raise _Mistake(
            mark, f"the character U+{error.character:04X} is not text. Remove it."
        ) from None
    except (ValueError, OverflowError):  # PyYAML passes any "\U…" escape to chr().
        mark = yaml.Mark("", 0, text.count("\n", 0, text.find("\\U")), 0, None, 0)
        raise _Mistake(mark, "a backslash escape is out of range. Use single quotes.") from None
    if len(documents) > 1:
        raise _Mistake(documents[1].start_mark, "a second document begins. Remove the `---`.")
    return documents[0] if documents else None


def _syntax_advice(error: yaml.MarkedYAMLError, text: str) -> str:
    index = error.problem_mark.index if error.problem_mark else 0
    if text[index : index + 1] == "\t":
        return "YAML does not allow a tab here. Use spaces."
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return (
        f"not valid YAML ({_shorten(problem)}). "
        "Check the indentation, and put quotes around a value that begins with [, {, * or %."
    )


class _Reader:
    def __init__(self, path: Path, root: type[Record], warn: Callable[[str], None] | None) -> None:
        self._path, self._root, self._warn = path, root, warn

    def section(self, node: yaml.Node, record: type[R], name: str) -> R:
        fields = _fields(record)
        if not isinstance(node, yaml.MappingNode):
            raise _unexpected(node, name, f"`key: value` pairs with keys among {', '.join(fields)}")
        given: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else _describe(key_node)
            full_key = f"{name}.{key}" if name else key
            if key not in fields:
                advice = self._suggest(key, name, list(fields))
                raise _Mistake(key_node.start_mark, f"unknown key {_shorten(full_key)}. {advice}")
            if key in lines:
                message = f"{full_key} is given twice, first on line {lines[key]}. Keep one."
                raise _Mistake(key_node.start_mark, message)
            lines[key] = key_node.start_mark.line + 1
            if not _is_null(value_node):
                attribute, hint = fields[key]
                given[attribute] = self._value(value_node, hint, full_key)
        try:
            return record(**given)
        except ValueError as error:  # From a `__post_init__` that checks keys against each other.
            raise _Mistake(node.start_mark, f"{name or 'settings'}: {error}") from None

    def _value(self, node: yaml.Node, hint: Any, name: str) -> Any:
        if get_origin(hint) is tuple:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            return tuple(self._value(item, get_args(hint)[0], name) for item in items)
        if get_origin(hint) is not Annotated:
            return self.section(node, hint, name)
        # No parser takes empty text, so each says what it expected in place of a list.
        value = node.value.strip() if isinstance(node, yaml.ScalarNode) else ""
        try:
            for parse in hint.__metadata__:
                value = parse(value)
                if isinstance(value, Path):
                    value = self._path.absolute().parent / value
        except ValueError as expected:
            mistake = _unexpected(node, name, str(expected))
            if not (isinstance(expected, Ambiguous) and self._warn):
                raise mistake from None
            self._warn(f"{mistake.located(self._path)} Until then, {expected.effect}.")
            return expected.harmless
        return value

    def _suggest(self, key: str, section: str, siblings: list[str]) -> str:
        if ":" in key:
            return "Put a space after the colon."
        plain = _shorten(key).lower().replace("-", "_")
        everywhere = [full for full in all_keys(self._root) if f".{full}".endswith(f".{plain}")]
        if everywhere and plain not in siblings:
            return f"Did you mean {' or '.join(everywhere)}? Indent each key under its section."
        if close := difflib.get_close_matches(plain, siblings, n=1):
            return f"Did you mean {section}{'.' if section else ''}{close[0]}?"
        return f"The keys here are {', '.join(siblings)}."


def _fields(record: type[Record]) -> dict[str, tuple[str, Any]]:
    """The attribute and the type of each key."""
    hints = get_type_hints(record, include_extras=True)
    return {
        attribute.removesuffix("_s").removesuffix("_bytes"): (attribute, hints[attribute])
        for attribute in record.__struct_fields__
    }


def all_keys(record: type[Record]) -> Iterator[str]:
    for key, (_, hint) in _fields(record).items():
        yield key
        if get_origin(hint) is None:
            yield from (f"{key}.{inner}" for inner in all_keys(hint))


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == "tag:yaml.org,2002:null"


def _unexpected(node: yaml.Node, name: str, expected: str) -> _Mistake:
    message = f"{name or 'the file'} is {_describe(node)}; expected {expected}."
    return _Mistake(node.start_mark, message)


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return f"'{_shorten(node.value)}'"
    return "a list" if isinstance(node, yaml.SequenceNode) else "a section"


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + "…"
