"""The overhead of monitoring: monitored steps against unmonitored ones.

It is far below the noise between two runs, so the ranks of one job alternate between the two kinds
of step. Background work (the agent, with a scrape every 15 seconds, the launcher, and the sender
thread) would slow both kinds equally, so its CPU time is reported separately.
"""

import itertools
import operator
import os
import statistics
import threading
import time
import urllib.request
from typing import NamedTuple

import deepspeed
import psutil
import torch
import transformers

from benchmarks.ranks import run_and_engine, run_on_ranks
from benchmarks.summary import spread
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.training.step import run_steps
from dsjob_runtime.hook import patching
from dsjob_runtime.rank import records

ROUNDS, ROWS, VOCABULARY = 5, 4, 1024


class Size(NamedTuple):
    layers: int
    hidden: int
    length: int
    pairs: int  # of steps in a round


# Only in tiny steps does the cost stand out from the noise. A script's grows with its modules.
SIZES = {"tiny": Size(1, 32, 8, 200), "deep": Size(32, 16, 8, 30), "usual": Size(2, 256, 128, 30)}
HOOKED_CALL = torch.nn.Module.__call__
SOCKET = os.environ.get(records.SOCKET_VARIABLE, "")


def trainer_step(comm, size):
    model = {"layers": size.layers, "hidden": size.hidden, "heads": 4}
    data = {"synthetic": {"vocabulary": VOCABULARY}, "sequenceLength": size.length}
    train = {"gpt": {"model": model, "data": data}, "globalBatchSize": ROWS * comm.size}
    set_hook(False)  # `train` has no hook
    run, engine = run_and_engine(train | {"stop": {"steps": 10**6}}, comm)
    steps = run_steps(run, engine)

    def step(monitored):
        os.environ[records.SOCKET_VARIABLE] = SOCKET if monitored else ""
        next(steps)
        os.environ[records.SOCKET_VARIABLE] = SOCKET

    return step


def llama(size):
    sizes = {
        "hidden_size": size.hidden,
        "intermediate_size": 3 * size.hidden,
        "num_attention_heads": 4,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=size.layers, **sizes)
    )


def set_hook(is_on):
    """Turn the hook on or off. Off, modules are called as if it had never been installed."""
    patching._thread = threading.get_ident() if is_on else 0
    torch.nn.Module.__call__ = HOOKED_CALL if is_on else HOOKED_CALL.__wrapped__


def plain_step(comm, size):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = torch.nn.parallel.DistributedDataParallel(llama(size).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(VOCABULARY, (ROWS, size.length), device=device)
    mask = torch.ones_like(tokens)

    def step(monitored):
        set_hook(monitored)
        model(input_ids=tokens, attention_mask=mask, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def script_step(comm, size):
    model = llama(size)
    zero = {"stage": 2, "reduce_bucket_size": 2e6}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        config={"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": zero},
    )
    tokens = torch.randint(VOCABULARY, (ROWS, size.length), device=engine.device)
    mask = torch.ones_like(tokens)

    def step(monitored):
        set_hook(monitored)
        engine.backward(engine(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
        engine.step()

    return step


def one_round(step, pairs):
    """Return the median baseline and overhead. Each kind of step goes first equally often."""
    seconds = {True: [], False: []}
    for monitored in itertools.islice(itertools.cycle([True, False, False, True]), 2 * pairs):
        began = time.perf_counter()
        step(monitored)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[monitored].append(time.perf_counter() - began)
    overhead = map(operator.sub, seconds[True], seconds[False])
    return {"baseline": statistics.median(seconds[False]), "overhead": statistics.median(overhead)}


def keep_scraping(agent):
    port = next(c.laddr.port for c in agent.net_connections() if c.status == psutil.CONN_LISTEN)
    while True:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
        time.sleep(15)


def rank_main():
    comm = Communicator(RankEnv.from_environ())
    agent = psutil.Process(int(os.environ["DSJOB_AGENT_PID"]))
    if comm.rank == 0:
        threading.Thread(target=keep_scraping, args=[agent], daemon=True).start()

    def background_cpu_seconds():
        senders = {thread.native_id for thread in threading.enumerate() if thread.name == "dsjob"}
        in_senders = sum(
            t.user_time + t.system_time for t in psutil.Process().threads() if t.id in senders
        )
        return sum(comm.all_gather(in_senders)) + sum(
            sum(p.cpu_times()[:2]) for p in agent.parent().children()
        )

    kinds = {"train": trainer_step, "A DDP script": plain_step, "A DeepSpeed script": script_step}
    for (kind, make_step), (name, size) in itertools.product(kinds.items(), SIZES.items()):
        step = make_step(comm, size)
        for monitored in (True, True, False):
            step(monitored)
        began, cpu = time.monotonic(), background_cpu_seconds()
        rounds = [one_round(step, size.pairs) for _ in range(ROUNDS)]
        share = (background_cpu_seconds() - cpu) / (time.monotonic() - began)
        if comm.rank == 0:
            print(f"{kind}, {name} steps of", spread([1000 * r["baseline"] for r in rounds]), "ms:")
            print("  overhead, in ms:", spread([1000 * r["overhead"] for r in rounds]))
            print(
                "  overhead, in %:", spread([100 * r["overhead"] / r["baseline"] for r in rounds])
            )
            print(f"  background work: {share:.2%} of one core")


if __name__ == "__main__":
    run_on_ranks("benchmarks.watching", rank_main)
