"""Small distributed programs for `tfrig check`. Each takes whether to have its fault, and marks that with HERE.

../fork_programs.py runs them.
"""

import json
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

try:
    import tf_keras as keras
except ImportError:  # up to TensorFlow 2.15
    keras = tf.keras
v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(384, 6)).astype("float32")
Y = X[:, :3].argmax(1)
#: By name: the function, its --on, the check that it is about, and whether it has a faulty form.
PROGRAMS = {}


def program(check, on="workers", has_fault=True):
    def register(function):
        PROGRAMS[function.__name__] = function, on, check, has_fault

    return register


def correct(check, on="workers"):
    return program(check, on, has_fault=False)


def task_index():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def network(*widths, keras=keras, names="abcd"):
    layers = [keras.layers.Dense(width, name=name) for width, name in zip(widths or (8, 3), names)]
    return keras.Sequential([keras.Input((6,)), *layers])


def compiled(model, optimizer="sgd"):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def errors(model, x, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))


def fit(make_data, make_model=network, **options):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = compiled(make_model())
    model.fit(make_data(strategy), verbose=0, **options)


def mirrored(keras=keras):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        return strategy, network(keras=keras), keras.optimizers.SGD(0.1, momentum=0.5)


def loop(strategy, step, data=None, between=lambda number: None, compile=tf.function):
    run = compile(lambda batch: strategy.run(step, batch))
    data = data or strategy.experimental_distribute_dataset(rows().batch(16 * strategy.num_replicas_in_sync))
    for number, batch in enumerate(data):
        between(number)
        run(batch)


def descend(model, optimizer, loss_of=tf.nn.compute_average_loss, weights=None):
    weights = weights or model.trainable_weights

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(errors(model, x, y))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return step


def coordinate(make_data, loss_of=tf.reduce_mean):
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        step = descend(network(), keras.optimizers.SGD(0.1), loss_of)
    run = tf.function(lambda batches: strategy.run(step, next(batches)))
    batches = iter(coordinator.create_per_worker_dataset(make_data))
    for _ in range(60):
        coordinator.schedule(run, (batches,))
    coordinator.join()


def session_graph():
    v1.disable_v2_behavior()
    x = v1.placeholder(tf.float32, (None, 6))
    hidden = x @ v1.get_variable("hidden", (6, 8))
    loss = tf.reduce_mean((hidden @ v1.get_variable("out", (8, 3)) - 1) ** 2)
    train = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_or_create_global_step())
    return lambda session: [session.run(train, {x: X[start : start + 8]}) for start in range(0, 80, 8)]


def scratch(name):
    return str(Path(os.environ["SCRATCH"], f"{task_index()}-{name}"))


# ---- duplicate-data


@program("duplicate-data")
def augmented_without_a_shard(bug):
    def data(context):
        own = tf.data.Dataset.from_tensor_slices((X, Y))  # HERE
        if not bug:
            own = own.shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.map(lambda x, y: (x + tf.random.normal([6]), y)).repeat().batch(16)

    fit(lambda strategy: strategy.distribute_datasets_from_function(data), steps_per_epoch=20)


@program("duplicate-data")
def automatic_sharding_off(bug):
    options = tf.data.Options()
    if bug:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF  # HERE
    fit(lambda _: rows().shuffle(384, seed=None if bug else 1).batch(32).with_options(options), epochs=3)


@program("duplicate-data")
def shuffle_before_the_shard(bug):
    shuffled = lambda: rows().shuffle(384, seed=None if bug else 1)  # HERE  # noqa: E731
    fit(lambda _: shuffled().batch(32), epochs=3)


@program("duplicate-data")
def arrays_shuffled_by_fit(bug):
    if not bug:
        keras.utils.set_random_seed(1)
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = compiled(network())
    model.fit(X, Y, 32, epochs=2, verbose=0)  # HERE


@program("duplicate-data")
def sharded_twice(bug):
    fit(lambda _: (rows().shard(2, task_index()) if bug else rows()).batch(16))  # HERE


@program("duplicate-data")
def fewer_files_than_workers(bug):
    strategy, model, optimizer = mirrored()

    def data(context):
        files = tf.data.Dataset.range(1 if bug else 2).shard(2, context.input_pipeline_id)  # HERE
        return files.flat_map(lambda file: rows().skip(file * 100).take(100)).batch(16)

    loop(strategy, descend(model, optimizer), strategy.distribute_datasets_from_function(data))


@program("duplicate-data", on="chief")
def one_seed_under_a_ps(bug):
    coordinate(lambda: rows().shuffle(384, seed=1 if bug else None).repeat().batch(16))  # HERE


