from pathlib import Path

import pytest

from tfrig.common.job import Script, ScriptPython
from tfrig.common.stacks import Frame, Position, Snapshot, Stack
from tfrig_trainer.scripts.error_hints import Failure, explain_failure

TRACEBACK = "Traceback (most recent call last):\n"
IN_FIT = '    model.fit(data)\n  File "/site-packages/keras/src/utils/traceback_utils.py", line 1\nValueError: '
STRATEGY = "tf.distribute.MultiWorkerMirroredStrategy()"
NO_HINT = "Its output is in the run's logs"
ABORTED = "InvalidArgumentError: Collective ops is aborted by: Shape mismatch in the collective instance 164."
FAILED = Position(state="ended", detail="its process ended with status 1")


def explain(path, outputs, other=FAILED, settings=None, **facts):
    script = Script(path=str(path), arguments=[], on="workers", environment={}, timeout_seconds=None, **settings or {})
    script.code = [str(Path(path).parent)]
    positions = [FAILED.model_copy(update={"node": "one"}), other.model_copy(update={"node": "two"})]
    snapshot = Snapshot(seconds=0, reason="failure", positions=positions)
    return explain_failure(Failure(script, "one", FAILED.detail, outputs, snapshot, **facts))


def raised(line, source, error):
    library = '  File "/code/.venv/site-packages/a.py", line 9, in f\n    raise\n'
    mentioned = '  File "/code/my.py", line 1, in <module>\n'
    return f'{TRACEBACK}  File "/code/my.py", line {line}, in <module>\n    {source}\n{library}{error}\n{mentioned}'


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("", "URLError: <urlopen error [Errno -3] Temporary failure in name resolution>", "Pass --online"),
        ("", "ModuleNotFoundError: No module named 'pandas'", "do not have pandas"),
        ("", "AttributeError: module 'tensorflow' has no attribute 'Session'", "tf.Session is a name of TensorFlow 1"),
        ("", "AttributeError: module 'tensorflow._api.v2.train' has no attribute 'Server'", "tf.train.Server is a"),
        ("", "AttributeError: module 'tensorflow' has no attribute 'app'", "import tensorflow.compat.v1 as tf"),
        ("", "AttributeError: module 'tensorflow' has no attribute 'Sesion'", NO_HINT),
        ("", "AttributeError: module 'tensorflow._api.v2.compat.v1' has no attribute 'estimator'", "==2.15.*"),
        ("", "AttributeError: module 'tensorflow.compat.v1' has no attribute 'contrib'", "Replace that call"),
        ("", "AttributeError: `dense` is not available with Keras 3.", "--keras 2"),
        ("", "AttributeError: module 'keras._tf_keras.keras.utils' has no attribute 'experimental'", "--keras 2"),
        ("", "OSError: [Errno 30] Read-only file system: '/code/out'", "$TFRIG_RUN_DIR"),
        (STRATEGY, IN_FIT + "unsupported", "--keras 2"),
        ("# tfrig_keras.enable_multi_worker()", IN_FIT + "Attempt to convert a value (PerReplica:{", "--keras 2"),
        (None, IN_FIT + "Attempt to convert a value (PerReplica:{", "--keras 2"),
        (STRATEGY, IN_FIT + "unsupported", "`import tfrig_keras` and `tfrig_keras.enable_multi_worker()`"),
        ("tf.distribute.ParameterServerStrategy(resolver)", IN_FIT + "unsupported", "under ParameterServerStrategy"),
        ("", IN_FIT + "wrong shape", NO_HINT),
        (STRATEGY, IN_FIT.replace("/keras/", "/tf_keras/") + "wrong shape", NO_HINT),
        ("", f"Permission denied, which was handled\n{TRACEBACK}ZeroDivisionError", NO_HINT),
        ("", "RuntimeError: Collective ops must be configured at program startup", "strategy first, before any op"),
    ],
)
def test_the_hint_suits_the_last_traceback(tmp_path, source, error, words):
    path = tmp_path / "my.py"
    if source is not None:
        path.write_text(source)
    assert words in explain(path, {"one": TRACEBACK + error})


