"""Streamed data: the tf.data pipeline of a model file's build_dataset(), which each worker runs for itself.

The trainer builds the pipeline once, so a layer can be adapted on the way, and sends it to the workers as a serialized
graph, which includes its lookup tables. That graph is rewritten so that it can start at any example of any epoch:

- Every worker must see an epoch's examples in the same order, so shuffles are seeded by the epoch, and parallel
  transformations are made deterministic.
- To start within an epoch, a worker skips. The skip goes as early in the pipeline as it can while still giving exactly
  the same examples, so that little of what is skipped gets decoded.
- Other random ops are seeded by the starting position, or each start would repeat the same augmentations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrig.common.errors import InputError
from tfrig_trainer.models.examples import Examples, Shape, flatten_parts
from tfrig_trainer.models.model_errors import calling_model
from tfrig_trainer.training.ledger import Chunk

# The names of dataset ops. Most are matched as prefixes, to include versions such as ShuffleDatasetV3.
_SHUFFLE = "ShuffleDataset"
#: These give one element for each that they take, in the same order.
_ONE_TO_ONE = ("MapDataset", "ParallelMapDataset", "PrefetchDataset", "OptionsDataset")
_FILTERS = ("FilterDataset", "IgnoreErrorsDataset")
_BATCHES = ("BatchDataset", "ParallelBatchDataset")
#: A skip after one of these decodes what it skips, or empties a cache.
_SLOW_TO_SKIP = ("MapDataset", "ParallelMapDataset", "FilterDataset", "CacheDataset")

# The names of the constants that ``StreamGraph.position`` defines.
_EPOCH = "tfrig_epoch"
_START = "tfrig_start"
#: A number that is added to random seeds. It differs for each pair of epoch and start.
_SEED_OFFSET = "tfrig_salt"

#: The shapes of the int64 variables in which Keras's random layers and tf.random.Generator keep their state.
_RANDOM_STATE_SHAPES = ([2], [3])
CALLS_PYTHON = (
    "The model or its data calls Python while it runs (py_function, numpy_function or from_generator), and "
    "workers run only TensorFlow ops. Rewrite that part with ops, or use `tfrig run`."
)


@dataclass(frozen=True)
class Stream(Examples):
    """A split that is read through tf.data. The inherited arrays hold only its first example."""

    dataset: Any = field(kw_only=True)
    #: Only the training split has one, since the trainer reads the others itself.
    graph: "StreamGraph | None" = field(kw_only=True)

    @classmethod
    def open(cls, dataset: Any, split: str) -> "Stream":
        """Check what build_dataset() returned for this split, and read its first example."""
        call = f'build_dataset(path, "{split}")'
        if not _is_example_spec(getattr(dataset, "element_spec", None)):
            raise InputError(
                f"{call} must return a tf.data.Dataset of single examples: x, (x, y) or (x, y, weight). "
                "x and y are each a tensor, or a tuple or a dict of tensors."
            )
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError(f"{call} returned an infinite dataset. Leave out repeat(): --epochs does that.")
        graph = StreamGraph(dataset) if split == "train" else None
        with calling_model():
            first = next(dataset.take(1).batch(1).as_numpy_iterator(), None)
        if first is None:
            raise InputError(f"{call} returned an empty dataset. Check the path given to --data.")
        x, y, weights = keras.utils.unpack_x_y_sample_weight(first)
        return cls(x, y, 1, weights, dataset=dataset, graph=graph)

    def __len__(self) -> int:
        """Return the number of training examples. The other splits are not counted, and give 1."""
        return self.graph.count if self.graph else 1

    def indexes(self, seed: int, chunk: Chunk) -> NDArray[np.int32]:
        """Return as many indexes as the chunk has examples. The worker's own stream decides which those are."""
        return np.arange(chunk.examples, dtype=np.int32)

    def batches(self, size: int) -> Iterator[Sequence[NDArray[Any]]]:
        with calling_model():
            for batch in self.dataset.batch(size).as_numpy_iterator():
                yield _flatten_element(batch)

    def sample(self, count: int) -> Sequence[NDArray[Any]]:
        """Return a batch of the first examples, since a stream has no quick way to any others."""
        return next(self.batches(count))

    def shaped(self, shapes: Sequence[Shape | None]) -> "Stream":
        """Return the stream as it is, or raise an InputError if the model takes other shapes."""
        reshaped = Examples(self.x, self.y, 1).shaped(shapes)
        for given, wanted in zip(flatten_parts(self.x), flatten_parts(reshaped.x), strict=True):
            # Keras itself adds or drops a last axis of size 1. See _adjust_input_rank in
            # https://github.com/keras-team/keras/blob/master/keras/src/models/functional.py
            differs_by_last_axis = given.shape == (*wanted.shape, 1) or wanted.shape == (*given.shape, 1)
            if given.shape != wanted.shape and not differs_by_last_axis:
                raise InputError(
                    f"The model takes examples of shape {wanted.shape[1:]}, and build_dataset() gives "
                    f"{given.shape[1:]}. Reshape them there, and leave out batch()."
                )
        return self

    def batch_layout(self) -> dict[str, Any]:
        """Return a batch's dtypes and shapes, as the keyword arguments of an iterator's raw ops."""
        return {
            "output_types": [tf.as_dtype(array.dtype) for array in self.arrays],
            "output_shapes": [tf.TensorShape([None, *array.shape[1:]]) for array in self.arrays],
        }

    @property
    def pipeline(self) -> bytes:
        """The serialized graph that workers read from, once a ``position`` is appended to it."""
        assert self.graph is not None
        return self.graph.seekable

    def position(self, epoch: int, start: int) -> bytes:
        """Return the bytes that make ``pipeline`` start at this example of this epoch."""
        assert self.graph is not None
        return self.graph.position(epoch, start)

    @property
    def is_slow_to_seek(self) -> bool:
        """Whether a seek is so costly that, after the first epoch, workers read on from wherever they are."""
        return self.graph is not None and self.graph.is_slow_to_seek

    def batched(self, pipeline: Any, batch_size: int) -> Any:
        """Return a worker's data set of batches, from a tensor that holds the pipeline and a position."""
        specs = tuple(tf.TensorSpec(array.shape[1:], array.dtype) for array in self.arrays)
        dataset = tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=pipeline), specs)
        return dataset.batch(batch_size).prefetch(2).with_options(self.dataset.options())


