"""With this folder on its path, a Python can import ``tfrig_ps`` and none of the packages that lie beside that."""

import os

__path__ = [os.path.dirname(os.path.dirname(__file__))]  # noqa: PTH120 (this is imported before the script's own files)
