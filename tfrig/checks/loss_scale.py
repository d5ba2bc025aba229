"""`loss-scale`: an update whose size depends on the number of workers."""

from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed
from tfrig.common.evidence import SourceLine
from tfrig.common.update_size import TermSize, UpdateSize, is_near, update_sizes

#: Weights that rest on the data, such as one over a batch's tokens, differ by this share between two runs.
TOLERANCE = 0.15
#: A sum whose examples weigh more than this together is not divided by its batch.
MAX_MEAN_WEIGHT = 4


def check(run: Probed) -> Outcome:
    copies = list(run.trainers.values())
    losses = [loss for copy in copies for loss in copy.losses]
    workers = run.result.config.get("workers", 1)
    if workers < 2 or run.result.config.get("on") == "single":
        return NotChecked("Only one worker trained.")
    if losses and all(loss.is_eager for loss in losses):
        return NotChecked("The steps run eagerly. Put them in a tf.function.")
    sizes = update_sizes(copies)
    if not sizes:
        return NotChecked("The loss could not be traced back to a sum or mean of the examples' losses.")

    references = update_sizes([copy for copy in run.profile.reference.values() if copy.first_calls])
    outcomes: list[Outcome] = []
    for site, size in sizes.items():
        reference = references.get(site)
        if size.is_plain_mean():
            outcomes.append(_plain_mean(size))
        elif not reference or len(reference.terms) != len(size.terms):
            outcomes.append(
                NotChecked("This needs a comparison run on one worker, where the script took no such step.")
            )
        else:
            pairs = zip(size.terms, reference.terms, strict=True)
            outcomes += [_compare(run, size, reference, *pair, workers) for pair in pairs]
    return min(outcomes, key=lambda outcome: (Failed, NotChecked, Passed).index(type(outcome)))


def _plain_mean(size: UpdateSize) -> Outcome:
    batch = "the global batch" if size.loss.replicas > 1 else "one batch"
    if size.factor is None:
        return Passed(f"The loss is the mean of {batch}. What is then done to its gradients could not be followed.")
    return Passed(f"Each update uses the gradient of the mean loss of {batch}.")


def _compare(
    run: Probed, size: UpdateSize, reference: UpdateSize, term: TermSize, alone: TermSize, workers: int
) -> Outcome:
    """Compare one term of a loss with the same on one worker."""
    replicas_ratio = size.loss.replicas / reference.loss.replicas
    loss_ratio = replicas_ratio * term.replica_weight / alone.replica_weight
    factor_ratio = size.factor / reference.factor if size.factor and reference.factor else 1.0
    if not size.has_optimizer:  # the factor holds the learning rate, which may grow with the workers on purpose
        factor_ratio = min(factor_ratio, 1.0) if loss_ratio > 1 - TOLERANCE else factor_ratio
    ratio = loss_ratio * factor_ratio
    rate_ratio = size.learning_rate / reference.learning_rate if size.learning_rate and reference.learning_rate else 1

    if is_near(ratio, 1, TOLERANCE) or (ratio > 1 and is_near(ratio * rate_ratio, 1, TOLERANCE)):
        return Passed(f"An update is as large on {workers} workers as on one.")
    is_sum = term.term.reduction != "Mean" and not term.term.is_penalty and alone.replica_weight > MAX_MEAN_WEIGHT
    example_ratio = factor_ratio * term.example_weight / alone.example_weight
    is_asynchronous = replicas_ratio == 1
    if (is_sum or is_asynchronous) and is_near(example_ratio, 1, TOLERANCE):
        return Passed(f"Each example counts as much on {workers} workers as on one.")
    if not size.factor or not reference.factor:
        return NotChecked(
            "The loss grows or shrinks with the workers, and the script then clips or accumulates its gradients. "
            "Check it once without that."
        )
    power = next((power for power in (1, 2, -1, -2) if is_near(ratio, workers**power, TOLERANCE)), None)
    if power is None:
        return NotChecked(f"An update is {ratio:.2g} times that of one worker, which their number does not explain.")

    subject = "the penalty on the weights" if term.term.is_penalty else "the loss"
    times = f"{workers**power} times as large" if power > 0 else f"1/{workers**-power} as large"
    evidence = f"On {workers} workers, the gradient of {subject} is {times} as on one."
    cause, advice, lines = _cause(run, size, term, is_in_loss=not is_near(loss_ratio, 1, TOLERANCE), grows=power > 0)
    line = next(filter(None, [*lines, size.loss.line, run.step_line]), None)
    return Failed(f"{evidence} {cause}", advice, line)


def _cause(
    run: Probed, size: UpdateSize, term: TermSize, is_in_loss: bool, grows: bool
) -> tuple[str, str, list[SourceLine | None]]:
    """Return a sentence on why the update depends on the workers, the cure, and the lines to blame, the best first."""
    reduced_at = term.term.reduced_at
    scaled_at = term.term.scaled_at
    all_reduces = [one for copy in run.trainers.values() for one in copy.all_reduces]
    if not is_in_loss and grows:
        advice = "Sum them once: an optimizer does that by itself inside `strategy.run`."
        return "The workers' gradients are summed twice.", advice, [*(one.line for one in all_reduces), size.applied_at]
    if not is_in_loss:
        cause = "The loss is a share of the global mean, and the gradients are then averaged too."
        averagings = [one.line for one in all_reduces if one.is_mean]
        return cause, "Sum the workers' gradients, and do not divide them.", [*averagings, size.applied_at]
    if not grows:
        advice = "Divide it once, by the global batch. A loss that is given to `compile` must not divide by it at all."
        return "It is divided by the number of workers once too often.", advice, [scaled_at, reduced_at]
    if term.term.is_penalty:
        cause = "Each worker adds all of it, and their gradients are summed."
        return cause, "Scale it with tf.nn.scale_regularization_loss.", [term.term.added_at, scaled_at, reduced_at]
    cause = "Each worker takes the mean of its own batch, and their gradients are summed."
    advice = (
        "Divide the sum of the losses by their count on all workers, usually the global batch size, as "
        "tf.nn.compute_average_loss does."
    )
    return cause, advice, [reduced_at] if term.term.reduction == "Mean" else [scaled_at, reduced_at]
