"""Incremental JSON parsing and encoding, for documents that are too large for the `json` module.

`json.load` would hold the document as one string, and every number as a Python object. This parser reads
through a sliding window, and keeps each long array as compact text (an `EncodedArray`) until the caller
converts it to NumPy. The `json` module still decodes and encodes everything that fits in the window.
"""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

_WINDOW_CHARS = 2**16  # A shorter value is decoded in one call.
_BATCH_VALUES = 2**14  # This many values of an array are encoded in one call.
_WHITESPACE = re.compile(r"[ \t\n\r]*")
_FLAT_ELEMENTS = re.compile(r'(?:[^\[\]{}",]*+(?:\[[^\[\]{}"]*+\]\s*+)?+,)++')
"""Matches a run of numbers, literals or flat arrays of those, each followed by a comma."""
_DECODER = json.JSONDecoder()
_ENCODERS = {
    sort_keys: json.JSONEncoder(separators=(",", ":"), allow_nan=False, sort_keys=sort_keys)
    for sort_keys in (False, True)
}


@dataclass
class EncodedArray:
    """A long JSON array, which is stored as compact text with sorted keys until it is used."""

    batches: deque[Any]
    """Consecutive elements, as the `bytes` of a JSON array, or as a list of one oversized element."""
    length: int
    """The total number of elements."""

    def pop_batches(self) -> Iterator[list[Any]]:
        """Yield lists of consecutive elements, and free their text. This can be done only once."""
        while self.batches:
            batch = self.batches.popleft()
            yield json.loads(batch) if isinstance(batch, bytes) else batch


def pop_batches(value: Any) -> Iterator[list[Any]]:
    """Return an iterator over batches of the elements of a list or an `EncodedArray`, which it consumes."""
    if not isinstance(value, list | EncodedArray):
        raise TypeError(f"expected a list, got {value!r:.40}")
    return iter([value]) if isinstance(value, list) else value.pop_batches()


def expand_arrays(value: Any) -> Any:
    """Return a result of `read_json` with each `EncodedArray` converted to a list."""
    if isinstance(value, dict):
        return {key: expand_arrays(member) for key, member in value.items()}
    if isinstance(value, EncodedArray):
        return list(chain.from_iterable(map(_expand_batch, value.pop_batches())))
    return value


def _expand_batch(batch: list[Any]) -> list[Any]:
    # Only a batch of one element can contain an `EncodedArray`.
    return [expand_arrays(batch[0])] if len(batch) == 1 else batch


def read_numbers(value: Any, dtype: type[np.int64 | np.float64]) -> np.ndarray:
    """Convert a rectangular array of numbers. Unlike `np.array`, it rejects strings, nulls and truncation."""
    numbers, start = None, 0
    for batch in pop_batches(value):
        batch_numbers = np.array(_expand_batch(batch))
        if batch_numbers.size and batch_numbers.dtype.kind not in ("i" if dtype is np.int64 else "if"):
            raise TypeError(f"expected a list of {dtype.__name__}, got {batch!r:.40}")
        if isinstance(value, list):
            return batch_numbers.astype(dtype, copy=False)
        if numbers is None:
            numbers = np.empty((value.length, *batch_numbers.shape[1:]), dtype)
        if batch_numbers.shape[1:] != numbers.shape[1:]:
            raise ValueError("the rows of an array differ in length")
        numbers[start : start + len(batch)] = batch_numbers
        start += len(batch)
    return np.empty(0, dtype) if numbers is None else numbers


def iter_encoded(value: Any, sort_keys: bool) -> Iterator[bytes]:
    """Yield the compact JSON of `value`. Dict values may be NumPy arrays, iterators or EncodedArrays."""
    if isinstance(value, dict):
        yield b"{"
        for index, key in enumerate(sorted(value) if sort_keys else value):
            yield b"%s%s:" % (b"," if index else b"", _encode(key, sort_keys))
            yield from iter_encoded(value[key], sort_keys)
        yield b"}"
    elif isinstance(value, np.ndarray | EncodedArray | Iterator):
        yield b"["
        for index, batch in enumerate(_iter_batches(value, sort_keys)):
            yield b"," if index else b""
            if isinstance(batch, bytes):
                yield batch[1:-1]  # This strips the batch's brackets.
            else:
                yield from iter_encoded(batch[0], sort_keys)
        yield b"]"
    else:
        yield _encode(value, sort_keys)


