"""Spreads a job over a Slurm allocation: one task a node, with all that the allocation has there."""

import shutil
from collections.abc import Mapping

from instep.discovery.slurm import Allocation
from instep.errors import UsageError
from instep.launcher.plan import Host, OverSrun
from instep.launcher.planning import hosts
from instep.launcher.planning.request import Request

# srun reads these as options. They describe the tasks that the user asked for, not one launcher a node.
_PER_TASK = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
    *("SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_SOCKET", "SLURM_NTASKS_PER_GPU", "SLURM_EXACT"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_DISTRIBUTION", "SLURM_EXCLUSIVE", "SLURM_LABELIO"),
)


def over_srun(request: Request, granted: Allocation, env: Mapping[str, str]) -> OverSrun:
    chosen = hosts.choose([Host(name) for name in granted.hosts], request.include, request.exclude)
    if any(host.slots for host in chosen):
        raise UsageError(
            "In a Slurm allocation --include and --exclude take whole hosts. Ask Slurm for the GPUs."
        )
    least, most = request.nnodes or (len(chosen), len(chosen))
    if least > len(chosen):
        raise UsageError(
            f"--nnodes asks for {least} nodes, but Slurm job {granted.job_id} has {len(chosen)} to use. "
            f"Drop --nnodes, or ask Slurm for -N {least}."
        )
    if not shutil.which("srun", path=env.get("PATH")):
        raise UsageError(
            f"Slurm job {granted.job_id} needs srun to reach its nodes, and there is none on PATH. "
            "Start instep under `srun --ntasks-per-node=1`, or stay on this node with --standalone."
        )
    chosen = chosen[:most]
    count = len(chosen)
    whole = count == len(granted.hosts)
    srun = [
        *("srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"),
        *([] if whole else ["--nodelist=" + ",".join(host.name for host in chosen)]),
        # Without --overlap the step would queue behind an interactive shell, or behind another instep run.
        *("--overlap", "--cpu-bind=none", "--export=ALL"),
        # The coordinator decides when the others stop, after it has heard from them.
        *("--kill-on-bad-exit=0", "--wait=0"),
        *(["--no-kill"] if least < count else []),
        *_gpu_options(granted, env, whole),
        *request.srun_args,
    ]
    stale = [*_PER_TASK, *([] if whole else ["SLURM_GPUS"])]
    unset = [word for name in stale if name in env for word in ("-u", name)]
    command = ("env", *unset, *srun) if unset else tuple(srun)
    return OverSrun(
        count, request.nproc, command, least if least < count else None, request.master_port or None
    )


def _gpu_options(granted: Allocation, env: Mapping[str, str], whole: bool) -> list[str]:
    """A step that names no GPUs inherits the job's request, and a request per task would get one task's."""
    per_task = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if per_task.isdecimal() and granted.num_tasks:
        total = int(per_task) * granted.num_tasks
        return [f"--gpus={total}" if whole else f"--gpus-per-node={total // granted.num_nodes}"]
    unsuitable = per_task or "SLURM_NTASKS_PER_GPU" in env or ("SLURM_GPUS" in env and not whole)
    return [f"--gpus-per-node={granted.gpus_per_node}"] if unsuitable and granted.gpus_per_node else []
