import os
import zipfile

import pytest

from tfrig.common.errors import InputError, TfrigError
from tfrig.images.requirements import beyond_the_lock, install_requirements, locked_versions, read_lines
from tfrig.images.wheels import Platform, lock_file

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
    assert beyond_the_lock(file, PINNED, {}) == ["pandas<3", "--pre"]


def test_a_conflict_is_refused_with_both_versions(file):
    file.write_text("tensorflow==2.15.0")
    with pytest.raises(InputError, match=r"tensorflow==2\.15\.0, which conflicts with the tensorflow 2\.22\.0"):
        beyond_the_lock(file, PINNED, {})


def test_the_extras_of_a_locked_package_are_still_installed(file):
    file.write_text("requests[socks]")
    assert beyond_the_lock(file, PINNED, {}) == ["requests[socks]"]


def test_another_build_of_a_locked_package_is_refused_and_not_ignored(file):
    file.write_text("tensorflow @ file:///builds/tensorflow-2.15.0.zip")
    with pytest.raises(InputError, match="conflicts"):
        beyond_the_lock(file, PINNED, {})


def test_what_is_no_wheel_is_left_out_with_a_word(file, capsys):
    file.write_text("-e .\n./lib\n./a.whl; os_name == 'posix'")
    assert beyond_the_lock(file, PINNED, {}) == ["./a.whl; os_name == 'posix'"]
    assert capsys.readouterr().err.count("left out") == 2


#: No host that runs the tests is like this.
IMAGE = Platform("aarch64", "3.12.99", glibc_minor=36)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder of wheels that pip's own settings name as the only source. Gives a function that adds one."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "wheels").mkdir()
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = /nonexistent {folder}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def add(name, *requires, version="1.0", tag="py3-none-any"):
        with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
            fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: all"]
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{name}.py", tag)
            wheel.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {line}" for line in requires]))
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")

    return add


def install(file, *lines):
    file.write_text("\n".join(lines))
    folder = install_requirements(file, lock_file(IMAGE.machine, cuda=False), IMAGE)
    return {path.stem: path.read_text() for path in folder.glob("*.py")}


def test_markers_and_wheels_are_the_images_at_every_depth_and_locked_packages_stay_out(file, index):
    there, elsewhere = "python_full_version == '3.12.99'", "python_full_version != '3.12.99'"
    tags = [
        "cp312-cp312-manylinux_2_28_aarch64",
        "cp312-cp312-manylinux_2_39_aarch64",
        "cp311-cp311-manylinux_2_28_x86_64",
    ]
    for tag in tags:
        index("native", tag=tag)
    index("top", f"native; {there}", f"absent; {elsewhere}", "six")
    index("six", version=locked_versions(lock_file(IMAGE.machine, cuda=False).read_text())["six"])
    lines = [f"top; {there} and platform_machine == 'aarch64'", f"missing; {elsewhere}", f"numpy<1; {elsewhere}"]
    assert install(file, *lines) == {"top": "py3-none-any", "native": tags[0]}
    with pytest.raises(InputError, match="conflicts with the numpy"):
        install(file, f"numpy<1; {there}")


@pytest.mark.parametrize(("requires", "named"), [("six<1", "six"), ("nowhere", "nowhere")])
def test_a_dependency_that_cannot_be_met_is_named(file, index, requires, named):
    index("top", requires)
    with pytest.raises(InputError, match=f"(?s)Python 3.12.99 on Linux.*top.*{named}|Python 3.12.99.*{named}.*top"):
        install(file, "top")


def test_the_files_own_options_count(file, index):
    index("top", version="1.0")
    index("top", version="2.0rc1", tag="py312-none-any")
    (file.parent / "old.txt").write_text("top<2.0a0")
    assert install(file, "--pre", "--trusted-host a.invalid", "top") == {"top": "py312-none-any"}
    assert install(file, "--pre", "-c old.txt", "top") == {"top": "py3-none-any"}


def test_a_wheels_extras_and_several_indexes_are_taken_as_pip_takes_them(file, index):
    index("top", "more; extra == 'all'")
    index("more")
    lines = ["-i file:///first", "--index-url file:///second", "./wheels/top-1.0-py3-none-any.whl[all]"]
    assert install(file, *lines).keys() == {"top", "more"}


def test_unreadable_pip_settings_stop_the_download(file, index):
    (file.parent / "pip.conf").write_text("index-url = no section")
    with pytest.raises(TfrigError, match="pip's settings cannot be read"):
        install(file, "--no-index", "private")


def test_a_line_that_is_no_requirement_is_wrong_input(file, index):
    with pytest.raises(InputError, match=r"(?s)no requirement.*top=1\.0") as refusal:
        install(file, "top=1.0")
    assert "`-`" not in str(refusal.value)
