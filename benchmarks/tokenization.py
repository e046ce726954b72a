"""Tokenizing on all cores: dsjob against `datasets.map`, and dsjob's memory at ten times the data.

Each measurement is a process of its own, timed after its imports and with no cache.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.summary import spread
from dsjob_runtime.host.cpus import usable_cpus
from tests.helpers import CORPUS

ROUNDS = 3
RECORDS = 6000
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The peer needs generation blocks to mask a conversation, so both sides get TRL's variants.
CASES = {"text": None, "SmolLM2's template": "smollm2_training", "Qwen3's": "qwen3_training"}
PEERS = ("processes", "batched processes", "batched threads")


def write_data(file, records, as_chat):
    rng = random.Random(0)
    paragraphs = [text for text in CORPUS.split("\n\n") if len(text) > 100]
    with file.open("w") as out:
        for _ in range(records):
            texts = rng.choices(paragraphs, k=2 * rng.randint(1, 4))
            roles = ["user", "assistant"] * (len(texts) // 2)
            messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
            record = {"messages": messages} if as_chat else {"text": "\n\n".join(texts)}
            print(json.dumps(record), file=out)


def with_dsjob(file, tokenizer, scratch):
    from deepspeed_trainer.contracts import CacheGroup, Context
    from deepspeed_trainer.data.sources import local_source
    from deepspeed_trainer.data.text import cache
    from deepspeed_trainer.data.text.tokenization import Tokenization

    group = CacheGroup()
    group.cores = usable_cpus()
    eos = tokenizer.eos_token_id
    began = time.monotonic()
    rules = Tokenization(
        tokenizer=tokenizer,
        workload="gpt",
        text_field=None,
        separator=eos,
        length=1 << 20,
        eos_token_ids=[eos],
    )
    context = Context(seed=0, storage=scratch, cache=scratch, group=group)
    corpus = cache.load("data", [local_source("data", file)], rules, context)
    return time.monotonic() - began, len(corpus.tokens)


def with_datasets(file, tokenizer, scratch, how):
    """Only `map` is timed, and not the conversion of the file to Arrow that comes before it."""
    import datasets

    datasets.disable_progress_bars()
    data = datasets.Dataset.from_json(str(file), cache_dir=str(scratch))

    def tokenize(rows):
        if "text" in rows:
            return tokenizer(rows["text"], return_attention_mask=False)
        return tokenizer.apply_chat_template(
            rows["messages"],
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"return_attention_mask": False},
        )

    began = time.monotonic()
    processes = None if "threads" in how else usable_cpus()
    data = data.map(
        tokenize, batched="batched" in how, num_proc=processes, remove_columns=data.column_names
    )
    return time.monotonic() - began, sum(map(len, data["input_ids"]))


def child(how, file, template):
    import transformers

    from tests.chats import TEMPLATES

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = TEMPLATES.get(template)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = Path(file), tokenizer, Path(scratch)
        print(*(with_dsjob(*arguments) if how == "dsjob" else with_datasets(*arguments, how)))


def measure(how, file, template, watch_memory=False):
    """Return the seconds, the tokens, and the peak memory of all the processes in MiB."""
    command = [sys.executable, "-m", "benchmarks.tokenization", how, file, str(template)]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE, text=True), 0
    while watch_memory and process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children()]))
        except psutil.Error:  # one has just exited
            continue
        time.sleep(0.2)
    seconds, tokens = process.communicate()[0].split()[-2:]
    return float(seconds), int(tokens), peak >> 20


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data.jsonl")
        for name, template in CASES.items():
            write_data(file, RECORDS, as_chat=bool(template))
            trials = {how: measure(how, file, template) for how in PEERS}
            best = min(trials, key=trials.get)
            rounds = [
                [measure(how, file, template) for how in ("dsjob", best)] for _ in range(ROUNDS)
            ]
            # The two differ by a token a record: an EOS, or the line break after the last turn.
            assert all(abs(ours[1] - theirs[1]) <= RECORDS for ours, theirs in rounds)
            print(
                f"{name}, {rounds[0][0][1]:,} tokens: dsjob {spread([r[0][0] for r in rounds])} s, "
                f"datasets.map with {best} {spread([r[1][0] for r in rounds])} s, "
                f"speed-up {spread([theirs[0] / ours[0] for ours, theirs in rounds])}"
            )
        for records in (RECORDS, 10 * RECORDS):
            write_data(file, records, as_chat=True)
            _, tokens, peak = measure("dsjob", file, "smollm2_training", watch_memory=True)
            print(f"Peak memory for {tokens:,} tokens: {peak} MiB")


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else main()