def test_a_script_that_has_enabled_tfrig_keras_is_not_told_to(tmp_path):
    path = tmp_path / "my.py"
    path.write_text(f"tfrig_keras.enable_multi_worker()\n{STRATEGY}")
    assert explain(path, {"one": TRACEBACK + IN_FIT + "wrong shape"}).endswith("ValueError: wrong shape")


def test_a_copy_of_tfrig_keras_is_not_blamed_as_the_users_code():
    frames = '  File "/code/my.py", line 7, in <module>\n  File "/code/tfrig_keras.py", line 90, in patched\n'
    assert "at my.py:7" in explain("/code/my.py", {"one": f"{TRACEBACK}{frames}ValueError: wrong shape"})


@pytest.mark.parametrize(
    ("path", "private", "is_named"), [("/tmp/a", True, True), ("/tmp/a", False, False), ("/runs/tmp/a", True, False)]
)
def test_a_missing_checkpoint_is_put_down_to_tmp_only_where_each_node_has_its_own(path, private, is_named):
    error = f"NotFoundError: Graph execution error:\n\n:NOT_FOUND:{path}/ckpt-2_temp; No such file or directory"
    text = explain("/code/my.py", {"one": raised(15, "manager.save()", error)}, has_private_files=private)
    assert ("each has a /tmp of its own" in text) == is_named and "on one at my.py:15" in text


@pytest.mark.parametrize(
    ("theirs", "other", "words"),
    [
        (raised(19, 'model.save("m")', ABORTED), FAILED, ["one at my.py:16", "two failed at my.py:19", "must save"]),
        (raised(19, "model.evaluate(x)", ABORTED), FAILED, ["different collective ops"]),
        ("done", Position(state="ended"), ["two had finished, with at least a step fewer"]),
        (
            raised(7, "1 / 0", "ZeroDivisionError"),
            FAILED,
            ["failed on two at my.py:7", "one failed at my.py:16", NO_HINT],
        ),
        (
            "",
            Position(state="running", threads=[Stack((Frame("my.py:3", "f", ""),), "save")]),
            ["my.py:3", "must save"],
        ),
    ],
)
def test_a_failed_collective_op_is_explained_by_where_the_other_worker_was(theirs, other, words):
    text = explain("/code/my.py", {"one": raised(16, "model.fit(x)", ABORTED), "two": theirs}, other)
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("f = open(p, 'w')", "OSError: [Errno 30] Read-only file system: 'logs/a b'", "write logs/a b: your code"),
        ("f = open(p)", "PermissionError: [Errno 13] Permission denied: '/data/x'", "read /data/x: the script runs as"),
        ("os.makedirs(p)", "PermissionError: [Errno 13] Permission denied: '/train'", "not write /train:"),
        ("f(p)", "PermissionError: [Errno 13] Permission denied: '/train'", "not open /train:"),
        ("f(p)", "PermissionDeniedError: /data/m; Read-only file system", "write /data/m, which is read-only"),
        ("np.load(p)", "FileNotFoundError: [Errno 2] No such file or directory: 'd/x.npy'", "read d/x.npy: the work"),
        ("np.loadtxt(p)", "FileNotFoundError: /mnt/x.csv not found.", "read /mnt/x.csv, which is not on the nodes"),
        (
            "next(it)",
            "NotFoundError: {{function_node f}} /mnt/a.tfrecord; No such file or directory",
            "open /mnt/a.tfrecord, which is not on the nodes",
        ),
        (
            "model.save(p)",
            "OSError: [Errno 13] Unable to synchronously create file (unable to open file: name = '/m.h5', errno = 13, "
            "error message = 'Permission denied', flags = 13)",
            "write /m.h5:",
        ),
        ("from . import a", "ImportError: attempted relative import with no known parent package", "-m package"),
        ("import a", "ModuleNotFoundError: No module named 'tensorflow.contrib'", "Pin the one"),
    ],
)
def test_what_a_node_lacks_is_named_with_whether_it_was_read_or_written(source, error, words):
    assert words in explain("/code/my.py", {"one": raised(3, source, error)}, has_private_files=True)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"online": True}, TRACEBACK + "Exception: URL fetch failure on", "although the nodes are online"),
        ({"module": "pkg.trian"}, "/opt/venv/bin/python: No module named pkg.trian", "There is no module pkg.trian"),
        ({"workdir": "/p"}, TRACEBACK + "OSError: [Errno 2] No such file or directory: 'x'", "not exist in /p"),
    ],
)
def test_no_hint_names_a_flag_that_was_given(settings, error, words):
    assert words in explain("/code/my.py", {"one": error}, settings=settings)


