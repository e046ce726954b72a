"""What watching costs: steps that are watched beside steps that are not.

That is far less than the noise between two runs, so the ranks of one job take the two kinds of step
in turn. What runs beside the steps (the agent, with a scrape every 15 seconds, the launcher, and
the thread that sends) would slow both kinds alike, so its CPU time is given apart.
"""

import itertools
import os
import statistics
import threading
import time
import urllib.request

import deepspeed
import psutil
import torch
import transformers

from benchmarks.figures import compare, spread
from benchmarks.ranks import run_and_engine, run_on_ranks
from deepspeed_trainer.training.stepping import Stepper
from deepspeed_trainer.training.world import World
from dsjob_runtime import records
from dsjob_runtime.hook import patching

ROUNDS, PAIRS = 5, 60
LAYERS, HIDDEN, ROWS, LENGTH, VOCABULARY = 4, 256, 4, 128, 1024
TRAIN = {
    "gpt": {
        "model": {"layers": LAYERS, "hidden": HIDDEN, "heads": 4},
        "data": {"synthetic": {"vocabulary": VOCABULARY}, "sequenceLength": LENGTH},
    },
    "globalBatchSize": 2 * ROWS,
    "stop": {"steps": 10**6},
}
SOCKET = os.environ.get(records.SOCKET_VARIABLE, "")


def trainers_step(world):
    patching._thread = 0  # `train` has no hook
    stepper = Stepper(*run_and_engine(TRAIN, world), lambda: False, lambda: False)

    def step(watched):
        os.environ[records.SOCKET_VARIABLE] = SOCKET * watched
        stepper.step()
        os.environ[records.SOCKET_VARIABLE] = SOCKET

    return step


def scripts_step(world):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 3 * HIDDEN, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **sizes)
    )
    zero = {"stage": 2, "reduce_bucket_size": 2e6}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        config={"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": zero},
    )
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), device=engine.device)
    mask = torch.ones_like(tokens)

    def step(watched):
        patching._thread = threading.get_ident() * watched
        engine.backward(engine(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
        engine.step()

    return step


def one_round(step):
    """Medians, with each kind going first as often as the other."""
    seconds = {True: [], False: []}
    for watched in itertools.islice(itertools.cycle([True, False, False, True]), 2 * PAIRS):
        began = time.perf_counter()
        step(watched)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[watched].append(time.perf_counter() - began)
    return {"watched": statistics.median(seconds[True]), "alone": statistics.median(seconds[False])}


def keep_scraping(agent):
    port = next(c.laddr.port for c in agent.net_connections() if c.status == psutil.CONN_LISTEN)
    while True:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
        time.sleep(15)


def on_a_rank():
    world, agent = World(), psutil.Process(int(os.environ["DSJOB_AGENT_PID"]))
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

    for name, make_step in (("train", trainers_step), ("A script", scripts_step)):
        step = make_step(world)
        for watched in (True, True, False):
            step(watched)
        began, cpu = time.monotonic(), cpu_beside()
        rounds = [one_round(step) for _ in range(ROUNDS)]
        share = (cpu_beside() - cpu) / (time.monotonic() - began)
        if world.rank == 0:
            print(f"{name}:", compare(rounds, "watched", "alone"))
            print("  more, in %:", spread([100 * (r["watched"] / r["alone"] - 1) for r in rounds]))
            print(f"  beside the steps: {share:.2%} of one core")


if __name__ == "__main__":
    run_on_ranks("benchmarks.watching", on_a_rank)
