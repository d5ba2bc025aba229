"""The reference pages match the code, and the links of all pages lead somewhere."""

import inspect
import re
import runpy
import subprocess
from collections import Counter
from dataclasses import fields
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import tfrig
from rig import REPOSITORY
from tfrig import pytest_plugin
from tfrig.bench.results import Benchmark
from tfrig.cluster import ClusterStatus
from tfrig.common.job import TrainSettings
from tfrig.common.protocol import TENSORFLOW_ENVIRONMENT
from tfrig.common.run_folder import RunFolder
from tfrig.common.stacks import Snapshot
from tfrig.common.timeline import Timeline
from tfrig.doctor import Diagnosis
from tfrig.findings.speedup import Sweep
from tfrig.labs import LabResult
from tfrig.options import SweepOptions, declared

REFERENCE = REPOSITORY / "docs" / "reference"
MARKDOWN = MarkdownIt().enable("table")


def section(page, heading):
    """Return the text under a reference page's second-level heading."""
    text = (REFERENCE / page).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def code_spans(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def first_column(text):
    """Return the code spans in the first column of the text's tables."""
    return code_spans("\n".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)))


def tracked(*patterns):
    command = ["git", "ls-files", "--", *patterns, ":!tests/stored"]
    listing = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True, timeout=60)
    return [REPOSITORY / name for name in listing.stdout.splitlines()]


def test_the_command_reference_is_up_to_date():
    generator = runpy.run_path(str(REPOSITORY / "docs" / "generate_commands.py"))
    assert (REFERENCE / "commands.md").read_text() == generator["updated_page"](), "Run `make docs`."


def test_make_help_names_every_target():
    makefile = (REPOSITORY / "Makefile").read_text()
    targets = set(re.search(r"^\.PHONY: (.*)", makefile, re.MULTILINE)[1].split()) - {"help", "other-python"}
    listed = ", ".join(re.findall(r"@echo '  make ([\w-]+(?:, [\w-]+)*)", makefile))
    assert set(listed.split(", ")) == targets


def test_the_variables_page_has_exactly_the_variables_in_the_code():
    source = "".join(path.read_text() for path in tracked("tfrig/*.py", "ps/*.py", "trainer/*.py", "compose/*.yaml"))
    page = (REFERENCE / "variables.md").read_text()
    documented = first_column(page)
    own_variable = r"\bTFRIG_(?!TEST_)[A-Z_]+"
    assert set(re.findall(own_variable, " ".join(documented))) == set(re.findall(own_variable, source))
    assert set(TENSORFLOW_ENVIRONMENT) <= documented


def json_keys(model):
    """Return the keys of a model's JSON, at any depth, except those of a result within another document."""
    schema = model.model_json_schema(mode="serialization")
    nested = schema.get("$defs", {})
    if "Result" in nested:
        for name in ["Result", *tfrig.Result.model_json_schema()["$defs"]]:
            del nested[name]
    return {key for part in (schema, *nested.values()) for key in part.get("properties", {})}


@pytest.mark.parametrize(
    ("heading", "model"),
    [
        ("The result", tfrig.Result),
        ("sweep", Sweep),
        ("status", ClusterStatus),
        ("doctor", Diagnosis),
        ("stacks", Snapshot),
        ("lab", LabResult),
        ("bench", Benchmark),
    ],
)
def test_the_json_page_has_every_key_and_no_others(heading, model):
    text = section("json.md", heading)
    assert json_keys(model) - code_spans(text) == set()
    assert first_column(text.partition("### config")[0]) - json_keys(model) == set()


def test_the_json_page_has_the_training_settings_and_the_outline_of_the_timeline():
    assert {field.name for field in fields(TrainSettings)} <= code_spans(section("json.md", "The result"))
    assert first_column(section("json.md", "timeline.json")) == set(Timeline.model_fields)


def test_the_json_page_has_every_lasting_file_of_a_run():
    folder = RunFolder(Path())
    paths = [getattr(folder, name) for name, value in vars(RunFolder).items() if isinstance(value, property)]
    lasting = {path.name for path in paths if not str(path).startswith(".")}
    assert lasting - {span.rstrip("/") for span in code_spans(section("json.md", "The run folder"))} == set()


def call_text(name, function):
    """Return a function as the API page writes it: without types, and with **keywords for the options of a run."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    if not hasattr(function, "__signature__"):
        shown = parameters
    else:
        shown = [one for one in parameters if one.name not in declared(SweepOptions)]
        shown.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
    untyped = inspect.Signature([one.replace(annotation=one.empty) for one in shown])
    return name + str(untyped).replace("'", '"')


@pytest.mark.parametrize("owner", [tfrig.Cluster, tfrig.Run, tfrig.Result])
def test_the_api_page_has_exactly_the_public_members_with_their_signatures(owner):
    public = {name: value for name, value in vars(owner).items() if not name.startswith(("_", "model_"))}
    members = {name if isinstance(value, property) else call_text(name, value) for name, value in public.items()}
    assert first_column(section("api.md", owner.__name__).partition("###")[0]) == members


def test_the_api_page_has_every_public_name_keyword_and_fixture():
    spans = code_spans((REFERENCE / "api.md").read_text())
    calls = {call_text(name, getattr(tfrig, name)) for name in ("Cluster", "assert_correct", "assert_balanced")}
    assert {*tfrig.__all__, *calls} - spans == set()
    assert set(declared(SweepOptions)) - {span.partition("=")[0] for span in spans} == set()
    fixtures = {name for name in vars(pytest_plugin) if name.startswith("tfrig_")}
    assert first_column(section("api.md", "pytest fixtures")) == fixtures


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    counts = Counter()
    for position, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[position + 1].children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{number}" if number else slug for slug, count in counts.items() for number in range(count)}


def broken_links(page):
    """Return the page's relative links and images whose file or heading does not exist."""
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    addresses = [token.attrGet("href") or token.attrGet("src") for token in inline]
    broken = []
    for address in filter(None, addresses):
        link = urlsplit(address)
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        names_heading = link.fragment and target.suffix == ".md"
        if not target.exists() or (names_heading and unquote(link.fragment) not in anchors(target)):
            broken.append(address)
    return broken


def test_the_link_check_finds_a_missing_file_image_or_heading(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Why `--on`?\n[a](#why---on) [b](a.md#why) [c](b.md) ![d](d.png) `[e](e.md)` [f](https://f.test)")
    assert broken_links(page) == ["a.md#why", "b.md", "d.png"]


def test_every_relative_link_leads_to_a_file_and_a_heading():
    pages = tracked("*.md")
    assert REPOSITORY / "README.md" in pages
    broken = [f"{page.relative_to(REPOSITORY)}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)
