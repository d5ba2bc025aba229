"""Python runs this as a script starts, since its folder leads PYTHONPATH. It undoes that, and starts tfrig's part."""

import importlib.util
import os
import sys
from pathlib import Path


def _boot() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    if rest := os.environ.pop("PYTHONPATH", "").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = rest
    # By its path, since the script's PYTHONPATH need not lead to tfrig.
    spec = importlib.util.spec_from_file_location("_tfrig_inside", here.with_name("__init__.py"))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.start()

    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):  # the one that this one hid
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


_boot()