def _iter_batches(array: np.ndarray | EncodedArray | Iterator[Any], sort_keys: bool) -> Iterator[Any]:
    """Return the elements of `array` in the form of `EncodedArray.batches`."""
    if isinstance(array, EncodedArray):
        return iter(array.batches)
    if isinstance(array, Iterator):
        return ([element] for element in array)
    batch_size = max(_BATCH_VALUES // max(array[:1].size, 1), 1)
    return (
        _encode(array[start : start + batch_size].tolist(), sort_keys)
        for start in range(0, len(array), batch_size)
    )


def _encode(value: Any, sort_keys: bool) -> bytes:
    return _ENCODERS[sort_keys].encode(value).encode()


def read_json(file: BinaryIO, read_bytes: int) -> Any:
    """Parse a file like `json.load`, but return long arrays as `EncodedArray`.

    It reads `read_bytes` at a time. Invalid JSON raises ValueError or RecursionError.
    """
    blocks = iter(partial(file.read, read_bytes), b"")
    first_block = next(blocks, b"")
    fragments = (
        block[start : start + _WINDOW_CHARS]
        for block in chain([first_block], blocks)
        for start in range(0, len(block), _WINDOW_CHARS)
    )
    parser = _Parser(codecs.iterdecode(fragments, json.detect_encoding(first_block)))
    document = parser.parse_value()
    if parser.peek_char():
        raise ValueError("extra data after the document")
    return document


class _Parser:
    """A recursive-descent parser for the containers that exceed its window. `json` decodes all others."""

    def __init__(self, fragments: Iterator[str]) -> None:
        self._fragments, self._text, self._position = fragments, "", 0

    def _extend_window(self, fragment_count: int) -> bool:
        """Drop the parsed text, append `fragment_count` fragments, and return whether any input remained."""
        if new_text := "".join(islice(self._fragments, fragment_count)):
            self._text, self._position = self._text[self._position :] + new_text, 0
        return bool(new_text)

    def peek_char(self) -> str:
        """Skip whitespace and return the next character without consuming it, or "" at the end."""
        while True:
            self._position = _WHITESPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if len(self._text) - self._position >= _WINDOW_CHARS or not self._extend_window(1):
                return self._text[self._position : self._position + 1]

    def _consume_char(self, expected: str) -> str:
        if not (char := self.peek_char()) or char not in expected:
            raise ValueError(f"expected one of {expected!r}, found {char or 'the end'!r}")
        self._position += 1
        return char

    def parse_value(self) -> Any:
        return self._parse_next_value()[0]

    def _parse_next_value(self) -> tuple[Any, bool]:
        """Return the next value, and whether it fit in the window and thus contains no `EncodedArray`."""
        char = self.peek_char()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return value, True
            except json.JSONDecodeError as error:
                if char in ("{", "["):
                    return self._parse_object() if char == "{" else self._parse_array(), False
                if char != '"' or not self._extend_window(len(self._text) // _WINDOW_CHARS + 1):
                    raise ValueError(error.msg.lower()) from None

    def _parse_object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        self._consume_char("{")
        if self.peek_char() == "}":
            self._consume_char("}")
            return members
        while True:
            if not isinstance(key := self.parse_value(), str):
                raise ValueError("a key is not a string")
            self._consume_char(":")
            member = self.parse_value()
            if isinstance(member, list):  # It is short, but the object may have many such members.
                member = EncodedArray(deque([_encode(member, sort_keys=True)]), len(member))
            members[key] = member
            if self._consume_char(",}") == "}":
                return members

    def _parse_array(self) -> EncodedArray:
        array = EncodedArray(deque(), 0)
        self._consume_char("[")
        if self.peek_char() == "]":
            self._consume_char("]")
            return array
        while True:
            self.peek_char()
            if match := _FLAT_ELEMENTS.match(self._text, self._position):
                # The appended 0 makes the trailing comma valid.
                batch, is_short = json.loads(f"[{match.group()}0]")[:-1], True
                self._position = match.end() - 1
            else:
                element, is_short = self._parse_next_value()
                batch = [element]
            array.batches.append(_encode(batch, sort_keys=True) if is_short else batch)
            array.length += len(batch)
            if self._consume_char(",]") == "]":
                return array
