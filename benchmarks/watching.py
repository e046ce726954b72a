"""What watching costs: steps that are watched beside steps that are not.

That is far less than the noise between two runs, so the ranks of one job take the two kinds of step
in turn. What runs beside the steps (the agent, with a scrape every 15 seconds, the launcher, and
the thread that sends) would slow both kinds alike, so its CPU time is given apart.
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

from benchmarks.figures import spread
from benchmarks.ranks import run_and_engine, run_on_ranks
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.training.step import Stepper
from dsjob_runtime.hook import patching
from dsjob_runtime.rank import records

ROUNDS, ROWS, VOCABULARY = 5, 4, 1024


class Size(NamedTuple):
    layers: int
    hidden: int
    length: int
    pairs: int  # of steps in a round


# The cost does not grow with the model, and only in tiny steps does it stand out from the noise.
SIZES = {"tiny": Size(1, 32, 8, 200), "usual": Size(2, 256, 128, 30)}
SOCKET = os.environ.get(records.SOCKET_VARIABLE, "")


def trainers_step(world, size):
    model = {"layers": size.layers, "hidden": size.hidden, "heads": 4}
    data = {"synthetic": {"vocabulary": VOCABULARY}, "sequenceLength": size.length}
    train = {"gpt": {"model": model, "data": data}, "globalBatchSize": ROWS * world.size}
    patching._thread = 0  # `train` has no hook
    stepper = Stepper(
        *run_and_engine(train | {"stop": {"steps": 10**6}}, world), lambda: False, lambda: False
    )

    def step(watched):
        os.environ[records.SOCKET_VARIABLE] = SOCKET * watched
        stepper.step()
        os.environ[records.SOCKET_VARIABLE] = SOCKET

    return step


def scripts_step(world, size):
    sizes = {
        "hidden_size": size.hidden,
        "intermediate_size": 3 * size.hidden,
        "num_attention_heads": 4,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=size.layers, **sizes)
    )
    zero = {"stage": 2, "reduce_bucket_size": 2e6}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        config={"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": zero},
    )
    tokens = torch.randint(VOCABULARY, (ROWS, size.length), device=engine.device)
    mask = torch.ones_like(tokens)

    def step(watched):
        patching._thread = threading.get_ident() * watched
        engine.backward(engine(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
        engine.step()

    return step


def one_round(step, pairs):
    """Medians, with each kind going first as often as the other."""
    seconds = {True: [], False: []}
    for watched in itertools.islice(itertools.cycle([True, False, False, True]), 2 * pairs):
        began = time.perf_counter()
        step(watched)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[watched].append(time.perf_counter() - began)
    more = map(operator.sub, seconds[True], seconds[False])
    return {"alone": statistics.median(seconds[False]), "more": statistics.median(more)}


def keep_scraping(agent):
    port = next(c.laddr.port for c in agent.net_connections() if c.status == psutil.CONN_LISTEN)
    while True:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
        time.sleep(15)


def on_a_rank():
    world, agent = Communicator(), psutil.Process(int(os.environ["DSJOB_AGENT_PID"]))
    if world.rank == 0:
        threading.Thread(target=keep_scraping, args=[agent], daemon=True).start()

    def cpu_beside():
        senders = {thread.native_id for thread in threading.enumerate() if thread.name == "dsjob"}
        own = sum(
            t.user_time + t.system_time for t in psutil.Process().threads() if t.id in senders
        )
        return sum(world.gather(own)) + sum(
            sum(p.cpu_times()[:2]) for p in agent.parent().children()
        )

    kinds = {"train": trainers_step, "A script": scripts_step}
    for (kind, make_step), (name, size) in itertools.product(kinds.items(), SIZES.items()):
        step = make_step(world, size)
        for watched in (True, True, False):
            step(watched)
        began, cpu = time.monotonic(), cpu_beside()
        rounds = [one_round(step, size.pairs) for _ in range(ROUNDS)]
        share = (cpu_beside() - cpu) / (time.monotonic() - began)
        if world.rank == 0:
            print(f"{kind}, {name} steps of", spread([1000 * r["alone"] for r in rounds]), "ms:")
            print("  more, in ms:", spread([1000 * r["more"] for r in rounds]))
            print("  more, in %:", spread([100 * r["more"] / r["alone"] for r in rounds]))
            print(f"  beside the steps: {share:.2%} of one core")


if __name__ == "__main__":
    run_on_ranks("benchmarks.watching", on_a_rank)
