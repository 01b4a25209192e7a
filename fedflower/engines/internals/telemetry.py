"""The environment of Flower and Ray, which above all keeps them from calling outside."""

import atexit
import contextlib
import functools
import importlib
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works on Linux too. Without it, Ray finds its own address by
    # routing to a public one, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Two switches are read on import, which the user's program may have done already.
READ_ON_IMPORT = {
    "FLWR_TELEMETRY_ENABLED": ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": (
        "ray._private.ray_constants",
        "ENABLE_RAY_CLUSTER",
        False,
    ),
}
REAL_HOME = "FEDFLOWER_REAL_HOME"
BOOTSTRAP = "ray_bootstrap_config.yaml"
POSIX = os.name == "posix"


def switch_off_reporting() -> None:
    """Set each switch that the user has not set."""
    for switch in SWITCHES.keys() - os.environ.keys():
        os.environ[switch] = SWITCHES[switch]
        if switch in READ_ON_IMPORT:
            module, name, value = READ_ON_IMPORT[switch]
            if module in sys.modules:
                setattr(sys.modules[module], name, value)


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def import_ray() -> None:
    """Import Ray, naming this process as the one whose death it should watch for.

    When its connection to the raylet breaks, Ray exits without a word if the raylet is dead.
    With no pid to check, it takes a parent that is process 1 for the sign, as in many containers.
    It reads the variable once, on import.
    """
    with environment(RAY_RAYLET_PID=str(os.getpid())):
        importlib.import_module("ray")


def scratch_home() -> Path:
    """Return a stand-in for the home folder, which holds two tiny files.

    All of a user's runs share it, so that those that are killed leave nothing more behind.
    """
    home = Path(tempfile.gettempdir(), f"fedflower-home-{os.getuid() if POSIX else 0}")
    with contextlib.suppress(FileExistsError):
        home.mkdir(0o700)
    found = home.lstat()
    if POSIX and (found.st_uid != os.getuid() or found.st_mode & 0o077 or not home.is_dir()):
        home = _temporary_home()  # others could put files in that one
    if not (home / BOOTSTRAP).exists():
        draft = home / f"{BOOTSTRAP}.{os.getpid()}"
        draft.write_text("{}\n")
        draft.replace(home / BOOTSTRAP)  # another run's Ray must never read half of it
    return home


@functools.cache
def _temporary_home() -> Path:
    home = Path(tempfile.mkdtemp(prefix="fedflower-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return home


def ray_environment() -> dict[str, str]:
    """Return the variables that give Ray's processes a scratch home.

    Even with usage statistics off, Ray probes cloud metadata addresses unless it finds
    ``~/ray_bootstrap_config.yaml``. That file does not belong in the user's real home.
    """
    values = {REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    token = Path.home() / ".ray" / "auth_token"
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and token.is_file():
        values["RAY_AUTH_TOKEN_PATH"] = str(token)
    return values | {"HOME": str(scratch_home())}


@contextlib.contextmanager
def home_for_ray() -> Iterator[None]:
    """Give the Ray processes that start within this block a scratch home."""
    with environment(**ray_environment()):
        yield


def prepare_app_process() -> None:
    """Do what is needed in the processes that Flower loads the ClientApp into.

    Under ``flwr run``, Flower's own process is about to start Ray. In a Ray worker, ``~``
    must mean the user's home again.
    """
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(REAL_HOME)
    elif Path(sys.argv[0]).stem == "flwr-simulation":
        switch_off_reporting()
        import ray

        ray.init = home_for_ray()(ray.init)
