"""Who waits for whom in a script that stands still. The trainer says it at once, and the findings again at the end."""

from tfrig.common.chief import as_sentence, describe_tasks, task_phrase
from tfrig.common.result import Finding
from tfrig.common.stacks import NEEDS_OTHERS, PendingOp, Position, Snapshot, Stack
from tfrig.common.text import listed

_SAME_STEPS = (
    "Every worker must take the same steps and run the same collective ops in the same order. Give them an equal "
    "number of batches, and call save, evaluate and reduce on all or on none."
)
_AUTOTUNE = (
    " On a node with one CPU, TensorFlow can also take up to a minute to end a tf.data iterator. Then the script goes "
    "on by itself, and tf.data.Options().autotune.enabled = False prevents it."
)


def explain_hang(snapshot: Snapshot) -> Finding:
    """Return the finding for a snapshot of a script that makes no progress."""
    scripts = [position for position in snapshot.positions if position.state != "serving"]
    waiting = [p for p in scripts if p.main and p.main.activity in NEEDS_OTHERS]
    if without_tokens := _missing_tokens(snapshot, waiting):
        return without_tokens
    first, cause, advice = (
        _replaced_tf_config(snapshot, waiting)
        or _absent_server(snapshot, waiting)
        or _cause_in_stacks(scripts, waiting)
    )
    sentences = [
        f"No progress for {snapshot.still_seconds:.0f} s.",
        cause,
        _pending_op(waiting, scripts),
        describe_tasks(snapshot),
    ]
    evidence = " ".join(as_sentence(sentence) for sentence in sentences if sentence)
    ending = [p for p in scripts if p.main and p.main.activity in ("eager", "exit") and len(p.threads) == 1]
    if ending and all(p in ending or p.finished or p in waiting for p in scripts):
        advice += _AUTOTUNE
    where = next((stack.where for stack in [first.main, *first.threads] if stack and stack.where), None)
    if producer := _blocked_producer(first):
        evidence += f" Its input pipeline was {producer.describe()} (`{producer.frames[-1].source}`)."
        where = producer.where
    return Finding(code="hang", node=first.node, evidence=evidence, advice=advice, where=where)


#: The task to name, what holds it up, and the advice.
Cause = tuple[Position, str, str]


def _blocked_producer(position: Position) -> Stack | None:
    """Return the thread that runs the user's Python for tf.data, if the task may be waiting for its next batch."""
    awaits_batch = any(op.op.startswith("IteratorGetNext") for op in position.pending)
    if not awaits_batch and not (position.main and position.main.activity == "input"):
        return None
    producers = [thread for thread in position.threads[1:] if thread.activity == "callback" and thread.where]
    return producers[0] if producers else None


def _names(positions: list[Position]) -> str:
    return listed([task_phrase(position) for position in positions])


def _describe_op(op: PendingOp) -> str:
    return f"{op.op} ({op.name}, made at {op.where})" if op.where else f"{op.op} ({op.name})"


def _pending_op(waiting: list[Position], scripts: list[Position]) -> str:
    """Return a sentence on the op that the first waiting task's call cannot get past, or "" if none is known."""
    for position in waiting:
        ops = position.pending
        if len(waiting) < len(scripts):  # a task is missing from the step, and a collective op cannot do without it
            ops = [op for op in ops if op.op.startswith("Collective")][:1] or ops
        if len(ops) == 1:
            return f"The pending op is {_describe_op(ops[0])}."
        if ops:
            return f"The pending op is one of {listed([_describe_op(op) for op in ops])}."
    return ""