@program("duplicate-data", on="chief")
def shard_of_a_single_pipeline_under_a_ps(bug):
    def data():
        own = rows().shard(1, 0)  # HERE
        return (own if bug else own.shuffle(384)).repeat().batch(16)

    coordinate(data)


@program("duplicate-data")
def eager_steps_on_one_shard(bug):
    strategy, model, optimizer = mirrored()
    data = lambda context: rows().shard(2, 0 if bug else context.input_pipeline_id).batch(32)  # HERE  # noqa: E731
    loop(strategy, descend(model, optimizer), strategy.distribute_datasets_from_function(data), compile=lambda f: f)


@correct("duplicate-data")
def repeated_rows_and_labels_in_a_cycle(_):
    tiled = np.tile(X[:37], (8, 1)), np.arange(296) % 2
    fit(lambda _: tf.data.Dataset.from_tensor_slices(tiled).batch(32), epochs=2)


@correct("duplicate-data")
def constant_table_and_a_mask_beside_the_batch(_):
    strategy, model, optimizer = mirrored()
    table = tf.constant(np.resize(X, (9, 60)))
    step = descend(lambda x: model(x[0] * x[1] + tf.reduce_mean(table)), optimizer, weights=model.weights)
    data = rows().map(lambda x, y: ((tf.ones(6), x), y)).batch(32)
    loop(strategy, step, strategy.experimental_distribute_dataset(data))


@correct("duplicate-data")
def each_worker_samples_all_the_data(_):
    data = lambda _: rows().shuffle(384).repeat().batch(16)  # noqa: E731
    fit(lambda strategy: strategy.distribute_datasets_from_function(data), steps_per_epoch=40)


# ---- replicas-differ


@program("replicas-differ")
def frozen_layer_set_by_the_chief(bug):
    strategy, model, optimizer = mirrored()
    model.layers[0].trainable = False
    if task_index() == 0 or not bug:
        model.layers[0].kernel.assign(X[:8].T)  # HERE
    loop(strategy, descend(model, optimizer))


@program("replicas-differ")
def rate_lowered_by_the_chief(bug):
    strategy, model, optimizer = mirrored(tf.keras)

    def lower(number):
        if number == 5 and (task_index() == 0 or not bug):
            optimizer.learning_rate.assign(0.01)  # HERE

    loop(strategy, descend(model, optimizer), between=lower)


@program("replicas-differ")
def gradients_not_summed(bug):
    strategy, model, optimizer = mirrored()

    @tf.function
    def run(batch):
        def step(x, y):  # AutoGraph converts this with `run`, and it is then traced on another thread
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(errors(model, x, y))
            pairs = zip(tape.gradient(loss, model.weights), model.weights)
            optimizer.apply_gradients(pairs, skip_gradients_aggregation=bug)  # HERE

        strategy.run(step, batch)

    for batch in strategy.experimental_distribute_dataset(rows().batch(32)):
        run(batch)


@program("replicas-differ")
def variable_outside_the_scope(bug):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with tf.name_scope("model") if bug else strategy.scope():
        kernel = tf.Variable(tf.random.normal((6, 3)), aggregation=tf.VariableAggregation.SUM)  # HERE

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(errors(lambda x: x @ kernel, x, y))
        kernel.assign_sub(0.1 * tape.gradient(loss, kernel))

    loop(strategy, step)


@correct("replicas-differ")
def chief_alone_looks_at_gradients(_):
    strategy, model, optimizer = mirrored()

    def look(number):
        if task_index() == 0 and number == 4:
            with tf.GradientTape() as tape:
                loss = errors(model, X, Y)
            tape.gradient(loss, model.weights)

    loop(strategy, descend(model, optimizer), between=look)


