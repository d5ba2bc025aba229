"""`duplicate-data`: workers that train on the same batches, or an epoch that misses examples.

The hashes show what the workers trained on, and the stages of their pipelines show why. Some faults are certain from
the stages alone, which matters where augmentation makes every hash differ.
"""

from itertools import combinations

from tfrig.checks.example_streams import (
    MIN_DIFFERENT_EXAMPLES,
    Stream,
    different_examples,
    first_pass_length,
    overlap,
    same_batches,
    streams_by_worker,
)
from tfrig.checks.outcome import Failed, NotChecked, Outcome, Passed, Probed, count_of, some_of
from tfrig.common.evidence import PipelineStage, SourceLine

#: Workers that share this much of a pass each read the whole data.
WHOLE_SHARE = 0.9
_SHARD = (
    "Give each worker its own shard. In a dataset function, call `dataset.shard(context.num_input_pipelines, "
    "context.input_pipeline_id)`. Elsewhere, pass the number of workers and this task's index."
)


class Layout:
    """The training pipeline of each copy of the script. Those of a coordinator's workers are all the chief's."""

    def __init__(self, run: Probed) -> None:
        self.copies = [copy.pipelines[0].stages for copy in run.trainers.values() if copy.pipelines]
        if len({tuple(stage.kind for stage in stages) for stages in self.copies}) > 1:
            self.copies = []  # the workers' pipelines cannot be compared stage by stage
        self.stages = self.copies[0] if self.copies else []
        #: The places of the stages that give each worker a part.
        self.shards = [place for place, stage in enumerate(self.stages) if (stage.shards or 0) > 1]

    def find(self, kind: str) -> PipelineStage | None:
        return next((stage for stage in self.stages if stage.kind == kind), None)

    def source_line(self) -> SourceLine | None:
        return next((stage.line for stage in self.stages if stage.line), None)

    def indexes(self, place: int) -> set[int | None]:
        return {stages[place].index for stages in self.copies}

    def has_one_order(self, place: int) -> bool:
        orders = {stages[place].order for stages in self.copies}
        return len(orders) == 1 and None not in orders

    def disagreeing_shuffle(self) -> PipelineStage | None:
        """Return a shuffle that gives each worker another order, before a shard that is taken by position."""
        if not self.shards or self.stages[self.shards[0]].may_shard_files:
            return None
        places = [place for place in range(self.shards[0]) if self.stages[place].kind == "Shuffle"]
        return next((self.stages[place] for place in places if not self.has_one_order(place)), None)

    def is_partition(self) -> bool:
        """Return whether the workers take different parts of one list, so that any shared example is a repeated row."""
        has_own_parts = any(len(self.indexes(place)) == len(self.copies) > 1 for place in self.shards)
        return has_own_parts and self.has_one_order(0) and not self.disagreeing_shuffle()


def check(run: Probed) -> Outcome:
    streams = streams_by_worker(run)
    if not streams:
        return NotChecked("The steps take no batch from tf.data, their arguments or their feeds.")
    if len(streams) < 2:
        return NotChecked("Only one worker trained.")
    layout = Layout(run)
    failure = _starved_worker(run, streams, layout) or _same_batches(run, streams, layout)
    failure = failure or _wrong_shards(streams, layout) or _overlap(run, streams, layout)
    if failure:
        return failure
    if min(map(different_examples, streams.values())) < MIN_DIFFERENT_EXAMPLES:
        return NotChecked(
            f"Fewer than {MIN_DIFFERENT_EXAMPLES} examples could be told apart: they are equal, or ragged or sparse."
        )
    batches = sum(map(len, streams.values()))
    return Passed(f"The {len(streams)} workers trained on different batches: {batches:,} were compared.")


def _starved_worker(run: Probed, streams: dict[str, Stream], layout: Layout) -> Failed | None:
    starved = [worker for worker, stream in streams.items() if not any(batch.examples for batch in stream)]
    if not starved or len(starved) == len(streams):
        return None
    return Failed(
        f"{some_of(starved)} got only empty batches, in {count_of(len(streams[starved[0]]), 'step')}.",
        "There are fewer files or parts than workers. Split the data into more files, or shard it by example.",
        (layout.stages[layout.shards[0]].line if layout.shards else None) or run.step_line,
        starved[0],
    )


def _same_batches(run: Probed, streams: dict[str, Stream], layout: Layout) -> Failed | None:
    for first, second in combinations(streams, 2):
        if same := same_batches(streams[first], streams[second]):
            batches, shown_by = same
            evidence = f"{first} and {second} trained on the same {shown_by} in the same order, in all of their first "
            cause, advice, line = _cause_of_same_data(run, layout)
            return Failed(f"{evidence}{count_of(batches, 'batch')}. {cause}", advice, line or run.step_line)
    return None


