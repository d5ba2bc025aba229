"""Time N groups of N empty string variables under MonitoredTrainingSession. Arguments: separate or packed, each N."""

import json
import os
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

from tfrig_ps.packed import PackedVariables

FOLDER = Path(os.environ["TFRIG_RUN_DIR"])
PS = [f"/job:ps/task:{task}" for task in range(len(json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"]))]
tf.disable_eager_execution()


def separate_variables(names, devices):
    for index, name in enumerate(names):
        with tf.device(devices[index % len(devices)]):
            tf.Variable(tf.constant([], tf.string), shape=[None], name=name)


def measure(kind, side):
    names = [f"group_{group}_item_{item}" for group in range(side) for item in range(side)]
    times = [time.monotonic()]
    with tf.Graph().as_default() as graph, tf.container(f"side{side}"):
        kind(names, PS)
        initialise = tf.global_variables_initializer()

        def init_fn(_, session):  # by now the graph is on the master
            times.append(time.monotonic())
            session.run(initialise)

        scaffold = tf.train.Scaffold(init_op=tf.no_op(), init_fn=init_fn).finalize()
        times.append(time.monotonic())
        with tf.train.MonitoredTrainingSession(os.environ["TFRIG_TARGET"], scaffold=scaffold):
            times.append(time.monotonic())
    if kind is PackedVariables:
        check(names, side)
    parts = {part: times[i + 1] - times[i] for i, part in enumerate(("graph building", "transfer", "initialisation"))}
    return {"variables": len(names), "ops": len(graph.get_operations()), "seconds": times[-1] - times[0], **parts}


def check(names, side):
    """In a graph of its own, on the variables just made: all are empty, take any length and survive a checkpoint."""
    with tf.Graph().as_default(), tf.container(f"side{side}"), tf.Session(os.environ["TFRIG_TARGET"]) as session:
        variables, saver = PackedVariables(names, PS), tf.train.Saver()
        wanted = {name: [name.encode()] * length for length, name in enumerate(names[:: len(names) // 4])}
        initialise = tf.global_variables_initializer()
        stored = [value for pack in session.run(variables.variables) for value in pack]
        assert len(stored) == len(names) and len(set(stored)) == 1
        session.run([variables.assign(name, tf.constant(value, tf.string)) for name, value in wanted.items()])
        path = saver.save(session, str(FOLDER / f"side{side}"), write_meta_graph=False)
        session.run(initialise)
        assert session.run(variables.read(names[len(names) // 4])).size == 0
        saver.restore(session, path)
        assert {
            name: list(read) for name, read in session.run({n: variables.read(n) for n in wanted}).items()
        } == wanted


kind = PackedVariables if sys.argv[1] == "packed" else separate_variables
measure(kind, 2)  # TensorFlow's first graph and first session are slow, whatever is in them
(FOLDER / "times.json").write_text(json.dumps([measure(kind, int(side)) for side in sys.argv[2:]]))
