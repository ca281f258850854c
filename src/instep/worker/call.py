"""The program of a rank that ``instep.launch`` started: one call of the caller's function."""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle

import instep


def main(folder: Path) -> None:
    with open(folder / "call", "rb") as file:
        sys.path[:] = pickle.load(file)
        instep.init()  # first, so that tensors among the arguments find this rank's device chosen
        function, args = pickle.load(file)
    result = function(*args)
    try:
        data = cloudpickle.dumps(result)
    except Exception as error:
        raise TypeError(f"The result can't be sent back to the caller: {error}") from error
    (folder / f"result-{os.environ['RANK']}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