def _cause_of_same_data(run: Probed, layout: Layout) -> tuple[str, str, SourceLine | None]:
    """Return a sentence on why workers read the same data, the cure and the line."""
    shard = layout.find("Shard")
    automatic = layout.find("AutoShard")
    shuffle = layout.find("Shuffle")
    if shard and layout.shards and len(layout.indexes(layout.shards[0])) < len(layout.copies):
        return "They take the same shard.", _SHARD, shard.line
    if automatic and automatic.is_off:
        advice = "Set auto_shard_policy to DATA or FILE, or call `dataset.shard` with each worker's own index."
        return "Automatic sharding is off.", advice, automatic.line or layout.source_line()
    if run.is_synchronous:
        cause = "" if layout.shards else "Nothing shards the data."
        return cause, _SHARD, shard.line if shard else layout.source_line()
    if shuffle and shuffle.order:
        cause = "tf.random.set_seed gives" if shuffle.seed_line else "One seed gives"
        advice = "With parameter servers, each worker should shuffle all the data differently: leave out that seed."
        return f"{cause} every worker's shuffle the same order.", advice, shuffle.seed_line or shuffle.line
    advice = "With parameter servers, each worker reads all the data"
    if shard and shard.shards == 1:
        advice += ", since the input context has a single pipeline and so `shard` does nothing"
    advice += ". Shuffle it without a seed, so their orders differ."
    cause = "Nothing shuffles the data." if layout.stages and not shuffle else ""
    return cause, advice, shard.line if shard else layout.source_line()


def _wrong_shards(streams: dict[str, Stream], layout: Layout) -> Failed | None:
    """Return a fault that is certain from the pipelines' stages."""
    if len(layout.copies) < 2 or not layout.shards:
        return None
    shard = layout.stages[layout.shards[0]]
    if shuffle := layout.disagreeing_shuffle():
        seed = "a seed that differs between workers" if shuffle.order else "no seed"
        return Failed(
            f"The data is shuffled with {seed}, and then sharded. So each worker shards a different order, and "
            f"an epoch repeats some examples and misses others. {_overlap_text(streams)}".strip(),
            "Give that shuffle one seed on all workers, or shard first and shuffle afterwards. `list_files` shuffles "
            "too, unless it is given shuffle=False.",
            shuffle.line,
        )
    if shard.kind == "Shard" and layout.stages[layout.shards[-1]].kind == "AutoShard":
        return Failed(
            f"The data is sharded by hand and then again by the strategy, so only 1 in {len(layout.copies)} of the "
            "examples is trained on.",
            "Leave out `shard`, or set the dataset's auto_shard_policy to OFF.",
            shard.line,
        )
    taken = layout.indexes(layout.shards[0])
    if None not in taken and len(taken) < (shard.shards or 0):
        return Failed(
            f"The data is cut into {shard.shards} shards, and the workers take only {len(taken)} of them. The rest is "
            "never trained on.",
            _SHARD,
            shard.line,
        )
    return None


def _overlap(run: Probed, streams: dict[str, Stream], layout: Layout) -> Failed | None:
    """Return a failure if workers share examples within an epoch, unless each is meant to sample the whole data."""
    (_, first), (_, second), *_ = streams.items()
    found = overlap(first, second)
    if not found or layout.is_partition():
        return None
    evidence = _overlap_text(streams)
    if layout.shards:
        advice = "Shard data that has the same order on all workers: seed any shuffle before that, and sort any files."
        return Failed(f"{evidence} So an epoch misses other examples.", advice, layout.source_line() or run.step_line)
    if not run.is_synchronous or any(stage.is_endless for stage in layout.stages):
        return None
    if layout.stages:
        cause, advice, line = _cause_of_same_data(run, layout)
        return Failed(f"{evidence} {cause}", advice, line or run.step_line)
    has_whole_pass = first_pass_length(first) < len(first)
    if has_whole_pass and found.shared < WHOLE_SHARE * found.examples:
        advice = "Split data that has the same order on all workers: give any shuffle before that one seed."
        return Failed(f"{evidence} So an epoch misses other examples.", advice, run.step_line)
    return None


def _overlap_text(streams: dict[str, Stream]) -> str:
    (first, first_stream), (second, second_stream), *_ = streams.items()
    found = overlap(first_stream, second_stream)
    if not found:
        return ""
    return f"Of the first {found.examples:,} examples of {first}, {second} also trained on {found.shared:,}."
