"""Stock DDP and AdamW, as a user would write them. What follows the first step depends on the arguments:

idle               wait to be measured and ended
crash              the last rank kills itself a few steps later
endure FILE EVERY  train on, save to FILE each second, and crash each EVERY seconds
"""

import json
import math
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def tell(event: str, **fields: float) -> None:
    line = json.dumps({"event": event, "at": time.time(), **fields})
    os.write(1, f"instep-bench {line}\n".encode())


def crash(**fields: float) -> None:
    tell("crash", **fields)
    os.kill(os.getpid(), signal.SIGKILL)


def main(mode: str, file: str = "", every_s: str = "") -> None:
    dist.init_process_group("gloo")
    is_last = dist.get_rank() == dist.get_world_size() - 1
    net = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    saved = torch.load(file) if os.path.exists(file) else {}
    if saved:
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def train() -> None:
        nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,))).backward()
        optimizer.step()
        optimizer.zero_grad()

    train()
    tell("step")
    if mode == "idle":
        time.sleep(600)
        return
    if mode == "crash":
        for _ in range(10):
            train()
        if is_last:
            crash()
    if not is_last:
        while True:
            train()

    # Saves fall on whole seconds and crashes halfway between two, which loses what a random crash would on average.
    first_step = step = saved.get("step", 0) + 1
    period_s, now = float(every_s), time.time()
    first_crash_at = saved.get("first_crash_at", math.floor(now) + 1.5)
    crash_at = first_crash_at + period_s * max(0, math.ceil((now - first_crash_at) / period_s))
    save_at, stepping_s = math.ceil(now), 0.0
    while True:
        began = time.time()
        train()
        now, step = time.time(), step + 1
        stepping_s += now - began
        if now >= save_at:
            save_at = math.floor(now) + 1
            with open(f"{file}.new", "wb") as out:
                state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step, "first_crash_at": first_crash_at}, out)
                out.flush()
                os.fsync(out.fileno())
            os.replace(f"{file}.new", file)
        if now >= crash_at:
            crash(step=step, step_s=stepping_s / (step - first_step))


if __name__ == "__main__":
    main(*sys.argv[1:])
