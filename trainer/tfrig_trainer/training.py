"""A training run from start to finish: build the model, train it through any lost ps, test and save it."""

import math
import time
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Checkpoint, Header, Position
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Training
from tfrig_trainer.evaluation import evaluate_and_save
from tfrig_trainer.fleet import Fleet
from tfrig_trainer.layout import Layout
from tfrig_trainer.ledger import MAX_AUTO_STEPS, Ledger, auto_local_steps
from tfrig_trainer.loop import Loop
from tfrig_trainer.member import Member
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.saving import Saver
from tfrig_trainer.scalars import write_scalars
from tfrig_trainer.servers import Servers
from tfrig_trainer.sessions import Master
from tfrig_trainer.step import trace_step
from tfrig_trainer.store import PsLost, Store
from tfrig_trainer.stretches import Stretches
from tfrig_trainer.team import Team
from tfrig_trainer.user_model import blaming_user, make_recipe

#: How long a run waits for a lost ps to come back.
PS_RETURN_SECONDS = 60.0
#: The run fails when a ps is lost this often with no new checkpoint in between.
MAX_FRUITLESS_RECOVERIES = 4
#: XLA takes most of a second to compile, and gains nothing on a loop that is only a few steps long.
MIN_COMPILED_STEPS = 32


class TrainingRun:
    def __init__(self, training: Training, fleet: Fleet, servers: Servers, recorder: Recorder) -> None:
        self._fleet = fleet
        self._servers = servers
        self._recorder = recorder
        settings = training.settings
        keras.utils.set_random_seed(settings.seed)
        self._blame = partial(blaming_user, training)
        with self._blame():
            self._recipe = recipe = make_recipe(training, recorder)
            self._train = recipe.train
            self._settings = settings = replace(settings, epochs=recipe.epochs, learning_rate=recipe.learning_rate)
            self._describe_settings()
            untrained = {i for i, weight in enumerate(recipe.model.weights) if not weight.trainable}
            self._layout = Layout(recipe.model.get_weights(), max(1, fleet.nodes.ps), untrained)
            self._step = trace_step(recipe, self._layout, settings.worker_batch_size, self._compiled_steps())
        self._saver = Saver(self._first_checkpoint(training), recorder)
        recorder.total_examples = recipe.epochs * len(self._train)
        recorder.done_examples = self._saver.latest.header.examples
        self._master = Master(fleet.own_host(), fleet.own_port())
        self._ps_names = [member.address.name for member in fleet.alive("ps")][: fleet.nodes.ps]
        self._recovery: tuple[str | None, int] | None = None

    def run(self) -> None:
        recorder = self._recorder
        try:
            self._train_through_losses()
            recorder.begin_phase("evaluation")
            with self._blame():
                evaluate_and_save(self._recipe, self._saver.latest.weights, recorder)
        finally:
            with suppress(tf.errors.OpError):  # a full disk has been reported already
                write_scalars(recorder.folder.tensorboard, recorder.progress(), recorder.result.test_metrics)

    def _train_through_losses(self) -> None:
        losses_since_checkpoint, saved_examples = 0, -1
        try:
            while True:
                try:
                    self._train_from_checkpoint()
                    break
                except PsLost as loss:
                    if self._saver.latest.header.examples != saved_examples:
                        losses_since_checkpoint, saved_examples = 0, self._saver.latest.header.examples
                    losses_since_checkpoint += 1
                    self._begin_recovery(loss, losses_since_checkpoint)
        except TfrigError as error:
            if self._fleet.nodes.spec and self._recorder.result.setup_seconds is None and error.exit_status == 1:
                raise TfrigError(
                    f"{error}\nThe servers must reach each other, and this trainer at {self._master.endpoint}. "
                    "To choose that address, add it to the spec as the job chief."
                ) from error
            raise
        finally:
            self._recorder.end_training()

    def _train_from_checkpoint(self) -> None:
        recorder, settings, start = self._recorder, self._settings, self._saver.latest
        ps = self._await_ps()
        store = Store(self._master, ps, self._layout)
        team = Team(self._fleet, store, self._step, settings.worker_batch_size, recorder, self._servers)
        stretches = Stretches(settings, self._step, store, team)
        try:
            for server in [self._servers.take(member, [])[1] for member in ps]:
                store.await_result(server)
            store.write(start.weights)
            self._describe_placement(ps)
            team.start(start.optimizers)
            stretches.start(recorder.channel.check_stop)
            if self._recovery:
                node, redone = self._recovery
                detail = f"The weights are restored from the last checkpoint; {redone:,} examples are redone."
                recorder.event("ps-recovered", node, detail)
                self._recovery = None
            recorder.begin_training()
            ledger = Ledger(len(self._train), self._recipe.epochs, settings.worker_batch_size, start.header.position)
            save_if_due = partial(self._saver.save_if_due, store, team, ledger)
            loop = Loop(settings, self._train, ledger, store, team, stretches, recorder)
            loop.run(save_if_due, self._step.counts_correct)
            save_if_due(True)
            recorder.end_training()
        finally:
            closing = [stretches.close(), *team.close(), store.close()]
            if not all(address.has_agent for address in self._fleet.nodes.addresses or ()):
                wait(closing, timeout=5)  # someone else's servers live on, and should keep nothing of ours

    def _begin_recovery(self, loss: PsLost, losses_since_checkpoint: int) -> None:
        out_of_memory = "out of memory" in loss.reason
        self._recorder.event("out-of-memory" if out_of_memory else "ps-lost", loss.node, f"{loss}.")
        self._recovery = (loss.node, self._saver.roll_back() + (self._recovery[1] if self._recovery else 0))
        if losses_since_checkpoint >= MAX_FRUITLESS_RECOVERIES:
            advice = (
                "Raise mem_limit for ps, or use more with --ps."
                if out_of_memory
                else "See the logs in the run's folder."
            )
            raise TfrigError(f"{loss}. That was {losses_since_checkpoint} times with no progress between. {advice}")
        self._recorder.begin_phase("recovery")

    def _await_ps(self) -> list[Member]:
        deadline = time.monotonic() + PS_RETURN_SECONDS
        while len(alive := self._fleet.alive("ps")) < self._fleet.nodes.ps:
            self._recorder.channel.check_stop()
            if time.monotonic() > deadline:
                missing = sorted(set(self._ps_names) - {member.address.name for member in alive})
                raise TfrigError(
                    f"{', '.join(missing) or 'A ps'} did not come back within {PS_RETURN_SECONDS:.0f} s. "
                    "Start it again."
                )
            time.sleep(0.05)
        return alive[: self._fleet.nodes.ps]

    def _first_checkpoint(self, training: Training) -> Checkpoint:
        weights = self._recipe.model.get_weights()
        header = Header(
            settings=self._settings,
            data_sha256=training.data_sha256,
            position=Position(),
            examples=0,
            weight_count=len(weights),
            optimizer_counts=[],
        )
        if not training.resume:
            return Checkpoint(header, weights, [])
        saved = checkpoint.load_newest(self._recorder.folder.checkpoints, self._recorder.channel.say)
        expected = [tuple(variable.shape) for variable in self._step.optimizer]
        if [weight.shape for weight in saved.weights] != self._layout.shapes or any(
            [value.shape for value in state] != expected for state in saved.optimizers
        ):
            raise InputError(
                f"The model in {self._settings.model} no longer has the weights or the optimizer that the "
                "checkpoint holds. Put the file back as it was, or start a new run."
            )
        return replace(saved, header=saved.header.model_copy(update={"settings": self._settings}))

    def _compiled_steps(self) -> int:
        """XLA cannot read data in main memory from a GPU, so it is left out where a worker may have one."""
        nodes, settings = self._fleet.nodes, self._settings
        if not self._recipe.suits_xla or nodes.gpus or any(address.has_gpu for address in nodes.addresses or ()):
            return 0
        steps = min(settings.local_steps or MAX_AUTO_STEPS, math.ceil(len(self._train) / settings.worker_batch_size))
        return steps if steps >= MIN_COMPILED_STEPS else 0

    def _describe_settings(self) -> None:
        settings, nodes = self._settings, self._fleet.nodes
        config = self._recorder.result.config
        self._recorder.result.config = config | asdict(settings) | {"local_steps": settings.local_steps or "auto"}
        steps = settings.local_steps or auto_local_steps(len(self._train), settings.worker_batch_size, nodes.workers)
        self._recorder.channel.say(
            f"Training {Path(settings.model).name} on {self._recorder.result.dataset}: epochs {settings.epochs}, "
            f"workers {nodes.workers}, ps {nodes.ps}, {settings.mode}, up to {steps} local steps."
        )

    def _describe_placement(self, ps: list[Member]) -> None:
        holders = [member.address for member in ps] or [self._fleet.own.address]
        placement = self._layout.placement()
        self._recorder.timeline.weights = {
            weight.path: {holder.name: size for holder, size in zip(holders, sizes, strict=True) if size}
            for weight, sizes in zip(self._recipe.model.weights, placement, strict=True)
        }
        for task, holder in enumerate(holders):
            self._recorder.node(holder.name, holder.role).variable_bytes = sum(sizes[task] for sizes in placement)
