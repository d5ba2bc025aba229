"""A resumed run reads its data as it did: by its stored flags, or by the rules of the release that wrote it."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Checkpoint, Header, Position
from tfrig.common.errors import InputError
from tfrig.common.job import TrainSettings
from tfrig.common.run_folder import RunFolder
from tfrig.data import DataChangedError, DataOptions, reread_dataset
from tfrig.data.read_options import candidate_options
from tfrig.plan.training_plan import plan_training

ROWS = np.arange(60)
SIZES = ROWS * 37 % 60 / 4


def write_csv(path, header, *columns):
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    path.write_text("\n".join([header, *rows]))


def write_parquet(path):
    table = pa.table(
        {"n": ROWS, "a": SIZES, "b": (ROWS % 3).astype(str), "label": (ROWS % 12).astype(str), "i": ROWS * 3}
    )
    parquet.write_table(table.replace_schema_metadata({"pandas": json.dumps({"index_columns": ["i"]})}), path)


def write_images(path):
    for number in range(12):
        folder = path / ("training_set", "test_set")[number % 2] / ("cat", "dog")[number // 6]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.arange(64).reshape(8, 8) * 5 * number).astype(np.uint16)).save(folder / f"{number}.png")


DATA = {
    "a guessed last label": lambda path: write_csv(path, "a,kind", SIZES, np.array(["oak", "elm"])[ROWS % 2]),
    "a guessed first label": lambda path: write_csv(path, "", np.array(list("MFI"))[ROWS % 3], SIZES, ROWS % 7),
    "unused outputs": lambda path: write_csv(path, "a,label", SIZES, ROWS % 2 * 2 + 2),
    "classes in doubt": lambda path: write_csv(path, "a,target", SIZES, ROWS % 4 + 3),
    "a quantity in doubt": lambda path: write_csv(path, "a,target", SIZES, ROWS % 15 * 7 + 25),
    "guessed one-hot columns": lambda path: write_csv(path, ",a,no,yes", ROWS % 9 * 100, SIZES, ROWS % 2, 1 - ROWS % 2),
    "large integers": lambda path: write_csv(path, "user,label", 2**24 + ROWS % 10, ROWS % 2),
    "codes and minus signs": lambda path: write_csv(
        path, "zip,sum,label", [f"0{2101 + n % 5}" for n in ROWS], [f"{size}-" for size in SIZES], ROWS % 2
    ),
    "Parquet": write_parquet,
    "images": write_images,
}
#: The data, the checkpoint's format, the model, and what the release that wrote that format made of the data: the
#: hash of its arrays, and the number of its classes.
OLD_RUNS = [
    ("a guessed last label", 2, "mlp", "b3c7654f11a5a2b54354cd1412a78dc96821701fbe6f7ce166c68317a4e80323", 2),
    ("a guessed last label", 2, "own.py", "0859fafab28ca7b2419031d2c04c5281d60e67172032f81ccc72a68a02923a63", 2),
    ("a guessed first label", 2, "mlp", "eced5d67dd30aac2a799a19620ff44adb9096b42f7e4f3c1bb957998ffa8a56d", 3),
    ("unused outputs", 2, "mlp", "e970091422537388b4c2e40a1a3ff9ad6506f6354d0ea3806d2a32e27e653bfa", 5),
    ("classes in doubt", 2, "mlp", "8d5b9aad0f36b01cc89414c40929a8bd6eebf2fd6fc784db58e75d4dcdd3b506", 7),
    ("a quantity in doubt", 2, "mlp", "a704baf7632b660b6b866ee816a69c26945980078faa38ad5891e9e02eaac09e", 0),
    ("guessed one-hot columns", 2, "mlp", "b3c7654f11a5a2b54354cd1412a78dc96821701fbe6f7ce166c68317a4e80323", 2),
    ("large integers", 2, "mlp", "31477d1a10dafc49e3006bfa3d95871d67d9f5562b3a75fff42ae22b208d3e75", 2),
    ("large integers", 2, "own.py", "e373c6d659a52ec8935e934d8e663ea7c08e1c003af57e4ed85da6488d42e504", 2),
    ("codes and minus signs", 2, "mlp", "4680605ddad41a827bb4ca1f0bb54e6939660c4eb46592e04128a2dc4f18cec6", 2),
    ("Parquet", 2, "mlp", "f30ca4e3806b3007add8b13e321dc18964ab8d7ffbf6bd67e268a09ac47c7e09", 12),
    ("images", 2, "mlp", "0a0b2e1d49b90617764da12a5202f218c68a0785a19ca7c16d2f17278d6d476b", 2),
    ("a guessed last label", 1, "mlp", "0859fafab28ca7b2419031d2c04c5281d60e67172032f81ccc72a68a02923a63", 2),
    ("unused outputs", 1, "mlp", "4f93788fc1334cb3a60b55f738120a42b3acc1b2623a0871638ceaecc29be41c", 5),
    ("guessed one-hot columns", 1, "mlp", "ff5475ec86f232596e5037a76e3f991193e15330eb3e835bacae0c4659cd2f0c", 2),
]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "own.py").write_text("build_model = 1")
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")


def header(settings, sha256):
    counts = {"examples": 0, "weight_count": 0, "optimizer_counts": []}
    return Header(settings=settings, data_sha256=sha256, position=Position(), **counts)


def store_old_run(run, checkpoint_format, model, sha256, **header_fields):
    """Write a checkpoint with only the fields that such a release knew."""
    model = str(run.path.parent / model) if model.endswith(".py") else model
    fields = header(TrainSettings(model, str(run.path.parent / "data")), sha256).model_dump(mode="json")
    del fields["data_rules"]
    for name in ("task", "drop", "categorical", "missing"):
        del fields["settings"][name]
    if checkpoint_format > 1:
        fields["reads_as_format_1"] = False
    run.checkpoints.mkdir()
    stored = json.dumps(fields | {"format": checkpoint_format} | header_fields).encode()
    np.savez(run.checkpoints / "0.npz", header=np.frombuffer(stored, np.uint8))


@pytest.mark.parametrize(("data", "checkpoint_format", "model", "sha256", "classes"), OLD_RUNS)
def test_an_old_run_resumes_with_the_reading_that_it_had(run, data, checkpoint_format, model, sha256, classes):
    DATA[data](run.path.parent / "data")
    store_old_run(run, checkpoint_format, model, sha256)
    plan = plan_training({}, run)
    assert (plan.data_sha256, len(plan.dataset.classes or ())) == (sha256, classes)
    resumed = plan.start.header.model_copy(update={"settings": plan.settings, "examples": 1})
    checkpoint.save(run.checkpoints, replace(plan.start, header=resumed))
    (run.checkpoints / "0.npz").unlink()
    assert plan_training({}, run).data_sha256 == sha256


@pytest.mark.parametrize(
    ("checkpoint_format", "fields", "version"),
    [
        (1, {}, 1),
        (2, {"reads_as_format_1": True}, 1),
        (2, {}, 2),
        (3, {"reads_as_format_1": True, "predates_task": True}, 1),
        (3, {"predates_task": True}, 2),
        (3, {"predates_task": False}, 3),
    ],
)
def test_a_header_without_a_version_of_the_rules_gets_the_one_that_it_implies(run, checkpoint_format, fields, version):
    store_old_run(run, checkpoint_format, "mlp", "", **fields)
    assert checkpoint.load_newest(run.checkpoints, pytest.fail).header.data_rules == version


def test_a_new_run_records_the_rules_that_it_reads_by():
    version = header(TrainSettings(), "").data_rules
    assert candidate_options(DataOptions(), version) == [DataOptions()]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_changed_data_is_told_from_data_that_cannot_be_read(tmp_path, version):
    DATA["unused outputs"](path := tmp_path / "data")
    with pytest.raises(DataChangedError) as changed:
        reread_dataset(path, DataOptions(), version, "another hash")
    assert changed.value.source == str(path)
    path.unlink()
    with pytest.raises(InputError, match="cannot be read"):
        reread_dataset(path, DataOptions(), version, "another hash")


def test_a_run_on_arrays_is_refused_once_its_model_file_streams(run):
    data, *stored, _ = OLD_RUNS[1]
    DATA[data](run.path.parent / "data")
    store_old_run(run, *stored)
    (run.path.parent / "own.py").write_text("build_model = build_dataset = 1")
    with pytest.raises(InputError, match=r"is not the data that run .* trained on"):
        plan_training({}, run)


def test_an_old_run_whose_data_has_changed_is_refused(run, capsys):
    data, *stored, _ = OLD_RUNS[0]
    DATA[data](path := run.path.parent / "data")
    path.write_text(path.read_text() + "\n1,oak")
    store_old_run(run, *stored)
    with pytest.raises(InputError, match=r"is not the data that run .* trained on"):
        plan_training({}, run)
    assert capsys.readouterr().err == ""


def test_a_run_resumes_with_its_flags_and_refuses_others(run):
    write_csv(path := run.path.parent / "data", "a,b,c,rooms", SIZES, ROWS % 3, ROWS % 5 - 1, ROWS % 4 + 3)
    flags = {"label": "rooms", "task": "regression", "drop": "a", "categorical": ["b", 3], "missing": -1}
    first = plan_training({"data": str(path), **flags}, None)
    assert (first.settings.drop, first.settings.categorical, first.settings.missing) == (("a",), ("b", "3"), ("-1",))
    checkpoint.save(run.checkpoints, Checkpoint(header(first.settings, first.data_sha256), [], []))
    for given in ({}, flags):
        resumed = plan_training(given, run)
        assert (resumed.settings, resumed.data_sha256) == (first.settings, first.data_sha256)
    with pytest.raises(InputError, match="read its data with a different --task"):
        plan_training({"task": "classification"}, run)
