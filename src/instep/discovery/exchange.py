"""Passes a text from rank 0 to the others through MPI, for launchers that don't say where rank 0 is."""

import importlib.util
import time

from instep.discovery import pmi
from instep.discovery.topology import Topology
from instep.errors import CollectiveTimeout, UsageError

_FIX = "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there"
_OVER_MPI = ("openmpi", "mvapich", "mpich", "pals", "lsf", "azureml", "sagemaker")


def is_possible(topology: Topology) -> bool:
    if topology.source in _OVER_MPI and importlib.util.find_spec("mpi4py"):
        return True
    return topology.source in (*_OVER_MPI, "slurm") and pmi.is_offered()


def from_rank_zero(topology: Topology, text: str | None, timeout_s: float) -> str:
    """Every process calls this; rank 0 gives the text, and all get it."""
    if not is_possible(topology):
        extra = ", or install mpi4py (pip install 'instep[mpi]')" if topology.source in _OVER_MPI else ""
        raise UsageError(
            f"{topology.quote('world_size')}, but no variable says where rank 0 listens. {_FIX}{extra}."
        )
    text = (text or "") if topology.rank == 0 else None
    if pmi.is_offered() and not pmi.is_taken():
        return pmi.broadcast(text, timeout_s)
    return _over_mpi4py(topology, text, timeout_s)


def _over_mpi4py(topology: Topology, text: str | None, timeout_s: float) -> str:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(f"mpi4py can't load an MPI library ({error}). {_FIX}.") from None
    if not MPI.Is_initialized():
        MPI.Init()
    world = MPI.COMM_WORLD
    if (world.Get_rank(), world.Get_size()) != (topology.rank, topology.world_size):
        raise UsageError(
            f"{topology.quote('world_size')}, but mpi4py sees a world of {world.Get_size()}: it uses "
            f"{MPI.get_vendor()[0]}, which is not the MPI that started this job. {_FIX}, "
            "or build mpi4py against the launcher's MPI."
        )
    deadline = time.monotonic() + timeout_s
    arrival = world.Ibarrier()
    while not arrival.Test():
        if time.monotonic() > deadline:
            raise CollectiveTimeout(f"Not every process of the MPI job arrived within {timeout_s:g} s.")
        time.sleep(0.001)
    return str(world.bcast(text, root=0))
