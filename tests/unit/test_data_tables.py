"""Choosing a table's label, and preparing its other columns."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from tfrig.common.errors import InputError
from tfrig.data import ModelKind, load_dataset

COUNT = 200


def passengers():
    rows = ["PassengerId,Survived,Name,Sex,Fare,Age"]
    for n in range(COUNT):
        age = {0: "", 1: "NA", 2: "?"}.get(n % 10, n % 70)
        rows.append(f'{n * 7 + 100},{n % 2},"Person, No. {n}",{("male", "female")[n % 2]},{1000 + n / 4},{age}')
    return "\n".join(rows)


@pytest.fixture
def load(tmp_path):
    def load(content, label=None, model_kind=ModelKind.BUILT_IN, **options):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "data.npz", **content)
        else:
            (path := tmp_path / "table.csv").write_text(content)
        return load_dataset(path, label, model_kind=model_kind, **options)

    return load


def table(*columns, header=None):
    return "\n".join([header] * bool(header) + [",".join(map(str, row)) for row in zip(*columns, strict=True)])


NOISE = np.random.default_rng(0).normal(size=(3, COUNT)).round(2)
FLIPS = np.arange(COUNT) % 2


@pytest.mark.parametrize("model_kind", [ModelKind.BUILT_IN, ModelKind.OWN])
def test_a_table_with_text_and_missing_values_is_prepared_and_that_is_said(load, capsys, model_kind):
    data = load(passengers(), "survived", model_kind)
    assert data.x_train.shape == (160, 5) and data.classes == ["0", "1"]
    np.testing.assert_array_equal(data.x_train[:, 2:], np.eye(3)[2 - data.y_train])  # other, female, male
    assert np.isfinite(data.x_train).all() and np.isfinite(data.x_test).all()
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  Numbers, scaled: Fare, Age.",
        "  Missing values, filled with the median: Age (60).",
        "  Categories: Sex (2 values).",
        "  Not used: PassengerId (an identifier), Name (text with 200 different values).",
    ]


def test_nothing_is_learnt_from_the_test_or_validation_rows(load):
    content = table(NOISE[0] * 50, FLIPS, header="a,label")
    raw, data = (load(content, None, r, validation_split=0.25) for r in (ModelKind.OWN, ModelKind.BUILT_IN))
    (column,) = data.preparation.numbers
    assert [len(split.y) for split in data.splits.values()] == [120, 40, 40]
    assert (column.mean, column.deviation) == pytest.approx((raw.x_train.mean(), raw.x_train.std()), rel=1e-5)
    assert column.fill == pytest.approx(np.median(raw.x_train))
    np.testing.assert_allclose(data.x_test, (raw.x_test - column.mean) / column.deviation, atol=1e-5)
    assert sorted(np.concatenate([s.xs[0] for s in raw.splits.values()]).ravel()) == pytest.approx(
        sorted(NOISE[0] * 50)
    )


def test_a_users_model_gets_a_table_of_numbers_as_it_is_stored(load):
    serial = np.arange(COUNT) * 1000
    content = table(serial, NOISE[0] * 50, FLIPS * 2 - 1, header="ID number,a,label")
    own, built_in = load(content, None, ModelKind.OWN), load(content)
    order = np.random.RandomState(0).permutation(COUNT)[40:]
    np.testing.assert_array_equal(own.x_train, np.float32([serial, NOISE[0] * 50]).T[order])
    np.testing.assert_array_equal(own.y_train, np.float32(FLIPS * 2 - 1)[order], strict=True)
    assert own.preparation is None and own.needs_numbering
    assert built_in.preparation.left_out == {"ID number": "an identifier"}
    assert (built_in.classes, built_in.y_train.tolist()) == (["-1", "1"], FLIPS[order].tolist())


def test_whole_prices_that_all_differ_are_no_identifier(load):
    data = load(table(np.arange(COUNT) * 37 + 900, FLIPS, header="price,label"))
    assert [column.name for column in data.preparation.numbers] == ["price"]


def test_a_table_that_is_all_text_loads_with_or_without_a_header(load):
    columns = [["red", "dark green"][n] for n in FLIPS], ["abc"[n % 3] for n in range(COUNT)], ["+-"[n] for n in FLIPS]
    for header in (None, "colour,size,approved"):
        data = load(table(*columns, header=header), "3")
        assert (data.x_train.shape, len(data.x_test), data.classes) == ((160, 7), 40, ["+", "-"])


def test_an_empty_last_cell_is_missing_and_a_row_without_a_label_is_left_out(load, capsys):
    data = load(table(["", *FLIPS[1:]], NOISE[0], ["" if n % 3 else n for n in range(COUNT)], header="label,a,b"))
    assert len(data.y_train) + len(data.y_test) == COUNT - 1
    said = capsys.readouterr().err
    assert "1 row(s) without a label, the first at line 2" in said and "median: b (133)" in said


def test_without_a_header_a_label_is_taken_only_if_just_one_end_holds_classes(load):
    sexes, rings = ["MFI"[n % 3] for n in range(COUNT)], np.arange(COUNT) % 25 + 1
    assert load(table(sexes, *NOISE)).classes == ["F", "I", "M"]
    with pytest.raises(InputError, match=r"column 1 and column 3 could each be the label.*--label"):
        load(table(sexes, NOISE[0], rings))
    assert load(table(sexes, NOISE[0], rings), "3", task="regression").y_train.max() == 25


@pytest.mark.parametrize(
    ("label", "message"),
    [(None, "with --label.*'Sex'"), ("Survival", "no column 'Survival'.*'Survived'"), ("7", "from 1 to 6")],
)
def test_without_a_label_the_columns_are_listed(load, label, message):
    with pytest.raises(InputError, match=message):
        load(passengers() + ".5", label)


EVIDENT_TARGETS = {
    "prices": (np.arange(COUNT) * 1500 + 90_000, None),
    "fractions": (np.arange(COUNT) % 4 / 2, None),
    "a hundred classes": (np.arange(COUNT) % 100, list(map(str, range(100)))),
    "two values": (FLIPS * 2 + 2, ["2", "4"]),
    "years": (np.arange(COUNT) % 2 + 2020, ["2020", "2021"]),
    "one-hot": (np.eye(3)[np.arange(COUNT) % 3], list("012")),
    "one-hot with an unused column": (np.eye(3)[FLIPS * 2], list("02")),
}
DOUBTFUL_TARGETS = {
    "25 to 340": np.arange(COUNT) * 7 % 322 + 25,
    "counts that thin out": np.concatenate([np.arange(31), np.arange(1969) % 12]),
    "grades": np.arange(COUNT) % 4 + 3,
    "stars": np.arange(COUNT) % 5 + 1.0,
}


@pytest.mark.parametrize(("y", "classes"), EVIDENT_TARGETS.values(), ids=EVIDENT_TARGETS)
def test_an_evident_task_is_not_asked_for_and_only_classes_that_occur_are_numbered(load, y, classes):
    data = load({"x": np.resize(NOISE.T, (len(y), 3)), "y": y})
    assert (data.classes, data.y_train.dtype) == (classes, np.int32 if classes else np.float32)
    assert classes is None or set(data.y_train) == set(range(len(classes)))


@pytest.mark.parametrize("y", DOUBTFUL_TARGETS.values(), ids=DOUBTFUL_TARGETS)
def test_whole_numbers_that_could_be_either_need_a_task(load, y):
    arrays = {"x": np.resize(NOISE.T, (len(y), 3)), "y": y}
    with pytest.raises(InputError, match=r"classes or a quantity. Give --task classification or --task regression"):
        load(arrays)
    for model_kind in (ModelKind.BUILT_IN, ModelKind.OWN):
        classified = load(arrays, None, model_kind, task="classification")
        assert list(map(int, classified.classes)) == sorted(set(y))
        assert sorted(int(classified.classes[n]) for n in [*classified.y_train, *classified.y_test]) == sorted(y)
        measured = load(arrays, None, model_kind, task="regression")
        assert (measured.classes, measured.y_train.dtype) == (None, np.float32)
    left_to_the_loss = load(arrays, None, ModelKind.OWN)
    assert sorted([*left_to_the_loss.y_train, *left_to_the_loss.y_test]) == sorted(y)


def test_numbers_from_0_are_classes_only_under_a_conventional_name(load):
    assert load(table(NOISE[0], np.arange(COUNT) % 4, header="a,label")).classes == list("0123")
    with pytest.raises(InputError, match=r"\('children'\), has 4 different whole numbers from 0 to 3.*--task"):
        load(table(NOISE[0], np.arange(COUNT) % 4, header="a,children"), "children")


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (np.array(["no", "yes"])[FLIPS], "regression", "holds names and not numbers: 'no', 'yes'"),
        (NOISE[:2].T, "classification", "is not one-hot"),
        (np.arange(COUNT) / 7, "classification", "200 different values in 200 examples"),
        (FLIPS * 0, None, "every example has the label '0'"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(load, y, task, message):
    with pytest.raises(InputError, match=message):
        load({"x": NOISE.T, "y": y}, task=task)


@pytest.mark.parametrize("model_kind", [ModelKind.BUILT_IN, ModelKind.OWN])
@pytest.mark.parametrize("split", ["test", "val"])
def test_a_class_that_training_lacks_is_refused(load, model_kind, split):
    arrays = {"x_train": NOISE.T, "y_train": np.array(["cat", "dog"])[FLIPS], f"x_{split}": NOISE.T[:2]}
    with pytest.raises(InputError, match=f"the {split}.* data has classes that the training data lacks: 'emu'"):
        load(arrays | {f"y_{split}": ["cat", "emu"]}, None, model_kind)


def test_a_drawn_split_leaves_every_class_to_training(load):
    names = [f"rare {n}" if n % 10 == 0 else "ab"[n % 2] for n in range(COUNT)]
    data = load(table(np.arange(COUNT), names, header="n,label"), None, ModelKind.OWN, validation_split=0.25)
    assert set(data.y_train) == set(range(22)) and [len(split) for split in data.splits.values()] == [120, 40, 40]
    for split in data.splits.values():
        assert [data.classes[y] for y in split.y] == [names[int(n)] for n in split.xs[0].ravel()]


def test_one_hot_features_beside_a_named_label_stay_features(load):
    hot = np.eye(3, dtype=int)[np.arange(COUNT) % 3].T
    content = table(FLIPS, NOISE[0], *hot, header="label,a,port_a,port_b,port_c")
    assert load(content).x_train.shape == (160, 4)
    assert load(content, "port").classes == ["a", "b", "c"]


def test_parquet_gives_what_the_same_table_gives_as_csv(load, tmp_path):
    expected = load(passengers(), "Survived")
    typed = csv.read_csv(tmp_path / "table.csv", convert_options=csv.ConvertOptions(null_values=["", "NA", "?"]))
    typed = typed.set_column(3, "Sex", typed["Sex"].dictionary_encode())
    parquet.write_table(typed.append_column("__index_level_0__", pa.array(range(COUNT))), path := tmp_path / "t.pq")
    assert load_dataset(path, "Survived", model_kind=ModelKind.BUILT_IN).sha256 == expected.sha256
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated or damaged"):
        load_dataset(path)


def test_named_inputs_keep_their_integers_and_text_and_stay_in_line_with_their_weights(load):
    ids = np.arange(COUNT) + 2**24
    arrays = {
        "x_train_User": ids,
        "x_train_text": np.char.add("é", ids.astype(str)),
        "y_train": FLIPS,
        "w_train": ids % 7,
    }
    data = load(arrays, None, ModelKind.OWN)
    assert list(data.scales) == ["User", "text"]
    for split in data.splits.values():
        users, texts = split.xs
        assert [text.decode() for text in texts] == [f"é{user}" for user in users]
        assert (split.y.tolist(), split.weights.tolist()) == ((users % 2).tolist(), (users % 7).tolist())
    with pytest.raises(InputError, match="holds the inputs User, text, but a built-in model"):
        load(arrays)


def test_a_quantity_with_a_little_text_is_refused_as_a_label_and_as_a_feature(load):
    values = ["<0.1" if n < 8 else n / 7 for n in range(COUNT)]
    with pytest.raises(InputError, match=r"line 2, column 2 .*'<0.1' is not a number"):
        load(table(NOISE[0], values, header="a,label"))
    with pytest.raises(InputError, match=r"line 2.*'<0.1' is not a number.*This occurs 8 times"):
        load(table([*values, *NOISE.ravel()], np.tile(FLIPS, 4), header="a,label"))


def test_a_header_of_years_is_a_header_and_a_first_row_with_a_missing_value_is_not(load):
    regions = ["NA", "EU", "AS", "AF"] * (COUNT // 4)
    data = load(table(*NOISE, regions, header="1990,1991,1992,region"), "region")
    assert (len(data.y_train), data.classes) == (160, ["AF", "AS", "EU", "NA"])
    assert len(load(table(["n.a.", *NOISE[0, 1:]], regions[::-1], regions), "3").y_train) == 160


def test_a_column_called_class_holds_classes_whatever_its_numbers(load):
    data = load(table(NOISE[0], np.arange(COUNT) % 26 + 65, header="a,class"))
    assert data.classes == [str(number) for number in range(65, 91)]
