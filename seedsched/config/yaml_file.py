"""YAML read as people mean it, with the line of every key kept for error messages."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from seedsched.config.text import SAVE_AS_UTF8, UNDECODED, read_text
from seedsched.errors import ConfigError

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # with aliases written out

_TAG_PREFIX = "tag:yaml.org,2002:"
_UNTAGGED = f"{_TAG_PREFIX}untagged"
# Replaces bytes that are not Unicode. The parser accepts this character, so comments may have them.
_UNKNOWN_CHARACTER = "\ufffd"
_LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")  # as the parser counts lines
_TYPES = {"int": int, "float": float, "bool": bool, "null": type(None)}
# YAML 1.1 reads 5e-4 as text, 010 as eight and 1:30 as ninety; nobody means that.
_INT = re.compile(r"[-+]?[0-9][0-9_]{0,100}")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, object] = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS |= {"yes": True, "no": False, "on": True, "off": False}
_WORDS |= {".nan": float("nan"), ".inf": float("inf"), "-.inf": -float("inf")}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        """Leave plain scalars to `_scalar`, and mark them to tell them from tagged scalars."""
        plain = kind is yaml.ScalarNode and implicit[0]
        return _UNTAGGED if plain else super().resolve(kind, value, implicit)


class Document:
    """A parsed YAML text.

    Attributes:
        source: The name of the text in error messages.
        lines: The line of each path, such as `curriculum.levels[0].seeds`.
        data: The content, as plain dicts, lists and scalars.
    """

    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self.lines: dict[str, int] = {}
        self._value_count = 0
        try:
            self._check_depth(text)
            root = yaml.compose(text, Loader=_Loader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            message = f"this is not valid YAML: {error.problem}"
            text_lines = _LINE_BREAK.split(text)
            if line <= len(text_lines) and "\t" in text_lines[line - 1]:
                message += "; indent with spaces, not tabs"
            raise self._error(line, message) from None
        except (yaml.YAMLError, UnicodeError) as error:
            reason = getattr(error, "reason", error)
            raise ConfigError(f"{source}: this is not valid YAML: {reason}") from None
        self.data = None if root is None else self._build(root, "", 0)

    @classmethod
    def read(cls, path: Path) -> Document:
        # Pasted text is often indented with no-break spaces. Keep only those between two words.
        text = re.sub(r"(?<!\w)\xa0|\xa0(?!\w)", " ", read_text(path, MAX_BYTES))
        return cls(UNDECODED.sub(_UNKNOWN_CHARACTER, text) + "\n", str(path))

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.source}, line {line}: {message}")

    def _check_depth(self, text: str) -> None:
        """Refuse deep nesting before the composer runs, since the composer recurses in C."""
        depth = 0
        for event in yaml.parse(text, Loader=_Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise self._error(line, f"nested more than {MAX_DEPTH} deep")

    def _build(self, node: yaml.Node, path: str, depth: int) -> object:
        line = node.start_mark.line + 1
        self._value_count += 1
        if depth > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise self._error(line, "too large or too deeply nested once its aliases are expanded")
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if tag not in ("untagged", "str", "seq", "map", *_TYPES):
            raise self._error(line, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.ScalarNode):
            if tag == "untagged" and not node.value and path not in ("", "train"):
                raise self._error(
                    self.lines.get(path, line),
                    f"{path} is blank. Give it a value, write null, or remove it",
                )
            is_task_name = re.search(r"(tasks\[\d+]|]\.name)$", path)
            if is_task_name and re.fullmatch(r"0\d+", node.value):
                return node.value  # a task named 007 is not named 7
            return self._value(node.value, tag, line)
        self.lines.setdefault(path, line)
        if isinstance(node, yaml.SequenceNode):
            return [
                self._build(item, f"{path}[{index}]", depth + 1)
                for index, item in enumerate(node.value)
            ]
        return self._build_mapping(node, path, depth)

    def _build_mapping(self, node: yaml.Node, path: str, depth: int) -> dict[str, object]:
        inherited: dict[str, object] = {}  # through `<<`
        written: dict[str, object] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be a plain word")
            self._value(key.value, "str", line)  # refuses a key in an older encoding
            key_path = f"{path}.{key.value}".lstrip(".")
            if key.value == "<<":
                merged = self._build(value, key_path, depth + 1)
                mappings = merged if isinstance(merged, list) else [merged]
                for mapping in mappings:
                    if not isinstance(mapping, dict):
                        raise self._error(line, "<< can only merge mappings")
                    inherited = mapping | inherited  # an earlier mapping wins
            elif key.value in written:
                first_line = self.lines[key_path]
                raise self._error(
                    line, f"the key {key.value!r} is repeated (first on line {first_line})"
                )
            else:
                self.lines[key_path] = line
                written[key.value] = self._build(value, key_path, depth + 1)
        return inherited | written

    def _value(self, text: str, tag: str, line: int) -> object:
        if _UNKNOWN_CHARACTER in text:
            raise self._error(line, SAVE_AS_UTF8)
        value = text if tag == "str" else _scalar(text)
        if tag == "float" and type(value) is int:
            return float(value)
        if tag not in ("untagged", "str") and type(value) is not _TYPES.get(tag):
            raise self._error(line, f"{text[:40]!r} does not fit its tag !!{tag}")
        return value

    @contextlib.contextmanager
    def located(self, section: str = "") -> Iterator[None]:
        """Start the message of a `ConfigError` with the file, and the line of the error's key."""
        try:
            yield
        except ConfigError as error:
            path = f"{section}.{error.path}".strip(".")
            while path and path not in self.lines:
                parent_length = max(path.rfind("."), path.rfind("["), 0)
                path = path[:parent_length]
            raise self._error(self.lines.get(path, 1), str(error)) from None


def _scalar(text: str) -> object:
    if _INT.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)
