"""Checking a request to run a user's script, before any node is touched, and describing it for the trainer."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from tfrig.common.errors import InputError, check_range
from tfrig.common.job import POSITIVE, Job, Script, ScriptPython
from tfrig.common.run_folder import RunFolder
from tfrig.host.console import say
from tfrig.host.paths import StrPath, escape_bytes, given, real_path, require_utf8, user_path
from tfrig.options import RunOptions
from tfrig.plan.request import Mount, NodePaths, RunRequest
from tfrig.plan.requirements_file import Requirements, read_requirements
from tfrig.plan.user_folders import Layout, files_named_in, paths_below, plan_layout, stays_in_place

LAUNCH_MODES = ("chief", "workers", "all", "single")
MAX_RESTARTS = 100
#: The options that a result's ``config`` does not take from here. It records every other one.
_NOT_IN_CONFIG = ("timeout_seconds", "fail_on_hang", "show", "link", "cluster_spec")

HIDDEN = "***"
_SECRET_WORDS = {"auth", "authorization", "cookie", "credential", "credentials", "key", "pass", "passwd", "pwd", "sig"}
_SECRET_ENDINGS = ("accesskey", "apikey", "passphrase", "password", "privatekey", "secret", "secretkey", "signature")
_SECRET_PLURALS = ("accesskeys", "apikeys", "passwords", "secrets")
#: The user and password of a URL. A password may hold an @ or a /, so this goes up to the last @.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s]*:\S*)@")


class ScriptPlan:
    """A script or module to run, with its arguments and options. Making one checks them, and raises InputError."""

    def __init__(
        self,
        script: StrPath | None,
        arguments: Sequence[str],
        options: RunOptions,
        *,
        is_plain: bool = False,
        is_check: bool = False,
    ) -> None:
        """``script`` is None for a module. ``options`` has every option, with the defaults filled in."""
        self._is_plain = is_plain
        self._is_check = is_check
        self._given_script = _path("The script's name", script)
        self._arguments = arguments
        self._options = options
        self._requirements_file = _path("--requirements", options["requirements"])
        self._module = given("-m", options["module"])
        self._workdir = _path("-w", options["workdir"])
        self._image = given("--image", options["image"])
        self._variables = options["env"] or {}
        self._check_program()
        self._check_options()
        self._check_variables()

    def request(self) -> RunRequest:
        return RunRequest(
            code=self._layout.code,
            named=self._named_paths(),
            module=self._module,
            runs_script=True,
            volumes=self._layout.mounts,
            requirements=self._requirements,
            image=self._image,
            online=self._options["online"],
            restarts_workers=self._options["restarts"] > 0,
            single=self._options["on"] == "single",
        )

    def lay_out(self, job: Job, folder: RunFolder, paths: NodePaths) -> None:
        """Describe the script in the job, with its paths as the nodes see them."""
        if paths.prefix:
            for volume in self._volumes:
                say(
                    f"The nodes get {volume.target} as {paths.prefix}{volume.target}. "
                    "Arguments and -e values are rewritten to match, but paths inside the script are not."
                )
        job.script = self._script_for_trainer(paths)
        job.result.config |= self._config()
        if self._is_plain:
            job.result.config["plain"] = True
        if self._is_check:
            job.result.config["check"] = True

    def _script_for_trainer(self, paths: NodePaths) -> Script:
        layout = self._layout
        prefix = paths.prefix
        code = f"{prefix}{layout.code}" if stays_in_place(layout.mounts, layout.code) else paths.code or ""
        # Volumes hold data, and no code of the user's, unless one is the working folder too.
        data_targets = {volume.target for volume in self._volumes} - {str(layout.root)}
        mounted_code = [prefix + mount.target for mount in layout.mounts if mount.target not in data_targets]
        python_path = [self._on_nodes(entry, prefix) for entry in layout.python_path]
        variables = {
            name: self._on_nodes(value, prefix) for name, value in self._variables.items() if name != "PYTHONPATH"
        }
        # An option reaches the trainer as it is if Script has a field of its name.
        passed_on: dict[str, Any] = {
            name: self._options.get(name) for name in Script.model_fields.keys() & self._options
        }
        passed_on["workdir"] = f"{prefix}{layout.root}" if self._workdir else None
        return Script(
            path=f"{code}/{self._script.name}" if self._script else None,
            arguments=[self._on_nodes(argument, prefix) for argument in self._arguments],
            environment=paths.environment | variables | self._keras_environment(paths.python),
            code=list(dict.fromkeys([code, *mounted_code, *python_path])),
            python=paths.python,
            python_path=python_path,
            home=paths.home,
            run_folder=paths.run_folder,
            is_plain=self._is_plain,
            is_check=self._is_check,
            **passed_on,
        )

    def _config(self) -> dict[str, Any]:
        """Return what result.json records of the script and its options."""
        return {
            "script": str(self._script) if self._script else None,
            "module": self._module,
            "arguments": without_secrets(self._arguments),
            **{name: value for name, value in self._options.items() if name not in _NOT_IN_CONFIG},
            "env": sorted(self._variables),  # never the values, which may be secrets
            "volumes": list(self._options["volumes"]),
            "requirements": str(real_path(self._requirements_file)) if self._requirements_file else None,
            "workdir": str(self._layout.root) if self._workdir else None,
        }

    def _check_program(self) -> None:
        if self._workdir and not self._workdir.is_dir():
            raise InputError(f"-w names {self._workdir}, which is not a folder. Create it first.")
        if self._module is not None:
            is_dotted_name = all(re.fullmatch(r"\w[\w-]*", part) for part in self._module.split("."))
            if not is_dotted_name or self._module.endswith(".py"):
                raise InputError(
                    f"-m names {self._module!r}, which is not a module name. Write it as in -m package.train."
                )
        elif not self._given_script:
            raise InputError("Name the script to run, or a module with -m.")
        elif not self._script:
            raise InputError(f"There is no script {self._given_script}. Check the path.")

    def _check_options(self) -> None:
        options = self._options
        if self._requirements_file and not self._requirements_file.is_file():
            raise InputError(f"There is no requirements file {self._requirements_file}. Check the path.")
        if options["on"] not in LAUNCH_MODES:
            raise InputError(f"--on is {options['on']!r}. Choose {', '.join(LAUNCH_MODES[:-1])} or {LAUNCH_MODES[-1]}.")
        if options["evaluator"] and options["on"] == "single":
            raise InputError("--on single has no cluster for an evaluator. Leave out one of the two.")
        given("--show", options["show"])
        check_range("--keras", options["keras"], 2, 3, "Choose 2 or 3.")
        check_range("--restarts", options["restarts"], 0, MAX_RESTARTS)
        check_range("--timeout", options["timeout_seconds"], *POSITIVE, "Give a number of seconds above 0.")
        check_range("--stop-after", options["stop_after_seconds"], *POSITIVE, "Give a number of seconds above 0.")
        if self._is_check and not options["profile"]:
            raise InputError("The checks need the profiler, which --no-profile turns off. Leave out --no-profile.")
        if options["stop_after_seconds"] and not options["profile"]:
            raise InputError("--stop-after counts from the first step, but --no-profile counts no steps. Use only one.")
        for path in (self._script, self._requirements_file, self._workdir):
            if path:
                require_utf8("The path", real_path(path))
        require_utf8("The argument", *self._arguments, *options["volumes"], self._image or "")

    def _check_variables(self) -> None:
        for name, value in self._variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{name!r} is not a valid variable name. Write -e NAME=value.")
            if escape_bytes(value) != value:  # which is not shown, since it may be a secret
                raise InputError(f"The value of {name} is not UTF-8, so the nodes cannot be given it. Convert it.")
            if name in ("TF_CONFIG", "CUDA_VISIBLE_DEVICES", "TFRIG_RUN_DIR", "TFRIG_TARGET"):
                raise InputError(f"tfrig sets {name} for each node. Leave it out, and use --workers, --ps or --gpus.")

    @cached_property
    def _script(self) -> Path | None:
        """Return the script's absolute path. It is looked for from the current folder, and then from -w."""
        if not self._given_script:
            return None
        for folder in (Path(), self._workdir):
            if folder and (folder / self._given_script).is_file():
                return real_path(folder / self._given_script)
        return None

    @cached_property
    def _requirements(self) -> Requirements | None:
        return read_requirements(self._requirements_file) if self._requirements_file else None

    @cached_property
    def _volumes(self) -> list[Mount]:
        return [parse_volume(text) for text in self._options["volumes"]]

    @cached_property
    def _layout(self) -> Layout:
        return plan_layout(
            self._script,
            real_path(self._workdir) if self._workdir else None,
            self._variables.get("PYTHONPATH", ""),
            self._volumes,
            self._requirements.projects if self._requirements else (),
        )

    def _named_paths(self) -> tuple[Path, ...]:
        """Return the script, its import path, and what it or its arguments name, alone or as in --data=PATH."""
        base = self._layout.root if self._workdir else self._layout.code
        values = [argument.partition("=")[2] for argument in self._arguments]
        named = [*paths_below(base, [*self._arguments, *values]), *map(Path, self._layout.python_path)]
        if self._script:
            named += [self._script, *files_named_in(self._script, base)]
        return tuple(named)

    def _on_nodes(self, text: str, prefix: str) -> str:
        """Put the prefix before a path that lies in a mount, alone or as in --data=PATH. Leave other text as it is."""
        head, path = re.findall(r"\A([^=/]*=)?(.*)", text, re.DOTALL)[0]
        is_mounted = any(PurePosixPath(path).is_relative_to(mount.target) for mount in self._layout.mounts)
        return f"{head}{prefix}{path}" if is_mounted else text

    def _keras_environment(self, python: ScriptPython | None) -> dict[str, str]:
        """Return the variables for --keras 2. Before TensorFlow 2.16 none is needed, since tf.keras is Keras 2."""
        if self._options["keras"] == 3 or (python and python.versions.get("keras", "").startswith("2.")):
            return {}
        if python and "tf_keras" not in python.versions:
            raise InputError(
                "--keras 2 needs the package tf_keras, which does not come with this TensorFlow. "
                "List its release of the same number in a file, and pass --requirements."
            )
        return {"TF_USE_LEGACY_KERAS": "1"}


