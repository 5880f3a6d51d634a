"""The BERT example's reader, on files as people save them."""

import csv
from pathlib import Path
from unicodedata import normalize

import pytest

from alf_ddp import InputError
from examples.text_table import check_labels, label_names, read_table, write_table

PLAIN = 'text,label\n"Café, ""très"" bon",pos\n"two\nlines",neg\nfine; really,pos\n'
ROWS = [('Café, "très" bon', "pos"), ("two\nlines", "neg"), ("fine; really", "pos")]
SEMICOLONS = 'text;label\n"Café, ""très"" bon";pos\n"two\nlines";neg\n"fine; really";pos\n'
TABS = PLAIN.replace(",pos", "\tpos").replace(",neg", "\tneg").replace(",label", "\tlabel")


def read(content, name="my data.csv", columns=("text",), label="label", encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path(name), columns, label, encoding)


def values(table):
    return [(*row.texts, row.label) for row in table.rows]


SAVED = {
    "plain": PLAIN,
    "tabs": TABS,
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "Excel's Unicode text": TABS.encode("utf-16"),
    "cp1252": PLAIN.encode("cp1252"),
    "CRLF": PLAIN.replace("pos\n", "pos\r\n").replace("label\n", "label\r\n"),
    "empty rows": "\n" + PLAIN.replace("pos\n", "pos\n\n,\n , ,,\n"),
    "title": '"Reviews, by text\ntext,\n\n' + PLAIN,
    "header's case and spaces": PLAIN.replace("text,label", ' Text , "LABEL"'),
    "trailing separators": PLAIN.replace("pos\n", "pos,,\n").replace("label\n", "label,\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_rows(form):
    assert values(read(SAVED[form])) == ROWS


def test_what_was_assumed_is_noted():
    assert read("text,label\na,b\n").notes == []
    encoding, title, breaks = read(f"Reviews\n{PLAIN}".encode("cp1252")).notes
    assert "Windows-1252" in encoding
    assert "header is line 2" in title
    assert "1 of 3 rows, first at line 4" in breaks


def test_a_file_that_is_utf8_only_in_part_gets_the_note():
    assert "Windows-1252" in read("text,label\né,x\n".encode() + b"\xe9,y\n").notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-9"])
def test_a_given_encoding_that_does_not_fit_is_refused(encoding):
    with pytest.raises(InputError, match=f"--encoding {encoding} does not fit"):
        read(PLAIN.encode("cp1252"), encoding=encoding)


def test_a_given_encoding_is_used():
    table = read("text,label\n良い,好\n".encode("shift_jis"), encoding="shift_jis")
    assert values(table) == [("良い", "好")]


@pytest.mark.parametrize("last", ["plain", 'shut"', '"Quoted" words'])
def test_stray_quotes_in_a_tsv_swallow_no_rows(last):
    table = read(f'text\tlabel\n"open\ta\nmiddle\tb\n\n{last}\ta\n')
    assert values(table) == [('"open', "a"), ("middle", "b"), (last, "a")]
    assert [row.line for row in table.rows] == [2, 3, 5]


def test_pairs_are_read_in_the_order_asked_for_and_other_columns_are_kept():
    table = read("Second Text,label,first,id\nb,x,a,7\n", columns=("first", "second_text"))
    assert values(table) == [("a", "b", "x")]
    assert table.rows[0].cells == ["b", "x", "a", "7"]


def test_one_column_keeps_its_commas_and_a_long_text():
    long = "word " * 100_000 + "end"
    table = read(f'text\nyes, and; no\n"a, b"\ntext\n{long}\n', label=None)
    assert [row.texts[0] for row in table.rows] == ["yes, and; no", "a, b", "text", long]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("text,label\n,\n", "no rows"),
        ("review,label\na,b\n", r"no column is named 'text'; line 1 has \['review', 'label'\]"),
        ("text,label,Text\na,b,c\n", "2 columns named 'text'"),
        ('text,label\n"a\nb",x\nwell, no,y\n', "line 4 has 3 fields"),
        ("text,label,\nwell, no,y\n", "line 2 has 3 fields"),
        ("text,label\na,x\nb\n", "line 3 has nothing in the column 'label'"),
        ("text,label\na,x\ntext,label\n", "line 3 repeats the header"),
        ('text,label\na,x\n"b,y\nc,x\n', "line 3 has a stray quote"),
        ('text,label\n"a,x\nb,y\nc",x\n', "quotes join lines 2 to 4"),
        ('label,text\nx,"a\ny,b"\ny,c\n', "quotes join lines 2 to 3"),
        ('text\tlabel\tnote\n"a\tx\nb"\tx\n', "quotes join lines 2 to 3"),
        (b"PK\x03\x04\x14\0\0", "not plain text"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, message):
    with pytest.raises(InputError, match=f"^my data.csv: .*{message}"):
        read(content)


def test_a_tsv_of_one_column_is_not_merged_by_quotes():
    with pytest.raises(InputError, match="quotes join lines 2 to 4"):
        read('text\n"a\nb\nc"\n', name="rows.tsv", label=None)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["pos", "neg", "Pos"], "line 4 has the label 'Pos', and line 2 has 'pos'"),
        (["1", "0", "1.0"], "line 4 has the label '1.0'"),
        (["CAF\u00c9", "cafe\u0301"], "line 3 has the label 'cafe.*line 2 has 'CAF"),
        (["no", "\uff4e\uff4f"], r"line 3 has the label '\\uff4e\\uff4f', and line 2 has 'no'"),
        (["\u2764", "\u2764\ufe0f"], r"line 3 has the label '\\u2764\\ufe0f'"),
        (["a", "a"], "different labels is 1,"),
        (range(50), "different labels is 50,"),
    ],
)
def test_labels_that_make_no_classes_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        label_names(read("text,label\n" + "".join(f"a,{label}\n" for label in labels)))


