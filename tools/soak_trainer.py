"""The script that soak.py launches: a small training run, with all that a job can leave behind, and one fault."""

import ctypes
import os
import subprocess
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import torch
import torch.distributed as dist

import instep

ENGINE, FAULT, FAULTY_RANK, FAULTY_STEP = *sys.argv[1:3], *map(int, sys.argv[3:5])
RANK = int(os.environ["RANK"])
IS_FAULTY = RANK == FAULTY_RANK


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40 if FAULT == "none" else 10**6

    def __getitem__(self, index):
        if FAULT == "loader error" and IS_FAULTY and index == FAULTY_STEP:
            raise KeyError(index)
        return torch.ones(4, 8)


def misbehave():
    if FAULT.startswith("exception"):
        raise ValueError("planted")
    if FAULT.startswith("exit"):
        sys.exit(int(FAULT[5:]))
    elif FAULT == "segfault":
        ctypes.string_at(0)
    elif FAULT == "abort":
        os.abort()
    elif FAULT == "sleep":
        time.sleep(600)
    elif FAULT == "hold the GIL":
        sum(range(10**14))


def train(model, all_reduce):
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=1)):
        striking = IS_FAULTY and step == FAULTY_STEP
        if striking:
            misbehave()
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        all_reduce(torch.ones(200 if striking and FAULT == "wrong size" else 100))
        if step == 0:
            Path(f"pid-{RANK}-{os.getpid()}").touch()


subprocess.run(["sh", "-c", "setsid sh -c 'trap \"\" TERM; exec sleep 600' &"], check=True)
block = shared_memory.SharedMemory(create=True, size=100)
Path(f"shm-{block.name}").touch()
try:
    if ENGINE == "ddp":
        dist.init_process_group("gloo")
        train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)), dist.all_reduce)
    else:
        instep.init()
        train(instep.replicate(torch.nn.Linear(8, 8)), instep.all_reduce)
    block.unlink()
finally:
    if FAULT == "exception under finally":
        dist.destroy_process_group() if ENGINE == "ddp" else instep.shutdown()
        time.sleep(2 * IS_FAULTY)
