"""The built-in preflight check: each GPU computes a known product, and then a timed collective.

The agent runs this file by path, as `check.py SETTINGS`, and reads the results that it prints.
It imports PyTorch once and forks for each GPU. With no GPU to use, it checks the CPU.
"""

import json
import os
import sys
import time
from typing import Any

# By device type: the matrices' size, the number of products, and the floats in the collective.
_SIZES = {"cuda": (4096, 100, 16 << 20), "cpu": (256, 10, 1 << 18)}
_COLLECTIVES = 3


class WrongResult(Exception):
    """The device computed other values than it should have."""


def time_product(torch: Any, device: Any) -> float:
    """Multiply matrices of -1, 0 and 1, which is exact even in fp16, and return the time taken."""
    size, repeats, _ = _SIZES[device.type]
    rng = torch.Generator().manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=rng, dtype=torch.int8)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    a, b = left.to(device, dtype), right.to(device, dtype)
    first = a @ b
    # Freivalds' check: the CPU needs only products with a vector.
    vector = torch.randint(1, 100, (size,), generator=rng).double()
    expected = left.double() @ (right.double() @ vector)
    is_right = torch.equal(first.cpu().double() @ vector, expected)
    differences = (a @ b != first).any()  # the first call of a kernel is slow
    bool(differences)
    began = time.perf_counter()
    for _ in range(repeats):
        differences |= (a @ b != first).any()
    if bool(differences) or not is_right:
        raise WrongResult("computed a wrong matrix product")
    return time.perf_counter() - began


def time_collective(
    torch: Any, device: Any, settings: dict[str, Any], rank: int, size: int
) -> float:
    """Return the shortest time of a few all-reduces, whose sums are checked."""
    distributed = torch.distributed
    is_first = rank == 0
    store = distributed.TCPStore(
        settings["master_address"], settings["master_port"], size, is_first
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    times = []
    for _ in range(1 + _COLLECTIVES):  # the first makes the connections
        values = torch.full(_SIZES[device.type][2:], rank + 1.0, device=device)
        began = time.perf_counter()
        distributed.all_reduce(values)
        if not bool((values == size * (size + 1) / 2).all()):
            raise WrongResult("got a wrong sum from an all-reduce")
        times.append(time.perf_counter() - began)
    # A process that exited now might cut off a slower peer, or take the store from it.
    store.set(f"done-{rank}", "")
    store.wait([f"done-{peer}" for peer in range(size)] if is_first else ["done-0"])
    return min(times)


def check(torch: Any, settings: dict[str, Any], index: int, gpus: int) -> bool:
    """Check one device, print the results, and return whether it passed."""
    name = f"GPU {index}" if gpus else "the CPU"
    problem = "error"
    try:
        device = torch.device("cuda", index) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(device)
            name += f" (GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', '?')})"
        report(product_seconds=time_product(torch, device))
        local_size = max(1, gpus)
        if (size := settings["workers"] * local_size) > 1:
            problem = "collective" if settings["workers"] > 1 else "error"
            rank = settings["position"] * local_size + index
            report(collective_seconds=time_collective(torch, device, settings, rank, size))
    except WrongResult as error:
        report(problem="wrong" if problem == "error" else problem, message=f"{name} {error}")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:300]
        report(problem=problem, message=f"{name} raised {type(error).__name__}: {first_line}")
    else:
        return True
    return False


def report(**result: object) -> None:
    os.write(1, f"\npreflight result: {json.dumps(result)}\n".encode())


def main(settings: dict[str, Any]) -> int:
    try:
        import torch
    except ModuleNotFoundError:
        print("The image has no PyTorch, so there is no built-in check")
        return 0
    gpus = settings["gpus"] if torch.version.cuda or torch.version.hip else 0
    for index in range(max(1, gpus)):
        if not os.fork():
            os._exit(0 if check(torch, settings, index, gpus) else 1)
    for _ in range(max(1, gpus)):
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            return 128 - status if status < 0 else status  # the agent kills the others
    return 0


if __name__ == "__main__":
    code = main(json.loads(sys.argv[1]))
    sys.stdout.flush()
    os._exit(code)  # unloading PyTorch takes a while
