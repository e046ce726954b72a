"""Preference records in every format, bad ones, and the objectives' settings."""

import csv
import re

import pytest
import torch
from pydantic import ValidationError
from torch.utils.flop_counter import FlopCounterMode

from deepspeed_trainer.config.base import format_errors
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import BATCH_MEAN, REFERENCE, Context
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.sizing.tracing import trace
from deepspeed_trainer.tools.estimate.samples import probe_workload
from deepspeed_trainer.tools.inspect import inspect
from dsjob_runtime.failures import JobError
from tests.language_models import chat_tokenizer, notices
from tests.preferences import tuning, turn, write_inputs, write_records
from tests.train_jobs import GPT
from tests.training import open_gpt

Q, GOOD, BAD = turn("user", "Tide?"), turn("assistant", "Low"), turn("assistant", "Ask Ann")
EARLIER = [turn("user", "Hi"), turn("assistant", "Yes?")]
ASKED, GREETED = "<s>user:Tide?</s><s>assistant:", "<s>user:Hi</s><s>assistant:Yes?</s>"
PAIR = {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}
TEXTS = {"chosen": "Low", "rejected": "Ask Ann"}
SHAREGPT = [{"from": "human", "value": "Tide?"}]


def pair(prompt, stop="</s>", chosen="Low", rejected="Ask Ann"):
    return f"Chosen: {prompt}⟦{chosen}{stop}⟧\nRejected: {prompt}⟦{rejected}{stop}⟧"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    chat_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture
def open_records(tmp_path, tokenizer):
    def open_workload(name, *records, **data):
        write_records(tmp_path / "data.jsonl", records)
        data = {"path": "data.jsonl", "sequenceLength": 96} | data
        options = {"data": data, "tokenizer": tokenizer, "objective": {"name": name}}
        with notices() as open_workload.notices:
            return open_gpt(GPT["gpt"] | options, tmp_path)

    return open_workload


def shown(workload):
    samples = workload.training_samples()
    each = (workload.show_sample(samples.batch([n], 0).tensors) for n in range(len(samples)))
    return ["".join(f"⟦{s.text}⟧" if s.trained else s.text for s in segments) for segments in each]


