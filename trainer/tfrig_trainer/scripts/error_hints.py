"""Explaining a script's failure and naming the next step, where its own traceback does not."""

import importlib.util
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tfrig.common.chief import as_sentence, task_phrase
from tfrig.common.job import Script
from tfrig.common.stacks import Snapshot
from tfrig.common.text import listed
from tfrig_ps.profiler.injected.user_code import UserCode

log = logging.getLogger(__name__)

_USE_ON_WORKERS = "MultiWorkerMirroredStrategy needs the script on every worker. Add --on workers."
_SEE_OUTPUT = "Its output is in the run's logs."
_OR_RUN_DIR = "or write under $TFRIG_RUN_DIR"

_TRACEBACK = "Traceback (most recent call last)"
#: Matches one frame of a traceback. The groups are its file, its line number and its source.
_FRAME = re.compile(r'^ {2,4}File "(.*)", line (\d+).*\n(?:    (?!File ")(.*)\n)?', re.MULTILINE)
_CHAINED = re.compile(r"(another exception occurred|cause of the following exception):\s*\Z")
#: Matches the first line of a traceback that is not indented.
_EXCEPTION = re.compile(r"^(?P<type>[A-Za-z_][\w.]*)(?:: ?|$)", re.MULTILINE)
#: For an error in a graph, or in code that AutoGraph converted, such lines of a second stack come before the message.
_SECOND_STACK = re.compile(
    r"Graph execution error:|in user code:|Detected at node .*|Node: .*|<stack traces unavailable>|\d+ root error.*"
    r'| +File ".*| {4,}(?!\w*Error: ).*|\s*'
)
EXCEPTION_CHARACTERS = 500
#: What a worker fails with when the fault is another worker's, or when the workers disagree.
_COLLECTIVE_ERROR = r"Collective ops is aborted|tasks are unhealthy|Error reported from /job:|\[Op:Collective"
_COLLECTIVE_MISMATCH = r"Shape mismatch in the collective|Collective instance \d+ expected|mismatch.*collective"
_CHECKPOINT_OPS = r"MergeV2Checkpoints|SaveV2|RestoreV2|_temp/part-"
_NO_NETWORK = r"URL fetch failure|name resolution|Name or service not known|Network is unreachable|NameResolutionError"
_REFUSALS = "Read-only file system|Permission denied|No such file or directory"
#: How Python, TensorFlow, h5py and NumPy report a path that they could not open.
_PATH_ERRORS = (
    rf"\[Errno \d+\] (?P<why>{_REFUSALS}): b?(['\"])(?P<path>.+?)\2",
    rf"(?:Error: |\}} |NOT_FOUND: ?|^\s*)(?P<path>[^\s:;{{}}]+); (?P<why>{_REFUSALS})",
    rf"name = '(?P<path>.+?)', errno = \d+, error message = '(?P<why>{_REFUSALS})'",
    r"FileNotFoundError: (?P<path>\S+) (?P<why>not found)\.",
)
#: Calls that show whether a path was to be written or read.
_WRITES = re.compile(
    r"""open\(.*(?:, *|mode *= *)["'](?:[wax]|r.?\+)[bt+]*["']"""
    r"|(?:mkdir|makedirs|create_dir|CreateDir|touch|unlink|remove|rename|dump|export|to_csv|_writer)\("
    r"|\b(?:save|write)\w*\(|(?:Save|Create)\w*(?:V2|Writer)|[Uu]nable to \w* ?create"
)
_READS = re.compile(
    r"""\b(?:read\w*|load\w*|listdir|scandir|iterdir|restore)\(|\bopen\([^,()]*(?:\)|, *["']r[bt]?["'])"""
)


class SourceLine(NamedTuple):
    where: str  # file.py:LINE
    source: str


