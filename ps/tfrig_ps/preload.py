"""Imported by the helper that servers fork from. A server needs TensorFlow, and none of Keras."""

import gc
import importlib
import sys

sys.modules["keras"] = None  # type: ignore[assignment]  # TensorFlow imports it if it can: a quarter of the time
gc.disable()
importlib.import_module("tensorflow")
gc.freeze()  # or the first collection in each fork would copy every page of the helper
gc.enable()