def _flatten_element(element: Any) -> list[Any]:
    """Return the parts of a data set's element, or of its spec, in the order of ``Examples.arrays``."""
    if not isinstance(element, tuple):
        return flatten_parts(element)
    return [part for parts in element for part in flatten_parts(parts)]


def _is_example_spec(spec: Any) -> bool:
    """Return whether an element_spec is that of x, (x, y) or (x, y, weight), made of dense tensors."""
    if isinstance(spec, tuple):
        if len(spec) > 3:
            return False
        if len(spec) == 3 and len(tf.nest.flatten(spec[2])) != 1:
            return False
    parts = _flatten_element(spec)
    return bool(parts) and all(isinstance(part, tf.TensorSpec) for part in parts)


def calls_python(graph: Any) -> bool:
    return any("PyFunc" in node.op for node in _all_nodes(graph))


class StreamGraph:
    """A data set's GraphDef, rewritten to start at any position. A "node" here is a NodeDef of that graph."""

    def __init__(self, dataset: Any) -> None:
        # tf.data has no public way to a data set's graph:
        # https://github.com/tensorflow/tensorflow/blob/master/tensorflow/python/data/ops/dataset_ops.py
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        with calling_model():
            serialized = dataset._as_serialized_graph(strip_device_assignment=True, external_state_policy=policy)
        self._graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        if calls_python(self._graph):
            raise InputError(CALLS_PYTHON)
        self._nodes = {node.name: node for node in self._graph.node}
        #: The node of the pipeline's last transformation.
        self._last = self._node(_return_node(self._graph).input[0])
        self._counts: dict[str, int] = {}
        #: Whether a skip has to decode what it skips, or empties a cache. ``_rewrite`` finds out.
        self.is_slow_to_seek = False
        #: The number of examples in an epoch.
        self.count = self._count(self._last)
        #: With a ``position`` appended, a pipeline that starts there, and then repeats all the data without end.
        self.seekable = self._rewrite()

    def position(self, epoch: int, start: int) -> bytes:
        """Return a serialized graph with what ``seekable`` lacks: the position's constants, and reseeded functions.

        Joining the bytes of two messages merges them: https://protobuf.dev/programming-guides/encoding/#last-one-wins
        """
        seed_offset = int(np.random.SeedSequence([epoch, start]).generate_state(1)[0]) >> 2  # 30 bits
        graph = tf.compat.v1.GraphDef(library=self._graph.library)
        for node in _all_nodes(graph):
            _make_deterministic(node)
            is_seeded = "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
            if is_seeded:
                node.attr["seed2"].i += seed_offset
        _add_constant(graph, epoch, _EPOCH)
        _add_constant(graph, start, _START)
        _add_constant(graph, seed_offset, _SEED_OFFSET)
        serialized: bytes = graph.SerializeToString()
        return serialized

    def _rewrite(self) -> bytes:
        """Return the serialized graph of ``dataset.skip(start).concatenate(dataset.repeat())``, reseeded."""
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._graph)
        graph.ClearField("library")  # ``position`` supplies it, with its own seeds
        has_stateless_random_ops = any(node.op.startswith("StatelessRandom") for node in _all_nodes(self._graph))
        for node in list(graph.node):
            _make_deterministic(node)
            if node.op == "ShuffleDatasetV3":
                _seed_by_epoch(graph, node, seed_input=3, differs_by_epoch=node.attr["reshuffle_each_iteration"].b)
            elif node.op == "RandomDatasetV2":
                _seed_by_epoch(graph, node, seed_input=1, differs_by_epoch=node.attr["rerandomize_each_iteration"].b)
            elif node.op == "AssignVariableOp" and has_stateless_random_ops:
                variable = self._node(node.input[0])
                if _is_random_state(variable):
                    node.input[1] = _add_sum(graph, node.input[1], _SEED_OFFSET)
        rest_of_epoch = self._add_skipping(graph, self._last, [])
        forever = _add_constant(graph, -1)
        repeated = _add_dataset(graph, "RepeatDataset", [self._last.name, forever], like=self._last)
        whole = _add_dataset(graph, "ConcatenateDataset", [rest_of_epoch, repeated], like=self._last)
        return _serialize_returning(graph, whole)

    def _add_skipping(self, graph: Any, node: Any, shuffles: Sequence[Any]) -> str:
        """Add a copy of the pipeline up to ``node``, followed by ``shuffles``, that starts at _START. Return its name.

        This recurses towards the source for as long as the skip can move that way. The skip has to follow the
        shuffles. Their permutation does not depend on the elements, so they can move wherever the skip can.
        """
        if node.op.startswith(_SHUFFLE):
            return self._add_skipping(graph, self._inputs(node)[0], [node, *shuffles])
        if node.op == "AssertCardinalityDataset":  # left out, since the copy is shorter than it asserts
            return self._add_skipping(graph, self._inputs(node)[0], shuffles)
        passable = self._index_preserving_nodes(node)
        if not passable:
            return self._add_skip_after(graph, node, shuffles)
        names = [self._add_skipping(graph, source, shuffles) for source in self._inputs(passable[-1])]
        for passed in reversed(passable):
            names = [_add_copy(graph, passed.name, names).name]
        return names[0]

    def _add_skip_after(self, graph: Any, node: Any, shuffles: Sequence[Any]) -> str:
        """Add copies of ``shuffles`` after ``node``, and then the skip. Return the skip's name."""
        if self._decodes_or_caches(node):
            self.is_slow_to_seek = True
        name = node.name
        for shuffle in shuffles:
            copy = _add_copy(graph, shuffle.name, [name])
            _set_element_types(copy, like=node)
            name = copy.name
        return _add_dataset(graph, "SkipDataset", [name, _START], like=node)

    def _index_preserving_nodes(self, node: Any) -> list[Any]:
        """Return the next nodes, from ``node`` towards the source, whose n-th output comes from their n-th input.

        The list is empty if there are none.
        """
        if node.op.startswith(_ONE_TO_ONE):
            return [node]
        if node.op == "ZipDataset":
            has_equal_lengths = all(self._cardinality(source) == self.count for source in self._inputs(node))
            return [node] if has_equal_lengths else []
        nodes = [node]
        if node.op == "UnbatchDataset":  # as in batch(n).map(parse).unbatch()
            nodes += self._inputs(node)
            while nodes[-1].op.startswith(_ONE_TO_ONE):
                nodes += self._inputs(nodes[-1])
            if not nodes[-1].op.startswith(_BATCHES) or self._drops_remainder(nodes[-1]):
                return []
        elif not node.op.startswith(_FILTERS):
            return []
        drops_nothing = self._count(self._inputs(nodes[-1])[0]) == self.count
        return nodes if drops_nothing else []

    def _decodes_or_caches(self, node: Any) -> bool:
        """Return whether the pipeline up to ``node`` has a map, a filter or a cache."""
        if node.op.startswith(_SLOW_TO_SKIP):
            return True
        data_inputs = [name for name in node.input if not name.startswith("^")]  # "^" marks a control dependency
        return any(self._decodes_or_caches(self._node(name)) for name in data_inputs)

    def _drops_remainder(self, batch: Any) -> bool:
        if batch.op == "BatchDataset":  # the first version of the op has no such flag
            return False
        drop_remainder = self._node(batch.input[-1])
        return bool(tf.make_ndarray(drop_remainder.attr["value"].tensor))

    def _inputs(self, node: Any) -> list[Any]:
        """Return the nodes of the data sets that a transformation reads from."""
        names = node.input if node.op == "ZipDataset" else node.input[:1]
        return [self._node(name) for name in names]

    def _node(self, tensor_name: str) -> Any:
        return self._nodes[tensor_name.partition(":")[0]]

    def _variant(self, node: Any) -> Any:
        """Return the pipeline up to ``node`` as a variant tensor, the form in which dataset ops take it."""
        return tf.raw_ops.DatasetFromGraph(graph_def=_serialize_returning(self._graph, node.name))

    def _cardinality(self, node: Any) -> int:
        return int(tf.raw_ops.DatasetCardinality(input_dataset=self._variant(node)))

    def _count(self, node: Any) -> int:
        """Return the number of elements at ``node``, reading them all if tf.data does not know it."""
        # Transformations that keep the number need not run.
        while node.op.startswith((*_ONE_TO_ONE, _SHUFFLE)):
            node = self._inputs(node)[0]
        if node.name not in self._counts:
            count = self._cardinality(node)
            if count == tf.data.UNKNOWN_CARDINALITY:
                specs = tuple(tf.TensorSpec(None, dtype) for dtype in _element_types(node))
                dataset = tf.data.experimental.from_variant(self._variant(node), specs)
                with calling_model():
                    count = _count_by_reading(dataset)
            self._counts[node.name] = count
        return self._counts[node.name]


