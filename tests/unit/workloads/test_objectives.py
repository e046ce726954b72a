"""Each objective's loss, gradients and metrics against TRL's, which tokenizes the data itself."""

import copy
import math

import datasets
import peft
import pytest
import torch
import transformers

from deepspeed_trainer.workloads.common.causal_lm import fused_loss
from dsjob_runtime.failures import JobError
from tests.language_models import EOS, Run, chat_tokenizer, load, save_model
from tests.preferences import (
    CHATS,
    LABELLED,
    PAIRS,
    means,
    metrics,
    tuning,
    write_inputs,
    write_records,
)
from tests.training import initial_model, open_gpt, predictions

TOLERANCE = 1e-5
LORA = {"rank": 4, "targets": ["q_proj", "down_proj"]}
TRL_SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
# Packed; with a soft cap; padded, and with dropout that must be off.
MODELS = [("llama", None), ("llama", LORA), ("gemma2", None), ("bloom", None)]
EXTRAS = {"gemma2": {"final_logit_softcapping": 0.5}, "bloom": {"attention_dropout": 0.3}}
on_each_model = pytest.mark.parametrize(("family", "lora"), MODELS)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(fused_loss, "_TOKENS_PER_CPU_CHUNK", 100)


class Sides:
    """The same model in dsjob and in transformers, some way from its initial weights."""

    def __init__(self, storage, gpt, family="llama", classifier=False):
        write_inputs(storage, family, **EXTRAS.get(family, {}))
        self.storage, self.workload = storage, open_gpt(gpt, storage)
        self.reference = initial_model(self.workload)
        self.ours = copy.deepcopy(self.reference).train()
        torch.manual_seed(1)
        for weight in (p for p in self.ours.parameters() if p.requires_grad):
            weight.data += (0.2 if gpt["lora"] else 0.02) * torch.randn_like(weight)

        self.theirs = load(storage / "base")
        if classifier:
            auto = transformers.AutoModelForSequenceClassification
            self.theirs = auto.from_pretrained(storage / "base", num_labels=1)
        self._named = dict(self.theirs.named_parameters())
        if gpt["lora"]:
            config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=LORA["targets"])
            self.theirs = peft.get_peft_model(self.theirs, config)
            self._named = dict(self.theirs.base_model.model.named_parameters())
        for name, weight in self._named.items():
            weight.data.copy_(self.ours.get_parameter(name))

    def trainer(self, kind, config, records, settings, **arguments):
        arguments |= {"train_dataset": datasets.Dataset.from_list(records)}
        options = config(self.storage / "trl", **TRL_SETTINGS | settings)
        tokenizer = chat_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        return kind(self.theirs, args=options, processing_class=tokenizer, **arguments)

    def assert_same(self, loss):
        """Compare with their loss on all the samples. Return our metrics."""
        samples = self.workload.training_samples()
        batch = samples.batch(range(len(samples)), 0)
        found = means(self.workload, self.ours, self.reference, batch)
        assert found["loss"].item() == pytest.approx(loss.item(), abs=TOLERANCE, rel=1e-6)
        found["loss"].backward()
        loss.backward()
        ours = {name: p.grad for name, p in self.ours.named_parameters() if p.requires_grad}
        theirs = {name: p.grad for name, p in self._named.items() if p.requires_grad}
        assert max(gradient.abs().max() for gradient in theirs.values()) > 100 * TOLERANCE
        torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=1e-6)
        return metrics(self.workload, found)


def their_loss(trainer, examples=None):
    batch = trainer.data_collator(examples or list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model.train(), batch)


def assert_logged(ours, logged, names=None):
    for name in ours.keys() - {"loss"} if names is None else names:
        theirs = logged[names[name] if names else name][-1]
        assert ours[name] == pytest.approx(theirs, abs=TOLERANCE, rel=1e-6), name