GRAPH_ERROR = """InvalidArgumentError: Graph execution error:

Detected at node GatherV2 defined at (most recent call last):
  File "/code/my.py", line 9, in <module>

  File "/code/my.py", line 7, in step

indices[0] = 12 is not in [0, 10)
\t [[{{node GatherV2}}]] [Op:__inference_step_14]"""
WITHOUT_STACK = """InvalidArgumentError: Graph execution error:

Detected at node IteratorGetNext defined at (most recent call last):
<stack traces unavailable>
Cannot batch tensors"""
IN_USER_CODE = """ValueError: in user code:

    File "/code/my.py", line 7, in step  *
        return x @ x

    ValueError: Dimensions must be equal, but are 3 and 2"""


@pytest.mark.parametrize(
    ("error", "last_line"),
    [
        ("KeyError: 'label'", "KeyError: 'label'"),
        (
            f"tensorflow.python.framework.errors_impl.{GRAPH_ERROR}",
            "InvalidArgumentError: indices[0] = 12 is not in [0, 10)",
        ),
        (WITHOUT_STACK, "InvalidArgumentError: Cannot batch tensors"),
        (IN_USER_CODE, "ValueError: Dimensions must be equal, but are 3 and 2"),
    ],
)
def test_a_failure_ends_with_its_exception_and_not_its_exit_status(error, last_line):
    output = f'{TRACEBACK}  File "/code/my.py", line 7, in step\n    step()\n{error}\n'
    text = explain("/code/my.py", {"one": output}, other=Position(state="serving"))
    assert text.splitlines()[-1] == last_line and "status 1" not in text


def test_a_failed_op_is_named_by_the_line_that_made_it():
    output = f'{TRACEBACK}  File "/code/my.py", line 12, in <module>\n    coordinator.join()\n{GRAPH_ERROR}\n'
    assert "failed on one at my.py:7." in explain("/code/my.py", {"one": output})


def test_the_first_of_chained_exceptions_is_given_with_its_line_and_one_that_was_only_logged_is_not():
    def traceback(line, error):
        return f'{TRACEBACK}  File "/code/my.py", line {line}, in <module>\n    call()\n{error}\n'

    chained = "\nDuring handling of the above exception, another exception occurred:\n\n"
    output = traceback(2, "OSError: retried") + traceback(5, "KeyError: 'x'") + chained + traceback(9, "NameError: y")
    first, *rest = explain("/code/my.py", {"one": output}).splitlines()
    assert first.startswith("The script failed on one at my.py:5.")
    assert rest == ["KeyError: 'x'", "That led to NameError: y"]


def test_keras_2_of_an_old_tensorflow_is_not_taken_for_keras_3(tmp_path):
    (script := tmp_path / "my.py").write_text(STRATEGY)
    python = ScriptPython(executable="python", versions={"keras": "2.15.0"})
    assert "Keras 3" not in explain(script, {"one": IN_FIT + "unsupported"}, settings={"python": python})