def _count_by_reading(dataset: Any) -> int:
    """Count a data set's elements in batches, since calling a function for each takes longer than reading a record."""
    # tf.data calls no function for a map that only selects an argument, unless it has made that map parallel.
    numbers = dataset.enumerate().map(lambda number, _: number, synchronous=True)
    return int(numbers.batch(4096).reduce(np.int64(0), lambda seen, batch: seen + tf.size(batch, tf.int64)))


# Reading and editing a GraphDef. Each function that adds a node returns its name, except for _add_copy.


def _all_nodes(graph: Any) -> list[Any]:
    """Return the graph's nodes, and those of the functions in its library."""
    nodes = list(graph.node)
    for function in graph.library.function:
        nodes += function.node_def
    return nodes


def _return_node(graph: Any) -> Any:
    return next(node for node in graph.node if node.op == "_Retval")


def _serialize_returning(graph: Any, name: str) -> bytes:
    """Serialize the graph as if the node of this name were its result."""
    inputs = _return_node(graph).input
    original = inputs[0]
    inputs[0] = name
    serialized: bytes = graph.SerializeToString()
    inputs[0] = original
    return serialized


def _make_deterministic(node: Any) -> None:
    if "deterministic" in node.attr:
        node.attr["deterministic"].s = b"true"


