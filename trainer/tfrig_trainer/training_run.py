"""A training run from start to finish: build the model, train it, evaluate it and save it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import keras
import tensorflow as tf

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Checkpoint, Header, LossHistory, Position
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Address, Training
from tfrig.common.network_link import parse_link
from tfrig.common.protocol import Launch, endpoint
from tfrig.common.result import Role
from tfrig.common.text import format_size
from tfrig_ps.server import start_server
from tfrig_trainer.channel import Channel
from tfrig_trainer.graphs.cluster_exchange import ClusterExchange
from tfrig_trainer.graphs.local_steps import trace_step
from tfrig_trainer.graphs.ps import ShardOps
from tfrig_trainer.graphs.sharding import Layout
from tfrig_trainer.models.callbacks import EpochReviewer
from tfrig_trainer.models.dataset_stream import Stream
from tfrig_trainer.models.embeddings import find_tables
from tfrig_trainer.models.evaluation import Scorer, apply_constraints, class_names, evaluate_and_save
from tfrig_trainer.models.gpu_kernels import all_workers_have_cudnn
from tfrig_trainer.models.inner_optimizer import adopt_workers_state, choose_outer_optimizer
from tfrig_trainer.models.model_errors import showing_model_errors
from tfrig_trainer.models.model_file import make_recipe
from tfrig_trainer.models.saving import ModelSaver
from tfrig_trainer.models.xla import uses_xla
from tfrig_trainer.nodes.directory import NodeDirectory, ServerPool
from tfrig_trainer.nodes.node_client import NodeClient, describe_error
from tfrig_trainer.recorder import Recorder, write_scalars
from tfrig_trainer.training.checkpoints import Checkpoints
from tfrig_trainer.training.epoch_ends import EpochEnds
from tfrig_trainer.training.ledger import MAX_AUTO_STEPS, MAX_LENGTHENED_STEPS, Ledger
from tfrig_trainer.training.loop import train_with_recovery
from tfrig_trainer.training.loss_monitor import LossMonitor
from tfrig_trainer.training.outer_optimizer import note_outer_optimizer, warn_of_new_length

#: A longer wait for the data to be sent is announced.
SILENT_SECONDS = 5


class TrainingRun:
    """A run of `tfrig train`. Making one builds the model and traces its local steps, and ``run`` does the rest."""

    def __init__(self, training: Training, directory: NodeDirectory, servers: ServerPool, recorder: Recorder) -> None:
        self._training = training
        self._directory = directory
        self._servers = servers
        self._recorder = recorder
        keras.utils.set_random_seed(training.settings.seed)
        with showing_model_errors(training):
            recipe = make_recipe(training, recorder)
            self._recipe = recipe
            self._settings = replace(
                training.settings, epochs=recipe.epochs, learning_rate=recipe.learning_rate or None
            )
            self._outer = choose_outer_optimizer(self._settings, recipe)
            self._saved = checkpoint.load_newest(recorder.folder.checkpoints, recorder.say) if training.resume else None
            self._describe_settings()
            untrained = {i for i, weight in enumerate(recipe.model.weights) if not weight.trainable}
            tables = find_tables(recipe, recorder.say)
            self._outer = replace(self._outer, exchanges_rows=bool(tables))
            layout = Layout(
                recipe.model.get_weights(), max(1, directory.nodes.ps), untrained, tables.weights if tables else ()
            )
            batch_size = self._settings.worker_batch_size
            cudnn = all_workers_have_cudnn(directory.nodes)
            compiled_steps = self._compiled_steps(has_tables=bool(tables))
            self._step = trace_step(recipe, layout, batch_size, compiled_steps, self._outer, tables, cudnn)
            recorder.result.classes = class_names(recipe, training.classes)
            self._scorer = Scorer(recipe)
            self._saver = ModelSaver(recipe, training.preparation, recorder.say)
            self._reviewer = self._make_reviewer()
        names = self._step.loss_names
        if names != ["loss"]:
            curve = f"the loss curve shows {' + '.join(names)}" if names else "the run has no loss curve"
            recorder.say(f'train_step returns no "loss", so {curve}.')
        self._own_server = None if directory.nodes.ps else self._start_own_server()

    def run(self, gathered: Mapping[Role, list[NodeClient]], channel: Channel) -> None:
        """Train, evaluate and save. ``gathered`` are the nodes that answered at the start."""
        recorder = self._recorder
        recipe = self._recipe
        start = self._first_checkpoint()
        ledger = Ledger(len(recipe.train), recipe.epochs, self._settings.worker_batch_size, start.header.position)
        monitor = LossMonitor(self._outer, start.header.losses, self._scorer.sample_losses)
        checkpoints = Checkpoints(start, ledger, monitor, recorder)
        recorder.set_examples(ledger.done, ledger.total, {}, 0)
        self._warn_of_slow_sending(len(gathered["worker"]))
        try:
            with showing_model_errors(self._training):
                ends = EpochEnds(self._reviewer, start, ledger.epoch) if self._reviewer else None
                train_with_recovery(
                    self._directory, gathered, self._open_exchange, checkpoints, recorder, channel, ends
                )
                recorder.begin_phase("evaluation")
                self._finish_model(checkpoints.latest, ends)
                evaluate_and_save(recipe, self._scorer, self._saver, recorder, channel.check_stop)
        except TfrigError as error:
            if self._directory.nodes.spec and recorder.result.setup_seconds is None and error.exit_status == 1:
                raise TfrigError(f"{error}\n{self._advice_on_reach()}") from error
            raise
        finally:
            recorder.end_training()
            self._write_tensorboard()

    def _start_own_server(self) -> Address:
        """Start a server in the trainer, which holds the weights of a run with no ps. Return its address."""
        directory = self._directory
        host = directory.own_host()
        port = directory.own_port()
        self._server = start_server(Launch(cluster={"trainer": {0: endpoint(host, port)}}, job="trainer"), port)
        return Address(name=directory.nodes.trainer_name, role="trainer", host=host, port=port)

    def _advice_on_reach(self) -> str:
        if not self._own_server:
            return "The servers must be able to reach each other at the addresses in the spec."
        address = endpoint(self._own_server.host, self._own_server.port)
        return (
            f"With no ps, the workers must be able to reach this trainer at {address}. "
            "To choose that address, add it to the spec as the job chief."
        )

    def _write_tensorboard(self) -> None:
        recorder = self._recorder
        try:
            write_scalars(
                recorder.folder.tensorboard, recorder.progress(), recorder.validation(), recorder.result.test_metrics
            )
        except tf.errors.OpError as error:
            recorder.say(f"The curves for TensorBoard could not be written: {describe_error(error)}.")

    def _warn_of_slow_sending(self, workers: int) -> None:
        link = self._recorder.result.config.get("link")
        data = self._recipe.train
        if not link or isinstance(data, Stream):
            return
        size = sum(array.nbytes for array in data.arrays)
        seconds = workers * size / parse_link(link).bytes_per_second
        if seconds > SILENT_SECONDS:
            self._recorder.say(f"Sending the training data to the workers takes about {seconds:.0f} s on this link.")

    def _make_reviewer(self) -> EpochReviewer | None:
        """Return the runner of validation and the callbacks, if the run has either."""
        if not (self._recipe.validation or self._recipe.callbacks):
            return None
        logs = ["loss"] if self._step.loss_names else []
        if self._step.counts_correct:
            logs.append("accuracy")
        variables = [self._step.state[index] for index in self._step.editable]
        reviewer = EpochReviewer(
            self._recipe, self._outer, variables, self._step.logs, self._scorer, self._saver, self._recorder
        )
        reviewer.check(logs, self._directory.nodes.in_containers)
        return reviewer

    def _finish_model(self, last: Checkpoint, ends: EpochEnds | None) -> None:
        """Put the final weights and optimizer state in the model, in the order in which Keras fit ends a run."""
        model = self._recipe.model
        if not (ends and ends.verdict.stops):  # after a stop, the model keeps that epoch's state
            model.set_weights(apply_constraints(model, last.weights) if self._outer.may_have_momentum else last.weights)
            adopt_workers_state(model, last.optimizers, self._outer.global_step(last.header.examples))
        if model.optimizer.iterations.numpy():  # before any step, the moving average of use_ema is all zeros
            model.optimizer.finalize_variable_values(model.trainable_weights)
        if self._reviewer and ends:
            self._reviewer.end(ends.verdict)

    def _open_exchange(self, ps: list[NodeClient]) -> ClusterExchange:
        """Record where the weights live, and return an exchange on these ps tasks."""
        recorder = self._recorder
        placement = self._step.layout.placement()
        holders = [self._own_server] if self._own_server else [node.address for node in ps]
        recorder.timeline.weights = {
            weight.path: {holder.name: size for holder, size in zip(holders, sizes, strict=True) if size}
            for weight, sizes in zip(self._recipe.model.weights, placement, strict=True)
        }
        for task, holder in enumerate(holders):
            recorder.node(holder.name, holder.role).variable_bytes = sum(sizes[task] for sizes in placement)
        shards = ShardOps(self._step.layout, self._outer.may_have_momentum)
        return ClusterExchange(
            self._settings.seed, self._step, shards, self._directory, self._servers, recorder, ps, holders
        )

    def _first_checkpoint(self) -> Checkpoint:
        if self._saved:
            return self._resume(self._saved)
        model = self._recipe.model
        header = Header(
            settings=self._settings,
            data_sha256=self._training.data_sha256,
            position=Position(),
            examples=0,
            weight_count=len(model.weights),
            optimizer_counts=[],
        )
        return Checkpoint(header, model.get_weights(), [])

    def _resume(self, saved: Checkpoint) -> Checkpoint:
        """Return a saved checkpoint adapted to this run's settings. Raises InputError if it does not fit the model."""
        settings = self._settings
        variables = self._recipe.model.optimizer.variables
        optimizer_shapes = [tuple(variable.shape) for variable in variables]
        weights_fit = [weight.shape for weight in saved.weights] == self._step.layout.shapes
        optimizers_fit = all([value.shape for value in state] == optimizer_shapes for state in saved.optimizers)
        if not (weights_fit and optimizers_fit):
            raise InputError(
                f"The model in {settings.model} no longer has the weights or the optimizer that the "
                "checkpoint holds. Put the file back as it was, or start a new run."
            )
        has_new_rate = settings.learning_rate != saved.header.settings.learning_rate
        # The rate is a setting that Keras keeps among the state. Only a model's own train_step can make it state.
        if has_new_rate or not self._recipe.has_own_step:
            for state in saved.optimizers:
                for index, variable in enumerate(variables):
                    if variable.name == "learning_rate":
                        state[index] = variable.numpy()
        velocity = saved.velocity
        if velocity and [vector.size for vector in velocity] != self._step.layout.velocity_sizes:
            self._recorder.say("Other weights are trained than before, so the outer momentum starts afresh.")
            velocity = []
        callbacks = saved.header.callbacks
        if has_new_rate or not self._recipe.callbacks:
            callbacks = callbacks.model_copy(update={"rate_scale": 1, "next_has_begun": False})
        update = {"settings": settings, "callbacks": callbacks, "losses": self._resumed_losses(saved)}
        return replace(saved, header=saved.header.model_copy(update=update), velocity=velocity)

    def _resumed_losses(self, saved: Checkpoint) -> LossHistory:
        """Forget the lowest loss if a run that had cooled down is made longer: its loss will rise again at first."""
        losses = saved.header.losses
        old_outer = replace(self._outer, epochs=saved.header.settings.epochs or 0)
        if old_outer.cool_down_start <= saved.header.examples and old_outer.epochs < self._outer.epochs:
            return losses.model_copy(update={"best_window": None, "since_best": []})
        return losses

    def _compiled_steps(self, has_tables: bool) -> int:
        """Return the most steps in a chunk, for XLA to compile the loop over them, or 0 to go without XLA."""
        nodes = self._directory.nodes
        settings = self._settings
        obstacle = "it has a large embedding" if has_tables else None
        if nodes.gpus or any(address.has_gpu for address in nodes.addresses):
            obstacle = "a worker has a GPU"  # from which XLA cannot read the data in main memory
        batches = math.ceil(len(self._recipe.train) / settings.worker_batch_size)
        auto_steps = MAX_AUTO_STEPS if settings.mode == "sync" else MAX_LENGTHENED_STEPS
        steps = min(settings.local_steps or auto_steps, batches)
        worker_steps = batches * self._recipe.epochs / max(1, nodes.workers)
        return steps if uses_xla(self._recipe, steps, worker_steps, self._recorder.say, obstacle) else 0

    def _describe_settings(self) -> None:
        """Record the settings in the result, and tell the user how the run will train."""
        settings = self._settings
        nodes = self._directory.nodes
        result = self._recorder.result
        result.config = result.config | asdict(settings) | {"local_steps": settings.local_steps or "auto"}
        alive = len(self._directory.alive("worker"))
        length = "1 epoch" if settings.epochs == 1 else f"{settings.epochs} epochs"
        size = format_size(max(alive, nodes.workers), nodes.ps)
        if alive < nodes.workers:
            size = f"{alive} of {size}"
        self._recorder.say(f"Training {Path(settings.model).name} on {result.dataset} for {length}, with {size}.")
        steps = self._outer.local_steps(alive or 1)
        timing = "synchronously" if settings.mode == "sync" else "asynchronously"
        interval = "every step" if steps == 1 else f"up to {steps} steps"
        self._recorder.say(f"Weights are exchanged {timing}, after {interval}.")
        backoffs = len(self._saved.header.losses.backoffs) if self._saved else 0
        note_outer_optimizer(replace(self._outer, backoffs=backoffs), alive, self._recorder)
        if self._saved:
            old_epochs = self._saved.header.settings.epochs or self._outer.epochs
            done = self._saved.header.examples
            if warning := warn_of_new_length(self._outer, alive, old_epochs, done):
                self._recorder.say(warning)
