"""Every call of Docker Compose."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tfrig.common.errors import TfrigError, Unavailable

TIMEOUT_SECONDS = 600


@functools.cache
def compose_program() -> tuple[str, ...]:
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, timeout=60)
        if plugin.returncode == 0:
            return ("docker", "compose")
    if shutil.which("docker-compose"):
        return ("docker-compose",)
    raise Unavailable("Neither `docker compose` nor `docker-compose` is installed. Install Docker's Compose plugin.")


@dataclass(frozen=True)
class Compose:
    project: str
    files: tuple[Path, ...]
    variables: dict[str, str]

    def run(self, *arguments: str) -> str:
        call = f"`{' '.join([*compose_program(), arguments[0]])}`"
        try:
            done = subprocess.run(
                self.command(*arguments),
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise TfrigError(f"{call} did not end within {TIMEOUT_SECONDS} s. Check `docker info`.") from None
        if done.returncode:
            raise TfrigError(f"{call} failed:\n{self.explain(done.stderr)}")
        return done.stdout

    def explain(self, errors: str) -> str:
        """Compose 1 meets some bad values with a Python traceback, of which only the unindented lines say why."""
        lines = re.sub(r"(?m)^(Traceback \(most|During handling of).*\n( .*\n)*", "", errors).splitlines()
        return "\n".join([*list(dict.fromkeys(filter(str.strip, lines)))[-6:], f"Check {self.files[0]}."])

    def write_env_file(self) -> None:
        """Let plain Compose, run beside the first file, see this cluster."""
        values = {"COMPOSE_PROJECT_NAME": self.project} | self.variables
        if len(self.files) > 1:
            values["COMPOSE_FILE"] = os.pathsep.join(map(str, self.files))
        lines = ["# Written by `tfrig up`.", *(f"{name}='{value}'" for name, value in values.items())]
        (self.files[0].parent / ".env").write_text("\n".join(lines) + "\n")

    def command(self, *arguments: str) -> list[str]:
        files = [word for path in self.files for word in ("-f", str(path))]
        return [*compose_program(), "-p", self.project, *files, *arguments]

    def environment(self) -> dict[str, str]:
        # A profile from the user's shell would have `up` create the trainer too.
        return os.environ | self.variables | {"COMPOSE_HTTP_TIMEOUT": str(TIMEOUT_SECONDS), "COMPOSE_PROFILES": ""}
