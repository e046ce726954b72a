"""A rank's memory at its peak, by part, and the cheapest settings that bring it under a limit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from deepspeed_trainer.config.conflicts import conflicts
from deepspeed_trainer.config.placement import Offload
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import LARGEST_BUCKET, MANY_MICRO_BATCHES, bucket_size

# DeepSpeed's stage3_max_live_parameters and sub_group_size.
_LIVE = _SUB_GROUP = 1_000_000_000
# Of a block's activations, tensor parallelism leaves 10 in 34 whole (Korthikanti et al., 2022).
_UNCUT = 10 / 34
_OFFLOADS = (Offload(), Offload(optimizer="cpu"), Offload(optimizer="cpu", parameters="cpu"))


@dataclass(frozen=True)
class Shape:
    """What matters of a model. Activations are the bytes that one sample keeps for its backward."""

    parameters: int
    trained: int
    in_blocks: int  # parameters
    largest: int  # parameter
    bytes_each: int  # of a weight, in the job's precision
    block_activations: float
    largest_block: float
    block_inputs: float
    other_activations: float
    largest_activation: float


@dataclass(frozen=True)
class Memory:
    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float  # what the step needs beyond these, at its worst moment
    offloaded: float  # to the host or its disk, and so not in the total

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def memory(shape: Shape, train: Train, ranks: int) -> Memory:
    stage, parallel, size = train.zero_stage, train.parallel, shape.bytes_each
    micro_size, micro_count = train.micro_batches(ranks)
    cuts, outside = parallel.tensor * parallel.pipeline, shape.parameters - shape.in_blocks
    # A pipeline's first stage has the embedding, and its last the head.
    share = (shape.in_blocks / cuts + outside / min(parallel.pipeline, 2)) / shape.parameters
    whole, trained, peers = shape.parameters * share, shape.trained * share, ranks // cuts
    own = trained / peers if stage else trained  # those that this rank updates
    averages = 0 if train.optimizer.name == "adafactor" else 8 * own
    samples = micro_size / parallel.sequence
    activations = samples * _activations(shape, train, min(parallel.pipeline, micro_count))
    backward = 2 * samples * shape.largest_activation  # its gradient, and that of its input

    if train.engine == "torch":  # weights stay in fp32, and autocast keeps a copy
        cast = size * whole if size < 4 else 0
        return Memory(4 * whole, 4 * trained, averages, activations, backward + cast + 4 * own, 0)

    sums_in_fp32 = size == 2 and micro_count >= MANY_MICRO_BATCHES and train.precision != "fp16"
    weights = size * (whole / peers if stage == 3 else whole)
    gradients = (4 if sums_in_fp32 else size) * own if stage > 1 else size * trained
    optimizer = averages + (4 * own if stage or size < 4 else 0)  # with weights of its own in fp32
    if stage:
        backward += size * (bucket_size(round(trained)) + shape.largest)
    if stage == 3:
        backward += size * min(whole, _LIVE + LARGEST_BUCKET)
    # The update makes a flat gradient in fp32, when the activations have gone.
    update = 4 * (min(own, _SUB_GROUP) if stage == 3 else own) if stage or size < 4 else 0

    offloaded = 0.0
    if train.offload.optimizer != "none":
        offloaded, optimizer, update = optimizer + 4 * own, 0, 0
        gradients = 0 if stage > 1 else gradients
    if train.offload.parameters != "none":
        offloaded, weights = offloaded + weights, 0
    if parallel.shard_group_size:
        weights += size * whole / parallel.shard_group_size
    buffers = max(backward, update - activations)
    return Memory(weights, gradients, optimizer, activations, buffers, offloaded)


def cheapest(shape: Shape, train: Train, ranks: int, limit: float) -> Train | None:
    """The first in `_candidates` that fits at all, with the largest micro-batch that does."""
    share = -(-train.global_batch_size // (ranks // train.parallel.copies))
    sizes = [share, *(2**n for n in reversed(range((share - 1).bit_length())))]
    for candidate, size in itertools.product(_candidates(shape, train, ranks), sizes):
        sized: Train = candidate.model_copy(update={"micro_batch_size": size})
        if memory(shape, sized, ranks).total <= limit:
            return sized
    return None


def _candidates(shape: Shape, train: Train, ranks: int) -> Iterator[Train]:
    """Offload costs more than recomputing, and that more than sharding. Stage 0 sends as much as
    stage 1 does, so it is only for a job that can't shard."""
    recomputing = (False, True) if shape.block_activations else (False,)
    for offload, recomputes, stage in itertools.product(_OFFLOADS, recomputing, (1, 2, 3, 0)):
        changes = {"offload": offload, "activation_checkpointing": recomputes}
        candidate = train.at_stage(stage).model_copy(update=changes)
        if not any(conflicts(candidate, ranks)):
            yield candidate


def _activations(shape: Shape, train: Train, in_flight: int) -> float:
    """A pipeline's first stage holds several micro-batches, and its last stage one and the head."""
    cut = _UNCUT + (1 - _UNCUT) / train.parallel.tensor
    recomputes = train.activation_checkpointing
    kept = shape.block_inputs if recomputes else cut * shape.block_activations
    kept /= train.parallel.pipeline
    # The head's have gone by the time that a block is computed again.
    again = cut * shape.largest_block * recomputes
    return max(kept + shape.other_activations, kept * in_flight + again)