def _path(flag: str, value: StrPath | None) -> Path | None:
    text = given(flag, value)
    return Path(text) if text else None


def parse_volume(text: str) -> Mount:
    """Parse SOURCE[:TARGET][:ro|rw], as for Docker. Without a target, the nodes see it at the same path."""
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    source = real_path(user_path(parts[0]))
    target = os.path.normpath(parts[1]) if len(parts) > 1 else str(source)
    if len(parts) > 2 or not parts[0] or not PurePosixPath(target).is_absolute() or target == "/":
        raise InputError(f"{text!r} is not a volume. Write -v SOURCE:/TARGET, with :ro if it is only to be read.")
    if not source.exists():
        raise InputError(f"-v names {source}, which does not exist. Create it first.")
    require_utf8("The path", source)
    return Mount(source, target, read_only=mode == "ro", is_whole=True)


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Return the arguments with *** for the value of each option that is named like a secret, and for URLs' logins."""
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        follows_secret_option = bool(re.fullmatch(r"-[\w.-]+|[\w-]+\.[\w.-]+", before)) and _names_secret(before)
        if follows_secret_option and not argument.startswith("--"):
            shown.append(HIDDEN)
        else:
            shown.append(_hide_assignments(_USER_INFO.sub(f"{HIDDEN}@", argument)))
    return shown


def _hide_assignments(argument: str) -> str:
    """Hide all from the first secret's value on, since that may hold any character."""
    for assignment in re.finditer(r"""([\w.-]+)["']?(?:=|:(?!//) ?)""", argument):
        if _names_secret(assignment[1]):
            return argument[: assignment.end()] + HIDDEN
    return argument


def _names_secret(name: str) -> bool:
    """Return whether a word of the name is one for a secret, as in --api-key, db.password or hfToken."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    is_secret = [word in _SECRET_WORDS or word.endswith((*_SECRET_ENDINGS, "token")) for word in words]
    return any(is_secret) or "".join(words).endswith(_SECRET_PLURALS)
