import gzip
import json
import random

import pytest

from graphjin_env._core.storage import jsonl
from graphjin_env._core.storage.jsonl import BadRecord, read_records
from graphjin_env._core.types import strict_json

RECORDS = [{"n": 1, "text": "é\u2028\x85😀 }\n{", "list": [{"a": -1.5e3}, None]}, {"n": 2, "ok": True}, {"n": 3}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
TEXT = "\n".join(LINES) + "\n"
LAYOUTS = {
    "lines": TEXT,
    "blank lines": "\n \t\n" + "\n\n".join(LINES),
    "joined": "".join(LINES),
    "marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "pretty": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "array": json.dumps(RECORDS),
    "pretty array": json.dumps(RECORDS, indent="\t"),
    "two arrays": json.dumps(RECORDS[:1]) + "\n[]\n" + json.dumps(RECORDS[1:]),
}


@pytest.fixture
def read(tmp_path):
    def records(data):
        (tmp_path / "f").write_bytes(data if isinstance(data, bytes) else data.encode())
        return [(line, record) for line, record in read_records(tmp_path / "f")]

    return records


def shapes(records):
    """Each record's line, with its `n` or None if it is bad."""
    return [(line, None if isinstance(record, BadRecord) else record["n"]) for line, record in records]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_encoding_and_line_end_reads_the_same_however_it_is_chunked(read, monkeypatch, layout):
    rng = random.Random(layout)
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32":
        for newline in "\n", "\r\n", "\r":
            monkeypatch.setattr(jsonl, "_CHUNK", rng.randint(2, 40))
            data = LAYOUTS[layout].replace("\n", newline).encode(encoding)
            cut = rng.randrange(4, len(data))
            for packed in data, gzip.compress(data[:cut]) + gzip.compress(data[cut:]):
                assert [record for _, record in read(packed)] == RECORDS


@pytest.mark.parametrize("chunk", [3, 2**20])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{LINES[0]}\r\n\r\noops\r\nagain\r\n{LINES[1]}", [(1, 1), (3, None), (4, None), (5, 2)]),
        (f'{{"list": [\n{LINES[1]}\n{LINES[2]}\n', [(1, None), (2, 2), (3, 3)]),
        (f'{{"text": "cut\n{LINES[1]}\n12345\n', [(1, None), (2, 2), (3, None)]),
        (f"[{LINES[0]}, oops]\n{LINES[1]}", [(1, 1), (1, None), (2, 2)]),
        (f"[{LINES[0]},\n{LINES[1]}", [(1, 1), (2, 2), (2, None)]),
    ],
    ids=range(5),
)
def test_damage_is_named_by_the_line_where_it_starts_and_costs_one_record(read, monkeypatch, chunk, text, expected):
    monkeypatch.setattr(jsonl, "_CHUNK", chunk)
    assert shapes(read(text)) == expected


def test_a_damaged_record_of_many_lines_stops_the_reading(read):
    with pytest.raises(BadRecord, match="f:2: not valid JSON"):
        read('[\n  {\n    oops\n  },\n  {\n    "n": 2\n  }\n]')


def test_cutting_one_line_anywhere_loses_no_other(read):
    for cut in range(1, len(LINES[0])):
        assert shapes(read(f"{LINES[2]}\n{LINES[0][:cut]}\n{LINES[1]}\n")) == [(1, 3), (2, None), (3, 2)]


def test_bytes_that_are_not_text_are_never_misread(read):
    (_, bad), (_, good) = read('{"n": "é"}\n{"n": 2}'.encode("latin-1"))
    assert ("f:1: character 8 of the record is not UTF-8" in str(bad), good) == (True, {"n": 2})


def test_a_cut_gzip_file_gives_what_it_has_and_says_so(read):
    *good, (_, bad) = read(gzip.compress(TEXT.encode())[:-6])
    assert (len(good), "gzip stream is damaged" in str(bad)) == (3, True)


@pytest.mark.parametrize("depth", [201, 200_000])
def test_deep_nesting_is_refused(read, depth):
    (_, bad), (_, good) = read('{"a":' * depth + "1" + "}" * depth + "\n" + LINES[2])
    assert ("nested more than 200" in str(bad), good) == (True, RECORDS[2])


def test_a_record_over_the_size_limit_is_refused(read):
    (_, bad), (_, good) = read(b'{"a": "' + b"x" * (strict_json.MAX_BYTES + 2**22) + b'"}\n{"n": 3}')
    assert ("larger than 64 MiB" in str(bad), good) == (True, RECORDS[2])
