"""The trainer's parts that need no ranks."""

import gzip
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.config.span import Span
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.training import stored
from deepspeed_trainer.training.batches import micro_batches, total_work
from deepspeed_trainer.training.export import write_weights
from deepspeed_trainer.training.history import History
from deepspeed_trainer.training.measuring import peak_flops
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.workloads.gpt.workload import GptWorkload
from dsjob_runtime.failures import JobError
from tests.helpers import CORPUS, example

TEXT = "Größe — 大きさ 🙂\n" + CORPUS[:3000]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 7), st.integers(0, 3))
def test_an_epoch_takes_each_sample_once_on_any_number_of_ranks(samples, batch, ranks, epoch):
    order, taken = SampleOrder(samples, batch, seed=1), []
    for step in range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1):
        shares = [index for rank in range(ranks) for index in order.share(step, rank, ranks)]
        assert sorted(shares) == sorted(order.share(step))
        taken += shares
    assert sorted(taken) == list(range(samples))


def test_the_order_of_samples_is_fixed_for_good():
    order = SampleOrder(1000, 4, seed=0)
    assert order.share(1) == [635, 475, 170, 114]
    assert order.share(1) != order.share(251) != SampleOrder(1000, 4, seed=1).share(251)


def test_spans():
    assert Span(time="1h30m").seconds == 5400
    assert Span(steps=25, epochs=2).step_count(10) == 20
    assert Span(time="1s").step_count(10) is None


@pytest.fixture
def open_gpt(tmp_path):
    def opened(contents=TEXT, length=32, **fields):
        if contents is not None:
            data = contents if isinstance(contents, bytes) else contents.encode()
            (tmp_path / "text").write_bytes(data)
        model, data = (
            {"layers": 2, "hidden": 32, "heads": 2},
            {"path": "text", "sequenceLength": length},
        )
        workload = GptWorkload(
            Gpt.model_validate({"model": model, "data": data, **fields}), 0, tmp_path
        )
        workload.prepare(tmp_path / "cache")
        workload.open(tmp_path / "cache")
        return workload

    return opened


SAVED = {
    "clean": TEXT,
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig")),
}


@pytest.mark.parametrize("contents", SAVED.values(), ids=SAVED)
def test_bytes_are_the_tokens_however_the_text_was_saved(open_gpt, contents):
    workload = open_gpt(contents)
    assert workload.sample_count() == (len(TEXT.encode()) - 1) // 32
    rows = workload.batch([0, 2]).tensors["tokens"].tolist()
    assert [bytes(row) for row in rows] == [TEXT.encode()[:33], TEXT.encode()[64:97]]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "can't read .*text: No such file"),
        (b"", "holds no text"),
        ("short", "has 5 tokens, and one sample of sequenceLength 32 needs 33"),
        ("one\ntwo\ncafé".encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
        (b"PK\x03\x04\x00", "line 1: byte 0x00"),
        (gzip.compress(TEXT.encode())[:-20], "can't read .*ended before"),
    ],
)
def test_bad_text_is_named(open_gpt, contents, words):
    with pytest.raises(JobError, match=rf"spec\.train\.gpt\.data\.path: .*{words}") as raised:
        open_gpt(contents)
    assert raised.value.failure.reason == "InvalidData"


def test_a_named_tokenizer_is_used_and_exported(open_gpt, tmp_path):
    open_gpt().finish_export(tmp_path / "bytes")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bytes")
    assert tokenizer(TEXT)["input_ids"] == list(TEXT.encode())

    tokenizer = tokenizer.train_new_from_iterator([TEXT], vocab_size=400)
    tokenizer.save_pretrained(tmp_path / "words")
    workload = open_gpt(tokenizer="words")
    assert workload.batch([0]).tensors["tokens"][0].tolist() == tokenizer(TEXT)["input_ids"][:33]
    workload.finish_export(tmp_path / "model")
    assert (
        transformers.AutoConfig.from_pretrained(tmp_path / "model").vocab_size
        == len(tokenizer)
        > 256
    )
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "model")) == len(tokenizer)


def test_flops_match_pytorchs_counter(open_gpt):
    workload = open_gpt()
    batch = workload.batch([0, 1, 2])
    model = workload.build_model()
    model.set_attn_implementation("eager")  # the counter takes fused attention on a CPU for free
    with FlopCounterMode(display=False) as counter:
        workload.summed_loss(model, batch.tensors).backward()
    assert batch.work.flops == pytest.approx(counter.get_total_flops(), rel=0.001)


def test_a_rank_with_too_few_samples_pads_with_weightless_batches(open_gpt):
    batches = micro_batches(open_gpt(), [5, 6, 7], size=2, count=3)
    assert [len(batch.tensors["tokens"]) for batch in batches] == [2, 1, 1]
    assert total_work(batches)[:3] == (96, 3, 96)


def test_a_model_in_shards_loads_in_transformers(open_gpt, tmp_path):
    workload = open_gpt()
    parameters = workload.build_model().named_parameters()
    weights = {name: workload.initial_weight(name, p.shape) for name, p in parameters}
    write_weights(weights.items(), tmp_path / "model", shard_bytes=50_000)
    workload.finish_export(tmp_path / "model")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(dict(loaded), weights, rtol=0, atol=0)


def train_config(**changes):
    return Train.model_validate(example("tiny-gpt.yaml")["spec"]["train"] | changes)


def test_a_folder_takes_only_the_same_run(tmp_path):
    folder, data = RunFolder(tmp_path), {"gpt.data.path": "digest"}
    folder.claim(train_config(seed=9), data)
    folder.claim(train_config(), data)  # it has not taken a step, so there is nothing to lose
    folder.metrics.write_text("{}\n")
    folder.check_settings(train_config(stop={"time": "1h"}, microBatchSize=2, seed=0))
    folder.claim(train_config(), data)
    with pytest.raises(JobError, match=r"train\.globalBatchSize was 16 and is now 8"):
        folder.check_settings(train_config(globalBatchSize=8))
    with pytest.raises(JobError, match=r"the contents of train\.gpt\.data\.path differ"):
        folder.claim(train_config(), {"gpt.data.path": "other"})
    folder.metrics.unlink()
    (tmp_path / "run.json").write_text('{"of": "another tool"}')
    with pytest.raises(JobError, match="holds files of another program"):
        folder.check_settings(train_config())


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"formatVersion": 2}))
    with pytest.raises(JobError, match="has format 2"):
        stored.read(tmp_path / "run.json")


@pytest.mark.parametrize(("resumed", "kept"), [(0, 0), (1, 1), (5, 2)])
def test_history_forgets_steps_past_the_checkpoint(tmp_path, resumed, kept):
    lines = ['{"step": 1}\n', '{"step": 2}\n', '{"step": 3, "lo']
    (tmp_path / "m").write_text("".join(lines))
    History(tmp_path / "m", resumed)
    assert (tmp_path / "m").read_text() == "".join(lines[:kept])


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA L40S", "fp16", 362),
        ("NVIDIA A100-SXM4-80GB", "fp32", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", None),
        ("NVIDIA A10G", "bf16", None),
        ("NVIDIA GB200", "bf16", None),
        ("cpu", "bf16", None),
    ],
)
def test_a_peak_is_known_or_absent(name, precision, tflops):
    assert peak_flops(name, precision) == (tflops and tflops * 1e12)
