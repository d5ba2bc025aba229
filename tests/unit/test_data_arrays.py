import gzip
import io
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tfrig.common.errors import InputError
from tfrig.data import ModelKind, file_formats, load_dataset

LABELS = np.repeat(np.arange(5, dtype=np.uint8), 20)


def strokes():
    """One upright bar a picture, placed by its label. Sorted by label."""
    pictures = np.zeros((len(LABELS), 12, 12), np.uint8)
    for number, label in enumerate(LABELS):
        pictures[number, 2:10, 1 + 2 * label] = 255 - number
    return pictures


PICTURES = strokes()
FLAT = PICTURES.reshape(len(LABELS), -1)
KERAS = {"x_train": PICTURES, "y_train": LABELS, "x_test": PICTURES[::9], "y_test": LABELS[::9]}


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, mark="-", suffix="", pack=bytes, splits=("train", "t10k")):
    folder.mkdir(exist_ok=True)
    for split, key in zip(splits, ("train", "test"), strict=False):
        (folder / f"{split}-images{mark}idx3-ubyte{suffix}").write_bytes(pack(idx(KERAS[f"x_{key}"])))
        (folder / f"{split}-labels{mark}idx1-ubyte{suffix}").write_bytes(pack(idx(KERAS[f"y_{key}"])))
    return folder


def test_reading_arrays_imports_no_library_that_only_other_sources_need(tmp_path):
    np.savez(tmp_path / "data.npz", **KERAS)
    code = """
import pathlib, sys
from tfrig.data import ModelKind, load_dataset
for path in sys.argv[1:]:
    load_dataset(pathlib.Path(path), model_kind=ModelKind.BUILT_IN)
print(*sys.modules)
"""
    paths = [tmp_path / "data.npz", write_idx(tmp_path / "idx", suffix=".gz", pack=gzip.compress)]
    imported = set(subprocess.check_output([sys.executable, "-c", code, *paths], text=True, timeout=60).split())
    assert "tfrig.data.array_files" in imported
    assert imported.isdisjoint({"pyarrow", "PIL", "requests", "chardet", "clevercsv", "filelock"})


