"""I asked for one GPU and all are taken."""

import json
import re
from pathlib import Path

from tfrig import TfrigError

SCRIPT = Path(__file__).with_name("one_gpu.py")
DEVICES = """On a machine with GPUs, each node would be given:
  ps       none
  worker 1 the first allowed GPU, with memory growth on
  worker 2 the second, or the first again if there is only one
  trainer  none; with --on single, as in this experiment, every allowed GPU"""


def experiment(lab):
    held = {}
    for variant in ("default", "visible devices", "memory growth"):
        try:  # tfrig turns growth on for every process, so TensorFlow's own default has to be asked for
            environment = {"TF_FORCE_GPU_ALLOW_GROWTH": str(variant == "memory growth").lower()}
            run = lab.cluster(gpus="all").run(SCRIPT, variant, on="single", env=environment)
        except TfrigError as missing:
            if held or not re.search("GPU|NVIDIA|CUDA", str(missing)):
                raise
            print(f"This experiment needs a GPU, so nothing was measured. {missing}\n\n{DEVICES}")
            return "skipped"
        yield variant, run
        gpus = json.loads((run.folder / "gpus.json").read_text())
        for index, gpu in enumerate(gpus):
            print(f"  GPU {index}: {gpu['bytes'] >> 20:6,} MiB taken, {gpu['use']}% busy")
        held[variant] = [gpu["bytes"] for gpu in gpus]

    assert min(held["default"]) > 0, "by default, TensorFlow should take memory on every GPU"
    if len(held["default"]) > 1:
        others = [sum(held[variant][1:]) for variant in ("visible devices", "default")]
        assert others[0] < others[1] / 2, "hiding the other GPUs should free them"
    else:
        print("With one GPU there are no others to hide, so the first two variants are alike.")
    assert held["memory growth"][0] < held["visible devices"][0] / 2, "memory growth should take much less"
    return "finished"
