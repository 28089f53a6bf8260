import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retort_core.errors import UserError
from retort_core.tables import Row, cells_of, find_header, read_table, rows_below

CELL = st.text("ab é你,;\t\"'\n\u2028", min_size=1, max_size=8).map(lambda text: f"<{text}>")


@pytest.fixture
def table(tmp_path):
    def read(text, columns=("id", "text")):
        path = tmp_path / "sheet.csv"
        path.write_bytes(text.encode())
        return read_table(path, columns)

    return read


@given(
    rows=st.lists(st.tuples(CELL, CELL), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    titles=st.sampled_from([[], [["Export of 3 May"], []], [["Text", "", ""], ["by", "me, myself"]]]),
)
def test_reads_back_what_the_csv_module_writes(rows, delimiter, quoting, titles):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([*titles, ["Text ", "Other", " Dialogue ID"], ["", "", ""]])
    writer.writerows([text, "unused", key] for key, text in rows)
    lines = saved.getvalue().split("\n")
    header = find_header(lines, ["dialogue_id", "text"], lambda found: bool(found.column("dialogue_id")))
    read = rows_below(header, lines, "sheet", quotes=True)
    assert [(row.cells["Text"], row.cells["Dialogue ID"]) for row in read] == [row[::-1] for row in rows]


def test_rows_know_the_line_they_start_on(table):
    rows = table('sep=;\r\nID;Text\r\n1;"a\r\nb"  \r\n;\r\n\r\n2; c \r\nid;text\r\n3\r\n')
    assert rows == [
        Row(3, {"id": "1", "text": "a\nb"}),
        Row(7, {"id": "2", "text": "c"}),
        Row(9, {"id": "3", "text": ""}),
    ]


def test_a_row_index_and_a_raters_remark_need_no_name(table):
    assert table(",id,text,\nr0,1,a,well put\n")[0].cells == {"id": "1", "text": "a"}


def test_a_quote_that_swallows_rows_is_refused_and_a_long_cell_is_not(table):
    assert len(table('id,text\n1,"Dear Ann, hello.\nYes, it rained.\nBye, Bo"\n')) == 1
    with pytest.raises(UserError, match="line 3: a double quote opens a cell that runs on to line 5"):
        table('id,text\n1,ok\n1,"It is\n2,lost\n2,six foot"\n')


@pytest.mark.parametrize("texts", [['"Hi," he said', "ok"], ['"Hi', 'there"']])
def test_unquoted_tsv_keeps_its_quotes(table, texts):
    rows = table("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert [row.cells["text"] for row in rows] == texts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,text\n1,Hello, you\n", "line 2: this row has 3 cells, but the header has 2"),
        ('id,text\n1,ok\n2,"never closed\n3,lost\n', "line 3: cannot read this row"),
        ("id,text,Text\n", "line 1: more than one column is named text"),
        ("Title\nid;texts\n1;a\n", r"Line 2 has: id, texts\. Did you mean texts\?"),
        ("\n\n", "has no header"),
    ],
)
def test_ambiguous_tables_are_refused_with_their_cause(table, text, message):
    with pytest.raises(UserError, match=f"sheet.csv.*{message}"):
        table(text)


@pytest.mark.parametrize("line", ['a, b\tc "d"', '"a, b"\t"c ""d"""', '"a, b";"c ""d"""'])
def test_a_line_of_references_as_a_spreadsheet_saves_it(line):
    assert cells_of(line) == ["a, b", 'c "d"'] and cells_of('"Go," I said, "now"') == ['"Go," I said, "now"']
