"""A rank's peak memory by component."""

from dataclasses import dataclass

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import (
    LARGEST_BUCKET,
    MANY_MICRO_BATCHES,
    bucket_size,
    master_itemsize,
    stored_size,
)

# DeepSpeed's stage3_max_live_parameters and sub_group_size.
_MAX_LIVE = _SUB_GROUP = 1_000_000_000
# Of a block's activations, tensor parallelism replicates 10/34 (Korthikanti et al., 2022).
_REPLICATED = 10 / 34
# For each weight of the matrix that Muon is orthogonalizing: three fp32 copies and five bf16.
_MUON_BYTES = 22


@dataclass(frozen=True)
class ModelSize:
    """A model's sizes. Activations are the bytes that one sample saves for the backward pass."""

    parameters: int
    trained: int
    in_blocks: int  # the number of parameters in repeated blocks
    largest: int  # the number of elements in the largest parameter
    bytes_per_weight: int  # in the job's precision
    block_activations: float
    largest_block: float
    block_inputs: float
    other_activations: float
    largest_activation: float
    block_products: float  # what selective checkpointing keeps, besides the blocks' inputs
    head_buffers: float = 0  # of a fused head and loss, whatever the size of the micro-batch
    logits: float = 0  # that such a head would make of one sample, if it were not fused
    tile_activations: float = 0  # of one tile of a tiled MLP, while it is recomputed
    weights_by_name: bool = True
    has_batch_norm: bool = False
    in_experts: int = 0  # the number of parameters in a mixture-of-experts model's experts
    quantized: int = 0  # the number of parameters in 4 bits
    largest_quantized: int = 0
    in_hidden_matrices: int = 0  # the number of trained parameters that Muon would update
    largest_hidden: int = 0

    def moments(self, train: Train) -> float:
        """Return the mean number of values in the optimizer's state for a trained parameter."""
        if train.optimizer.name == "muon":
            return 2 - self.in_hidden_matrices / self.trained
        return 0 if train.optimizer.name == "adafactor" else 2


@dataclass(frozen=True)
class Memory:
    """A rank's peak memory, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float  # temporary memory at the step's peak
    offloaded: float  # to the host or its disk, and so not in the total
    on_disk: float = 0  # the part of `offloaded` that is

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def memory(model: ModelSize, train: Train, ranks: int) -> Memory:
    """Estimate a rank's peak memory for a job on `ranks` ranks."""
    stage, parallel, size = train.zero_stage, train.parallel, model.bytes_per_weight
    micro_size, micro_count = train.micro_batches(ranks)
    model_parallel = parallel.tensor * parallel.pipeline
    outside = model.parameters - model.in_blocks
    # A pipeline's first stage has the embedding, and its last the head.
    share = (
        model.in_blocks / model_parallel + outside / min(parallel.pipeline, 2)
    ) / model.parameters
    # Before ZeRO shards them, and with quantized ones counted by their bytes.
    parameters = stored_size(model.parameters, model.quantized, size) * share
    trained = model.trained * share
    data_parallel = ranks // model_parallel
    updated = trained / data_parallel if stage else trained  # by this rank
    # ZeRO shards an expert only over the ranks that have it, so `updated` stays as it is.
    elsewhere = model.in_experts * (1 - 1 / parallel.expert)
    parameters, trained = parameters - elsewhere, trained - elsewhere
    master = master_itemsize(train)
    moments = model.moments(train) * master * updated
    muon = _MUON_BYTES * model.largest_hidden if train.optimizer.name == "muon" else 0
    samples = micro_size / parallel.sequence
    activations = samples * _activations(model, train, min(parallel.pipeline, micro_count))
    backward = 2 * samples * model.largest_activation  # its gradient, and that of its input
    if stage:
        backward += size * model.largest  # a gradient that is not in its bucket yet
    backward += size * model.largest_quantized  # while it is dequantized
    if parallel.tensor > 1:  # which replaces a fused head
        backward = max(backward, 2 * samples * model.logits)
    else:
        backward = max(backward, model.head_buffers)

    if train.engine == "torch":  # weights stay in fp32, and autocast keeps a copy
        cast = size * (model.parameters - model.quantized) if size < 4 else 0
        return Memory(
            weights=4 * stored_size(model.parameters, model.quantized, 4),
            gradients=4 * trained,
            optimizer=moments,
            activations=activations,
            buffers=max(backward + cast, muon - activations) + 4 * updated,
            offloaded=0,
        )

    accumulates_in_fp32 = (
        size == 2 and micro_count >= MANY_MICRO_BATCHES and train.precision != "fp16"
    )
    weights = size * (parameters / data_parallel if stage == 3 else parameters)
    gradients = (4 if accumulates_in_fp32 else size) * updated if stage > 1 else size * trained
    has_masters = stage or size < 4
    # Stage 3 updates bf16 weights in place, unless they are offloaded.
    is_in_place = stage == 3 and master == 2 and train.offload.parameters == "none"
    optimizer = moments + (master * updated if has_masters and not is_in_place else 0)
    if stage:
        backward += size * bucket_size(round(trained))
    if stage == 3:
        backward += size * min(parameters, _MAX_LIVE + LARGEST_BUCKET)
    # The update makes a flat gradient like the master weights, after the activations are freed.
    update = master * (min(updated, _SUB_GROUP) if stage == 3 else updated) if has_masters else 0

    offloaded = dict.fromkeys(("cpu", "nvme"), 0.0)
    if train.offload.optimizer != "none":
        offloaded[train.offload.optimizer] += optimizer + 4 * updated
        optimizer = update = 0
        gradients = 0 if stage > 1 else gradients
    if train.offload.parameters != "none":
        offloaded[train.offload.parameters] += weights
        weights = 0
    if parallel.shard_group_size:
        weights += size * parameters / parallel.shard_group_size
    buffers = max(backward, update + muon - activations)
    if stage == 3 and model.quantized:  # the model is built and partitioned before it is quantized
        built = size * model.parameters / data_parallel
        buffers = max(buffers, built - gradients - optimizer - activations)
    return Memory(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        activations=activations,
        buffers=buffers,
        offloaded=sum(offloaded.values()),
        on_disk=offloaded["nvme"],
    )


def _activations(model: ModelSize, train: Train, in_flight: int) -> float:
    """Return the peak bytes of activations per sample.

    A pipeline's first stage holds several micro-batches, and its last stage one and the head.
    """
    fraction = _REPLICATED + (1 - _REPLICATED) / train.parallel.tensor
    recomputes = train.activation_checkpointing
    saved = {
        "none": fraction * model.block_activations,
        "selective": model.block_inputs + fraction * model.block_products,
        "full": model.block_inputs,
    }[train.checkpointing] / train.parallel.pipeline
    # The head's activations are freed before any block is recomputed.
    recomputed = fraction * model.largest_block if recomputes else 0
    recomputed += fraction * model.tile_activations
    return max(saved + model.other_activations, saved * in_flight + recomputed)
