import pytest

from tfrig.common.job import Script
from tfrig_trainer.scripts.hints import explain_failure

TRACEBACK = "Traceback (most recent call last):\n"
IN_FIT = '    model.fit(data)\n  File "/site-packages/keras/src/utils/traceback_utils.py", line 1\nValueError: '
STRATEGY = "tf.distribute.MultiWorkerMirroredStrategy()"
NO_HINT = "Its output is above"


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("", "URLError: <urlopen error [Errno -3] Temporary failure in name resolution>", "no outside network"),
        ("", "ModuleNotFoundError: No module named 'pandas'", "do not have pandas"),
        ("", "OSError: [Errno 30] Read-only file system: '/code/out'", "$TFRIG_RUN_DIR"),
        (STRATEGY, IN_FIT + "unsupported", "--keras 2"),
        (None, IN_FIT + "Attempt to convert a value (PerReplica:{", "--keras 2"),
        ("", IN_FIT + "wrong shape", NO_HINT),
        (STRATEGY, IN_FIT.replace("/keras/", "/tf_keras/") + "wrong shape", NO_HINT),
        ("", f"Permission denied, which was handled\n{TRACEBACK}ZeroDivisionError", NO_HINT),
    ],
)
def test_the_hint_suits_the_last_traceback(tmp_path, source, error, words):
    path = tmp_path / "my.py"
    if source is not None:
        path.write_text(source)
    script = Script(path=str(path), arguments=[], on="workers", environment={}, timeout_seconds=None)
    assert words in explain_failure(TRACEBACK + error, script)