@correct("replicas-differ")
def batch_normalization_dropout_and_a_penalty(_):
    def model():
        dense = keras.layers.Dense(8, kernel_regularizer="l2")
        layers = [dense, keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
        return keras.Sequential(layers)

    fit(lambda _: rows().batch(50), model, epochs=2, validation_data=(X, Y))


@correct("replicas-differ")
def weights_averaged_every_ninth_step(_):
    strategy, model, _ = mirrored()
    own = [strategy.experimental_local_results(weight)[0] for weight in model.weights]

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(errors(model, x, y))
        for weight, gradient in zip(own, tape.gradient(loss, model.weights)):
            weight.assign_sub(0.1 * gradient)

    def average(number):
        for weight in own if number == 9 else ():
            weight.assign(strategy.reduce("mean", strategy.run(weight.read_value), None))

    loop(strategy, step, between=average)


# ---- loss-scale


@program("loss-scale")
def half_of_each_replicas_mean(bug):
    strategy, model, optimizer = mirrored(tf.keras)
    replicas = 1 if bug else strategy.num_replicas_in_sync
    loop(strategy, descend(model, optimizer, lambda each: 0.5 * tf.reduce_mean(each) / replicas))  # HERE


@program("loss-scale")
def loss_of_fit_divided_again(bug):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    batch_size = 16 * strategy.num_replicas_in_sync

    def loss(y, outputs):
        each = tf.reduce_sum((outputs - tf.cast(tf.reshape(y, (-1, 1)), tf.float32)) ** 2, axis=1)
        return tf.reduce_sum(each) / batch_size if bug else each  # HERE

    with strategy.scope():
        model = network()
        model.compile("adam", loss, steps_per_execution=2, jit_compile=True)
    model.fit(rows().batch(batch_size), verbose=0)


@program("loss-scale")
def gradients_averaged_as_well(bug):
    strategy, model, optimizer = mirrored()

    def step(x, y):
        with tf.GradientTape() as tape:
            each = errors(model, x, y)
            loss = tf.nn.compute_average_loss(each) if bug else tf.reduce_mean(each)
        gradients = tf.distribute.get_replica_context().all_reduce("mean", tape.gradient(loss, model.weights))  # HERE
        optimizer.apply_gradients(zip(gradients, model.weights), skip_gradients_aggregation=True)

    loop(strategy, step)


@program("loss-scale")
def penalty_added_by_every_worker(bug):
    strategy, model, optimizer = mirrored()

    def loss_of(each):
        penalty = 0.01 * tf.nn.l2_loss(model.weights[0])
        penalty = penalty if bug else tf.nn.scale_regularization_loss(penalty)
        return tf.nn.compute_average_loss(each) + penalty  # HERE

    loop(strategy, descend(model, optimizer, loss_of))


@program("loss-scale", on="chief")
def global_batch_under_a_ps(bug):
    workers = len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]) if bug else 1
    data = lambda: rows().shuffle(384).repeat().batch(16)  # noqa: E731
    coordinate(data, lambda each: tf.reduce_sum(each) / (16 * workers))  # HERE


@program("loss-scale")
def scaled_mean_of_tokens(bug):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = network()
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1))

    def step(x, y, _words):
        with tf.GradientTape() as tape:
            tokens = tf.reduce_sum(tf.cast(y >= 0, tf.float32))
            tokens = tokens if bug else tf.distribute.get_replica_context().all_reduce("sum", tokens)
            loss = tf.reduce_sum(errors(model, x, y)) / tokens  # HERE
            scaled = optimizer.get_scaled_loss(loss)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(scaled, model.weights))
        optimizer.apply_gradients(zip(gradients, model.weights))

    ragged = tf.RaggedTensor.from_row_lengths(tf.range(384), [1] * 384)
    data = tf.data.Dataset.from_tensor_slices((ragged, X, Y)).map(lambda words, x, y: (x, y, tf.size(words)))
    loop(strategy, step, strategy.experimental_distribute_dataset(data.batch(32)))


@correct("loss-scale")
def fit_of_keras_3(_):
    if tf.keras is keras:  # this TensorFlow has only Keras 2
        return fit(lambda _: rows().batch(32))
    import tfrig_keras

    tfrig_keras.enable_multi_worker()
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = network(keras=tf.keras)
        model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(rows().batch(32), verbose=0, shuffle=False)


@correct("loss-scale")
def summed_on_purpose(_):
    strategy, model, optimizer = mirrored()
    optimizer.learning_rate = 0.001
    loop(strategy, descend(model, optimizer, tf.reduce_sum))


@correct("loss-scale")
def mean_of_tensorflow_1_and_a_root(_):
    strategy, model, optimizer = mirrored()

    def loss_of(each):
        mean = v1.losses.compute_weighted_loss(each)
        return (mean + tf.sqrt(tf.reduce_mean(each**2))) / strategy.num_replicas_in_sync

    loop(strategy, descend(model, optimizer, loss_of))


@correct("loss-scale")
def mean_with_the_rate_divided(_):
    strategy, model, optimizer = mirrored()
    optimizer.learning_rate = 0.1 / strategy.num_replicas_in_sync
    loop(strategy, descend(model, optimizer, tf.reduce_mean))


# ---- restore-incomplete


