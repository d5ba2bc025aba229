"""The next step after a script's failure, for the failures that its own traceback does not explain."""

import re
from contextlib import suppress
from pathlib import Path

from tfrig.common.job import Script

_NO_NETWORK = r"URL fetch failure|name resolution|Name or service not known|Network is unreachable|NameResolutionError"
_IN_KERAS_3 = r"/keras/src/"


def explain_failure(output: str, script: Script) -> str:
    """``output`` is the end of what the script printed."""
    error = output[max(0, output.rfind("Traceback (most recent call last)")) :]
    if re.search(_NO_NETWORK, error):
        return "Nodes have no outside network, so nothing can be downloaded there. Download it first, and pass -v."
    if ".fit(" in error and _IN_KERAS_3 in error and _uses_strategy(script, error):
        return (
            "Keras 3's fit does not work under ParameterServerStrategy or MultiWorkerMirroredStrategy. "
            "Switch to tf_keras: use tf.keras in the script, and pass --keras 2."
        )
    if missing := re.search(r"ModuleNotFoundError: No module named '([\w.]+)'", error):
        return f"The nodes do not have {missing[1]}. List its package in a file, and pass --requirements."
    if re.search(r"Read-only file system|Permission denied", error):
        return "The script's own folder is read-only, and nodes do not run as root. Write under $TFRIG_RUN_DIR."
    return "Its output is above, and in the run's logs."


def _uses_strategy(script: Script, error: str) -> bool:
    with suppress(OSError):
        if re.search(r"(ParameterServer|MultiWorkerMirrored)Strategy", Path(script.path).read_text(errors="replace")):
            return True
    return bool(re.search(r"PerReplica|ClusterCoordinator", error))
