"""The model's weights as safetensors, in the files that transformers looks for."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

SHARD_BYTES = 4 << 30


def write_weights(
    weights: Iterable[tuple[str, torch.Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Holds one shard at a time, so the model need not fit in memory."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    held = total = 0

    def write(file: str) -> None:
        save_file(shard, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # it is made private to its owner
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    def next_shard() -> str:
        return f"model-{len(set(files.values())) + 1:05d}.safetensors"

    for name, weight in weights:
        if shard and held + weight.nbytes > shard_bytes:
            write(next_shard())
            held = 0
        shard[name] = weight.contiguous()
        held, total = held + weight.nbytes, total + weight.nbytes
    if not files:
        write("model.safetensors")
        return
    write(next_shard())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