@dataclass(frozen=True)
class Failure:
    """What is known when a script has failed on one of its tasks."""

    script: Script
    node: str  # the first on which the script was seen to fail
    reason: str
    outputs: Mapping[str, str]  # the end of what the script printed on each node
    snapshot: Snapshot
    has_private_files: bool = False  # whether each node has a file system of its own
    shm_is_full: bool = False

    def phrase(self, node: str) -> str:
        """Return a node's name for a sentence, with its role if it is the chief."""
        return next((task_phrase(position) for position in self.snapshot.positions if position.node == node), node)

    def error(self, node: str) -> str:
        """Return a node's output from its last traceback on, or all of it if it has none."""
        output = self.outputs.get(node, "")
        start = output.rfind(_TRACEBACK)
        return output if start == -1 else output[start:]

    def has_exited_with_error(self, node: str) -> bool:
        """Return false if the process was killed or lost, in which case no traceback of its own is the cause."""
        return node != self.node or self.reason.endswith("ended with status 1")

    def tracebacks(self, node: str) -> list[str]:
        """Return a node's last traceback and those that led to it, the first one first, without their headings."""
        sections = self.outputs.get(node, "").split(f"{_TRACEBACK}:\n")[1:]
        chain = sections[-1:]
        for earlier in reversed(sections[:-1]):
            if not _CHAINED.search(earlier):
                break
            chain.insert(0, earlier)
        return chain

    def exceptions(self, node: str) -> list[str]:
        return [text for traceback in self.tracebacks(node) if (text := _exception_text(traceback))]

    def failed_at(self, node: str) -> SourceLine | None:
        """Return the innermost line of the user's code in the first of a node's `tracebacks` that has one."""
        code = UserCode(*self.script.code)
        for traceback in self.tracebacks(node):
            # An op fails when its graph runs. The line that made it says more than the line that ran the graph.
            frames = re.search(r"defined at \(most recent call last\):\n(?: .*\n|\n)*", traceback)
            if not frames or not any(code.name(path) for path, _, _ in _FRAME.findall(frames[0])):
                frames = re.match(r"(?: .*\n)*", traceback)
            for path, line, source in reversed(_FRAME.findall(frames[0] if frames else "")):
                if name := code.name(path):
                    return SourceLine(f"{name}:{line}", source)
        return None


def _exception_text(traceback: str) -> str:
    """Return the type and the message of a traceback's exception, in one line of bounded length."""
    found = _EXCEPTION.search(traceback)
    if not found:
        return ""
    kind = found["type"].rpartition(".")[2]
    first, *later = traceback[found.end() :].split("\n")
    message = first
    if first and _SECOND_STACK.fullmatch(first):
        message = next((line for line in later if not _SECOND_STACK.fullmatch(line)), first)
    elif first.startswith("Exception encountered when calling"):  # Keras names the layer first, and then the fault
        message += " " + next((line for line in later if line.strip()), "")
    message = re.sub(rf"\{{\{{.*?\}}\}}|\x1b\[\d*m|^\s*(\(0\) \w+:|{kind}:)", "", message)
    message = " ".join(message.split())
    if len(message) > EXCEPTION_CHARACTERS:
        message = message[:EXCEPTION_CHARACTERS] + "…"
    return f"{kind}: {message}" if message else kind


def has_collective_error(output: str) -> bool:
    return bool(re.search(_COLLECTIVE_ERROR, output))


def cluster_has_no_chief(output: str) -> bool:
    """Return whether a script failed since it built a cluster of ps tasks and workers alone, as TF1 programs do."""
    return 'Job "chief" was not defined in cluster' in output


def explain_waiting_chief(snapshot: Snapshot, chief_port: int) -> str | None:
    """Return an error if the chief is building a MultiWorkerMirroredStrategy, which plain servers will never join.

    A chief that listens on the port that tfrig gave it is waiting for this cluster, and not for one of its own.
    """
    chief = snapshot.positions[0]
    if chief.main and chief.main.activity == "mirror" and chief_port in chief.listening and not chief.own_tf_config:
        return f"The script would wait for ever at {chief.main.where}. {_USE_ON_WORKERS}"
    return None


def explain_failure(failure: Failure) -> str:
    """Return the run's error: where the script failed, where the other tasks were, and what to do."""
    node = _node_at_fault(failure)
    reason = failure.reason
    if node != failure.node:
        reason = f"it raised an error, and {failure.phrase(failure.node)} then lost it"
    line = failure.failed_at(node)
    where = f"{failure.phrase(node)} at {line.where}" if line else failure.phrase(node)
    hint = _environment_hint(failure, node) or _strategy_hint(failure, node) or _collective_hint(failure, node)
    others = []
    for position in failure.snapshot.positions:
        is_in_hint = f"{position.node} had finished" in (hint or "")
        if position.node == node or position.state == "serving" or is_in_hint:
            continue
        if line := failure.failed_at(position.node):
            others.append(f"{task_phrase(position)} failed at {line.where}")
        else:
            others.append(f"{task_phrase(position)} was {position.describe()}")
    elsewhere = as_sentence(f"{'; '.join(others[:8])}. ") if others else ""
    first, *later = failure.exceptions(node) or [""]
    if not first or not failure.has_exited_with_error(node):
        return f"The script failed on {where}: {reason}. {elsewhere}{hint or _SEE_OUTPUT}"
    lines = [f"The script failed on {where}. {elsewhere}{_SEE_OUTPUT}", first]
    if later and later[-1] != first:
        lines.append(f"That led to {later[-1]}")
    return "\n".join([*lines, hint] if hint else lines)