def _is_random_state(variable: Any) -> bool:
    shape = [dimension.size for dimension in variable.attr["shape"].shape.dim]
    return variable.attr["dtype"].type == tf.int64.as_datatype_enum and shape in _RANDOM_STATE_SHAPES


def _seed_by_epoch(graph: Any, node: Any, seed_input: int, differs_by_epoch: bool) -> None:
    """Make a random data set repeatable, with the epoch added to its seed if it is to differ between epochs."""
    # Seeds of 0 would mean "choose at random", so add 1.
    seed = _add_sum(graph, node.input[seed_input], _add_constant(graph, 1))
    if differs_by_epoch:
        seed = _add_sum(graph, seed, _EPOCH)
    node.input[seed_input] = seed
    # The last input would lead to the original's seed generator. Given a dummy, the op makes one from its seeds:
    # https://github.com/tensorflow/tensorflow/blob/master/tensorflow/core/kernels/data/shuffle_dataset_op.cc
    node.input[-1] = graph.node.add(name=_new_name(graph), op="DummySeedGenerator").name


def _element_types(node: Any) -> list[int]:
    """Return the dtypes of a data set's elements."""
    for key in ("output_types", "Toutput_types"):
        if key in node.attr:
            return list(node.attr[key].list.type)
    return [tf.string.as_datatype_enum]  # only the readers of files name no dtypes, and they give strings


