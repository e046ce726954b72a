"""The `bert` workload: its encoder, its data, and the order of samples in shards."""

import json
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.data.splits import hold_out
from deepspeed_trainer.workloads.bert.shards import Shards
from dsjob_runtime.failures import JobError
from tests.texts import COMMON, WORDS, labelled, write_shard, write_tokenizer
from tests.training import counted_flops, initial_model, open_workload

TINY = {"model": {"layers": 2, "hidden": 32, "heads": 2}, "tokenizer": "words"}
TEXT = {"path": "text.txt", "sequenceLength": 40}


@pytest.fixture
def bert(tmp_path):
    write_tokenizer(tmp_path / "words")
    (tmp_path / "text.txt").write_text(" ".join(word for word in WORDS[:30000] if word in COMMON))

    def open_bert(data=TEXT, recomputes=False, **changes):
        options = merge(TINY, {"data": data, **changes})
        return open_workload("bert", options, tmp_path, recomputes=recomputes)

    return open_bert


@pytest.mark.parametrize("norm", ["pre", "post", "rms"])
def test_sparse_prediction_matches_the_dense_loss(bert, tmp_path, norm):
    tables = write_shard(tmp_path / "shards" / "train_shard_0.hdf5", 7)
    workload = bert({"shards": "shards"}, model={"norm": norm})
    model, batch = initial_model(workload).eval(), workload.training_samples().batch(range(7), 0)
    sparse = workload.summed_loss(model, batch.tensors) / batch.work.weight

    full = {key: torch.tensor(values).long() for key, values in tables.items()}
    labels = torch.full((7, 12), -100).scatter(
        1, full["masked_lm_positions"], full["masked_lm_ids"]
    )
    labels[:, 0] = -100
    dense = model(full["input_ids"], full["input_mask"], full["segment_ids"], labels=labels).loss
    torch.testing.assert_close(sparse, dense)
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(sparse, weights), torch.autograd.grad(dense, weights)
    )
    norms = {type(module).__name__ for module in model.modules()} & {"LayerNorm", "RMSNorm"}
    assert norms == {"RMSNorm" if norm == "rms" else "LayerNorm"}


@pytest.mark.parametrize("model", [{}, {"dropout": 0}, {"norm": "post", "dropout": 0}])
@pytest.mark.parametrize("recomputes", [False, True])
def test_flops_match_pytorchs_counter(bert, model, recomputes):
    workload = bert(model=model, recomputes=recomputes)
    batch = workload.training_samples().batch(range(3), 0)
    assert batch.work.hardware_flops == pytest.approx(counted_flops(workload, batch), rel=1e-3)
    assert (batch.work.flops == batch.work.hardware_flops) != recomputes


def test_presets_have_berts_parameter_counts(bert):
    for preset, weights in (("base", 109_514_298), ("large", 335_174_458)):
        model = {"preset": preset, "norm": "post", "layers": None, "hidden": None, "heads": None}
        workload = bert({"synthetic": {"samples": 1}}, model=model, tokenizer=None)
        with torch.device("meta"):
            built = workload.build_model()
        padding = 6 * (built.config.hidden_size + 1)  # 30,522 tokens are rounded up to 8
        assert sum(p.numel() for p in built.parameters()) == weights + padding


def test_masking_follows_bert_and_changes_each_epoch(bert):
    samples = bert().training_samples()
    first, again, second = (samples.batch(range(400), epoch).tensors for epoch in (0, 0, 1))
    assert torch.equal(first["input_ids"], again["input_ids"])
    assert not torch.equal(first["chosen"], second["chosen"])
    assert len(first["chosen"]) == 400 * 6

    inputs = first["input_ids"].flatten()[first["chosen"]]
    fractions = [(inputs == 4).float().mean(), (inputs == first["targets"]).float().mean()]
    assert fractions == pytest.approx([0.8, 0.1], abs=0.03)
    full = first["input_ids"].flatten().index_put([first["chosen"]], first["targets"]).view(400, 40)
    assert (full[:, [0, -1]] == torch.tensor([2, 3])).all()
    assert full[:, 1:-1].flatten().tolist() == samples.corpus.tokens[: 400 * 38].tolist()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 40), st.integers(1, 5))
def test_an_epoch_visits_each_sample_once_and_each_shard_contiguously(sizes, batch, ranks):
    order, starts = SampleOrder(sum(sizes), batch, 7, shard_sizes=sizes), np.cumsum([0, *sizes])
    steps = range(1, 2 * order.steps_per_epoch + 1)
    shards = [np.searchsorted(starts, order.share(step), "right") - 1 for step in steps]
    for epoch in (0, 1):
        epoch_steps = [step for step in steps if order.epoch(step) == epoch]
        taken = [
            i
            for step in epoch_steps
            for rank in range(ranks)
            for i in order.share(step, rank, ranks)
        ]
        assert sorted(taken) == list(range(sum(sizes)))
        assert (
            np.count_nonzero(np.diff(np.concatenate([shards[n - 1] for n in epoch_steps])))
            == len(sizes) - 1
        )
    for step in range(1, order.steps_per_epoch + 1):
        rest = [n for later in shards[step : order.steps_per_epoch] for n in later]
        upcoming = next(
            (n for n in rest if n != shards[step - 1][-1]), shards[order.steps_per_epoch][0]
        )
        assert order.next_shard_start(step) == starts[upcoming]


