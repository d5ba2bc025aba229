"""A network of their own for local servers, which run code for whoever reaches them."""

import os
import shutil
import subprocess

from tfrig.common.errors import TfrigError
from tfrig.host.console import say

#: A user namespace, in which the caller may have a network of their own with nothing but loopback.
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


def choose_isolation() -> bool:
    """Whether local servers get a network of their own. Without one, they run only at the user's explicit wish."""
    if can_isolate():
        return True
    exposure = "anyone who can reach this machine could run code on its TensorFlow servers"
    if os.environ.get("TFRIG_RUNTIME") != "local":
        raise TfrigError(
            f"This system allows no private network for local processes, so {exposure}. "
            "To accept that, set TFRIG_RUNTIME=local."
        )
    say(f"Warning: this system allows no private network. While this command lasts, {exposure}.")
    return False


def can_isolate() -> bool:
    if not shutil.which(UNSHARE[0]):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=30).returncode == 0
