import hashlib
import os
import subprocess
import tarfile
import zipfile

import pytest

from tfrig.common.errors import InputError, TfrigError
from tfrig.environments.interpreter import Interpreter, host_interpreter
from tfrig.environments.virtualenv import install_requirements
from tfrig.plan.requirements_file import read_requirements


def read_lines(file):
    return read_requirements(file).lines


@pytest.fixture
def file(tmp_path):
    return tmp_path / "requirements.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_hashes_and_continuations_are_dropped_in_any_usual_encoding(file, encoding):
    text = "# ours\r\n\r\nsix==1.0 \\\r\n  --hash=sha256:aa \\\r\n  --hash sha256:bb\r\ntqdm  # bars\r\n"
    file.write_text(text + "a @ git+file:///a.git#sha256=cc", encoding)
    assert list(read_lines(file)) == ["six==1.0", "tqdm", "a @ git+file:///a.git#sha256=cc"]


def test_paths_are_relative_to_the_file_that_names_them(file, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    for name, text in {"more.txt": "./a.whl\n-c pins.txt\n--find-links=.", "a.whl": "", "pins.txt": ""}.items():
        (inner / name).write_text(text)
    file.write_text("-r inner/more.txt\ninner")
    assert list(read_lines(file)) == [
        f"file://{inner}/a.whl",
        f"-c {inner}/pins.txt",
        f"--find-links file://{inner}",
        "inner",
    ]


@pytest.mark.parametrize("included", ["absent.txt", "requirements.txt"])
def test_a_missing_or_circular_include_is_refused_by_name(file, included):
    file.write_text(f"-r {included}")
    with pytest.raises(InputError, match=included):
        list(read_lines(file))


@pytest.mark.parametrize(
    ("line", "after"),
    [("-e .", ""), (".", ""), ("--editable=.[a,b]", "[a,b]"), ("./ ; os_name == 'posix'", " ; os_name == 'posix'"),
     ("-e file:.", ""), ("mine[a] @ file://{}", "[a]")],
)  # fmt: skip
def test_a_folder_is_the_current_ones_as_for_pip_and_is_installed_in_place(tmp_path, monkeypatch, line, after):
    (root := tmp_path / "my project" / "requirements").mkdir(parents=True)
    monkeypatch.chdir(root.parent)
    (root.parent / "setup.py").touch()
    (root / "dev.txt").write_text(line.format(root.parent))
    read = read_requirements(root / "dev.txt")
    assert (read.lines, read.projects) == ((f"-e {root.parent.as_uri()}{after}",), (root.parent,))


@pytest.mark.parametrize(("line", "words"), [("-e .", "no pyproject.toml or setup.py"), ("./lib", "there is no")])
def test_a_path_that_is_no_project_is_refused(file, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    file.write_text(line)
    with pytest.raises(InputError, match=words):
        read_requirements(file)


#: No host that runs the tests is like this.
IMAGE = Interpreter(
    version="3.12.99",
    executable="/venv/bin/python",
    real_executable="/bin/python",
    machine="aarch64",
    libc=("glibc", "2.36"),
    folders=["/venv/lib"],
    python_path=[],
    user_base=None,
    packages={"tensorflow_cpu": "2.22.0", "tf_keras": "2.22.0", "six": "1.0", "odd": "1.0-debian+x+y"},
)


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
            wheel.writestr(f"{name}.py", f"{tag!r}")
            wheel.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {line}" for line in requires]))
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")

    return add


def environment(file, *lines, base=IMAGE):
    file.write_text("\n".join(lines))
    return install_requirements(read_requirements(file), base)


def install(file, *lines, **options):
    return {
        path.stem: path.read_text().strip("'")
        for path in environment(file, *lines, **options).folder.glob("lib/*/*/*.py")
    }


@pytest.mark.parametrize("line", ["My_Tool==1.0", "{wheel}", "my-tool @ file://{wheel}"])
def test_a_download_must_have_the_hash_that_its_line_lists(file, index, tmp_path, line):
    index("my_tool", "more")
    index("more")
    wheel = next((tmp_path / "wheels").glob("my_tool*"))
    wrong = f"{line.format(wheel=wheel)} --hash=sha256:{'0' * 64}"
    with pytest.raises(InputError, match="does not have a hash"):
        install(file, wrong)
    right = hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert install(file, f"{line.format(wheel=wheel)} --hash sha256:{right}").keys() == {"my_tool", "more"}
    with pytest.raises(InputError, match="does not have a hash"):  # also once it is in the caches
        install(file, wrong)


def test_what_the_python_has_is_not_fetched_again_but_its_extras_are(file, index):
    assert install(file, "TensorFlow>=2.16", "tf_keras", "tensorflow==1.15; python_version < '3'") == {}
    index("six", "more; extra == 'all'")
    index("more")
    assert install(file, "six[all]").keys() == {"more"}


def test_a_pin_of_another_package_replaces_that_alone_and_says_so(file, index, capsys):
    index("tensorflow_cpu", "six", version="2.22.0")
    index("six", version="0.9")
    assert install(file, "six<1").keys() == {"six"}
    assert "six 0.9 in place of 1.0" in capsys.readouterr().err
    assert not environment(file, "six<1").python("/there").runs_servers


@pytest.mark.parametrize("line", ["tensorflow==2.17.*", "top"])
def test_another_tensorflow_stands_alone_with_its_own_keras_2_and_runs_the_servers(file, index, line):
    for name, *requires, version in [("tensorflow", "six", "2.17.1"), ("six", "1.0"), ("six", "2.0")]:
        index(name, *requires, version=version)
    for version in ("2.17.0", "2.22.0"):
        index("tf_keras", "absent", version=version)
    index("top", "tensorflow<2.18")
    made = environment(file, line)
    assert made.python("/there").runs_servers and not list(made.folder.rglob("*.pth"))
    assert made.contents.packages.items() >= {"tensorflow": "2.17.1", "tf-keras": "2.17.0", "six": "1.0"}.items()


#: A build backend that needs no index. It makes a wheel whose module says how it was installed.
BACKEND = """
import os, zipfile
def build_wheel(folder, *_, editable=False, **__):
    if os.path.exists("broken"):
        raise SystemExit("no compiler for Fortran")
    with zipfile.ZipFile(f"{folder}/mine-2.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(*(("mine.pth", os.getcwd() + "/src") if editable else ("mine.py", "built")))
        wheel.writestr("mine-2.0.dist-info/METADATA", open("PKG-INFO").read())
        wheel.writestr("mine-2.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr("mine-2.0.dist-info/RECORD", "")
    return "mine-2.0-py3-none-any.whl"
def build_editable(folder, *_, **__):
    return build_wheel(folder, editable=True)
"""


@pytest.fixture
def source(tmp_path, index):
    (folder := tmp_path / "mine-2.0" / "src").mkdir(parents=True)
    files = {"backend.py": BACKEND, "PKG-INFO": "Metadata-Version: 2.1\nName: mine\nVersion: 2.0\nRequires-Dist: more"}
    files["pyproject.toml"] = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    for name, text in files.items():
        (folder.parent / name).write_text(text)
    index("more")
    return folder.parent


def release_source(source):
    with tarfile.open(source.parent / "wheels" / "mine-2.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)


def test_a_package_with_only_a_source_release_is_built(file, source):
    release_source(source)
    assert install(file, "mine") == {"mine": "built", "more": "py3-none-any"}


def test_a_failed_build_is_named_with_its_cause_unless_an_older_wheel_does(file, source, index, capsys):
    (source / "broken").touch()
    release_source(source)
    with pytest.raises(TfrigError, match=r"(?s)^mine of .* could not be built.*no compiler for Fortran"):
        install(file, "mine")
    index("mine")
    assert install(file, "mine") == {"mine": "py3-none-any"} and "older wheel" in capsys.readouterr().err


def test_a_project_is_imported_where_it_lies_beside_the_pythons_own_packages_and_an_edit_needs_no_install(file, source):
    base, folders = host_interpreter(os.environ), set()
    for word in ("first", "edited"):
        (source / "src" / "mine.py").write_text(f"WORD = {word!r}")
        folders.add(folder := environment(file, f"-e {source}", base=base).folder)
        command = [folder / "bin" / "python", "-c", "import mine, more, pytest; print(mine.WORD)"]
        assert subprocess.run(command, capture_output=True, text=True).stdout == f"{word}\n"
    assert len(folders) == 1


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
    index("six")
    lines = [f"top; {there} and platform_machine == 'aarch64'", f"missing; {elsewhere}", f"six<1; {elsewhere}"]
    assert install(file, *lines) == {"top": "py3-none-any", "native": tags[0]}


@pytest.mark.parametrize(("requires", "named"), [("six<1", "six"), ("nowhere", "nowhere")])
def test_a_dependency_that_cannot_be_met_is_named(file, index, requires, named):
    index("top", requires)
    with pytest.raises(InputError, match=f"(?s)Python 3.12.99 on Linux.*top.*{named}|Python 3.12.99.*{named}.*top"):
        install(file, "top")


def test_the_files_own_options_count(file, index):
    index("top", version="1.0")
    index("top", version="2.0rc1", tag="py312-none-any")
    (file.parent / "old.txt").write_text("top<2.0a0")
    assert install(file, "--pre", "--trusted-host localhost", "top") == {"top": "py312-none-any"}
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
    with pytest.raises(InputError, match=r"(?s)invalid requirement.*top=1\.0") as refusal:
        install(file, "top=1.0")
    assert "`-`" not in str(refusal.value)


def test_variables_and_repositories_are_read_as_pip_freeze_and_pip_have_them(file, tmp_path, monkeypatch):
    monkeypatch.setenv("WHEELS", str(tmp_path))
    (tmp_path / "a.whl").touch()
    file.write_text("${WHEELS}/a.whl\n-e git+file:///b.git#egg=b\nc --config-settings=d=/e")
    assert read_lines(file) == (
        f"file://{tmp_path}/a.whl",
        "git+file:///b.git#egg=b",
        "c --config-settings=d=/e",
    )