def _node_at_fault(failure: Failure) -> str:
    """Return the node whose error came first. It may exit later than a node whose collective op it aborted."""
    if has_collective_error(failure.error(failure.node)):
        for node in failure.outputs:
            if failure.failed_at(node) and not has_collective_error(failure.error(node)):
                return node
    return failure.node


# ---- What a script has outside tfrig and lacks on a node. Each function returns None unless its hint applies.


def _environment_hint(failure: Failure, node: str) -> str | None:
    error = failure.error(node)
    if re.search(r"^(bdb\.)?BdbQuit$", error, re.MULTILINE):
        return (
            "It stopped at a breakpoint, and pdb was quit or had no terminal to read from. Run tfrig in a terminal "
            "and without --no-profile, or skip breakpoints with -e PYTHONBREAKPOINT=0."
        )
    if failure.shm_is_full:
        return "It seems to have filled /dev/shm. Raise shm_size in the Compose file, or put less there."
    if not has_collective_error(error) and (hint := _download_hint(error, failure.script)):
        return hint
    return (
        _unshared_checkpoint_hint(failure, error)
        or _import_hint(error, failure.script)
        or _old_api_hint(error)
        or _path_hint(failure, node)
    )


def _download_hint(error: str, script: Script) -> str | None:
    if not re.search(_NO_NETWORK, error):
        return None
    if script.run_folder:
        return (
            "The node could not reach that address. Download it on this machine, and send it with -v. In a pod, Keras "
            "looks in /tmp/.keras, as with -v ~/.keras/datasets/mnist.npz:/tmp/.keras/datasets/mnist.npz."
        )
    if script.online:
        return "A download failed although the nodes are online. Check the address, and that this machine reaches it."
    return (
        "Nodes have no outside network, so nothing can be downloaded there. Pass --online, "
        "or download it on this machine first."
    )


def _unshared_checkpoint_hint(failure: Failure, error: str) -> str | None:
    if not re.search(r"NotFoundError|NOT_FOUND|Couldn't find any|not a valid checkpoint", error):
        return None
    if failure.script.run_folder:  # the nodes share no folder at all
        if not re.search(_CHECKPOINT_OPS, error):
            return None
        return (
            "The nodes share no folder, and each task writes and reads its own part of a checkpoint. Have the chief do "
            'it for all, with tf.train.CheckpointOptions(experimental_io_device="/job:chief"), or use a volume that '
            "all nodes mount."
        )
    message = error.partition("Error")[2]
    private_path = re.search(r"(?<![\w./])((/tmp|/var/tmp|/dev/shm)/[^\s;:'\"]*)", message)
    if private_path and failure.has_private_files and len(failure.snapshot.positions) > 1:
        path, folder = private_path.groups()
        return (
            f"{path} is not on every node that needs it: each has a {folder} of its own, and each task "
            "writes its own part of a checkpoint. Write under $TFRIG_RUN_DIR, or in a folder that you share with -v."
        )
    return None


def _import_hint(error: str, script: Script) -> str | None:
    if "attempted relative import with no known parent package" in error:
        return "The script is part of a package. From the folder that holds that, run it with -m package.module."
    missing = re.search(r"(?:ModuleNotFoundError: No module named '|: No module named )([\w.]+)", error)
    if not missing:
        return None
    name = missing[1]
    top = name.partition(".")[0]
    if script.module and f"{script.module}.".startswith(f"{name}."):
        where = f"in {script.workdir}" if script.workdir else "in the current folder"
        return f"There is no module {name} {where}, or on the import path. Check its name."
    if top in ("tensorflow", "keras", "tf_keras") and name != top:
        return (
            f"This release of {top} has no {name}. Pin the one that the script was written for in a file, and pass "
            "--requirements. For Keras 2, --keras 2 may be enough."
        )
    is_in_project = any(Path(folder, top).is_dir() or Path(folder, f"{top}.py").exists() for folder in script.code)
    if is_in_project and name == top:
        return f"{top} is in your project, but not on the import path. Pass -e PYTHONPATH=. or run the script with -m."
    if not script.python and any(Path(folder, "requirements.txt").exists() for folder in script.code):
        return f"The nodes do not have {name}. If your requirements.txt lists it, pass --requirements requirements.txt."
    return f"The nodes do not have {name}. List its package in a file, and pass --requirements."


