"""Mixture-of-experts models: their load-balancing loss, and LoRA on their experts."""

import json

import peft
import pytest
import torch

from deepspeed_trainer.contracts import Share
from dsjob_runtime.failures import JobError
from tests.helpers import slow_except
from tests.language_models import Run, assert_same_logits, load, save_model
from tests.train_jobs import write_chat

FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "granitemoe"]
COEFFICIENT = 0.5


def run_of(storage, family="mixtral", **options):
    save_model(storage / "base", family, router_aux_loss_coef=COEFFICIENT)
    write_chat(storage)
    return Run(storage, **options)


def sums_of(run, indices):
    batch = run.workload.training_samples().batch(indices, 0)
    return batch, run.workload.summed_loss(run.model.train(), batch.tensors)


@pytest.mark.parametrize("family", slow_except(["mixtral"], FAMILIES))
def test_a_samples_loss_and_gradients_are_those_of_transformers(tmp_path, family):
    run = run_of(tmp_path, family, data="corpus.txt")
    batch, sums = sums_of(run, [0])
    (sums["loss"] / batch.work.weight).backward()

    plain, targets = load(tmp_path / "base").train(), batch.tensors["targets"].view(1, -1)
    output = plain(
        batch.tensors["inputs"], labels=targets, shift_labels=targets, output_router_logits=True
    )
    output.loss.backward()
    means = {name: sums[name].item() / batch.work.weight for name in ("loss", "loadBalancingLoss")}
    assert list(means.values()) == pytest.approx([output.loss.item(), output.aux_loss.item()], 1e-5)
    ours, theirs = ({n: p.grad for n, p in m.named_parameters()} for m in (run.model, plain))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("objective", ["sft", "reward"])
def test_the_loss_does_not_depend_on_the_micro_batches(tmp_path, monkeypatch, packs, objective):
    monkeypatch.setattr(
        "deepspeed_trainer.workloads.common.causal_lm.packing_probe.can_pack", lambda *_: packs
    )
    pairs = ({"prompt": "Tide?", "chosen": "Low" * n, "rejected": "High" * n} for n in (1, 2, 3))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    data = "chat.jsonl" if objective == "sft" else "pairs.jsonl"
    run = run_of(tmp_path, data=data, objective={"name": objective})
    (batch, together), apart = sums_of(run, [0, 1, 2]), [sums_of(run, [n])[1] for n in range(3)]
    for name in ("loss", "loadBalancingLoss", "expertTokens"):
        torch.testing.assert_close(together[name], sum(sums[name] for sums in apart))
    assert together["expertTokens"].sum() == 2 * 2 * batch.work.tokens  # layers and top-k
    # Even routing gives top-k, and a random router is near that.
    assert together["loadBalancingLoss"].item() / batch.work.weight == pytest.approx(2, rel=0.2)


@pytest.mark.slow
def test_validation_has_no_such_loss_and_a_layout_that_drops_it_says_so(tmp_path):
    run = run_of(tmp_path)
    batch, sums = sums_of(run, [0])
    validated = run.workload.summed_measures(run.model.eval(), batch.tensors)
    torch.testing.assert_close(
        validated, {"loss": sums["loss"] - COEFFICIENT * sums["loadBalancingLoss"]}
    )
    assert "NoLoadBalancing" not in run.notices
    contexts = {
        "sliced": {"sequence": Share(0, 2)},
        "compiled": {"compiles": True},
        "old": {"fingerprints": run.workload.data_fingerprints()},
    }
    for name, context in contexts.items():
        assert "NoLoadBalancing" in Run(tmp_path, name, context=context).notices
    with pytest.raises(JobError, match="compile: can't be used with this run's load-balancing"):
        Run(tmp_path, "resumed", context={"compiles": True, "pins": run.workload.context.pins})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_lora_on_experts_merges_and_loads_in_peft(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    run = Run(tmp_path, lora={"experts": True, "rank": 2}).train()
    merged = load(run.export())
    assert_same_logits(merged, run.model)
    before, after = base.state_dict(), merged.state_dict()
    experts = [
        name for name in before if name.endswith(("experts.down_proj", "experts.gate_up_proj"))
    ]
    assert experts
    assert not any(torch.equal(before[name], after[name]) for name in experts)

    run.folder = tmp_path / "adapter"
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), run.export(adapter_only=True))
    assert_same_logits(adapted, run.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "field"),
    [({"lora": {"experts": True}}, "lora.experts"), ({"loadBalancing": 1.0}, "gpt.loadBalancing")],
)
def test_a_dense_model_refuses_the_settings_of_experts(tmp_path, options, field):
    save_model(tmp_path / "base")
    with pytest.raises(JobError, match=field):
        Run(tmp_path, **options)
