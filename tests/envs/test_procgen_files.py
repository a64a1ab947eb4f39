"""Getting the official library: with real pip and uv, from a package index on loopback."""

import io
import json
import os
import shutil
import signal
import subprocess
import zipfile

import pytest
from new_machine import PLAY, UV, Index, Machine
from support import PROCGEN_WHEEL, ROOT, wait_until

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif(not PROCGEN_WHEEL, reason="Procgen has no wheel for this CPU"),
]
FETCHING = "Fetching Procgen 0.10.7"


@pytest.fixture
def index():
    serving = Index()
    yield serving
    serving.stop()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, hide=["envpool"])


@pytest.fixture(params=["pip", "uv"])
def online(request, tmp_path, index):
    """A machine whose own installer is set to use `index`."""
    machine = Machine(tmp_path, uv=request.param == "uv", hide=["envpool"])
    if request.param == "uv":
        machine.allow_fetching(UV=UV, UV_DEFAULT_INDEX=index.url, UV_HTTP_RETRIES=0)
    else:
        machine.allow_fetching(PIP_INDEX_URL=index.url, PIP_RETRIES=1)
    return machine


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The official Python package, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(PROCGEN_WHEEL) as archive:
        archive.extractall(folder)
    return folder / "procgen"


def kept(store):
    return sorted(path.name for path in store.iterdir() if not path.name.endswith(".lock"))


def doctor(machine, **variables):
    return json.loads(machine.cli("doctor", "--json", **variables).stdout)


def test_the_first_use_fetches_with_one_line_and_keeps_only_what_is_needed(online, index):
    first = online.play()
    [line] = first.stderr.splitlines()
    assert first.stdout == "procgen\n"
    assert line.startswith(FETCHING)
    [copy] = kept(online.store)
    assert kept(online.store / copy) == ["LICENSE", "data", "sizes.json"]
    assert kept(online.home / ".cache") == ["seedsched"]

    index.stop()
    assert online.play().stderr == ""


def test_processes_that_start_at_once_fetch_once(machine, index):
    machine.allow_fetching(PIP_INDEX_URL=index.url)
    install = "from seedsched.envs.engines.libenv import load; print(load()[1])"
    processes = [machine.start("-c", install) for _ in range(8)]
    answers = [process.communicate() for process in processes]
    [assets] = {out.strip() for out, _ in answers}
    assert assets.startswith(str(machine.store))
    assert "".join(errors for _, errors in answers).count("\n") == 1
    assert index.downloads == 1


def test_a_fetch_that_was_killed_leaves_nothing_behind(online, index):
    index.flowing.clear()
    with online.start("-c", PLAY) as process:
        wait_until(lambda: index.downloads)
        os.killpg(process.pid, signal.SIGKILL)
    index.flowing.set()
    assert online.play().stdout == "procgen\n"
    assert len(kept(online.store)) == 1


def test_a_copy_that_lost_a_picture_is_fetched_anew(machine, index):
    machine.cli("install-procgen", PROCGEN_WHEEL)
    next(machine.store.rglob("alienBeige_stand.png")).unlink()
    machine.allow_fetching(PIP_INDEX_URL=index.url)
    assert FETCHING in machine.play().stderr


@pytest.mark.parametrize(
    ("name", "where"), [("libenv.so", ()), ("alienBeige_stand.png", ("--in-env",))]
)
def test_a_copy_with_one_wrong_byte_is_repaired_where_it_is(machine, index, name, where):
    machine.cli("install-procgen", *where, PROCGEN_WHEEL)
    machine.allow_fetching(PIP_INDEX_URL=index.url)
    assert machine.cli("install-procgen").stderr == ""
    assert index.downloads == 0

    store = machine.env / "share" if where else machine.store
    path = next(store.rglob(name))
    original = path.read_bytes()
    path.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    assert "is damaged" in machine.cli("install-procgen").stderr
    assert path.read_bytes() == original


