"""The next step after a script's failure, for the failures that its own traceback does not explain."""

import re

from tfrig.common.job import Script

_NO_NETWORK = r"URL fetch failure|name resolution|Name or service not known|Network is unreachable|NameResolutionError"
_KERAS_3_FIT = r"keras/src/backend/tensorflow/trainer\.py"
_STRATEGY = r"PerReplica|ParameterServerStrategy|ClusterCoordinator|MultiWorkerMirrored|distribute"


def explain_failure(output: str, script: Script) -> str:
    """``output`` is the end of what the script printed."""
    if re.search(_NO_NETWORK, output):
        return "Nodes have no outside network, so nothing can be downloaded there. Download it first, and pass -v."
    return "Its output is above, and in the run's logs."