def _old_api_hint(error: str) -> str | None:
    """Explain the use of a name that only an older TensorFlow or Keras had."""
    if re.search(r"is not available with Keras 3|module 'keras[\w.]*' has no attribute 'experimental'", error):
        return "Only Keras 2 has that. Use tf.keras in the script, and pass --keras 2."
    found = re.search(r"AttributeError: module 'tensorflow([\w.]*)' has no attribute '(\w+)'", error)
    if not found:
        return None
    submodule, attribute = found.groups()
    public_submodule = submodule.removeprefix("._api.v2").removeprefix(".compat.v1")
    path = [*public_submodule.split(".")[1:], attribute]  # such as ["train", "Server"]
    if path == ["estimator"]:
        return "tf.estimator ended with TensorFlow 2.15. Put tensorflow==2.15.* in a file, and pass --requirements."
    if path == ["contrib"]:
        return "Only TensorFlow 1 has tf.contrib, and it runs on no Python that tfrig supports. Replace that call."
    if "compat.v1" not in submodule and _is_in_compat_v1(path):
        return (
            f"tf.{'.'.join(path)} is a name of TensorFlow 1. Begin the script with `import tensorflow.compat.v1 as tf` "
            "and `tf.disable_v2_behavior()`."
        )
    return None


def _is_in_compat_v1(path: list[str]) -> bool:
    """Return whether tf.compat.v1 has this name. This reads its source, since importing TensorFlow takes seconds."""
    package = importlib.util.find_spec("tensorflow")
    if not package or not package.origin:
        return False
    *modules, name = path
    try:
        source = Path(package.origin).parent.joinpath("_api/v2/compat/v1", *modules, "__init__.py").read_text()
    except OSError:  # it has no such module
        return False
    return bool(re.search(rf"^from .* import (\w+ as )?{name}( #.*)?$", source, re.MULTILINE))


def _path_hint(failure: Failure, node: str) -> str | None:
    """Explain a path that is read-only, forbidden or missing."""
    script = failure.script
    error = failure.error(node)
    found = _find_path_error(error)
    if not found:
        return None
    path = found["path"]
    why = found["why"]
    is_read_only = why.startswith("Read-only")
    verb = "write" if is_read_only else _attempted_access(failure.failed_at(node), error[: found.end()])
    failed = f"It could not {verb} {path}"
    is_relative = not Path(path).is_absolute()
    is_in_default_workdir = is_relative and not script.workdir
    is_in_code = any(Path(path).is_relative_to(folder) for folder in script.code)

    if is_read_only:
        if cached := re.search(r"/\.homes/[^/]+/(.+)", path):
            return (
                f"It could not write ~/{cached[1]}, which is an earlier download, and read-only on the nodes. "
                "Delete it on this machine, in your own cache or in ~/.cache/tfrig/downloads."
            )
        if is_in_code or is_in_default_workdir:
            return f"{failed}: your code is read-only on the nodes. Pass -w with its folder, {_OR_RUN_DIR}."
        return f"{failed}, which is read-only on the nodes. Share it with -v and no :ro, {_OR_RUN_DIR}."
    if why == "Permission denied":
        advice = "Share a folder of yours there with -v"
        if verb != "read":
            advice += f", {_OR_RUN_DIR}"
        return f"{failed}: the script runs as uid {os.getuid()}, which may not. {advice}."
    if is_in_default_workdir:
        return (
            f"{failed}: the working folder has only the files that the nodes got from the script's folder. "
            "Name it with -v if it was left out. To work in the current folder, as `python` does, pass -w ."
        )
    if is_relative or is_in_code or not failure.has_private_files:
        missing = "its folder does not exist" if verb == "write" else "it does not exist"
        if is_relative:
            missing += f" in {script.workdir}"
        return f"{failed}: {missing}. Check the path."
    return f"{failed}, which is not on the nodes. If this machine has it, share its folder with -v."


def _find_path_error(error: str) -> re.Match[str] | None:
    for pattern in _PATH_ERRORS:
        if found := re.search(pattern, error, re.MULTILINE):
            return found
    return None


