"""Kills a job at random points of its saves, and checks that no checkpoint is lost.

    python tools/kill_saves.py [--kills 200] [--ranks 2] [--folder DIR]

Each job restores and then does nothing but save, with keep=1: new steps and replacements, in the foreground
and in the background. SIGKILL hits all of its ranks, or one first. The next job must find a whole checkpoint
that is no older than the last one acknowledged. This tests crashes of processes, not loss of power.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import instep
from instep.errors import PeerLost


def state_of(version, rank):
    weights = {f"layer{index}": torch.full((100_000,), float(version)) for index in range(4)}
    return {"version": version, "weights": weights, "own": torch.tensor([version, rank])}


def be_rank(rank, args, folder, port, restored, acknowledged):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(args.ranks),
        LOCAL_WORLD_SIZE=str(args.ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    torch.set_num_threads(1)
    instep.init(device="cpu")
    warnings.filterwarnings("error", ".*damaged")
    checkpoints, state = instep.Checkpoints(folder, keep=1), {}
    if checkpoints.restore(state) is None:
        assert acknowledged.value == 0, "no checkpoint is left"
        state = state_of(1, rank)
        checkpoints.save(0, state)
    version = state["version"]
    assert version >= acknowledged.value, f"found version {version}, but {acknowledged.value} was saved"
    torch.testing.assert_close(state, state_of(version, rank), rtol=0, atol=0)
    acknowledged.value = version
    try:
        instep.barrier()
        restored.release()
        while True:
            version += 1
            checkpoints.save(version // 2, state_of(version, rank), wait=version % 3 > 0)
            checkpoints.wait()
            acknowledged.value = version
    except PeerLost:
        os._exit(0)


def run_and_kill(args, folder, acknowledged, rng):
    """Returns whether the job found what it should."""
    context = multiprocessing.get_context("fork")
    restored = context.Semaphore(0)
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        shared = (args, folder, reserved.getsockname()[1], restored, acknowledged)
        ranks = [context.Process(target=be_rank, args=(rank, *shared)) for rank in range(args.ranks)]
        try:
            for rank in ranks:
                rank.start()
            for _ in ranks:
                while not restored.acquire(timeout=0.05):
                    if any(rank.exitcode is not None for rank in ranks):
                        return False
            time.sleep(rng.uniform(0, 0.1))
            rng.choice(ranks).kill()
            time.sleep(rng.choice([0, rng.uniform(0, 0.02)]))
            return True
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="test the file system of this folder")
    args = parser.parse_args()
    rng, acknowledged, unfinished = random.Random(args.seed), multiprocessing.RawValue("q", 0), 0
    torch.testing.assert_close(0, 0)  # imports what it needs once, and not in every rank
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for kills in range(args.kills + 1):
            unfinished += any(Path(folder).glob(".partial-*"))
            if not run_and_kill(args, folder, acknowledged, rng):
                sys.exit(f"The restore after kill {kills} failed. The folder held {os.listdir(folder)}.")
    print(f"{args.kills} kills, 0 checkpoints lost")
    print(f"{acknowledged.value} saves finished, and {unfinished} kills left a partial folder behind")


if __name__ == "__main__":
    main()