# TRL's sigmoid loss has no smoothing, but the smoothed loss is a sum of two of its losses.
SMOOTHED = {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.6, -0.6], "label_smoothing": 0.2}
DPO_LOSSES = [
    ({"loss": "ipo", "beta": 0.5}, {"loss_type": ["ipo"], "beta": 0.5}),
    ({"loss": "robust", "labelSmoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
    ({"labelSmoothing": 0.2}, SMOOTHED),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "ours", "theirs"),
    [*((*model, {}, {}) for model in MODELS), *(("llama", None, *loss) for loss in DPO_LOSSES)],
)
def test_dpo(tmp_path, family, lora, ours, theirs):
    import trl

    sides = Sides(tmp_path, tuning("dpo", lora, **ours), family)
    reference = load(tmp_path / "base")
    trainer = sides.trainer(trl.DPOTrainer, trl.DPOConfig, PAIRS, theirs, ref_model=reference)
    assert_logged(sides.assert_same(their_loss(trainer)), trainer._metrics["train"])


@pytest.mark.slow
@on_each_model
def test_orpo(tmp_path, family, lora):
    from trl.experimental import orpo

    sides = Sides(tmp_path, tuning("orpo", lora, beta=0.3), family)
    # TRL would add EOS after a turn's own stop token, so these are plain texts.
    texts = [{key: turns[0]["content"] for key, turns in pair.items()} for pair in PAIRS]
    write_records(tmp_path / "pairs.jsonl", texts)
    sides.workload = open_gpt(tuning("orpo", lora, beta=0.3), tmp_path)
    settings = {"beta": 0.3, "max_length": 128, "remove_unused_columns": False}
    trainer = sides.trainer(orpo.ORPOTrainer, orpo.ORPOConfig, texts, settings)
    assert_logged(sides.assert_same(their_loss(trainer)), trainer._stored_metrics["train"])


@pytest.mark.slow
@on_each_model
def test_kto(tmp_path, family, lora):
    import trl

    sides = Sides(tmp_path, tuning("kto", lora, desirableWeight=0.7, undesirableWeight=2), family)
    settings = {"desirable_weight": 0.7, "undesirable_weight": 2}
    reference = load(tmp_path / "base")
    # A step towards all answers, since an estimate of the KL divergence below 0 counts as 0.
    answers = Run(tmp_path, data="chats.jsonl", lora=lora).train(steps=1).model
    for name, weight in sides._named.items():
        for model_weight in (weight, sides.ours.get_parameter(name)):
            model_weight.data.copy_(answers.get_parameter(name))
    trainer = sides.trainer(trl.KTOTrainer, trl.KTOConfig, LABELLED, settings, ref_model=reference)
    # Each side pairs prompts with other answers at random. TRL has also shuffled the samples.
    examples = sorted(
        trainer.train_dataset, key=lambda e: int(e["prompt"][0]["content"].split()[0])
    )
    partners = sides.workload.training_samples()._partners
    assert sorted(partners) == list(range(len(examples)))
    assert all(partners != range(len(examples)))
    for example, partner in zip(examples, partners, strict=True):
        example["KL_completion_ids"] = examples[partner]["completion_ids"]
    found = sides.assert_same(their_loss(trainer, examples))
    assert found["kl"] == 0 if family == "bloom" else found["kl"] > 0.01
    assert_logged(found, trainer._metrics["train"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_reward(tmp_path, family):
    import trl

    gpt = tuning("reward", centerRewards=0.1)
    sides = Sides(tmp_path, gpt, family, classifier=True)
    records = [pair | {"margin": n / 10} for n, pair in enumerate(PAIRS)]
    write_records(tmp_path / "pairs.jsonl", records)
    sides.workload = open_gpt(gpt, tmp_path)
    settings = {"center_rewards_coefficient": 0.1}
    trainer = sides.trainer(trl.RewardTrainer, trl.RewardConfig, records, settings)
    names = {"rewards/margins": "margin", "rewards/accuracies": "accuracy"}
    assert_logged(sides.assert_same(their_loss(trainer)), trainer._metrics["train"], names)


def their_divergence(sides, size=None, **settings):
    from trl.experimental.gkd import GKDTrainer

    tokenizer, teacher = chat_tokenizer(), load(sides.storage / "teacher")
    total, count = 0, 0
    for messages in (chat["messages"] for chat in CHATS):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        answer = slice(len(prompt["input_ids"]) - 1, -1)
        ours, theirs = (m(tokens).logits[0, answer, :size] for m in (sides.theirs, teacher))
        total += GKDTrainer.generalized_jsd_loss(ours, theirs.detach(), reduction="sum", **settings)
        count += len(ours)
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "interpolation"),
    [
        ("llama", None, 0),
        ("llama", LORA, 1),
        ("gemma2", None, 0.3),
        ("phi", None, 0.5),
        ("gpt_neox", None, 0),
    ],
)
def test_distill(tmp_path, family, lora, interpolation):
    gpt = tuning("distill", lora, interpolation=interpolation, temperature=1.5)
    sides = Sides(tmp_path, gpt, family)
    sides.assert_same(their_divergence(sides, beta=interpolation, temperature=1.5))


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["phi", "bloom", "gemma2"])
def test_distill_from_a_teacher_with_spare_rows(tmp_path, teacher):
    """One has a bias, one can't be packed and has dropout, and one has a soft cap."""
    sides = Sides(tmp_path, tuning("distill"))
    changes = {"vocab_size": 272, "initializer_range": 0.2, **EXTRAS.get(teacher, {})}
    save_model(tmp_path / "teacher2", teacher, **changes)
    (tmp_path / "teacher").rename(tmp_path / "unused")
    (tmp_path / "teacher2").rename(tmp_path / "teacher")
    sides.workload = open_gpt(tuning("distill"), tmp_path)
    sides.ours = initial_model(sides.workload).train()
    sides.ours.load_state_dict(sides.theirs.state_dict(), strict=False)
    sides.assert_same(their_divergence(sides, size=260, beta=0))


