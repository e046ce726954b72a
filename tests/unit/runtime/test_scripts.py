"""Users' own scripts: their commands, their FLOPs, and the calls that they may make."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dsjob_runtime import job
from dsjob_runtime.hook.flop_counter import FlopCounts
from dsjob_runtime.hook.models import language_model
from dsjob_runtime.perf.language_models import training_flops
from dsjob_runtime.rank.command import CommandError, parse_rank_command


@pytest.mark.parametrize(
    ("given", "for_rank_1", "unused"),
    [
        ("python train.py --num_gpus 2", "python train.py --num_gpus 2", ""),
        ("python -m my.torchrun", "python -m my.torchrun", ""),
        ("deepspeed train.py -x", "python3 train.py --local_rank=1 -x", ""),
        ("deepspeed --num_gpus=8 -H hosts t.py", "python3 t.py --local_rank=1", "--num_gpus -H"),
        ("deepspeed --module --no_local_rank a.b", "python3 -m a.b", ""),
        ("deepspeed --no_python ./run.sh", "./run.sh --local_rank=1", ""),
        ("torchrun --standalone --nproc 8 t.py -m", "python3 t.py -m", "--standalone --nproc"),
        ("/a/torchrun --nproc_per_node=gpu -m a.b", "python3 -m a.b", "--nproc_per_node"),
        ("python3.12 -u -m torch.distributed.run t.py", "python3.12 t.py", ""),
        ("python -m torch.distributed.launch t.py", "python t.py --local-rank=1", ""),
    ],
)
def test_a_pasted_command_runs_as_one_rank(monkeypatch, given, for_rank_1, unused):
    monkeypatch.setenv("PATH", "")
    command = parse_rank_command(given.split())
    assert (command.argv(1), command.unused) == (for_rank_1.split(), unused.split())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("mpirun -n 2 python t.py", "runs mpirun itself"),
        ("deepspeed --autotuning run t.py", "--autotuning. Leave it out, or set spec.launch"),
        ("torchrun --nnodes 2", "no script"),
    ],
)
def test_an_unsupported_command_is_rejected(given, message):
    with pytest.raises(CommandError, match=message):
        parse_rank_command(given.split())


def test_the_job_api_rejects_invalid_metrics():
    with pytest.raises(TypeError, match="loss must be one number"):
        job.report(loss=torch.ones(2))
    with pytest.raises(ValueError, match="at most 64 names"):
        job.report(**{f"figure{n}": n for n in range(65)})
    with pytest.raises(ValueError, match="1 or more"):
        job.set_total_steps(0)


class Calls(nn.Module):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self._how = inner, how

    def forward(self, x):
        return self._how(self.inner, x)


def mlp():
    return nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16), nn.Linear(16, 16))


def frozen(layer):
    model = mlp()
    model[layer].requires_grad_(False)
    return model


MODELS = {
    "mlp": mlp,
    "frozen start": lambda: frozen(0),
    "frozen middle": lambda: frozen(2),
    "transformer": lambda: nn.Sequential(
        nn.Linear(16, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    ),
    "convolutions": lambda: nn.Sequential(nn.Conv1d(12, 8, 3), nn.ConvTranspose1d(8, 4, 3, 2)),
    "lstm": lambda: Calls(nn.LSTM(16, 24, 2, bidirectional=True), lambda lstm, x: lstm(x)[0]),
    "einsum": lambda: Calls(mlp(), lambda m, x: torch.einsum("bik,bjk->bij", m(x), x)),
}


def hooks_count(model, x):
    counts = FlopCounts(model)
    for _ in range(2):
        with counts.counting("shape"):
            model(x)
    return counts.get("shape")


def pytorchs_count(model, x):
    """On a CPU it takes attention and LSTMs for free."""
    x = torch.empty_like(x, device="meta", requires_grad=x.requires_grad)
    with FlopCounterMode(display=False) as counter:
        model.to("meta")(x).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", MODELS)
def test_flops_of_any_model_match_pytorchs_counter(name):
    model, x = MODELS[name](), torch.randn(24, 12, 16)
    assert hooks_count(model, x) == pytest.approx(pytorchs_count(model, x), rel=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_no_part_of_the_models_flops(reentrant):
    x = torch.randn(4, 16, requires_grad=True)
    recomputing = Calls(mlp(), lambda m, x: checkpoint(m, x, use_reentrant=reentrant))
    assert hooks_count(recomputing, x) == pytorchs_count(mlp(), x)


def test_an_moe_model_with_unknown_routing_has_no_formula():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 9}
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    with_two = training_flops(model).per_token
    model.config.num_experts_per_tok = 3
    assert training_flops(model).per_token - with_two == 6 * 3 * 32 * 48
    model.model.layers[0].mlp.experts = nn.ModuleList([mlp(), mlp()])  # as older versions have it
    assert training_flops(model) is None


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_has_the_flops_of_lora(tmp_path, bits):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def adapted(**options):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))

    plain = adapted(attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        plain(torch.zeros(1, 16, dtype=torch.int64)).logits.sum().backward()
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    quantized = language_model(adapted(quantization_config=quantization, device_map="cpu"))
    assert quantized == language_model(plain)
    assert quantized.training(16) == pytest.approx(counter.get_total_flops(), rel=0.05)


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + x.data_ptr() * 0


@pytest.mark.parametrize(
    "how", [lambda m, x: torch.tensordot(m(x), x, 0), lambda m, x: OwnKernel.apply(m(x))]
)
def test_flops_that_cannot_be_seen_make_the_count_absent(how):
    assert hooks_count(Calls(mlp(), how), torch.randn(4, 16)) is None