CHAT_PAIRS = [
    (PAIR, pair(ASKED)),
    ({"chosen": [*EARLIER, Q, GOOD], "rejected": [*EARLIER, Q, BAD]}, pair(GREETED + ASKED)),
    ({"prompt": [Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]}, pair(ASKED)),
    (
        {"prompt": "Tide?", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
        pair(ASKED),
    ),
    (PAIR | {"prompt": "Tide?"}, pair(ASKED)),
    (PAIR | TEXTS, pair(ASKED)),
    (
        {"instruction": "Tide?", "input": "", "history": [["Hi", "Yes?"]], "system": "Go", **TEXTS},
        pair(f"<s>system:Go</s>{GREETED}{ASKED}"),
    ),
    (
        {"conversations": SHAREGPT} | {k: {"from": "gpt", "value": v} for k, v in TEXTS.items()},
        pair(ASKED),
    ),
]
TEXT_PAIRS = [
    ({"prompt": "Tide? ", **TEXTS}, pair("Tide? ", "<eos>")),
    ({"chosen": "Tide? Low", "rejected": "Tide? Lo!"}, pair("Tide?", "<eos>", " Low", " Lo!")),
]


def test_pairs_in_each_format(open_records):
    records, expected = zip(*CHAT_PAIRS, *TEXT_PAIRS, strict=True)
    assert shown(open_records("dpo", *records)) == list(expected)
    assert not open_records.notices


def test_labelled_answers_in_each_format(open_records):
    workload = open_records(
        "kto",
        {"prompt": [Q], "completion": [GOOD], "label": True},
        {"prompt": "Tide? ", "completion": "Low", "label": 0},
        {"instruction": "Tide?", "output": "Low", "kto_tag": "False"},
        {"messages": [*EARLIER, Q, GOOD], "label": False},
        PAIR,
    )
    assert shown(workload) == [
        f"Desirable: {ASKED}⟦Low</s>⟧",
        "Undesirable: Tide? ⟦Low<eos>⟧",
        f"Undesirable: {ASKED}⟦Low</s>⟧",
        f"Undesirable: {GREETED}{ASKED}⟦Low</s>⟧",
        f"Desirable: {ASKED}⟦Low</s>⟧",
        f"Undesirable: {ASKED}⟦Ask Ann</s>⟧",
    ]
    assert not open_records.notices


@pytest.mark.slow
def test_a_table_holds_pairs(open_records, tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows(
            [["Prompt", "Chosen", "Rejected", "Margin"], [*PAIR.values(), 2]]
        )
    workload = open_records("reward", path="pairs.csv")
    assert shown(workload) == [f"Chosen: {ASKED}Low⟦</s>⟧\nRejected: {ASKED}Ask Ann⟦</s>⟧"]
    assert workload.training_samples().batch([0], 0).tensors["margins"].tolist() == [2]


def test_a_pair_is_kept_or_dropped_as_one(open_records):
    long = PAIR | {"rejected": [turn("assistant", "x" * 40)]}
    records = PAIR | {"rejected": [GOOD]}, PAIR | {"prompt": [turn("user", "x" * 40)]}, long, PAIR
    workload = open_records("dpo", *records, sequenceLength=32)
    assert shown(workload) == [pair(ASKED, "", "Low</s>", "x" * 10), pair(ASKED)]
    assert "1 of 4 records" in open_records.notices["RecordsSkipped"]
    assert re.search("1 are truncated .* 1 are dropped", open_records.notices["ConversationsCut"])
    assert len(open_records("reward", *records, sequenceLength=32).training_samples()) == 1


def test_a_mix_keeps_pairs_and_labels_together(open_records, tmp_path):
    write_records(tmp_path / "more.jsonl", [record for record, _ in TEXT_PAIRS])
    data = {"path": None, "mix": [{"path": "data.jsonl"}, {"path": "more.jsonl", "weight": 3}]}
    workload = open_records("dpo", PAIR, **data)
    assert shown(workload) == [pair(ASKED), *(text for _, text in TEXT_PAIRS)]
    assert workload.training_samples().mixture() == [(1, 1), (2, 3)]
    batch = open_records("kto", PAIR, **data).training_samples().batch([0, 1, 4, 3], 0)
    assert batch.tensors["isDesirable"].tolist() == [True, False, True, False]


def test_a_changed_label_is_changed_data(open_records):
    record = {"prompt": [Q], "completion": [GOOD]}
    one, other = (open_records("kto", record | {"label": v}).data_fingerprints() for v in (0, 1))
    assert one != other


@pytest.mark.parametrize(
    ("name", "record", "problem"),
    [
        ("dpo", {"messages": [Q, GOOD]}, "there is no `chosen`, only 'messages'"),
        ("dpo", {"question": "Tide?", **TEXTS}, "there is no prompt"),
        ("dpo", {"chosen": [Q, GOOD], "rejected": EARLIER}, "there is no prompt"),
        ("dpo", {"messages": [Q, GOOD], **TEXTS}, "must end before the answers"),
        ("dpo", PAIR | {"chosen": []}, "`chosen` has no turns"),
        ("dpo", PAIR | {"chosen": 1}, "`chosen` must be text"),
        ("dpo", PAIR | {"images": ["a.png"]}, "have images"),
        ("dpo", {"system": "Go", "prompt": "Tide?", **TEXTS}, "needs a chat template"),
        ("kto", {"messages": [Q, GOOD]}, "needs a `label`"),
        ("kto", {"messages": [Q, GOOD], "label": 3}, "`label` must be true or false"),
        ("kto", {"messages": [Q, GOOD, Q], "label": True}, "the last turn must be"),
        ("kto", {"prompt": "", "completion": "Low", "label": True}, "there is no prompt"),
        ("reward", PAIR | {"margin": "wide"}, "`margin` must be a number"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(open_records, name, record, problem):
    with pytest.raises(JobError, match=f"line 2.*{problem}"):
        open_records(name, PAIR, record)


def train(objective, gpt=None, **others):
    return Train.model_validate(
        GPT | {"gpt": GPT["gpt"] | {"objective": objective} | (gpt or {})} | others
    )


@pytest.mark.parametrize(
    ("objective", "others", "error"),
    [
        ({"beta": 0.5}, {}, "objective.beta: can't be used with the objective sft"),
        ({"name": "kto", "loss": "ipo"}, {}, "objective.loss: can't be used with"),
        ({"name": "dpo", "loss": "ipo", "labelSmoothing": 0.1}, {}, "labelSmoothing: can't"),
        ({"name": "distill"}, {}, "objective.teacher.pretrained: is required"),
        ({"name": "reward"}, {"gpt": {"sample": {"prompt": "a"}}}, "gpt.sample: can't"),
        ({"name": "reward"}, {"gpt": {"lora": {}}, "export": {"adapterOnly": True}}, "Only: can't"),
        ({"name": "dpo"}, {"gpt": {"data": {"path": "a", "textField": "b"}}}, "textField: can't"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(objective, others, error):
    with pytest.raises(ValidationError) as raised:
        train(objective, **others)
    assert error in format_errors(raised.value, Train)[0]


@pytest.mark.parametrize("split", ["tensor", "sequence", "pipeline"])
def test_model_parallelism_is_refused(split):
    found = dict(conflicts(train({"name": "dpo"}, parallel={split: 2}), 2))
    assert found == {f"parallel.{split}": "can't be used with the objective dpo"}


@pytest.mark.slow
def test_inspect_counts_both_answers(tmp_path, tokenizer):
    write_records(tmp_path / "data.jsonl", [PAIR])
    config = train({"name": "dpo"}, {"tokenizer": tokenizer, "data": {"path": "data.jsonl"}})
    answer = inspect(config, Context(0, tmp_path, tmp_path / "cache"), 1)
    (sample,), data = answer["samples"], answer["data"]["gpt.data"]
    assert (sample["tokens"], sample["trainedTokens"]) == (2 * 23 + 4 + 8, 4 + 8)
    assert (data["records"], data["skipped"], data["tokens"]) == (1, 0, sample["tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "kto", "orpo", "reward", "distill"])
def test_an_estimate_has_the_flops_and_the_activations_of_the_objective(tmp_path, name):
    write_inputs(tmp_path)

    def probe(objective):
        config = Train.model_validate({"gpt": tuning(objective, lora={}), "stop": {"steps": 1}})
        found = probe_workload(config, tmp_path, tmp_path / "cache")
        return found, trace(found.workload, found.batch, torch.float32)

    (found, size), (_, supervised) = probe(name), probe("sft")
    rows = 1 if name in ("kto", "distill") else 2
    assert size.block_activations == pytest.approx(rows * supervised.block_activations, rel=0.03)

    with torch.device("meta"):
        model = found.workload.build_model()
        extras = {REFERENCE: torch.zeros(1, 2), BATCH_MEAN: torch.ones(())}
    tensors = {key: tensor.to("meta") for key, tensor in found.batch.tensors.items()} | extras
    with FlopCounterMode(display=False) as counter:
        if found.workload.batch_statistic:
            with torch.no_grad():
                found.workload.batch_statistic(model, tensors)
        found.workload.summed_measures(model, tensors)["loss"].backward()
    assert found.flops == pytest.approx(counter.get_total_flops(), rel=0.03)
