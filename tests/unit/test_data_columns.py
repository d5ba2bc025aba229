"""The column rules that CSV and Parquet share, and the flags that overrule them."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from tfrig.common.errors import InputError
from tfrig.data import ModelKind, load_dataset

ROWS = np.arange(200)
FLIPS = ROWS % 2
SIZES = (ROWS * 37 % 200) / 4 + 10


def write_csv(table, path):
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="needed"))


def write_strings(table, path):
    parquet.write_table(table.cast(pa.schema(dict.fromkeys(table.column_names, pa.string()))), path)


@pytest.fixture(params=[write_csv, parquet.write_table, write_strings], ids=["CSV", "Parquet", "Parquet of strings"])
def load(request, tmp_path):
    def load(columns, label=None, model_kind=ModelKind.OWN, **options):
        request.param(pa.table({"size": SIZES, "label": FLIPS} | columns), path := tmp_path / "table")
        return load_dataset(path, label, model_kind=model_kind, **options)

    return load


def column(data, position):
    return sorted(np.concatenate([data.x_train, data.x_test])[:, position].tolist())


@pytest.mark.parametrize(
    ("form", "scale"),
    [("{:.2f}%", 1), ("${:,.2f}", 1000), ("{:,.0f}", 1000), ("{:.2f}-", -1), ("({:.2f})", -1), ("{:.2f} kg", 1)],
)
def test_amounts_are_numbers(load, form, scale):
    data = load({"amount": [form.format(size * abs(scale)) for size in SIZES]})
    assert column(data, 1) == sorted(SIZES * scale)


def test_a_dropped_column_is_neither_used_nor_checked(load, capsys):
    data = load({"leak": FLIPS, "broken": ["1"] * 199 + ["1.o"]}, drop=("LEAK", "4"))
    assert data.x_train.shape == (160, 1)
    assert "Left out: column 3 ('leak'), column 4 ('broken')" in capsys.readouterr().err


def test_a_categorical_column_keeps_every_value_apart(load):
    data = load({"id": ROWS % 10 + 2**40}, categorical=("id",))
    assert data.preparation.categories[0].values == [str(2**40 + n) for n in range(10)]
    assert len(np.unique(data.x_train[:, 1:], axis=0)) == 10


def test_zero_padded_codes_are_categories_and_months_are_not(load):
    data = load({"zip": [f"0{2101 + n % 30}" for n in ROWS], "month": [f"{1 + n % 12:02}" for n in ROWS]})
    assert [category.name for category in data.preparation.categories] == ["zip"]
    assert [number.name for number in data.preparation.numbers] == ["size", "month"]


def test_grades_with_a_minus_are_no_negative_numbers(load):
    assert load({"label": np.array(["1", "1-", "2", "2-"])[ROWS % 4]}).classes == ["1", "1-", "2", "2-"]


def test_the_missing_flag_applies_in_numbers_text_and_the_label(load, capsys):
    columns = {
        "gas": np.where(ROWS % 10, SIZES, -999.9).astype(np.float32),
        "dose": ["n.d." if n % 5 == 0 else str(size) for n, size in enumerate(SIZES)],
        "kind": ["ab"[n % 2] if n % 4 else "N.D." for n in ROWS],
        "label": np.where(ROWS < 199, FLIPS, -200),
    }
    data = load(columns, missing=("-200.0", "-999.9", "n.d."))
    assert data.classes == ["0", "1"] and data.preparation.categories[0].values == ["a", "b"]
    said = capsys.readouterr().err
    assert "median: gas (20), dose (40)" in said and "1 row(s) without a label" in said


def test_a_quantity_with_a_placeholder_is_refused_and_not_left_out(load):
    with pytest.raises(InputError, match=r"'ND' is not a number.*--missing.*This occurs 40 times"):
        load({"dose": ["ND" if n % 5 == 0 else str(size) for n, size in enumerate(SIZES)]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ("weight",)}, "--drop: there is no column 'weight'. The columns are 'size', 'label', 'kind'"),
        ({"categorical": ("size,kind",)}, "Repeat --categorical for each column"),
        ({"drop": ("kind",), "categorical": ("3",)}, "--drop and --categorical name the same column"),
        ({"drop": ("kind",), "label": "kind"}, "--drop and --label name the same column"),
        ({"drop": ("kind", "size")}, "needs rows with a label and at least one feature"),
    ],
)
def test_flags_that_name_no_column_or_contradict_each_other_are_refused(load, options, message):
    with pytest.raises(InputError, match=message):
        load({"kind": FLIPS}, **options)


@pytest.mark.parametrize("first", [2**24, -(2**40), 10**18])
@pytest.mark.parametrize("model_kind", [ModelKind.BUILT_IN, ModelKind.OWN])
def test_ten_large_integers_stay_ten(load, first, model_kind):
    data = load({"user": first + ROWS % 10}, None, model_kind)
    assert len(np.unique(data.x_train[:, 1:], axis=0)) == 10


def test_a_users_model_gets_large_integers_as_they_are_and_is_told(load, capsys):
    data = load({"size": ROWS % 7, "user": 2**24 + ROWS % 10})
    assert data.x_train.dtype == np.int32 and set(column(data, 1)) == set(range(2**24, 2**24 + 10))
    said = capsys.readouterr().err
    assert "Numbers in user are too large for float32 (above 2^24), so the model gets its rows as int32" in said


@pytest.mark.parametrize("model_kind", [ModelKind.BUILT_IN, ModelKind.OWN])
def test_large_integers_stay_different_classes(load, model_kind):
    data = load({"label": 2**25 + FLIPS}, None, model_kind)
    assert (data.classes, set(data.y_train)) == ([str(2**25), str(2**25 + 1)], {0, 1})


def test_large_prices_need_no_int64_and_their_rounding_is_said(load, capsys):
    data = load({"price": ROWS * 37 % 200 * 500_001}, None, ModelKind.BUILT_IN)
    assert [number.origin for number in data.preparation.numbers] == [None, None]
    assert "Rounded, as too large for float32 (use --categorical if they are codes): price" in capsys.readouterr().err


def test_the_index_that_pandas_names_is_left_out(tmp_path):
    table = pa.table({"size": SIZES, "label": FLIPS, "sample": ROWS * 3})
    metadata = {"pandas": json.dumps({"index_columns": ["sample", {"kind": "range"}]})}
    parquet.write_table(table.replace_schema_metadata(metadata), path := tmp_path / "table.parquet")
    assert column(load_dataset(path), -1) == sorted(SIZES)


def test_a_nested_parquet_column_is_refused_unless_it_is_dropped(tmp_path):
    parquet.write_table(pa.table({"size": SIZES, "tags": [[1]] * 200, "label": FLIPS}), path := tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"\('tags'\) holds list.*--drop"):
        load_dataset(path)
    assert load_dataset(path, drop=("tags",)).x_train.shape == (160, 1)


@pytest.mark.parametrize("partitions", [None, ["label"]])
def test_a_folder_of_parquet_parts_is_one_table(tmp_path, partitions):
    table = pa.table({"size": SIZES, "label": np.array(["a/b", "c"])[(SIZES > 30).astype(int)]})
    parquet.write_to_dataset(table[:120], tmp_path, partitions)
    parquet.write_to_dataset(table[120:], tmp_path, partitions)
    (tmp_path / "_SUCCESS").touch()
    data = load_dataset(tmp_path)
    assert column(data, 0) == sorted(SIZES) and data.classes == ["a/b", "c"]
    np.testing.assert_array_equal(data.y_train, data.x_train[:, 0] > 30)


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [("test.parquet", ["size", "label"], "several splits"), ("z.parquet", ["mass", "label"], "has different columns")],
)
def test_a_folder_of_parquet_files_that_are_not_one_table_is_refused(tmp_path, name, columns, message):
    parquet.write_table(pa.table({"size": SIZES, "label": FLIPS}), tmp_path / "train.parquet")
    parquet.write_table(pa.table([SIZES, FLIPS], columns), tmp_path / name)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)