def test_a_damaged_package_is_not_called_ready(tmp_path, package):
    machine = Machine(tmp_path, hide=["envpool"])
    site = next(machine.env.glob("lib/*/site-packages"))
    shutil.copytree(package.parent, site, dirs_exist_ok=True)
    named = {"SEEDSCHED_PROCGEN_DIR": site / "procgen"}
    assert "is ready" in machine.cli("install-procgen", **named).stdout
    next(site.rglob("alienBeige_stand.png")).write_bytes(b"")
    assert "--force-reinstall" in machine.refused("install-procgen", **named)


def test_a_named_folder_that_lacks_pictures_is_refused_until_it_is_filled(machine, package):
    named = {"SEEDSCHED_PROCGEN_DIR": shutil.copytree(package, machine.home / "procgen")}
    shutil.rmtree(machine.home / "procgen/data/assets/kenney")
    assert "with all its pictures" in machine.run("-c", PLAY, status=1, **named).stderr
    machine.cli("install-procgen", PROCGEN_WHEEL, **named)
    assert machine.play(**named).stdout == "procgen\n"


@pytest.mark.parametrize("setting", ["uv.toml", "pip.conf", "a variable of uv's, without uv"])
def test_in_uvs_environments_each_way_to_name_an_index_works(tmp_path, index, setting):
    machine = Machine(tmp_path, uv=True)
    # Whatever ignores the setting goes to a proxy that is not there, not to a real index.
    machine.allow_fetching(UV=UV, https_proxy="http://127.0.0.1:9")
    if setting == "uv.toml":
        (machine.home / setting).write_text(f'[[index]]\nurl = "{index.url}"\ndefault = true\n')
    elif setting == "pip.conf":
        (machine.home / setting).write_text(f"[global]\nindex-url = {index.url}\n")
        machine.variables["PIP_CONFIG_FILE"] = str(machine.home / setting)
    else:
        machine.variables |= {"UV": "no-uv", "UV_DEFAULT_INDEX": f"mirror={index.url}"}
    assert "is ready" in machine.cli("install-procgen").stdout
    assert index.downloads


def test_no_network_names_the_cause_and_the_fix(online, index):
    index.stop()
    message = online.refused("install-procgen")
    assert "onnection refused" in message
    assert "seedsched install-procgen WHEEL" in message
    assert kept(online.store) == []


def test_a_download_with_a_wrong_checksum_installs_nothing(online, index):
    altered = io.BytesIO(index.wheel)
    with zipfile.ZipFile(altered, "a") as archive:
        archive.comment = b"repacked"
    index.wheel = altered.getvalue()
    assert "wrong checksum" in online.refused("install-procgen")
    assert kept(online.store) == []


def test_a_wheel_file_that_is_cut_short_installs_nothing(online, index, tmp_path):
    wheel = tmp_path / PROCGEN_WHEEL.name
    wheel.write_bytes(index.wheel[:1000])
    assert "pip download" in online.refused("install-procgen", wheel)
    assert kept(online.store) == []


def test_a_read_only_home_names_a_fix_that_works(machine, tmp_path):
    mount = 'mount --bind -o ro "$HOME" "$HOME" && exec "$@"'
    read_only = ["unshare", "--mount", "sh", "-c", mount, "-"]
    if not shutil.which("unshare") or subprocess.call([*read_only, "true"], env=machine.variables):
        pytest.skip("needs a mount namespace")
    message = machine.refused("install-procgen", PROCGEN_WHEEL, prefix=read_only)
    assert "Read-only file system" in message
    assert "SEEDSCHED_PROCGEN_DIR" in message

    fixed = {"prefix": read_only, "SEEDSCHED_PROCGEN_DIR": tmp_path / "elsewhere"}
    machine.cli("install-procgen", PROCGEN_WHEEL, **fixed)
    assert machine.play(**fixed).stdout == "procgen\n"


