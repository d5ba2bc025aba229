import gzip
import io
import re
import zipfile

import numpy as np
import pytest

from tfrig.common.errors import InputError
from tfrig.data import load_dataset

ROWS = [(i * 1.25 - 3, 1500 - 7 * i, (i * 7) % 3) for i in range(20)]
BODY = "".join(f"{a},{b},{label}\n" for a, b, label in ROWS)
TABLE = "length,mass,label\n" + BODY
SPECIES = ["café", "oak", "pine, red"]


def lines(form):
    return "".join(
        form.format(i=i, n=i + 1, odd=i * 7 % 20, a=a, b=b, y=y, name=SPECIES[y]) + "\n"
        for i, (a, b, y) in enumerate(ROWS)
    )


@pytest.fixture
def load(tmp_path):
    def load(content, label=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(path, label, **options)

    return load


def examples(data):
    x, y = np.concatenate([data.x_train, data.x_test]), np.concatenate([data.y_train, data.y_test])
    return sorted((*features, label) for features, label in zip(x.tolist(), y.tolist(), strict=True))


def zipped(files):
    with zipfile.ZipFile(stored := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stored.getvalue()


FORMS = {
    "header": TABLE,
    "no header": BODY,
    "a last column called y": "a,b,y\n" + BODY,
    "label first": lines("{y},{a},{b}"),
    "label named in the middle": "a,Class,b\n" + lines("{a},{y},{b}"),
    "gzipped": gzip.compress(TABLE.encode()),
    "byte-order mark": BODY.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16 unmarked": TABLE.encode("utf-16-be"),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "tabs": TABLE.replace(",", "\t"),
    "pipes": TABLE.replace(",", " | "),
    "savetxt": "# a b label\n" + lines("  {a:.8e}  {b:.8e} {y:.8e}"),
    "decimal commas": "sep=;\n" + TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lines('"{a}","{b}","{y}"').replace(".", ","),
    "title rows": "Trees 2024,,\nExported on Monday\n,,\n" + TABLE,
    "title without header": "Trees\n" + BODY,
    "blank rows": "\n" + TABLE.replace("\n", "\n\n,,\n"),
    "empty edge columns": lines(",{a},{b},{y},"),
    "typographic minus": TABLE.replace("-", "\N{MINUS SIGN}"),
    "pandas index": ",a,b,label\n" + lines("{odd},{a},{b},{y}"),
    "pandas default names": ",0,1,2\n" + lines("{i},{a},{b},{y}"),
    "numbered names": "0,1,label\n" + BODY,
    "r row names": '"a","b","label"\n' + lines('"r{odd}",{a},{b},{y}'),
    "id column": "a,Id,b,label\n" + lines("{a},x{odd},{b},{y}"),
    "unnamed counter": lines("{n},{a},{b},{y}"),
    "text labels last": "a,b,label\n" + lines('{a},{b},"{name}"'),
    "text labels first": lines('"{name}",{a},{b}').encode("cp1252"),
    "a repeating pandas index": ",a,b,label\n" + lines("{y},{a},{b},{y}"),
    "a named empty column": "a,b,label,note\n" + lines("{a},{b},{y},"),
    "some closing delimiters": TABLE.replace("0\n", "0,\n"),
    "one-hot labels": "".join(f"{a},{b},{int(y == 0)},{int(y == 1)},{int(y == 2)}\n" for a, b, y in ROWS),
    "thousands beside a decimal point": lines("{a};{b:,};{y}"),
    "thousands beside a decimal comma": lines("{a};{b:_};{y}").replace(".", ",").replace("_", "."),
    "thousands parted by spaces": lines("{a},{b:_},{y}").replace("_", "\N{NO-BREAK SPACE}"),
    "exponents after decimal commas": lines("{a:.3e};{b:.3e};{y}").replace(".", ","),
    "percentages and dollars": "a,b,label\n" + lines('{a}%,"${b:,}",{y}'),
    "euros": "a;b;label\n" + lines("{a} €;{b} €;{y}").replace(".", ","),
    "a trailing minus": re.sub(r"-([0-9.]+)", r"\1-", TABLE),
    "brackets for a minus": re.sub(r"-([0-9.]+)", r"(\1)", TABLE),
    "a column of surplus delimiters": "a;b;label;;,,,\n" + lines("{a};{b};{y};;").replace("0;;", "0;;,,"),
    "a serial number without a header": lines("{n}00731,{a},{b},{y}"),
    "joined files": TABLE.replace("\n7.0", "\n\ufeff7.0") + "\x1a",
    "labels such as 0-17": lines("{a},{b},k{y}").replace("k0", "0-17").replace("k1", "18-64").replace("k2", "65+"),
    "zipped": zipped({"data/table.csv": TABLE, "README.txt": "Trees", "__MACOSX/._table.csv": "\0"}),
    "a class called target": lines("{a},{b},k{y}").replace("k0", "target").replace("k", "u"),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_way_of_saving_a_table_gives_the_same_rows(load, content):
    data = load(content)
    assert examples(data) == ROWS
    assert (data.x_train.dtype, data.y_train.dtype, data.scale) == (np.float32, np.int32, 1.0)
    assert (data.name, data.held_out, len(data.x_test)) == ("table.csv", True, 4)


def test_a_named_quantity_is_a_regression_target(load):
    data = load("mass,kind,target\n" + lines("{b},{y},{a}"))
    assert data.y_train.dtype == np.float32
    assert examples(data) == sorted((b, y, a) for a, b, y in ROWS)


def test_what_was_inferred_is_said(load, capsys):
    load("Trees\nid,a,b,kind\n" + lines('{i},{a},{b},"{name}"'), "kind")
    said = capsys.readouterr().err
    assert "20 rows of 2 features; the label is column 4 ('kind'), classes 0='café', 1='oak'" in said
    assert "Left out: 1 title row(s), column 1 ('id')" in said


def test_a_late_fraction_is_not_rounded_to_a_byte(load):
    data = load("a,label\n" + "7,0\n9,1\n" * 6000 + "2.5,1\n")
    assert examples(data) == [(2.5, 1)] + [(7, 0)] * 6000 + [(9, 1)] * 6000


REFUSALS = {
    "empty": ("", "it is empty"),
    "binary": (bytes(range(1, 256)), "is not text"),
    "half an archive": (gzip.compress(TABLE.encode())[:-20], "truncated"),
    "no label": (lines("{a},{b}"), "no label column"),
    "unnamed quantity": ("a,b,price\n" + lines("{b},{a},{a}"), 'no label column.*"label"'),
    "classes at both ends": (lines("{y},{a},{y}"), "column 1 and column 3 could each be the label"),
    "category first, quantity last": ("sex,a,price\n" + lines("{y},{a},{b}"), "--label.*'sex', 'a', 'price'"),
    "classes last under a header": ("a,b,c\n" + BODY, "no label column.*--label.*'a', 'b', 'c'"),
    "text last under a header": ("a,b,open\n" + lines("{a},{b},k{y}"), "no label column.*--label.*'a', 'b', 'open'"),
    "y beside x": ("z,x,y\n" + BODY, "no label column.*--label"),
    "two label names": ("class,a,target\n" + lines("{y},{a},{y}"), "could each be the label"),
    "header or example": ("0,1,2\n" + BODY, "line 1: 0, 1, 2 could be a header or a row of data"),
    "short row": (TABLE + "\n4,5\n", "line 23: 2 value"),
    "short first row": ("4,5\n" + BODY, "line 1: 2 value"),
    "overflow": (TABLE + "1e40,5,1\n", "line 22.*too large"),
    "typo in the first row": ("1.o,5,1\n" + BODY, "line 1, column 1: '1.o' is not a number"),
    "total row": ("id,a,b,label\n" + lines("{i},{a},{b},{y}") + "Total,1,2,1\n", "line 22.*row of totals"),
    "thousands or decimal comma": (lines("{odd};{b:,};{y}"), "line 1, column 2: '1,500' could have"),
    "thousands or decimal point": (lines("{odd};{b:,};{y}").replace(",", "."), "'1.500' could have"),
    "both marks": (TABLE + '"1,5",5,1\n', "line 22, column 1 .*'1,5' uses a different decimal mark from '-3.0'"),
    "names, not classes": (lines("{a},{b},tree{i}"), "no label column"),
    "class in another case": (lines("{a},{b},k{y}") + "1,2,K1\n", "line 21.*spelling of 'k1'"),
    "class with a full stop": (lines("{a},{b},k{y}") + "1,2,k1.\n", "line 21.*spelling of 'k1'"),
    "class in markup": (lines("{a},{b},k{y}") + "1,2,<b>k1</b>&nbsp;\n", "line 21.*spelling of"),
    "unit": (TABLE + "12%,5,1\n", "line 22, column 1 .*'12%' has a different unit from '-3.0'"),
    "total row under text": ("kind,a,label\n" + lines("k{y},{a},{y}") + "Total,1,1\n", "line 22.*row of totals"),
    "a quote that a later one closes": (TABLE + '1,"2,1\n3,"4",1\n', "line 22: .*quotes"),
    "long row": (TABLE + "4,5,1,7\n", "line 22: 4 value"),
    "open quote": (TABLE + '1,"2,1\n3,4,1\n', "line 22: .*quotes"),
}


@pytest.mark.parametrize(("content", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_doubtful_table_is_refused_with_its_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


OTHER_FORMS = {
    "an Excel workbook. Save the sheet as CSV": zipped({"xl/workbook.xml": "", "xl/styles.xml": ""}),
    "an Excel 97 workbook": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(100),
    "a JSON Lines file. Convert it with pandas.read_json": '{"a": 1, "b": 2}\n{"a": 2, "b": 3}\n',
    "a JSON file": '[\n {"a": 1, "b": 2}]',
    "a web page": "\n<!DOCTYPE html>\n<p>1,2",
    "an ARFF file": "% Trees\n\n@RELATION trees\n@data\n1,2,oak\n",
    "one image": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "a Python pickle": b"\x80\x04\x95\x05\0",
    "'test.csv', and not one table": zipped({"train.csv": TABLE, "test.csv": TABLE}),
}


@pytest.mark.parametrize(("message", "content"), OTHER_FORMS.items(), ids=OTHER_FORMS)
def test_another_kind_of_file_is_named_for_what_it_is(load, message, content):
    with pytest.raises(InputError, match=message):
        load(content)


def test_one_refusal_lists_all_that_must_change(load):
    with pytest.raises(InputError) as refusal:
        load("a,b,price\n" + lines("{a},{b},{a}") + "1,2\n1,2\n1.o,$5,2\n")
    first, *problems = str(refusal.value).splitlines()
    assert first.endswith("needs 4 changes:")
    expected = ("line 22: 2 value(s)", "line 24, column 1 ('a'): '1.o'", "line 24, column 2 ('b'): '$5'", "no label")
    assert all(problem.startswith(f"  {start}") for problem, start in zip(problems, expected, strict=True))
    assert problems[0].endswith("This occurs 2 times.")


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("tfrig.data.csv_file._BLOCK_CHARACTERS", 50)


LONG_FORMS = {
    "plain": "{a},{b},{y}",
    "decimal commas": "{comma};{b};{y}",
    "spaces": "{a} {b} {y}",
    "spaces after commas": '{a}, {b}, "k{y}"',
    "quoted line ends": '{a},{b},"k\n{y}"',
    "blank rows": "{a},{b},{y}\n,,",
    "closing delimiters": "{a},{b},{y},\n \n",
    "quotes within cells": '{a},{b},{y}" nails',
    "doubled quotes": '{a},{b},"k ""{y}"",\n"',
}


@pytest.mark.parametrize("form", LONG_FORMS.values(), ids=LONG_FORMS)
def test_rows_past_the_first_ones_are_read_alike_wherever_a_block_ends(load, short_blocks, form):
    content = "".join(form.format(a=a, comma=str(a).replace(".", ","), b=b, y=y) + "\n" for a, b, y in ROWS * 15)
    assert examples(load(content)) == sorted(ROWS * 15)


@pytest.mark.parametrize(("row", "message"), [("1,2,K1", "spelling"), ("x,2,k1", "not a number"), ("1,k1", "2 value")])
def test_a_late_fault_is_named_by_its_own_line(load, short_blocks, row, message):
    body = lines("{a},{b},k{y}") * 12
    with pytest.raises(InputError, match=f"line 482[,:].*{message}"):
        load(f"{body}\n{body}{row}\n{body}")


def test_a_column_that_turns_to_text_further_down_becomes_a_category(load):
    data = load("rooms,label\n" + "1,0\n2,1\n" * 150 + "3+,1\n" * 30)
    assert data.preparation.categories[0].values == ["1", "2", "3+"]


def test_a_column_that_is_empty_at_first_is_not_lost(load):
    data = load(lines("{a},,{y}") * 11 + lines("{a},{b},{y}"))
    assert [column.name for column in data.preparation.numbers] == ["column 1", "column 2"]


def test_a_late_fault_is_named_by_its_line_after_cells_of_several_lines(load, short_blocks):
    with pytest.raises(InputError, match="line 481, column 1: 'x' is not a number"):
        load(lines('{a},{b},"k\n{y}"') * 12 + 'x,1,"k\n1"\n')


def test_a_late_thousands_point_in_a_european_file_is_no_decimal_point(load, short_blocks):
    data = load("a;b;label\n" + "0,5;999;0\n1,5;998;1\n" * 150 + "2,5;1.001;1\n")
    assert examples(data)[-1] == (2.5, 1001, 1)


@pytest.mark.parametrize(("encoding", "named"), [("cp1252", "cp1252"), ("utf-16", "UTF-16"), ("utf-8", None)])
def test_an_encoding_other_than_utf_8_is_named(load, capsys, encoding, named):
    data = load(("a,b,label\n" + lines('{a},{b},"{name} €"')).encode(encoding))
    assert data.classes == [f"{name} €" for name in SPECIES]
    assert re.findall("cp1252|UTF-16", capsys.readouterr().err) == ([named] if named else [])


def test_a_refusal_names_the_encoding_that_may_have_garbled_the_names(load):
    with pytest.raises(InputError, match=r"no column 'класс'.*\n.*not UTF-8.*cp1252.*save it as UTF-8"):
        load(("длина,вес,класс\n" + BODY).encode("cp1251"), "класс")


def test_the_encoding_is_found_from_a_character_past_the_first_block(load):
    data = load(("a,label\n" + "0.5000000000000000,oak\n" * 50_000 + "1.5,café\n" * 5).encode("cp1252"))
    assert data.classes == ["café", "oak"]


def test_a_line_past_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr("tfrig.data.csv_text.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(InputError, match="a line of over 100 characters"):
        load(TABLE + "1," * 60 + "\n")


def test_a_number_in_a_column_of_text_does_not_set_the_decimal_mark(load):
    data = load("a,sizes,label\n" + "1.234,small,0\n2.345,large,1\n" * 10 + '3.456,"1,5",1\n')
    assert data.preparation.numbers[0].mean < 4
