"""The sick scripts in tests/cases, and the evidence that was recorded from them."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

from tfrig.common.record import Result
from tfrig.common.timeline import Timeline

FOLDER = Path(__file__).parent / "cases"
RECORDED = Path(__file__).parent / "recorded"


class Case(NamedTuple):
    path: Path
    code: str
    where: str
    on: str
    keras: int

    @classmethod
    def read(cls, path):
        lines = path.read_text().splitlines()
        code, *words = lines[0].strip('"').split()
        flags = dict(zip(words[::2], words[1::2], strict=True))
        (line,) = [number for number, text in enumerate(lines, 1) if text.endswith("# found here")]
        return cls(path, code, f"{path.name}:{line}", flags.get("--on", "chief"), int(flags.get("--keras", 3)))

    @property
    def name(self):
        return self.path.stem

    def start(self, cluster, twin=False, **options):
        options |= {"on": self.on, "keras": self.keras, "fail_on_hang": True, "timeout_seconds": 240}
        return cluster.run(self.path, *["twin"] * twin, **options)


CASES = {path.stem: Case.read(path) for path in sorted(FOLDER.glob("*.py")) if "# found here" in path.read_text()}


def record(folder, target):
    """Keep what the rules read of a run, without the paths of the machine that it ran on."""
    result, timeline = (json.loads((folder / name).read_text()) for name in ("result.json", "timeline.json"))
    result["config"]["script"], result["findings"] = Path(result["config"]["script"]).name, []
    for trace in timeline["profile"]["traces"]:
        del trace["events"][100:]
    target.write_bytes(gzip.compress(json.dumps([result, timeline], separators=(",", ":")).encode(), mtime=0))


def recorded(name):
    result, timeline = json.loads(gzip.decompress((RECORDED / f"{name}.json.gz").read_bytes()))
    return Result.model_validate(result), Timeline.model_validate(timeline)
