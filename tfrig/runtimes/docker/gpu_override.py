"""The Compose files that reserve GPUs for the workers."""

from pathlib import Path

import yaml

from tfrig.common.errors import InputError
from tfrig.runtimes.docker.additions import write_override
from tfrig.runtimes.docker.machine import Machine

#: The variable that holds the reserved GPUs' UUIDs, with commas between.
GPU_IDS = "TFRIG_GPU_IDS"


def write_gpu_overrides(folder: Path, machine: Machine, template: Path, gpus: str) -> tuple[Path, Path]:
    """A copy of ``template`` in which each GPU is an item of device_ids, which no variable can make it.

    Engine 29.2 takes an item with commas as one invalid name. The second file keeps each agent to these GPUs.
    """

    def expand(node: yaml.Node) -> None:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value == "device_ids" and isinstance(value, yaml.SequenceNode):
                value.value = [new for item in value.value for new in (ids() if GPU_IDS in str(item.value) else [item])]
            expand(value)
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            expand(item)

    def ids() -> list[yaml.Node]:
        return [yaml.ScalarNode("tag:yaml.org,2002:str", name) for name in machine.device_ids(gpus.split(","))]

    try:
        document = yaml.compose(template.read_bytes())  # as nodes, which keep Compose's own tags
        if document is None:
            raise InputError(f"{template} is empty. Remove it, and the packaged one is used.")
        expand(document)
        (copy := folder / template.name).write_text(yaml.serialize(document), "utf-8")
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{template} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    return copy, write_override(folder / "gpus.json", {"worker": {"environment": {"CUDA_VISIBLE_DEVICES": gpus}}})