def test_a_label_unknown_to_training_is_refused():
    table = read(PLAIN)
    check_labels(table, label_names(table))
    with pytest.raises(InputError, match=r"line 3 has the label 'neg'.*Did you mean Neg"):
        check_labels(table, ["pos", "Neg"])


@pytest.mark.parametrize("label", ["café", "긍정", "tệ", "ポジ"])
def test_a_label_in_two_unicode_forms_is_one_class(label):
    composed, decomposed = normalize("NFC", label), normalize("NFD", label)
    table = read(f"text,label\na,{decomposed}\nb,0\nc,{composed}\n")
    assert label_names(table) == ["0", composed]
    assert [row.label for row in table.rows] == [composed, "0", composed]


@pytest.mark.parametrize(("training", "held_out"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_held_out_labels_take_the_unicode_form_of_the_training_file(training, held_out):
    content = "text,label\na,café\nb,thé\n"
    labels = label_names(read(normalize(training, content)))
    assert labels == [normalize(training, label) for label in ("café", "thé")]
    table = read(normalize(held_out, content))
    check_labels(table, labels)
    assert [row.label for row in table.rows] == labels


@pytest.mark.parametrize(("in_file", "in_flag"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_column_is_found_in_either_unicode_form(in_file, in_flag):
    table = read(
        normalize(in_file, "Résumé,Catégorie\na,b\n"),
        columns=[normalize(in_flag, "résumé")],
        label=normalize(in_flag, "catégorie"),
    )
    assert values(table) == [("a", "b")]


def test_written_formulas_become_text_and_numbers_stay():
    formulas, others = ["=1+1", "@a", "+a", "-1+A1", "\t=a"], ["-1", "é, a=b\nc"]
    write_table(Path("out.csv"), [formulas, others])
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [[f"'{cell}" for cell in formulas], others]


def test_a_failed_write_leaves_the_old_file():
    Path("out.csv").write_text("old")
    with pytest.raises(AttributeError):
        write_table(Path("out.csv"), [["new"], [None]])
    assert Path("out.csv").read_text() == "old"
