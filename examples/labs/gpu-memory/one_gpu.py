"""Multiply small matrices on the first GPU, and note what that takes on each. The argument is the variant."""

import json
import os
import sys
import time
from pathlib import Path

import pynvml
import tensorflow as tf

pynvml.nvmlInit()
handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
before = [pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles]

first = tf.config.list_physical_devices("GPU")[0]
if sys.argv[1] != "default":
    tf.config.set_visible_devices(first, "GPU")
if sys.argv[1] == "memory growth":
    tf.config.experimental.set_memory_growth(first, True)

with tf.device("/GPU:0"):  # this places the ops. It does not keep TensorFlow off the other GPUs
    until = time.monotonic() + 5
    while time.monotonic() < until:
        matrix = tf.random.normal([1000, 1000])
        tf.reduce_sum(matrix @ matrix).numpy()

gpus = [
    {
        "bytes": pynvml.nvmlDeviceGetMemoryInfo(handle).used - used,
        "use": pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    }
    for handle, used in zip(handles, before, strict=True)
]
Path(os.environ["TFRIG_RUN_DIR"], "gpus.json").write_text(json.dumps(gpus))
