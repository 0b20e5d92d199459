"""No row of a CSV or TSV is merged, cut or misread in silence."""

import csv
import io
import random
from pathlib import Path

import pytest

from tests.batch.reading import asked, table

COLUMN = "--column", "text"
ANSI = "id;text\r\n1;Très bon café\r\n2;It’s fine, but €5 is a lot\r\n3;Plain words\r\n"
FAR_QUOTES = b'id\ttext\n1\t"Best TV ever\n2\tfine\n3\tbad\n4\tI got the 55"\n5\tok\n'


def test_a_file_that_is_not_unicode_gets_one_message_whose_flag_reads_it(run):
    refused = run(ANSI.encode("cp1252"), *COLUMN, file="in.csv")
    assert (refused.status, refused.stderr.count("\n")) == (2, 1)
    assert "not Unicode: line 2 has the byte 0xE8. Try --encoding cp1252" in refused.stderr

    done = run(None, *COLUMN, "--encoding", "cp1252", file="in.csv", out="out.csv")
    assert asked(done) == ["Très bon café", "It’s fine, but €5 is a lot", "Plain words"]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert table(delimiter=";")[0]["text"] == "Très bon café"


def test_a_byte_order_mark_outranks_the_flag(run):
    done = run(ANSI.encode("utf-8-sig"), *COLUMN, "--encoding", "cp1252", file="in.csv")
    assert asked(done)[0] == "Très bon café"


@pytest.mark.parametrize(
    ("encoding", "cause"), [("ansi?", "not an encoding"), ("hex", "not an encoding"), ("ascii", "not valid ascii")]
)
def test_a_wrong_encoding_is_refused(run, encoding, cause):
    done = run(ANSI.encode("cp1252"), *COLUMN, "--encoding", encoding, file="in.csv")
    assert done.status == 2
    assert cause in done.stderr


def test_a_cell_under_a_blank_header_is_kept(run):
    data = b"text,label,,\r\nArrived late,bad,,\r\nBroke,bad,,twice\r\nWorks well,good,ask Kim,\r\n"
    assert run(data, *COLUMN, file="in.csv", out="out.csv").status == 0
    assert list(table()[0])[:4] == ["text", "label", "column_3", "column_4"]
    assert [row["column_3"] for row in table()] == ["", "", "ask Kim"]
    done = run(None, "--template", "{{ text }}/{{ column_3 }}", file="in.csv")
    assert asked(done) == ["Arrived late/", "Broke/", "Works well/ask Kim"]


@pytest.mark.parametrize(
    ("data", "prompts"),
    [
        ("id,text,label\n1,Good, but it broke,\n", []),
        ("id,text,label\n1,Good, but it broke,\n2,Bad, and late,\n", []),
        ("id,text,label\n1,Cost 1,000,\n2,Fine,\n", ["Fine"]),
        ("id,text,label,,\n1,Good, but it broke,,,\n2,Fine,,,\n", ["Fine"]),
    ],
)
def test_a_row_with_a_surplus_cell_is_an_error_even_if_that_is_empty(run, data, prompts):
    done = run(data.encode(), *COLUMN, file="in.csv")
    assert asked(done) == prompts
    assert "cells, and the header has" in done.results[0]["error"]["message"]


@pytest.mark.parametrize(
    ("data", "prompts"),
    [
        ("id,text\n1,a,\n2,b,\n", ["a", "b"]),
        ("ID,Text\n1,a\n2,b\n", ["a", "b"]),
        ("Text\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("text,\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("id,TEXT,text\n1,x,a\n2,y,b\n", ["a", "b"]),
        ('id\ttext\n1\t"Best" kettle I have had\n2\tIt leaks\n', ['"Best" kettle I have had', "It leaks"]),
        ('id\ttext\n1\t"Whole"\n2\t"never closed\n', ['"Whole"', '"never closed']),
        ('id\ttext\n1\t"Two\nlines"\n2\t"a\n\tb"\n', ["Two\nlines", "a\n\tb"]),
    ],
)
@pytest.mark.parametrize("flags", [COLUMN, ("--template", "{{ text }}"), ("--template", "{{ row['text'] }}")])
def test_tables_as_people_and_programs_write_them(run, data, prompts, flags):
    done = run(data.encode(), *flags, file="in.csv")
    assert asked(done) == prompts
    assert [result["id"] for result in done.results] == ["1", "2"]


def test_two_headers_that_differ_in_case_from_the_one_asked_for_are_refused(run):
    done = run(b"Text,TEXT\na,b\n", *COLUMN, file="in.csv")
    assert "no column 'text'. Its columns are 'Text', 'TEXT'" in done.stderr


def test_quotes_that_read_both_ways_get_a_message_that_names_both(run):
    refused = run(FAR_QUOTES, *COLUMN, file="in.tsv")
    assert refused.status == 2
    for part in "line 2:", "--no-quotes", "--quotes":
        assert part in refused.stderr
    as_text = run(None, *COLUMN, "--no-quotes", file="in.tsv", out=None)
    assert asked(as_text) == ['"Best TV ever', "fine", "bad", 'I got the 55"', "ok"]
    assert len(run(None, *COLUMN, "--quotes", file="in.tsv", out=None).results) == 2


def test_a_tsv_that_is_neither_quoted_nor_a_row_a_line_is_refused(run):
    done = run(b'id\ttext\n1\t"Two\nlines\n', *COLUMN, file="in.tsv")
    assert done.status == 2
    assert "line 2: Not valid CSV" in done.stderr


@pytest.mark.parametrize("quoted", [True, False])
def test_a_random_tsv_keeps_its_rows_or_is_refused(run, quoted):
    chance = random.Random(0)
    pieces = ["a", "b c", '"', "d", *(["\t", "\n"] if quoted else [])]
    read = 0
    for _ in range(40):
        rows = [[str(number), "".join(chance.choices(pieces, k=3)) + chance.choice('x"')] for number in range(4)]
        text = io.StringIO()
        if quoted:
            csv.writer(text, delimiter="\t").writerows(rows)
        else:
            text.writelines("\t".join(row) + "\n" for row in rows)
        done = run(("id\ttext\n" + text.getvalue()).encode(), *COLUMN, file="in.tsv", out=None)
        if done.status == 2:
            assert "--no-quotes" in done.stderr
            continue
        read += 1
        assert [result["id"] for result in done.results] == ["0", "1", "2", "3"]
        if quoted:
            assert [result["extra"]["text"] for result in done.results] == [row[1] for row in rows]
    assert read > 30


def test_a_table_is_known_by_its_header_whatever_its_name(run):
    unicode_text = "id\ttext\r\n1\tCafé is cold\r\n2\tGood\r\n".encode("utf-16")
    assert asked(run(unicode_text, *COLUMN, file="in.txt", out=None)) == ["Café is cold", "Good"]
    piped = 'id,text,label\n1,Great phone,good\n2,"Broke,\nafter a day",bad\n'
    assert asked(run(None, *COLUMN, file="-", stdin=piped, out=None)) == ["Great phone", "Broke,\nafter a day"]
    assert len(run(None, *COLUMN, "--input-format", "lines", file="-", stdin=piped, out=None).results) == 4


@pytest.mark.parametrize("data", [b"text\nGood\nBad\n", b"Name a bird.\nimage, text, audio\nName a fish.\n"])
def test_a_line_that_may_be_a_header_gets_a_message(run, data):
    done = run(data, *COLUMN, file="in.txt")
    assert done.status == 2
    assert "--input-format lines" in done.stderr
