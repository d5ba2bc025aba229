"""A training run from start to finish: build the model, train it, test and save it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import keras
import tensorflow as tf

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Arrays, Checkpoint, Header, Position
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Training
from tfrig.common.link import parse_link
from tfrig.common.record import Role
from tfrig_trainer.exchange.calls import ClusterExchange
from tfrig_trainer.exchange.layout import Layout
from tfrig_trainer.exchange.sessions import Master
from tfrig_trainer.exchange.step import trace_step
from tfrig_trainer.model.callbacks import EpochReviewer
from tfrig_trainer.model.embeddings import find_tables
from tfrig_trainer.model.evaluation import class_names, constrained, evaluate_and_save
from tfrig_trainer.model.optimizer import choose_rule
from tfrig_trainer.model.stream import Stream
from tfrig_trainer.model.user import blaming_user, make_recipe
from tfrig_trainer.nodes.client import NodeClient
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.loss import describe_error
from tfrig_trainer.nodes.servers import Servers
from tfrig_trainer.record.channel import Channel
from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.record.tensorboard import write_scalars
from tfrig_trainer.train.checkpoints import Checkpoints
from tfrig_trainer.train.epochs import EpochEnds, Verdict
from tfrig_trainer.train.ledger import MAX_AUTO_STEPS, MAX_LENGTHENED_STEPS, Ledger
from tfrig_trainer.train.merge import MergeRule
from tfrig_trainer.train.merge_notes import note_merge, warn_of_new_length
from tfrig_trainer.train.recovery import train_through_losses

#: XLA takes most of a second to compile, and gains nothing on a loop that is only a few steps long.
MIN_COMPILED_STEPS = 32
#: A longer wait for the data to be sent is announced.
SILENT_SECONDS = 5


class TrainingRun:
    def __init__(self, training: Training, directory: NodeDirectory, servers: Servers, recorder: Recorder) -> None:
        self._training, self._directory, self._servers, self._recorder = training, directory, servers, recorder
        keras.utils.set_random_seed(training.settings.seed)
        with blaming_user(training):
            self._recipe = recipe = make_recipe(training, recorder)
            self._settings = replace(training.settings, epochs=recipe.epochs, learning_rate=recipe.learning_rate)
            self._rule = choose_rule(self._settings, recipe, training.rate_is_given)
            self._saved = checkpoint.load_newest(recorder.folder.checkpoints, recorder.say) if training.resume else None
            if self._saved and self._saved.header.merge_fell_back:
                self._rule = self._rule.fallen_back()
            self._describe_settings()
            untrained = {i for i, weight in enumerate(recipe.model.weights) if not weight.trainable}
            tables = find_tables(recipe, recorder.say)
            self._rule = replace(self._rule, exchanges_rows=bool(tables))
            layout = Layout(
                recipe.model.get_weights(), max(1, directory.nodes.ps), untrained, tables.weights if tables else ()
            )
            batch_size, paced = self._settings.worker_batch_size, self._rule.is_paced
            self._step = step = trace_step(recipe, layout, batch_size, self._compiled_steps(), paced, tables)
            recorder.result.classes = class_names(recipe, training.classes)
            self._reviewer = None
            if recipe.validation or recipe.callbacks:
                logs = ["loss"] * bool(step.loss_names) + ["accuracy"] * step.counts_correct
                self._reviewer = EpochReviewer(recipe, recorder, logs, directory.nodes.trainer_in_container)
        if (names := self._step.loss_names) != ["loss"]:
            curve = f"the loss curve shows {' + '.join(names)}" if names else "the run has no loss curve"
            recorder.say(f'train_step returns no "loss", so {curve}.')
        self._master = Master(directory.own_host(), directory.own_port())

    def run(self, gathered: Mapping[Role, list[NodeClient]], channel: Channel) -> None:
        recorder, recipe, start = self._recorder, self._recipe, self._first_checkpoint()
        ledger = Ledger(len(recipe.train), recipe.epochs, self._settings.worker_batch_size, start.header.position)
        checkpoints = Checkpoints(start, ledger, recorder)
        recorder.set_examples(ledger.done, ledger.total, {})
        self._warn_of_slow_sending(len(gathered["worker"]))
        try:
            ends = self._epoch_ends(start, ledger)
            train_through_losses(
                self._directory, gathered, self._open_exchange, self._rule, checkpoints, recorder, channel, ends
            )
            recorder.begin_phase("evaluation")
            with blaming_user(self._training):
                last = checkpoints.latest
                weights = constrained(recipe.model, last.weights) if last.velocity else last.weights
                if self._reviewer and ends:
                    self._reviewer.end(ends.verdict, weights)
                else:
                    recipe.model.set_weights(weights)
                evaluate_and_save(recipe, self._training, recorder, channel.check_stop)
        except TfrigError as error:
            if self._directory.nodes.spec and recorder.result.setup_seconds is None and error.exit_status == 1:
                raise TfrigError(
                    f"{error}\nThe servers must reach each other, and this trainer at {self._master.endpoint}. "
                    "To choose that address, add it to the spec as the job chief."
                ) from error
            raise
        finally:
            recorder.end_training()
            try:
                write_scalars(
                    recorder.folder.tensorboard,
                    recorder.progress(),
                    recorder.validation(),
                    recorder.result.test_metrics,
                )
            except tf.errors.OpError as error:
                recorder.say(f"The curves for TensorBoard could not be written: {describe_error(error)}.")

    def _warn_of_slow_sending(self, workers: int) -> None:
        link, data = self._recorder.result.config.get("link"), self._recipe.train
        if link and not isinstance(data, Stream):
            size = sum(array.nbytes for array in data.arrays)
            if (seconds := workers * size / parse_link(link).bytes_per_second) > SILENT_SECONDS:
                self._recorder.say(
                    f"Sending the training data to the workers takes about {seconds:.0f} s on this link."
                )

    def _epoch_ends(self, start: Checkpoint, ledger: Ledger) -> EpochEnds | None:
        if not (reviewer := self._reviewer):
            return None

        def review(epoch: int, examples: int, weights: Arrays, logs: Mapping[str, float]) -> Verdict:
            with blaming_user(self._training):
                return reviewer.review(epoch, examples, weights, logs)

        # An epoch whose review the resumed run did not finish has lost its weights, so the callbacks go on after it.
        if (state := start.header.callbacks).epochs != ledger.epoch:
            state = state.model_copy(update={"epochs": ledger.epoch, "next_has_begun": False})
        with blaming_user(self._training):
            first = reviewer.begin(state, start.best_weights)
        # For sync to be repeatable, a new rate must not take effect at a time that depends on the machine.
        return EpochEnds(review, first, holds_workers=reviewer.may_set_rate and self._settings.mode == "sync")

    def _open_exchange(self, ps: list[NodeClient], rule: MergeRule) -> ClusterExchange:
        recorder, placement = self._recorder, self._step.layout.placement()
        holders = [node.address for node in ps or [self._directory.own]]
        recorder.timeline.weights = {
            weight.path: {holder.name: size for holder, size in zip(holders, sizes, strict=True) if size}
            for weight, sizes in zip(self._recipe.model.weights, placement, strict=True)
        }
        for task, holder in enumerate(holders):
            recorder.node(holder.name, holder.role).variable_bytes = sum(sizes[task] for sizes in placement)
        return ClusterExchange(
            self._settings, rule, self._step, self._master, self._directory, self._servers, recorder, ps
        )

    def _first_checkpoint(self) -> Checkpoint:
        model, settings, saved = self._recipe.model, self._settings, self._saved
        if not saved:
            header = Header(
                settings=settings,
                data_sha256=self._training.data_sha256,
                position=Position(),
                examples=0,
                weight_count=len(model.weights),
                optimizer_counts=[],
                rate_is_given=self._training.rate_is_given,
                reads_as_format_1=False,
            )
            return Checkpoint(header, model.get_weights(), [])
        variables = model.optimizer.variables
        if [weight.shape for weight in saved.weights] != self._step.layout.shapes or any(
            [value.shape for value in state] != [tuple(v.shape) for v in variables] for state in saved.optimizers
        ):
            raise InputError(
                f"The model in {settings.model} no longer has the weights or the optimizer that the "
                "checkpoint holds. Put the file back as it was, or start a new run."
            )
        # The rate is a setting that Keras keeps among the state. Only a model's own train_step can make it state.
        if settings.learning_rate != saved.header.settings.learning_rate or not self._recipe.has_own_step:
            for state in saved.optimizers:
                state[:] = [
                    v.numpy() if v.name == "learning_rate" else x for v, x in zip(variables, state, strict=True)
                ]
        velocity = saved.velocity
        if velocity and [v.size for v in velocity] != self._step.layout.velocity_sizes:
            self._recorder.say("Other weights are trained than before, so the merge's momentum starts afresh.")
            velocity = []
        callbacks = saved.header.callbacks
        if settings.learning_rate != saved.header.settings.learning_rate or not self._recipe.callbacks:
            callbacks = callbacks.model_copy(update={"rate_scale": 1, "next_has_begun": False})
        update = {"settings": settings, "rate_is_given": self._training.rate_is_given, "callbacks": callbacks}
        return replace(saved, header=saved.header.model_copy(update=update), velocity=velocity)

    def _compiled_steps(self) -> int:
        """XLA cannot read data in main memory from a GPU, so it is left out where a worker may have one."""
        nodes, settings = self._directory.nodes, self._settings
        if not self._recipe.suits_xla or nodes.gpus or any(address.has_gpu for address in nodes.addresses):
            return 0
        batches = math.ceil(len(self._recipe.train) / settings.worker_batch_size)
        auto_steps = MAX_AUTO_STEPS if settings.mode == "sync" else MAX_LENGTHENED_STEPS
        steps = min(settings.local_steps or auto_steps, batches)
        return steps if steps >= MIN_COMPILED_STEPS else 0

    def _describe_settings(self) -> None:
        settings, nodes, result = self._settings, self._directory.nodes, self._recorder.result
        result.config = result.config | asdict(settings) | {"local_steps": settings.local_steps or "auto"}
        alive = len(self._directory.alive("worker"))
        workers = f"{alive} of {nodes.workers}" if alive < nodes.workers else alive
        steps = self._rule.local_steps(alive or 1)
        self._recorder.say(
            f"Training {Path(settings.model).name} on {result.dataset}: epochs {settings.epochs}, "
            f"workers {workers}, ps {nodes.ps}, {settings.mode}, up to {steps} local step{'s' * (steps != 1)}."
        )
        note_merge(self._rule, alive, self._recorder)
        if self._saved:
            old_epochs, done = self._saved.header.settings.epochs or self._rule.epochs, self._saved.header.examples
            if warning := warn_of_new_length(self._rule, alive, old_epochs, done):
                self._recorder.say(warning)
