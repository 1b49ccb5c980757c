"""The incremental JSON reader and writer agree with the `json` module, wherever their windows end."""

import io
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dasktree.model.serialization import json_stream

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('[]{},:"\\é語 a', max_size=50)
)
DOCUMENTS = st.recursive(
    SCALARS,
    lambda children: st.lists(children) | st.dictionaries(st.text("ab,", max_size=3), children),
    max_leaves=30,
)


def read_in_small_windows(content):
    with mock.patch.object(json_stream, "_WINDOW_CHARS", 32):  # Every generated number fits in it.
        return json_stream.read_json(io.BytesIO(content), 100)


@given(DOCUMENTS, st.sampled_from([None, 0, 40]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_parser_and_encoder_match_the_json_module(document, indent, encoding):
    parsed = read_in_small_windows(json.dumps(document, indent=indent, ensure_ascii=False).encode(encoding))
    expected_text = json.dumps(document, separators=(",", ":"), sort_keys=True)
    assert b"".join(json_stream.iter_encoded(parsed, sort_keys=True)).decode() == expected_text
    assert json_stream.expand_arrays(parsed) == document


@settings(max_examples=100)
@given(st.lists(DOCUMENTS, min_size=2), st.integers(0), st.sampled_from(["", *'[]{},:"1 ']))
def test_corrupted_document_is_rejected_if_the_json_module_rejects_it(document, index, replacement):
    text = json.dumps(document)
    index %= len(text)
    content = (text[:index] + replacement + text[index + 1 :]).encode()
    try:
        expected = json.loads(content)
        json.dumps(expected, allow_nan=False)
    except ValueError:
        with pytest.raises(ValueError):  # noqa: PT011
            list(json_stream.iter_encoded(read_in_small_windows(content), sort_keys=True))
    else:
        assert json_stream.expand_arrays(read_in_small_windows(content)) == expected
