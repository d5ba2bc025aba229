"""Tables as people have them, from the file to a saved model that scores a new row."""

import json
import warnings

import numpy as np
import pytest

from tfrig.report.summary import findings_text

PORTS = np.array(["Le Havre", "Göteborg", "Cork"])
OWN = """
import keras

def build_model():
    model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    return model
"""


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    """The price follows from the port and the mass, and only a heavy load from Cork is late."""
    chance, path = np.random.default_rng(0), tmp_path_factory.mktemp("tables") / "trips.csv"
    ports, mass = chance.integers(3, size=1500), chance.normal(5000, 300, 1500)
    rows = ["Trip No,Port,Mass t/h,Note,Late,Price"]
    for n, (port, one) in enumerate(zip(ports, mass, strict=True)):
        late, price = "yes" if port == 2 and one > 4800 else "no", int(20 * one + 9000 * port)
        rows.append(f"{7 * n + 11},{PORTS[port]},{'' if n % 50 == 0 else round(one)},call {n} times,{late},{price}")
    path.write_text("\n".join(rows), encoding="utf-8")
    return path


def predict(folder, **columns):
    import keras

    row = {name: np.array(values, object if isinstance(values[0], str) else float) for name, values in columns.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping variable loading")
        model = keras.saving.load_model(folder / "model.keras")
    return model.predict(row, verbose=0)


def test_a_classifier_learns_a_table_and_its_saved_model_takes_raw_rows(quick_rig, trips):
    result = quick_rig.json("train", "--data", trips, "--label", "Late", "--validation-split", 0.1, "--mode", "sync")
    assert result["test_accuracy"] > 0.93 and result["classes"] == ["no", "yes"] and result["examples"] == 20 * 1080
    assert "not-learning" not in [finding["code"] for finding in result["findings"]]
    folder = quick_rig.runs / "latest"
    assert list(json.loads((folder / "table.json").read_bytes())["left_out"]) == ["Trip No", "Note"]
    rows = {"Port": ["Cork", "Göteborg", "Oslo"], "Mass t/h": [5400, 5400, np.nan], "Price": [126e3, 117e3, 1e5]}
    scores = predict(folder, **rows)
    assert scores[:2].argmax(axis=1).tolist() == [1, 0] and np.isfinite(scores).all()
    assert "Validation loss" in (folder / "report.html").read_text()


def test_a_regression_answers_in_the_targets_units_and_resumes(quick_rig, trips):
    first = quick_rig.cluster().train(data=trips, label="Price", epochs=10, mode="sync")
    assert first.wait().classes is None
    run = quick_rig.cluster().train(resume=first.folder, epochs=30)
    assert run.wait().test_metrics["mae"] < 1000 and run.wait().test_accuracy is None
    prices = predict(run.folder, **{"Port": ["Göteborg"], "Mass t/h": [5100], "Late": ["no"]})
    assert prices.item() == pytest.approx(111_000, abs=1500)


def test_labels_of_minus_and_plus_one_train_under_a_cross_entropy(quick_rig, tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 2))
    np.savetxt(table := tmp_path / "signs.csv", np.column_stack([x, np.sign(x[:, 0])]), "%.3f", ",")
    (tmp_path / "own.py").write_text(OWN)
    result = quick_rig.cluster().train(model=tmp_path / "own.py", data=table, mode="sync").wait()
    assert result.test_accuracy > 0.95 and result.classes == ["-1", "1"], result.error


@pytest.mark.parametrize(
    ("y", "guess"), [(np.arange(1000) % 10 == 0, "most common class"), (np.arange(1000) / 7, "mean")]
)
def test_a_label_that_the_inputs_do_not_bear_on_gets_not_learning(quick_rig, tmp_path, y, guess):
    np.savez(data := tmp_path / "noise.npz", x=np.random.default_rng(0).normal(size=(1000, 4)), y=y)
    result = quick_rig.cluster().train(model="softmax", data=data, mode="sync").wait()
    assert result.findings[0].code == "not-learning" and guess in result.findings[0].evidence
    assert findings_text(result).startswith("not-learning\n")


def test_bright_colour_pictures_are_learnt_at_a_rate_that_suits_them(quick_rig, tmp_path):
    y = np.arange(600) % 3
    x = np.random.default_rng(0).integers(200, 256, (600, 28, 28, 3), np.uint8)
    for label in range(3):
        x[y == label, 8 * label : 8 * label + 8, 4:24] = 0
    np.savez(data := tmp_path / "bright.npz", x=x, y=y)
    result = quick_rig.cluster().train(data=data, mode="sync").wait()
    assert result.test_accuracy == 1 and result.config["learning_rate"] < 0.06


def test_the_flags_for_a_table_reach_the_result_and_a_resumed_run(quick_rig, tmp_path):

    rows = [
        f"{n % 7 or -200},{100 + 10 * (n % 3)},{stars},{stars}" for n, stars in enumerate(np.arange(1000) % 3 * 2 + 1)
    ]
    (table := tmp_path / "shops.csv").write_text("\n".join(["age,shop,leak,stars", *rows]))
    flags = [
        "--label",
        "stars",
        "--task",
        "classification",
        "--drop",
        "leak",
        "--categorical",
        "shop",
        "--missing",
        "-200",
    ]
    result = quick_rig.json("train", "--data", table, *flags, "--epochs", 5, "--mode", "sync")
    assert result["classes"] == ["1", "3", "5"] and result["test_accuracy"] == 1
    expected = {"task": "classification", "drop": ["leak"], "categorical": ["shop"], "missing": ["-200"]}
    resumed = quick_rig.json("train", "--resume", "latest", "--epochs", 6)
    assert expected.items() <= result["config"].items() and expected.items() <= resumed["config"].items()
    assert predict(quick_rig.runs / "latest", age=[np.nan], shop=["120"]).argmax() == 2


def test_a_users_model_trains_on_a_table_with_large_integers(quick_rig, tmp_path):
    x = np.random.default_rng(0).normal(size=1000)
    rows = [f"{2**24 + n % 10},{one:.3f},{int(one > 0)}" for n, one in enumerate(x)]
    (table := tmp_path / "users.csv").write_text("\n".join(["user,a,label", *rows]))
    layers = 'keras.layers.Rescaling([0.0, 1.0]), keras.layers.Dense(1, "sigmoid")'
    (tmp_path / "own.py").write_text(OWN.replace('keras.layers.Dense(1, "sigmoid")', layers))
    result = quick_rig.cluster().train(model=tmp_path / "own.py", data=table, mode="sync").wait()
    assert result.test_accuracy > 0.95, result.error
