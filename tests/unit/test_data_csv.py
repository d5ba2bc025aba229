import gzip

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
    def load(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(path)

    return load


def examples(data):
    x, y = np.concatenate([data.x_train, data.x_test]), np.concatenate([data.y_train, data.y_test])
    return sorted((*features, label) for features, label in zip(x.tolist(), y.tolist(), strict=True))


FORMS = {
    "header": TABLE,
    "no header": BODY,
    "unknown names": "a,b,c\n" + BODY,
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
    "text labels last": "a,b,species\n" + lines('{a},{b},"{name}"'),
    "text labels first": lines('"{name}",{a},{b}').encode("cp1252"),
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
    load("Trees\nid,a,b,kind\n" + lines('{i},{a},{b},"{name}"'))
    said = capsys.readouterr().err
    assert "20 rows of 2 features; the label is column 4 ('kind'), classes 0='café', 1='oak'" in said
    assert "Left out: 1 title row(s), column 1 ('id')" in said


def test_a_late_fraction_is_not_rounded_to_a_byte(load):
    data = load("a,label\n" + "7,0\n9,1\n" * 6000 + "2.5,1\n")
    assert examples(data) == [(2.5, 1)] + [(7, 0)] * 6000 + [(9, 1)] * 6000


REFUSALS = {
    "empty": ("", "it is empty"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "is not text"),
    "half an archive": (gzip.compress(TABLE.encode())[:-20], "truncated"),
    "no label": (lines("{a},{b}"), "no label column"),
    "unnamed quantity": ("a,b,price\n" + lines("{b},{a},{a}"), 'no label column.*"label"'),
    "classes at both ends": (lines("{y},{a},{y}"), "column 1 and column 3 could each be the label"),
    "category first, quantity last": ("sex,a,price\n" + lines("{y},{a},{b}"), "could each be the label"),
    "two label names": ("class,a,target\n" + lines("{y},{a},{y}"), "could each be the label"),
    "header or example": ("0,1,2\n" + BODY, "line 1: 0, 1, 2 could be a header or an example"),
    "short row": (TABLE + "\n4,5\n", "line 23: 2 value"),
    "short first row": ("4,5\n" + BODY, "line 1: 2 value"),
    "gap": (TABLE + ",5,1\n", "line 22, column 1 .*missing value"),
    "nan": (TABLE + "1,NaN,1\n", "line 22, column 2 .*'NaN' is a missing"),
    "overflow": (TABLE + "1e40,5,1\n", "line 22.*too large"),
    "typo in the first row": ("1.o,5,1\n" + BODY, "line 1, column 1: '1.o' is not a number"),
    "error in the first row": ("#DIV/0!,5,1\n" + BODY, "line 1, column 1: '#DIV/0!'"),
    "gaps in the first row": ("NA,NA,oak\n" + lines("{a},{b},k{y}"), "line 1, column 1: 'NA'"),
    "empty last column": ("a,target,b,c\n" + lines("{a},{b},{y},"), "names 4 columns and the rows have 3"),
    "total row": ("id,a,b,label\n" + lines("{i},{a},{b},{y}") + "Total,1,2,1\n", "line 22.*summary"),
    "thousands or decimal comma": (lines("{odd};{b:,};{y}"), "line 1, column 2: '1,500' could have"),
    "thousands or decimal point": (lines("{odd};{b:,};{y}").replace(",", "."), "'1.500' could have"),
    "both marks": (lines("{a};{b:,};{y}"), "'1,500' has another decimal mark than '-3.0'"),
    "text feature": ("a,kind,label\n" + lines("{a},k{y},{y}"), "line 2, column 2 .*'k0' is text"),
    "names, not classes": (lines("{a},{b},tree{i}"), "no label column"),
    "class in another case": (lines("{a},{b},k{y}") + "1,2,K1\n", "line 21.*spelling of 'k1'"),
    "class with a full stop": (lines("{a},{b},k{y}") + "1,2,k1.\n", "line 21.*spelling of 'k1'"),
    "class in markup": (lines("{a},{b},k{y}") + "1,2,<b>k1</b>&nbsp;\n", "line 21.*spelling of"),
    "open quote": (TABLE + '1,"2,1\n3,4,1\n', "line 22: .*quotes"),
}


@pytest.mark.parametrize(("content", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_doubtful_table_is_refused_with_its_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)
