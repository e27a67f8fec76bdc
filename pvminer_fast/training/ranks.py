"""The process group, whichever launcher started us: deepspeed, torchrun, srun or none."""

import atexit
import logging
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from pvminer_fast.errors import UserError

_FROM_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}
_SET_HERE = (*_FROM_SLURM, "GLOO_SOCKET_IFNAME")
_PATIENCE = timedelta(hours=1)  # NCCL's 10 minutes can pass while the first rank writes a large model
_own_group = False  # a group that the caller made is the caller's to close


def _read_launcher() -> None:
    environment = os.environ
    if "RANK" not in environment and int(environment.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
            raise UserError("Under srun, export MASTER_ADDR (the first node) and MASTER_PORT before starting.")
        environment.update({ours: environment[theirs] for ours, theirs in _FROM_SLURM.items()})
    for name, alone in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        environment.setdefault(name, alone)


@contextmanager
def _variables_restored() -> Iterator[None]:
    """A launcher that this process starts later would hand them to its ranks."""
    before = {name: os.environ[name] for name in _SET_HERE if name in os.environ}
    try:
        yield
    finally:
        for name in _SET_HERE:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other ranks. The group stays open until the process ends, as DeepSpeed remembers it."""
    with _variables_restored():
        _join()
        atexit.unregister(_close)
        yield  # a failing rank exits without a barrier or a teardown, which the others might never join
        if _own_group:
            dist.barrier()
            atexit.register(_close)


def _join() -> None:
    import deepspeed

    from pvminer_fast.training.deepspeed_private import import_muon_uncompiled, without_compiled_ops

    global _own_group
    _read_launcher()
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
    warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # a single rank binds none
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if backend == "nccl":
        if torch.cuda.device_count() == 1:  # the scheduler shows each task its own GPU only
            os.environ["LOCAL_RANK"] = "0"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif "OMP_NUM_THREADS" not in os.environ:  # the ranks on this machine share its cores
        torch.set_num_threads(max(1, torch.get_num_threads() // local_count()))
    if not dist.is_initialized():
        store = None
        if os.environ["WORLD_SIZE"] == "1":  # no port to clash with another job's
            store = dist.HashStore()
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            backend,
            store=store,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            # As DeepSpeed does: with one rank, a bound device makes its `new_group` fail on some hosts.
            device_id=device() if backend == "nccl" and store is None else None,
            timeout=_PATIENCE,
        )
        _own_group = True
    import_muon_uncompiled()
    with without_compiled_ops():
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def _close() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def rank() -> int:
    return dist.get_rank()


def count() -> int:
    return dist.get_world_size()


def local_count() -> int:
    """The ranks on this machine; all of them, where the launcher does not say."""
    return int(
        next(os.environ[name] for name in ("LOCAL_SIZE", "LOCAL_WORLD_SIZE", "WORLD_SIZE") if name in os.environ)
    )


def per_node() -> int:
    """The ranks of a node, where each has as many with neighbouring numbers; otherwise 1. All ranks must ask."""
    nodes = from_all((socket.gethostname(), rank() // local_count()))
    size = nodes.count(nodes[0])
    regular = all(node == nodes[at - at % size] and nodes.count(node) == size for at, node in enumerate(nodes))
    return size if regular else 1


def team(size: int) -> Any:
    """The group of this rank and its neighbours, or None for a rank alone. All ranks must ask, the first time."""
    if size in (1, count()):
        return None if size == 1 else dist.group.WORLD
    return _subgroup(size, dist.group.WORLD)


@cache
def _subgroup(size: int, _world: object) -> Any:
    return dist.new_subgroups(size, timeout=_PATIENCE)[0]


def from_all[T](value: T) -> list[T]:
    """Every rank's value, in order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def interleaved[T](share: list[T]) -> list[T]:
    """The whole of a list, from each rank's `[rank()::count()]` of it."""
    shares = from_all(share)
    return [shares[index % count()][index // count()] for index in range(sum(map(len, shares)))]


def on_any(flag: bool) -> bool:
    if count() == 1:
        return flag
    flags = torch.tensor([int(flag)], device=device())
    dist.all_reduce(flags)
    return bool(flags.item())


def on_first[T](action: Callable[[], T]) -> T:
    """Run `action` on the first rank, and give every rank its result, its UserError or its OSError."""
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except (UserError, OSError) as error:
            outcome = [error]
    if count() > 1:
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError | OSError):
        raise outcome[0]
    return outcome[0]
