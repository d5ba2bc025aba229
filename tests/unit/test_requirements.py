import pytest

from tfrig.common.errors import InputError
from tfrig.images.requirements import beyond_the_lock, read_lines

PINNED = {"tensorflow": "2.22.0", "tf-keras": "2.22.0", "requests": "2.32.0"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "requirements.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_hashes_and_continuations_are_dropped_in_any_usual_encoding(file, encoding):
    text = "# ours\r\n\r\nsix==1.0 \\\r\n  --hash=sha256:aa \\\r\n  --hash sha256:bb\r\ntqdm  # bars\r\n"
    file.write_text(text + "a @ file:///a.zip#sha256=cc", encoding)
    assert list(read_lines(file)) == ["six==1.0", "tqdm", "a @ file:///a.zip#sha256=cc"]


def test_paths_are_relative_to_the_file_that_names_them(file, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    for name, text in {"more.txt": "./a.whl\n-c pins.txt\n--find-links=.", "a.whl": "", "pins.txt": ""}.items():
        (inner / name).write_text(text)
    file.write_text("-r inner/more.txt\ninner")
    assert list(read_lines(file)) == [f"{inner}/a.whl", f"-c {inner}/pins.txt", f"--find-links={inner}", "inner"]


@pytest.mark.parametrize("included", ["absent.txt", "requirements.txt"])
def test_a_missing_or_circular_include_is_refused_by_name(file, included):
    file.write_text(f"-r {included}")
    with pytest.raises(InputError, match=included):
        list(read_lines(file))


def test_what_the_lock_meets_is_left_out_and_the_rest_is_kept(file):
    file.write_text("TensorFlow>=2.16\ntf_keras\ntensorflow==1.15; python_version < '3'\npandas<3\n--pre")
    assert beyond_the_lock(file, PINNED) == ["pandas<3", "--pre"]


def test_a_conflict_is_refused_with_both_versions(file):
    file.write_text("tensorflow==2.15.0")
    with pytest.raises(InputError, match=r"tensorflow==2\.15\.0, which conflicts with the tensorflow 2\.22\.0"):
        beyond_the_lock(file, PINNED)


def test_the_extras_of_a_locked_package_are_still_installed(file):
    file.write_text("requests[socks]")
    assert beyond_the_lock(file, PINNED) == ["requests[socks]"]


def test_another_build_of_a_locked_package_is_refused_and_not_ignored(file):
    file.write_text("tensorflow @ file:///builds/tensorflow-2.15.0.zip")
    with pytest.raises(InputError, match="conflicts"):
        beyond_the_lock(file, PINNED)
