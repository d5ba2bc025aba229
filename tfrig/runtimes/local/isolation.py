"""A private network for local TensorFlow servers, which run code for whoever can reach them."""

import os
import shutil
import subprocess
import sys

from tfrig.common.errors import TfrigError
from tfrig.host.console import say
from tfrig.host.machine_checks import Found

#: A user namespace, in which the caller may have a network of their own with nothing but loopback.
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
_EXPOSURE = "anyone who can reach this machine could run code on its TensorFlow servers"


def check_isolation() -> Found:
    """Check for a private network. Without one, local servers run only if TFRIG_RUNTIME=local is set."""
    if can_isolate():
        return Found("Local processes get a private network namespace.")
    text = "This system allows no private network for local processes"
    if sys.platform == "linux" and not shutil.which(UNSHARE[0]):
        text = "Without util-linux's unshare, there is no private network for local processes"
    _require_consent(text)
    return Found(f"{text}.", f"While a run lasts, {_EXPOSURE}.")


def accept_exposure(cause: str) -> None:
    """Warn that the servers will be open to others, or raise unless the user has set TFRIG_RUNTIME=local."""
    _require_consent(cause)
    say(f"Warning: {cause}. While the run lasts, {_EXPOSURE}.")


def _require_consent(cause: str) -> None:
    if os.environ.get("TFRIG_RUNTIME") != "local":
        raise TfrigError(f"{cause}, so {_EXPOSURE}.", advice="To accept that, set TFRIG_RUNTIME=local.")


def can_isolate() -> bool:
    if not shutil.which(UNSHARE[0]):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=30).returncode == 0
