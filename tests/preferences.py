"""Preference data, and a plain PyTorch loop for any objective, with no engine and one batch."""

import json

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import BATCH_MEAN, REFERENCE
from deepspeed_trainer.data.splits import split, training_order
from tests.language_models import save_model
from tests.train_jobs import TEXT
from tests.training import Reference, initial_model, open_gpt

WORDS = TEXT.split()


def phrase(start, count):
    return " ".join(WORDS[start : start + count])


def turn(role, content):
    return {"role": role, "content": content}


PAIRS = [
    {
        "prompt": [turn("user", f"{n} {phrase(n, 1 + n % 3)}")],
        "chosen": [turn("assistant", phrase(40 + n, 1 + n % 4))],
        "rejected": [turn("assistant", phrase(90 + n, 1 + n % 5))],
    }
    for n in range(17)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": n % 3 > 0}
    for n, pair in enumerate(PAIRS)
]
CHATS = [{"messages": pair["prompt"] + pair["chosen"]} for pair in PAIRS]
FILES = {"kto": "labelled.jsonl", "distill": "chats.jsonl"}


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs(storage, family="llama", teacher="qwen3", **changes):
    save_model(storage / "base", family, **changes)
    save_model(storage / "teacher", teacher, hidden_size=64, initializer_range=0.2, **changes)
    for name, records in {"pairs": PAIRS, "labelled": LABELLED, "chats": CHATS}.items():
        write_records(storage / f"{name}.jsonl", records)


def tuning(name, lora=None, **settings):
    """Return `gpt` for an objective."""
    if name == "distill":
        settings["teacher"] = {"pretrained": "teacher"}
    return {
        "model": {"pretrained": "base"},
        "lora": lora,
        "objective": {"name": name, **settings},
        "data": {"path": FILES.get(name, "pairs.jsonl"), "sequenceLength": 128},
    }


def means(workload, model, reference, batch):
    """Return the mean of the loss and of each metric, with this batch as the global batch."""
    tensors, weight = dict(batch.tensors), batch.work.weight
    with torch.no_grad():
        if workload.reference_scores:
            tensors[REFERENCE] = workload.reference_scores(reference, tensors)
        if workload.batch_statistic:
            tensors[BATCH_MEAN] = workload.batch_statistic(model, tensors).double() / weight
    return {
        name: total / weight for name, total in workload.summed_measures(model, tensors).items()
    }


def metrics(workload, found):
    """Return the finite metrics that a job would report for these means."""
    final = workload.final_measures({name: mean.item() for name, mean in found.items()})
    return {name: value for name, value in final.items() if value == value}


def plain_run(train, storage):
    """Train with a second model as the reference. Also return the steps' and the last metrics."""
    config = Train.model_validate(train)
    workload = open_gpt(train["gpt"], storage)
    model, reference = initial_model(workload), initial_model(workload)
    training, validation = split(config, workload)
    order = training_order(config, training)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), config.optimizer.lr, eps=config.optimizer.eps)
    steps, norms = [], []
    for step in range(1, config.stop.steps + 1):
        found = means(workload, model, reference, training.batch(order.share(step), 0))
        optimizer.zero_grad()
        found["loss"].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item())
        optimizer.step()
        steps.append(metrics(workload, found))
    validated = means(workload, model, reference, validation.batch(range(len(validation)), 0))
    exp_avgs = {name: optimizer.state[p]["exp_avg"] for name, p in trained.items()}
    run = Reference([step.pop("loss") for step in steps], norms, model, exp_avgs)
    return run, steps, metrics(workload, validated)