@pytest.mark.slow
def test_a_teacher_with_another_tokenizer_is_refused(tmp_path):
    write_inputs(tmp_path)
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["tide"])
    tokenizer.save_pretrained(tmp_path / "teacher")
    with pytest.raises(JobError, match=r"objective\.teacher\.pretrained: its tokenizer is not"):
        open_gpt(tuning("distill"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA])
def test_a_student_is_exported_without_its_teacher(tmp_path, lora):
    write_inputs(tmp_path)
    gpt = tuning("distill", lora) | {"model": {"layers": 1, "hidden": 16, "heads": 2}}
    export = Run(tmp_path, tokenizer="base", **gpt).train().export()
    for folder in [export, export / "adapter/base"] if lora else [export]:
        auto = transformers.AutoModelForCausalLM
        _, problems = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("qwen3", LORA), ("gpt2", None)])
@pytest.mark.parametrize("ending", ["", "\n", "<eos>"])
def test_a_reward_model_gives_the_same_scores_in_transformers(tmp_path, family, lora, ending):
    """Its last token may follow the answer's stop token, or be the one that pads."""
    write_inputs(tmp_path, family)
    gpt = tuning("reward", lora)
    gpt["data"]["chatTemplate"] = chat_tokenizer().chat_template + f"{{{{ {ending!r} }}}}"
    run = Run(tmp_path, **gpt)
    for weight in (p for p in run.model.parameters() if p.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    export = run.export()
    auto = transformers.AutoModelForSequenceClassification
    model, problems = auto.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    assert model.config.pad_token_id == EOS
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    text = PAIRS[3]["prompt"] + PAIRS[3]["rejected"]
    score = model(**tokenizer.apply_chat_template(text, return_tensors="pt")).logits.item()

    again = Run(tmp_path, "again", context={"init_from": "run/model"}, **gpt)
    for each in (run, again):
        sums = each.workload.summed_loss(
            each.model, each.workload.training_samples().batch([3], 0).tensors
        )
        assert sums["rewards/rejected"].item() == pytest.approx(score, abs=TOLERANCE)
    with pytest.raises(JobError, match="is a reward model"):
        predictions(export, tmp_path / "corpus.txt")


@pytest.mark.slow
def test_dpo_starts_at_the_loss_of_a_coin_and_never_has_all_the_logits(tmp_path):
    write_inputs(tmp_path)
    workload = open_gpt(tuning("dpo"), tmp_path)
    model, batch = initial_model(workload), workload.training_samples().batch(range(17), 0)
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = means(workload, model, model, batch)["loss"]
        loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    shapes = [s for event in profile.events() for s in event.input_shapes if s and 260 in s]
    assert max(math.prod(shape) for shape in shapes) == 260 * 100 < 260 * len(batch.tensors["rows"])


@pytest.mark.slow
def test_dpo_computes_a_pairs_prompt_once(tmp_path):
    write_inputs(tmp_path)
    workload = open_gpt(tuning("dpo"), tmp_path)
    samples, model, widths = workload.training_samples(), initial_model(workload), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: widths.append(inputs[0].shape[1])
    )
    batch = samples.batch(range(17), 0)
    workload.reference_scores(model, batch.tensors)
    prompts = (batch.tensors["inputCounts"] - batch.tensors["targetCounts"])[:17].sum()
    assert widths == [samples.lengths()[:17].sum()]
    assert widths[0] <= batch.work.tokens - prompts
