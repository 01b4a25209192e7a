"""Simulating on a Ray cluster that is the user's, and that others may be using."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import grpc
import ray

from fedflower.engines.internals.ray_node import PROBE
from fedflower.engines.ray.process import python_path
from fedflower.engines.ray.resources import Machine, Request, places
from fedflower.engines.ray.session import connection
from fedflower.errors import InputError, RunError, setting_error

PROBE_SECONDS = 5.0
ATTACH_SECONDS = 45.0


def require_cluster(address: str) -> None:
    """Raise ``InputError`` unless the head of a Ray cluster answers at the address.

    Ray itself would retry a wrong address for minutes.
    """
    form = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
    if not form or not 0 < int(form[2]) < 2**16:
        raise _wrong(address, "write HOST:PORT, as `ray start --head` prints it.")
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return  # only Ray knows the certificates
    with grpc.insecure_channel(f"dns:///{address}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(PROBE)(b"", timeout=PROBE_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:  # Ray will bring its token
                raise _wrong(
                    address,
                    "no Ray cluster answers there. Use the address that `ray start --head` "
                    "prints, or 'local' for a private Ray on this machine.",
                ) from None


@contextlib.contextmanager
def attach(
    request: Request, workers: int, warn: Callable[[str], None], verbose: bool
) -> Iterator[tuple[int, dict[str, float]]]:
    """Connect, and yield how many of the workers have room and what each of them reserves."""
    runtime = {"env_vars": {"PYTHONPATH": python_path()}}
    with connection(lambda: request.address, verbose, runtime_env=runtime) as connected:
        try:
            connected.result(ATTACH_SECONDS)
        except Exception as error:
            raise RunError(
                f"could not attach to the Ray cluster at {request.address} "
                f"({str(error) or 'no answer'}). Run this on one of the cluster's machines, "
                "with the cluster's versions of Python and Ray, and its token if it has one."
            ) from error
        yield _room(request, workers, warn)


def _room(
    request: Request, workers: int, warn: Callable[[str], None]
) -> tuple[int, dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    machines = [_machine(node["Resources"]) for node in nodes if node["Alive"]]
    free = _machine(ray.available_resources())  # type: ignore[no-untyped-call]
    on_gpus = request.device == "cuda" or (
        request.device == "auto" and any(machine.gpus for machine in machines)
    )
    count, share = places(workers, request.threads, machines, free, on_gpus=on_gpus)
    has = f"the Ray cluster at {request.address} has {free.cpus} CPUs and {free.gpus} GPUs free"
    if not count:
        needs = f"threads = {request.threads} CPUs{' beside a GPU' if on_gpus else ''}"
        raise RunError(f"{has}, and a worker needs {needs} on one machine.")
    if count < workers:
        warn(f"{has}, so the run has {count} of {workers} workers")
    return count, {"num_cpus": request.threads, "num_gpus": share}


def _machine(resources: dict[str, float]) -> Machine:
    return Machine(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def _wrong(address: str, advice: str) -> InputError:
    return setting_error("ray-address", address, advice)