@program("restore-incomplete", on="single")
def checkpoint_under_another_keyword(bug):
    path = tf.train.Checkpoint(model=network()).save(scratch("checkpoint"))
    model = compiled(keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(3)]))  # built only by fit
    tf.train.Checkpoint(**{"net" if bug else "model": model}).restore(path).expect_partial()  # HERE
    model.fit(X, Y, verbose=0)


@program("restore-incomplete", on="single")
def renamed_layer_or_a_new_head(bug):
    network(8, 5, 3).save_weights(scratch("weights.h5"))
    model = compiled(network(8, 5, 3, names="axc" if bug else "abx"))
    model.load_weights(scratch("weights.h5"), by_name=True)  # HERE
    model.fit(X, Y, verbose=0)


@program("restore-incomplete", on="single")
def only_the_trainable_weights_saved(bug):
    def build():
        return tf.keras.Sequential(
            [tf.keras.Input((6,)), tf.keras.layers.Dense(3), tf.keras.layers.BatchNormalization()]
        )

    def checkpoint(model):
        return tf.train.Checkpoint(weights=list(model.trainable_weights if bug else model.weights))

    path = checkpoint(build()).save(scratch("checkpoint"))
    model = build()
    checkpoint(model).restore(path)  # HERE
    model.compile("sgd", "mse")
    model.fit(X, X[:, :3], verbose=0)


@program("restore-incomplete", on="single")
def saver_with_a_short_list(bug):
    train = session_graph()
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        train(session)
        path = v1.train.Saver().save(session, scratch("model"))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        v1.train.Saver(v1.trainable_variables("out" if bug else None)).restore(session, path)  # HERE
        train(session)


@program("restore-incomplete", on="single")
def another_width_or_a_new_head_of_two_layers(bug):
    network(8, 5, 3).save_weights(scratch("weights.h5"))
    network(8, 7, 3 if bug else 4).load_weights(scratch("weights.h5"), by_name=True, skip_mismatch=True)  # HERE


@correct("restore-incomplete", on="single")
def backbone_of_a_model_that_this_process_has_trained(_):
    old = compiled(network())
    old.fit(X, Y, verbose=0)
    path = tf.train.Checkpoint(backbone=old.layers[0], head=old.layers[1]).save(scratch("checkpoint"))
    new = compiled(network(8, 4))
    tf.train.Checkpoint(backbone=new.layers[0]).restore(path).expect_partial()
    new.fit(X, Y, verbose=0)


@correct("restore-incomplete", on="single")
def weights_file_of_the_newest_keras_for_an_evaluation(_):
    newest = keras if np.__version__.startswith("1.") else tf.keras  # Keras 3.16 cannot save with NumPy 1
    network(keras=newest).save_weights(scratch("model.weights.h5"))
    network(keras=newest).load_weights(scratch("model.weights.h5"))


# ---- weights-reset


@program("weights-reset", on="single")
def initializer_after_the_restore(bug):
    train = session_graph()
    saver = v1.train.Saver()
    initializer = v1.global_variables_initializer()
    with v1.Session() as session:
        session.run(initializer)
        train(session)
        path = saver.save(session, scratch("model"))
    with v1.Session() as session:
        session.run(initializer)
        saver.restore(session, path)
        if bug:
            session.run(initializer)  # HERE
        train(session)


@program("weights-reset", on="single")
def global_step_zeroed_or_recovered(bug):
    train = session_graph()
    saver = v1.train.Saver()
    zero = v1.train.get_global_step().assign(0)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        train(session)
        path = saver.save(session, scratch("model"))
        train(session)
        session.run(zero) if bug else saver.restore(session, path)  # HERE
        train(session)


@program("weights-reset")
def layers_or_only_the_head_drawn_again(bug):
    strategy, model, optimizer = mirrored(tf.keras)

    def draw(number):
        for layer in model.layers[0 if bug else -1 :] if number == 6 else ():
            layer.kernel.assign(tf.keras.initializers.GlorotUniform(seed=1)(layer.kernel.shape))  # HERE

    loop(strategy, descend(model, optimizer), between=draw)


@program("weights-reset", on="single")
def first_weights_put_back_in_every_epoch_or_once(bug):
    model = compiled(network())
    first = model.get_weights()
    for epoch in range(3):
        model.fit(X, Y, verbose=0)
        if bug or epoch == 0:
            model.set_weights(first)  # HERE


@program("weights-reset", on="single")
def iterations_zeroed(bug):
    model = compiled(network(), "adam")
    for _ in range(2):
        model.fit(X, Y, verbose=0)
        if bug:
            model.optimizer.iterations.assign(0)  # HERE