def test_shards_are_prefetched_and_read_once_with_a_held_out_split(bert, tmp_path, monkeypatch):
    for number in range(11):
        write_shard(tmp_path / "shards" / f"train_shard_{number}.hdf5", 10, 10 * number)
    write_shard(tmp_path / "shards" / "train_shard_11.hdf5", 0)
    reader_threads = []
    read_shard = Shards._read

    def recording_read(self, source):
        reader_threads.append(threading.current_thread().name)
        return read_shard(self, source)

    monkeypatch.setattr(Shards, "_read", recording_read)
    shards = bert({"shards": "shards"}).training_samples()
    samples, _ = hold_out(shards, 0.1)
    order = SampleOrder(99, 4, 0, shard_sizes=samples.stretches())
    rows = []
    upcoming = order.share(1)[0]
    for step in range(1, order.steps_per_epoch + 1):
        samples.prefetch(upcoming)
        loaded = set(shards._loaded)
        numbers = (samples.batch(order.share(step), 0).tensors["input_ids"][:, 1] - 5).tolist()
        assert {number // 10 for number in numbers} <= loaded
        rows += numbers
        upcoming = order.next_shard_start(step)
    assert sorted(rows) == list(map(samples.source_index, range(99)))
    shards._reader.shutdown()  # waits for any read in progress
    assert reader_threads == ["shards_0"] * 12  # all 11, and the next epoch's first


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segment_ids": None}, "no 2-D dataset `segment_ids`"),
        ({"input_mask": np.ones((3, 5), "i1")}, "differ in shape"),
        (
            {"input_ids": np.eye(3, 12, -1, "i4") * 999},
            "row 2: it has a token outside the model's 208",
        ),
        ({"masked_lm_positions": np.full((3, 4), 12)}, "row 1: it has a masked position past"),
        ({"input_mask": np.zeros((3, 12), "i1")}, "broken input_mask"),
        (None, "can't read .*train_shard_0.hdf5"),
    ],
)
def test_a_bad_shard_is_reported(bert, tmp_path, changes, message):
    write_shard(path := tmp_path / "shards" / "train_shard_0.hdf5", 3, **changes or {})
    if not changes:
        path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(JobError, match=message):
        bert({"shards": "shards"}).training_samples().batch([0], 0)


def test_labelled_texts_are_the_same_from_records_and_tables(bert, tmp_path):
    table = pd.DataFrame(labelled(30, 0)).assign(label=np.arange(30) % 12)
    table.loc[0, "text"] = '"the value'
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.astype({"label": float}).to_csv(tmp_path / "b.csv", sep=";", decimal=",")
    table.to_csv(tmp_path / "c.tsv", sep="\t", index=False, quoting=3)
    table.to_parquet(tmp_path / "d.parquet")
    names = ("a.jsonl", "b.csv", "c.tsv", "d.parquet")
    workloads = [bert({"path": name}, classify={}) for name in names]
    assert len({workload.data_fingerprints()["bert.data"] for workload in workloads}) == 1
    batch = workloads[0].training_samples().batch(range(13), 0)
    assert batch.tensors["targets"].tolist() == [*range(12), 0]

    (tmp_path / "e.jsonl").write_text(json.dumps({"text": "a", "label": "other"}))
    with pytest.raises(JobError, match="line 1: no training text has the label 'other'"):
        bert({"path": "a.jsonl", "validationPath": "e.jsonl"}, classify={})
    with pytest.raises(JobError, match="line 1: there is no `second`"):
        bert({"path": "a.jsonl"}, classify={"pairField": "second"})


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ModernBert"])
def test_other_encoders_keep_their_weights_and_get_a_new_head(bert, tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(vocab_size=205, **sizes)
    reference = transformers.AutoModelForMaskedLM.from_config(config).eval()
    reference.save_pretrained(tmp_path / "theirs")
    pd.DataFrame(labelled(9, 0)).assign(more="the end").to_csv(tmp_path / "labelled.csv")
    model = {"pretrained": "theirs", "layers": None, "hidden": None, "heads": None}

    masked = bert(model=model)
    tensors = masked.training_samples().batch(range(2), 0).tensors
    logits = reference(tensors["input_ids"]).logits.flatten(0, 1)[tensors["chosen"]]
    expected = torch.nn.functional.cross_entropy(logits, tensors["targets"], reduction="sum")
    torch.testing.assert_close(masked.summed_loss(initial_model(masked).eval(), tensors), expected)

    workload = bert({"path": "labelled.csv"}, model=model, classify={"pairField": "more"})
    built = initial_model(workload).eval()
    classifier, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "theirs", output_loading_info=True
    )
    head = {name: built.get_parameter(name) for name in loading["missing_keys"]}
    assert any(name.startswith("classifier.") for name in head)
    for name, weight in head.items():  # initialized to give logits as small as BERT-base's
        size = 0 if name.endswith("bias") else 0.02 * (768 / 32) ** 0.5
        assert weight.square().mean().sqrt().item() == pytest.approx(size, rel=0.25), name
    classifier.load_state_dict(head, strict=False)
    tensors = workload.training_samples().batch(range(9), 0).tensors
    inputs = {name: tensor for name, tensor in tensors.items() if name != "targets"}
    expected = classifier(**inputs, labels=tensors["targets"]).loss
    torch.testing.assert_close(workload.summed_loss(built, tensors) / 9, expected)
    for name, weight in reference.base_model.named_parameters():
        assert torch.equal(built.base_model.get_parameter(name), weight)