def _attempted_access(users_line: SourceLine | None, traceback: str) -> str:
    """Return "write", "read" or "open", judging by the user's line and the innermost frames."""
    source = users_line.source if users_line else ""
    calls = "\n".join([source, *traceback.splitlines()[-6:]])
    if _WRITES.search(calls):
        return "write"
    if _READS.search(calls):
        return "read"
    return "open"


# ---- Mistakes with tf.distribute


def _strategy_hint(failure: Failure, node: str) -> str | None:
    error = failure.error(node)
    python = failure.script.python
    is_keras_2 = python is not None and python.versions.get("keras", "").startswith("2.")
    is_in_keras_3_fit = ".fit(" in error and "/keras/src/" in error and not is_keras_2
    if is_in_keras_3_fit and (hint := _keras_3_fit_hint(failure.script, error)):
        return hint
    if failure.script.on == "chief" and "collective_all_reduce_strategy.py" in error and "_initialize_" in error:
        return _USE_ON_WORKERS
    if "must be configured at program startup" in error:
        return (
            "An op ran before the strategy was made, as it does for a tensor or a dataset at the top of a module. "
            "Create the strategy first, before any op, and only once."
        )
    return None


def _keras_3_fit_hint(script: Script, error: str) -> str | None:
    """Explain a failure of Keras 3's fit under a strategy that it does not support."""
    evidence = _users_source(script, error) + error
    names_mirrored = "MultiWorkerMirroredStrategy" in evidence
    names_parameter_server = bool(re.search(r"ParameterServerStrategy|ClusterCoordinator", evidence))
    if names_parameter_server and (script.on != "workers" or not names_mirrored):
        return (
            "Keras 3's fit does not work under ParameterServerStrategy. Use tf.keras in the script, and pass "
            "--keras 2. Or use MultiWorkerMirroredStrategy with tfrig_keras.enable_multi_worker()."
        )
    # The script may name the call without making it, which Keras's own error then shows.
    seems_patched = "enable_multi_worker" in evidence and "Attempt to convert a value (PerReplica" not in error
    is_patched = seems_patched or "/tfrig_keras.py" in error
    if (names_mirrored or "PerReplica" in error) and not is_patched:
        return (  # https://github.com/keras-team/keras/issues/20585
            "Keras 3's fit does not work under MultiWorkerMirroredStrategy on its own. Begin the script with "
            "`import tfrig_keras` and `tfrig_keras.enable_multi_worker()`. Or use tf.keras, and pass --keras 2."
        )
    return None


def _users_source(script: Script, error: str) -> str:
    """Return the text of the script, and of the user's files in the traceback."""
    code = UserCode(*script.code)
    paths = {path for path in re.findall(r'File "(.*)", line', error) if code.name(path)}
    if script.path:
        paths.add(script.path)
    sources = []
    for path in paths:
        try:
            sources.append(Path(path).read_text(errors="replace"))
        except OSError:
            log.debug("Could not read %s", path, exc_info=True)
    return "\n".join(sources)


def _collective_hint(failure: Failure, node: str) -> str | None:
    error = failure.error(node)
    if not has_collective_error(error):
        return None
    positions = failure.snapshot.positions

    finished = []
    for position in positions:
        is_exiting = position.main is not None and position.main.activity == "exit"
        if position.node != node and not failure.failed_at(position.node) and (position.finished or is_exiting):
            finished.append(position.node)
    if finished:
        return (
            f"{listed(finished)} had finished, with at least a step fewer, and a collective op needs every worker. "
            "Give each the same number of steps: repeat() the data and count the steps, or distribute the dataset "
            "through the strategy."
        )

    failed_lines = {line for name in failure.outputs if (line := failure.failed_at(name))}
    # Keras removes its own frames from a traceback, so only the user's line shows that it was saving.
    saving_lines = {line for line in failed_lines if re.search(r"\.(save\w*|export|write)\(", line.source)}
    is_one_saving = bool(saving_lines) or any(
        position.main.activity == "save" for position in positions if position.main
    )
    are_all_saving = len(failed_lines) > 1 and saving_lines == failed_lines
    if is_one_saving and not are_all_saving:
        return (
            "One worker saved while another went on, but saving needs an all-reduce among all of them. All workers "
            "must save: the chief to the real path, and the others to a temporary one."
        )
    if len(failed_lines) > 1 or re.search(_COLLECTIVE_MISMATCH, error):
        return (
            "The workers ran different collective ops. Each must build the same model and make the same calls in "
            "the same order, such as evaluate, reduce, and reading a metric."
        )
    return None
