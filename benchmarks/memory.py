"""A rank's peak memory as the sequence or the model is split across more ranks."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.jobs import result_of
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from tests.helpers import job

RANK_COUNTS = (1, 2, 4)
# Makes malloc return freed memory to the OS, so that peak RSS is what was in use at once.
ENV = [{"name": "MALLOC_MMAP_THRESHOLD_", "value": "65536"}]
MODELS = tempfile.TemporaryDirectory()


def peak_mib(ranks, train):
    gpus = ranks if torch.cuda.device_count() >= max(RANK_COUNTS) else 0
    train = train | {"stop": {"steps": 2}, "checkpoint": {"background": False}}
    manifest = job(ranksPerWorker=ranks, gpusPerWorker=gpus, env=ENV, train=train)
    with tempfile.TemporaryDirectory() as storage:
        return result_of(manifest, storage)["peakMemoryBytes"] / 2**20


def volume(side, ranks):
    model = {"layers": 6, "hidden": 128, "heads": 4, "feedForward": 2048, "patch": 2}
    vit = {"model": model, "data": {"synthetic": {"samples": 2}, "size": [side] * 3}}
    return {"vit": vit, "globalBatchSize": 1, "parallel": {"sequence": ranks}}


def long_text(length, ranks):
    data = {"synthetic": {"vocabulary": 1024}, "sequenceLength": length}
    gpt = {"model": {"layers": 6, "hidden": 256, "heads": 4}, "data": data}
    return {"gpt": gpt, "globalBatchSize": 1, "parallel": {"sequence": ranks, "zero": 0}}


def text(hidden, ranks):
    data = {"synthetic": {"vocabulary": 4096}, "sequenceLength": 32}
    gpt = {"model": {"layers": 16, "hidden": hidden, "heads": 4}, "data": data}
    return {
        "gpt": gpt,
        "globalBatchSize": 4,
        "microBatchSize": 1,
        "parallel": {"pipeline": ranks, "zero": 1},
    }


def experts(width, ranks):
    """A Mixtral whose parameters are nearly all in its experts."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=256, num_key_value_heads=4, intermediate_size=width, **sizes
    )
    folder = Path(MODELS.name, f"mixtral-{width}")
    if not folder.exists():
        transformers.MixtralForCausalLM(config).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    data = {"synthetic": {"vocabulary": 256}, "sequenceLength": 32}
    return {
        "gpt": {"model": {"pretrained": str(folder)}, "data": data},
        "globalBatchSize": 4,
        "microBatchSize": 1,
        "parallel": {"expert": ranks, "zero": 1},
    }


def show(title, make, large, small):
    """Print the peak memory above a baseline: the same job at a negligible size."""
    baseline = peak_mib(1, make(small, 1))
    extra = [peak_mib(ranks, make(large, ranks)) - baseline for ranks in RANK_COUNTS]
    results = (
        f"{n}: {mib:.0f} MiB ({mib / extra[0]:.2f})"
        for n, mib in zip(RANK_COUNTS, extra, strict=True)
    )
    print(f"{title}, above a baseline of {baseline:.0f} MiB.", ", ".join(results))


CASES = {
    "text": ("gpt's activations of 8,192 tokens, by parallel.sequence", long_text, 8192, 8),
    "volume": ("vit's activations of 8,001 tokens, by parallel.sequence", volume, 40, 2),
    "pipeline": ("Training 120M parameters, by parallel.pipeline", text, 768, 8),
    "experts": ("Training 100M parameters of experts, by parallel.expert", experts, 4096, 8),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        show(*CASES[name])
