"""Naming a script's chief in messages. It runs on the node called "trainer", which says nothing of its role."""

from tfrig.common.result import Result
from tfrig.common.stacks import Position, Snapshot


def chief_of(result: Result) -> str | None:
    """Return the name of the node that ran the script's chief, or None if the run had no chief."""
    if result.config.get("on") not in ("chief", "all"):
        return None
    return next((node.name for node in result.nodes if node.role == "trainer"), None)


def node_label(result: Result, name: str) -> str:
    """Return a node's name for a table or a chart, such as "tfrig_ps_1" or "chief (tfrig-trainer)"."""
    return f"chief ({name})" if name == chief_of(result) else name


def node_phrase(result: Result, name: str) -> str:
    """Return a node's name for a sentence, such as "tfrig_ps_1" or "the chief (tfrig-trainer)"."""
    return _the_chief(name) if name == chief_of(result) else name


def task_phrase(position: Position) -> str:
    """Return the name of a snapshot's node for a sentence, as `node_phrase` does."""
    return _the_chief(position.node) if position.task == "chief 0" else position.node


def _the_chief(name: str) -> str:
    return f"the chief ({name})"


def as_sentence(text: str) -> str:
    """Capitalise a text that begins with the chief. A node's own name keeps its case."""
    return f"T{text[1:]}" if text.startswith("the chief (") else text


def describe_tasks(snapshot: Snapshot) -> str:
    """Return where each task of the script was, for use inside a sentence."""
    positions = [position.model_copy(update={"node": task_phrase(position)}) for position in snapshot.positions]
    return snapshot.model_copy(update={"positions": positions}).describe()
