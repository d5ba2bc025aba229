"""Imports run one way, and each part knows only what it should."""

import ast
import subprocess
import sys

import pytest

from rig import REPOSITORY

#: A part may import those before it.
LAYERS = [
    *(
        f"tfrig.{part}"
        for part in [
            "common",
            "host",
            "data",
            "checks",
            "findings",
            "report",
            "runs",
            "options",
            "plan",
            "environments",
            "runtimes",
            "testing",
            "run",
            "sweep",
            "cluster",
            "doctor",
            "labs",
            "bench",
            "cli",
        ]
    ),
    "tfrig.pytest_plugin",
    "tfrig.__main__",
]
TRAINER_LAYERS = [
    "tfrig.common",
    "tfrig_ps",
    *(
        f"tfrig_trainer.{part}"
        for part in [
            "channel",
            "profile_recorder",
            "recorder",
            "nodes",
            "training",
            "models",
            "graphs",
            "scripts",
            "training_run",
            "run_job",
            "service",
            "__main__",
        ]
    ),
]
SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts): ast.parse(path.read_text())
    for root, package in (
        (REPOSITORY, "tfrig"),
        (REPOSITORY / "ps", "tfrig_ps"),
        (REPOSITORY / "trainer", "tfrig_trainer"),
    )
    for path in (root / package).rglob("*.py")
}


def within(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def imports(*packages):
    """(module, what it imports), also from inside functions."""
    for module in (module for module in SOURCES if within(module, *packages) and module != "tfrig.__init__"):
        for node in ast.walk(SOURCES[module]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
                yield from ((module, name) for name in names if name != "tfrig.__version__")


@pytest.mark.parametrize("layers", [LAYERS, TRAINER_LAYERS], ids=["host", "containers"])
def test_imports_run_one_way(layers):
    for number, layer in enumerate(layers):
        ours = [pair for pair in imports(layer) if pair[1].startswith("tfrig")]
        assert [pair for pair in ours if not within(pair[1], *layers[: number + 1])] == []


def test_every_module_is_in_a_layer():
    outside = {module for module in SOURCES if not within(module, *LAYERS, *TRAINER_LAYERS)}
    assert outside == {"tfrig.__init__", "tfrig_trainer.__init__"}


def test_the_command_line_only_calls_the_api_and_prints():
    allowed = (
        "tfrig.cluster",
        "tfrig.run",
        "tfrig.doctor",
        "tfrig.options",
        "tfrig.findings.CODES",
        "tfrig.findings.CODES_OF_COMMAND",
        "tfrig.host.machine_checks.check_system",
        "tfrig.runs.explain.report_runs",
        "tfrig.runs.folders.current_run",
        "tfrig.runs.folders.saved_ids",
        "tfrig.runtimes.remote.serve",
        "tfrig.labs",
        "tfrig.bench",
        "tfrig.cli",
        "tfrig.common",
        "tfrig.host.console",
        "tfrig.common.text",
        "tfrig.report.checklist.check_verdict",
        "tfrig.report.checklist.is_correct",
        "tfrig.runs.listing.runs_table",
        "tfrig.report.summary",
        "tfrig.report.sweep_table",
    )
    assert [
        pair for pair in imports("tfrig.cli") if pair[1].startswith("tfrig") and not within(pair[1], *allowed)
    ] == []
    nodes = [node for module, tree in SOURCES.items() if within(module, "tfrig.cli") for node in ast.walk(tree)]
    private = [ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_" and n.attr[1] != "_"]
    assert [name for name in private if not name.startswith(("self.", "os."))] == []


def test_only_its_runtime_and_the_images_know_docker():
    knowing = {module for module, name in imports("tfrig") if within(name, "docker", "tfrig.runtimes.docker")}
    assert knowing and all(within(module, "tfrig.runtimes.docker", "tfrig.environments") for module in knowing)


def test_the_loop_needs_no_tensorflow():
    code = "import sys, tfrig_trainer.training.loop; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code], timeout=60) == 0