def _missing_tokens(snapshot: Snapshot, waiting: list[Position]) -> Finding | None:
    """Return the finding for tasks that all wait for a token of SyncReplicasOptimizer's."""
    tokens = [op for position in waiting for op in position.pending if op.name.startswith("sync_token_q")]
    workers = [p for p in snapshot.positions if p.state == "running" and (p.task or "").startswith("worker")]
    if not tokens or len(tokens) < len(waiting) or any(worker not in waiting for worker in workers):
        return None
    evidence = (
        f"No progress for {snapshot.still_seconds:.0f} s. Every replica waits for a token of SyncReplicasOptimizer, "
        f"and none comes. The pending op is {_describe_op(tokens[0])}. {as_sentence(describe_tasks(snapshot))}"
    )
    advice = (
        "Tokens are made by the optimizer's hook, so open each session with hooks=[optimizer.make_session_run_hook("
        "is_chief)], or start its chief queue runner. If that is done, replicas_to_aggregate must not exceed "
        "the tasks that still train."
    )
    return Finding(code="hang", node=waiting[0].node, evidence=evidence, advice=advice, where=waiting[0].session_line)


def _nobody_serves(snapshot: Snapshot) -> str:
    tasks = [f"{task} ({address})" for task, address in snapshot.absent.items()]
    return f"No server is running for {listed(tasks)}."


def _replaced_tf_config(snapshot: Snapshot, waiting: list[Position]) -> Cause | None:
    for position in waiting:
        if position.own_tf_config and (
            snapshot.absent or (position.main and position.main.activity in ("mirror", "connect"))
        ):
            unserved = f" {_nobody_serves(snapshot)}" if snapshot.absent else ""
            advice = (
                "Use the TF_CONFIG that tfrig gives each node. A strategy waits until every task that is listed "
                "answers, and localhost is a different host on each node."
            )
            return position, f"The script replaced TF_CONFIG.{unserved}", advice
    return None


def _absent_server(snapshot: Snapshot, waiting: list[Position]) -> Cause | None:
    if not (snapshot.absent and waiting):
        return None
    late = [position for position in snapshot.positions if position.task in snapshot.absent]
    why = f" {as_sentence(_names(late))} never started its server, or has stopped it." if late else ""
    at_a_line = [position for position in late if position.main and position.main.where]
    advice = (
        "Every task in TF_CONFIG must build the strategy or start a tf.distribute.Server, and keep it running. "
        "Find out what blocks that task."
    )
    cause = f"{task_phrase(waiting[0])} waits for a task that is not there. {_nobody_serves(snapshot)}{why}"
    return (at_a_line or waiting)[0], cause, advice


def _cause_in_stacks(scripts: list[Position], waiting: list[Position]) -> Cause:
    """Return the cause as far as the stacks alone show it."""
    others = [p for p in scripts if p not in waiting and not (p.main and p.main.activity == "serve")]
    workers = [p for p in waiting if p.task and p.task.startswith("worker")]
    if workers and (away := [p for p in others if p.task and p.task.startswith("worker")]):
        at_a_line = [position for position in away if position.main and position.main.where]
        cause = f"{_names(workers)} {'waits' if len(workers) == 1 else 'wait'} for {_names(away)}."
        return (at_a_line or workers)[0], cause, _SAME_STEPS
    if len({position.main for position in workers}) > 1:
        return workers[0], "The workers wait for each other, in different calls.", _SAME_STEPS
    if waiting:
        advice = (
            "A call into TensorFlow does not return. Look for an op in it that can block for ever, on an empty "
            "queue, an input pipeline, a task that is gone, or a collective op that the workers do not agree on."
        )
        return waiting[0], "", advice
    running = [position for position in scripts if position.state == "running"]
    for position in running:
        if position.main and position.main.activity == "exit":
            if threads := [stack.describe() for stack in position.threads[1:]]:
                cause = f"{task_phrase(position)} has reached its end, and cannot exit while a thread is {threads[0]}."
                return position, cause, "End that thread, or start it with daemon=True."
            advice = (
                "Python or TensorFlow is stuck while shutting down. End the threads and processes that the script "
                "started, and delete its iterators, or end with os._exit(0) once all is saved."
            )
            return position, f"{task_phrase(position)} has reached its end, and cannot exit.", advice
    first = next((p for p in running if p.main and p.main.activity != "serve"), (running or scripts)[0])
    if first.state == "unknown":
        return first, "", "Its stacks could not be read, so see its last output."
    return first, "", "See what that line waits for, and whether anything in this run will ever provide it."
