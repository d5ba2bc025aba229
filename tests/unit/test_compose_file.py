import pytest

from tfrig.common.errors import InputError
from tfrig.plan.compose_file import PACKAGED, SIZE_LIMIT_BYTES, find_compose_file, read_compose_file

OURS = """\
services:
  ps: {labels: {tfrig.owner: ""}}
  trainer: {labels: [tfrig.owner=]}
  worker:
    labels: {tfrig.owner: ""}
    scale: 3
"""
THEIRS = "services: {ps: {image: a}, worker: {image: b}, trainer: {image: c}}\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_compose_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_scales_are_read_whatever_editor_saved_the_file(read, encoding, newline):
    assert read(OURS.replace("\n", newline).encode(encoding)).scales == {"ps": 1, "worker": 3}


@pytest.mark.parametrize("scale", ["0", "-1", "2.5", "two", "true", "${WORKERS}", ""])
def test_a_scale_that_is_no_plain_number_of_workers_is_refused(read, scale):
    with pytest.raises(InputError, match=r"mine\.yaml gives worker the scale .* 1 or more"):
        read(OURS.replace("scale: 3", f"scale: {scale}"))


def test_an_enormous_scale_is_refused(read):
    with pytest.raises(InputError, match="over 20 digits"):
        read(OURS.replace("scale: 3", f"scale: {'9' * 400}"))


def test_the_ps_may_be_scaled_to_zero(read):
    assert read(OURS.replace("ps: {", "ps: {scale: 0, ")).scales["ps"] == 0


@pytest.mark.parametrize(("value", "pool"), [("2-5", "2-5"), ("0", "0"), ('""', None), ("${TFRIG_CPUS:-}", None)])
def test_only_a_cpuset_that_is_written_out_is_the_pool(read, value, pool):
    assert read(f"{OURS}    cpuset: {value}\n").cpuset == pool


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(OURS.replace("    scale", "\tscale"), "not valid YAML at line 6", id="a tab"),
        pytest.param(OURS + "x-edited: 2025-02-30\n", "not valid YAML", id="a date that does not exist"),
        pytest.param(b"\x89PNG\0\0", "it is not text", id="binary"),
        pytest.param(b"#" * (SIZE_LIMIT_BYTES + 1), "larger than 1 MiB", id="huge"),
        pytest.param("", "no service ps", id="empty"),
        pytest.param("services: [ps]", "no service ps", id="a list"),
        pytest.param(OURS.replace("worker", "workers"), "no service worker", id="renamed"),
        pytest.param(THEIRS, "no service ps with the label tfrig.owner", id="someone else's"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_fault(read, text, message):
    with pytest.raises(InputError, match=rf"mine\.yaml .*{message}"):
        read(text)


def test_the_local_file_is_the_default_only_if_it_is_tfrigs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_compose_file(None) == PACKAGED
    local = tmp_path / "compose" / "compose.yaml"
    local.parent.mkdir()
    local.write_text(THEIRS)
    assert find_compose_file(None) == PACKAGED
    local.write_text(OURS)
    assert find_compose_file(None) == local.resolve()
