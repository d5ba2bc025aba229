"""Rules on a script that gets nowhere, however fast it is."""

import math
from collections.abc import Iterator

from tfrig.common.hang import explain_hang
from tfrig.common.record import Finding
from tfrig.findings.view import Suspect, View


def hang(run: View) -> Iterator[Suspect]:
    if run.hang:
        yield Suspect(explain_hang(run.hang), math.inf, run.whole)


def not_learning(run: View) -> Iterator[Suspect]:
    if loss := run.timeline.profile.bad_loss:
        was = "" if loss.first_value is None else f" It had started at {loss.first_value:.4g}."
        seconds = loss.seconds - run.whole.start
        evidence = f"Its loss went wrong {seconds:.0f} s into the script, and stayed so: `{loss.line}`.{was}"
        if loss.first_value is None:
            advice = "It was never finite. Look for NaN in the data, and for a log, a root or a division in the loss."
        else:
            advice = "Lower the learning rate, or clip the gradients."
            if run.place == "workers" and len(run.workers) > 1:
                advice += (
                    f" The gradients of the {len(run.workers)} workers are summed, so divide each one's loss by the "
                    "global batch size, as tf.nn.compute_average_loss does."
                )
        where = run.seen.stepping_line(loss.node, run.whole)
        finding = Finding(code="not-learning", node=loss.node, evidence=evidence, advice=advice, where=where)
        yield Suspect(finding, math.inf, run.whole)