@pytest.fixture
def load_npz(tmp_path):
    def load(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return load_dataset(tmp_path / "data.npz")

    return load


@pytest.fixture
def load_csv(tmp_path):
    def load(*columns, header=""):
        np.savetxt(tmp_path / "data.csv", np.column_stack(columns), "%.9g", ",", header=header, comments="")
        return load_dataset(tmp_path / "data.csv")

    return load


def assert_is_keras_set(data):
    for key, expected in KERAS.items():
        np.testing.assert_array_equal(getattr(data, key), expected)
    assert (data.x_train.dtype, data.y_train.dtype) == (np.uint8, np.int32)
    assert (data.scale, data.held_out) == (1 / 255, False)


@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_give_the_same_arrays_whatever_their_name_and_packing(tmp_path, mark, suffix, pack):
    assert_is_keras_set(load_dataset(write_idx(tmp_path, mark, suffix, pack)))


def test_an_idx_folder_without_test_files_has_a_split_held_out(tmp_path):
    data = load_dataset(write_idx(tmp_path, splits=["train"]))
    assert data.held_out and len(data.x_test) == 20
    assert sorted(x.max() for x in (*data.x_train, *data.x_test)) == list(range(156, 256))


def test_copies_in_an_idx_folder_must_agree(tmp_path):
    write_idx(write_idx(tmp_path), suffix=".gz", pack=gzip.compress)
    assert_is_keras_set(load_dataset(tmp_path))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS[::-1]))
    with pytest.raises(InputError, match="hold different data"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx(LABELS)[:-1], "truncated"),
        (gzip.compress(idx(LABELS))[:-12], "truncated"),
        (idx(LABELS) + b"1", "holds more than"),
        (idx(LABELS[1:]), "one entry per example"),
        (b"<html>", "not an IDX file"),
    ],
)
def test_a_damaged_idx_file_is_refused(tmp_path, content, message):
    (write_idx(tmp_path) / "train-labels-idx1-ubyte").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    (write_idx(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="has no t10k-labels-idx1-ubyte"):
        load_dataset(tmp_path)
    with pytest.raises(InputError, match="nowhere cannot be read: No such file"):
        load_dataset(tmp_path / "nowhere")


def test_other_data_cannot_pass_for_mnist(tmp_path):
    assert load_dataset(write_idx(tmp_path / "mnist")).name == "./mnist"


@pytest.mark.skipif(not os.environ.get("TFRIG_DATA"), reason="TFRIG_DATA does not name the full MNIST")
def test_the_real_mnist_is_recognised_in_any_form(load_npz):
    data = load_dataset(Path(os.environ["TFRIG_DATA"]))
    if (data.x_train.shape, data.y_train[:5].tolist()) != ((60000, 28, 28), [5, 0, 4, 1, 9]):
        pytest.skip("TFRIG_DATA names other data")
    assert data.name == load_npz(**{key: getattr(data, key) for key in KERAS}).name == "mnist"


def test_a_keras_archive_loads_and_a_truncated_one_is_named_as_such(tmp_path, load_npz):
    assert_is_keras_set(load_npz(**KERAS))
    os.truncate(tmp_path / "data.npz", 5000)
    with pytest.raises(InputError, match=r"data\.npz is truncated"):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("keys", [["x"], ["x_train"], ["x_train", "x_test", "x_val"]])
def test_unlabelled_arrays_are_for_a_users_own_model_only(tmp_path, load_npz, keys):
    data = load_npz(**dict.fromkeys(keys, PICTURES))
    assert [split.y for split in data.splits.values()] == [None] * max(2, len(keys))
    assert (len(data.x_train), data.scale, data.classes) == (100 if "x_test" in keys else 80, 1 / 255, None)
    with pytest.raises(InputError, match="holds no labels, which a built-in model needs"):
        load_dataset(tmp_path / "data.npz", model_kind=ModelKind.BUILT_IN)


def test_another_key_beside_x_and_y_is_left_out(load_npz, capsys):
    assert len(load_npz(X=PICTURES, y=LABELS, feature_names=["a", "b"]).y_train) == 80
    assert "Left out: 'feature_names'" in capsys.readouterr().err


def test_nothing_is_unpickled(tmp_path, load_npz):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(InputError, match="pickled"):
        load_npz(x_train=np.array([Marker(), Marker()]), y_train=[0, 1])
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PICTURES}, "has no x_train or y_train; it holds images"),
        ({"x": PICTURES, "labels": LABELS}, "has no y; it holds x, labels"),
        ({"x_train": PICTURES, "labels": LABELS}, "has no y_train; it holds x_train, labels"),
        ({"x_train": PICTURES, "y_train": LABELS, "x_test": PICTURES}, "has no y_test"),
        (KERAS | {"x_test": FLAT[::9]}, "differ in shape or type"),
        (KERAS | {"x_test": PICTURES[::9] / 255}, "same scale"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "entry 1 of the training examples holds nan"),
        ({"x": [[1.0], [2.0]], "y": [0, 2**40]}, "beyond int32"),
    ],
)
def test_an_inconsistent_archive_is_refused(load_npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load_npz(**arrays)


@pytest.mark.parametrize(
    ("y", "dtype", "shape"),
    [
        (LABELS.astype(float), np.int32, ()),
        (LABELS[:, None], np.int32, ()),
        (LABELS.astype(str), np.int32, ()),
        (LABELS / 3, np.float32, ()),
        (np.eye(5)[LABELS], np.float32, (5,)),
    ],
)
def test_classes_are_int32_and_quantities_float32(load_npz, y, dtype, shape):
    data = load_npz(x=PICTURES, y=y)
    assert (data.y_train.dtype, data.y_train.shape[1:]) == (dtype, shape)


def test_the_hash_follows_the_arrays_and_not_the_form(tmp_path, load_npz):
    sha256 = load_dataset(write_idx(tmp_path / "idx")).sha256
    assert load_npz(**KERAS).sha256 == sha256
    assert load_npz(**KERAS | {"y_train": LABELS[::-1]}).sha256 != sha256
    assert load_npz(**KERAS | {"x_train": FLAT, "x_test": FLAT[::9]}).sha256 != sha256


def test_the_trainer_sees_the_same_values_from_pixels_at_either_scale(load_npz, load_csv):
    reference = load_npz(x=FLAT, y=LABELS)
    assert (reference.x_train.dtype, reference.scale) == (np.uint8, 1 / 255)
    for data in (
        load_npz(x=FLAT.astype(float), y=LABELS),
        load_npz(x=FLAT.astype(int), y=LABELS),
        load_csv(FLAT, LABELS),
        load_csv(LABELS, FLAT),
        load_csv(LABELS, FLAT, header=",".join(map(str, range(145)))),
        load_csv(LABELS, FLAT, header="garment," + ",".join(f"pixel{n}" for n in range(144))),
        load_csv(FLAT, LABELS, header=",".join(f"pixel{n}" for n in range(144)) + ",garment"),
        load_csv(LABELS, FLAT / 255),
    ):
        np.testing.assert_allclose(data.x_train * data.scale, reference.x_train / 255, rtol=1e-6)
        np.testing.assert_array_equal(data.y_train, reference.y_train)


def test_rows_sorted_by_label_give_every_class_to_both_splits(load_csv):
    data = load_csv(FLAT, LABELS)
    assert set(data.y_train) == set(data.y_test) == set(LABELS)
    assert all(x.argmax() == 25 + 2 * y for x, y in zip(data.x_train, data.y_train, strict=True))


def test_a_few_classes_beside_pictures_need_no_task_and_get_one_output_each(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=PICTURES, y=LABELS * 2 + 1)
    data = load_dataset(path, model_kind=ModelKind.BUILT_IN)
    assert (data.classes, set(data.y_train)) == (list("13579"), set(range(5)))


def test_pictures_without_labels_are_refused_as_such(load_csv):
    with pytest.raises(InputError, match="no label column: all 144 columns are pixels"):
        load_csv(FLAT)


def test_small_integers_are_not_taken_for_pixels(load_npz):
    tokens = np.random.default_rng(0).integers(1, 256, (100, 256))
    padded = tokens * (np.arange(256) < np.arange(100, 200)[:, None])
    for x in (tokens, tokens.astype(np.uint8), padded, tokens[:, :10], tokens.reshape(100, 16, 16)):
        data = load_npz(x=x, y=LABELS)
        assert (data.x_train.dtype, data.scale) == (np.float32, 1.0)


def assert_refused_in_little_memory(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            load_dataset(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_header_that_claims_too_many_images_is_refused_at_once(tmp_path):
    (write_idx(tmp_path) / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 28, 28))
    assert_refused_in_little_memory(tmp_path, r"claims shape \(2147483648, 28, 28\).*2 GiB")

    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (2**31, 28, 28)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    assert_refused_in_little_memory(tmp_path / "data.npz", r"claims shape \(2147483648, 28, 28\)")


def test_an_archive_that_unpacks_past_the_limit_is_refused_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "MAX_BYTES", 16 << 20)
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"1,2,3,0\n" * (1 << 17)) * 17)
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((17, 1 << 20), np.uint8), y=np.zeros(17))
    for name in ("big.csv.gz", "big.npz"):
        assert_refused_in_little_memory(tmp_path / name, "unpacks to .* the limit is 16,777,216")