def test_a_missing_glib_names_the_system_package(machine, package, tmp_path):
    (tmp_path / "assets").symlink_to(package / "data/assets")
    library = (package / "data/prebuilt/libenv.so").read_bytes()
    (tmp_path / "libenv.so").write_bytes(library.replace(b"libglib-2.0.so.0", b"libglib-2.0.so.9"))
    message = machine.refused("install-procgen", SEEDSCHED_PROCGEN_DIR=tmp_path)
    assert "apt-get install libglib2.0-0" in message
    problems = doctor(machine, SEEDSCHED_PROCGEN_DIR=tmp_path)["problems"]
    assert problems == [message[len("error: ") :]]


def test_with_fetching_off_train_says_so_and_writes_nothing(machine, index):
    train = ("train", ROOT / "examples/demo.yaml", "--out", "run")
    assert "seedsched install-procgen" in machine.refused(*train, PIP_INDEX_URL=index.url)
    assert index.downloads == 0
    assert not (machine.home / "run").exists()


def test_a_copy_in_the_environment_serves_any_home(machine, tmp_path):
    machine.cli("install-procgen", "--in-env", PROCGEN_WHEEL)
    assert machine.play(HOME=tmp_path / "another").stdout == "procgen\n"
    assert not machine.store.exists()


@pytest.mark.parametrize("named", [".", "procgen", "procgen/.build/relwithdebinfo"])
def test_a_source_build_may_be_named_by_any_of_its_folders(machine, package, tmp_path, named):
    build = tmp_path / "source/procgen/.build/relwithdebinfo"
    shutil.copytree(package / "data/prebuilt", build)
    (tmp_path / "source/procgen/data").mkdir()
    (tmp_path / "source/procgen/data/assets").symlink_to(package / "data/assets")
    assert machine.play(SEEDSCHED_PROCGEN_DIR=tmp_path / "source" / named).stdout == "procgen\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"SEEDSCHED_PROCGEN_DIR": "nowhere"}, "nowhere, which does not hold"),
        ({"SEEDSCHED_PROCGEN_DIR": PROCGEN_WHEEL}, "is a file; name a folder"),
        ({"SEEDSCHED_PROCGEN_FETCH": "sometimes"}, "should be 0 or 1"),
    ],
)
def test_a_wrong_setting_is_refused(machine, variables, message):
    assert message in machine.run("-c", PLAY, status=1, **variables).stderr


def test_a_machine_with_no_wheel_and_no_envpool_is_told_both_ways(tmp_path):
    message = Machine(tmp_path, hide=["envpool"], processor="aarch64").refused("install-procgen")
    assert all(part in message for part in ("linux-aarch64", "EnvPool", "SEEDSCHED_PROCGEN_DIR"))


def test_the_doctor_fetches_nothing(machine, index):
    machine.allow_fetching(PIP_INDEX_URL=index.url, SEEDSCHED_TOKEN="secret")
    output = machine.cli("doctor").stdout
    assert "seedsched install-procgen" in output
    assert "secret" not in output
    assert index.downloads == 0


def test_the_doctor_finds_an_installed_library(machine, index):
    machine.allow_fetching(PIP_INDEX_URL=index.url)
    machine.cli("install-procgen")
    on_one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    report = doctor(machine, prefix=on_one_core)
    assert (report["engine"], report["usable_cores"]) == ("procgen", 1)
    assert report["library"].startswith(str(machine.store))


def test_the_doctor_names_a_ray_that_is_not_tested(machine):
    metadata_folder = next(machine.env.glob("lib/*/site-packages")) / "ray-2.9.0.dist-info"
    metadata_folder.mkdir()
    (metadata_folder / "METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    [problem] = [text for text in doctor(machine)["problems"] if "ray" in text]
    assert "(found 2.9.0)" in problem
    assert 'pip install ".[rllib]"' in problem