def _set_element_types(node: Any, like: Any) -> None:
    """Declare that a data set's elements have the dtypes of those of ``like``, and unknown shapes."""
    types = _element_types(like)
    node.ClearField("experimental_type")
    node.attr["output_types"].list.type[:] = types
    del node.attr["output_shapes"].list.shape[:]
    node.attr["output_shapes"].list.shape.extend(tf.TensorShape(None).as_proto() for _ in types)


def _new_name(graph: Any) -> str:
    return f"tfrig_{len(graph.node)}"


def _add_constant(graph: Any, value: int, name: str | None = None) -> str:
    node = graph.node.add(name=name or _new_name(graph), op="Const")
    node.attr["dtype"].type = tf.int64.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    return str(node.name)


def _add_sum(graph: Any, first: str, second: str) -> str:
    node = graph.node.add(name=_new_name(graph), op="AddV2", input=[first, second])
    node.attr["T"].type = tf.int64.as_datatype_enum
    return str(node.name)


def _add_dataset(graph: Any, op: str, inputs: list[str], like: Any) -> str:
    node = graph.node.add(name=_new_name(graph), op=op, input=inputs)
    _set_element_types(node, like)
    return str(node.name)


def _add_copy(graph: Any, name: str, inputs: list[str]) -> Any:
    """Add a copy of the node of this name, with its first inputs replaced by these, and return the new node."""
    original = next(node for node in graph.node if node.name == name)
    new_name = _new_name(graph)
    copy = graph.node.add()
    copy.CopyFrom(original)
    copy.name = new_name
    copy.input[: len(inputs)] = inputs
    return copy
