"""The `vlm` workload: its model, its records, and its split into pipeline stages."""

import itertools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.engines.deepspeed import stages
from deepspeed_trainer.weights import meta_parameters
from dsjob_runtime.failures import JobError
from tests.media import QFORMER, RECORDS, TINY, turns, vlm, write_media
from tests.training import counted_flops, initial_model, open_workload

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
VISION_SIZES = SIZES | {"image_size": 8, "patch_size": 4}
NO_SIZES = dict.fromkeys(["layers", "hidden", "heads", "patch"])


def open_vlm(folder, records=RECORDS, recomputes=False, **changes):
    write_media(folder, records)
    return open_workload("vlm", vlm(**changes), folder, recomputes=recomputes)


def target_text(tensors):
    return bytes(t if t < 256 else ord("$") for t in tensors["targets"].tolist()).decode()


def test_records_of_every_kind_share_a_batch_and_only_answers_are_trained_on(tmp_path):
    workload = open_vlm(tmp_path)
    samples, model = workload.training_samples().for_validation(), initial_model(workload)
    batch = samples.batch(range(7), 0)
    assert target_text(batch.tensors) == "red$green$blue$b$r$It fades.$No.$Hello to you too$both$"
    assert batch.work.weight == len(batch.tensors["targets"])
    assert len(batch.tensors["places"]) == 12 * 4

    design = workload._vision.design
    mean, std = torch.tensor(design.mean), torch.tensor(design.deviation)
    colours = batch.tensors["pixels"].mean(dim=(2, 3)) * std + mean
    red, green, blue = [1, 0, 0], [0, 0.5, 0], [0, 0, 1]
    fading = [[n / 255] * 3 for n in (240, 165, 90)]
    expected = [red, green, blue, blue, red, *fading, *fading, red]
    torch.testing.assert_close(colours, torch.tensor(expected), atol=0.03, rtol=0)

    alone = sum(workload.summed_loss(model, samples.batch([n], 0).tensors) for n in range(7))
    torch.testing.assert_close(workload.summed_loss(model, batch.tensors), alone)


def test_truncation_never_splits_an_image(tmp_path, notices):
    full_length = len(open_vlm(tmp_path, RECORDS[3:4]).training_samples().cache[0].tokens)
    counts = set()
    for length in range(full_length - 33, full_length, 2):
        workload = open_vlm(tmp_path, RECORDS[3:4], data={"sequenceLength": length})
        tensors = workload.training_samples().batch([0], 0).tensors
        assert tensors["inputs"].shape[1] <= length
        assert len(tensors["places"]) == 4 * len(tensors["pixels"])
        counts.add(len(tensors["pixels"]))
    assert counts == {1, 2}
    assert "1 are truncated" in notices["ConversationsCut"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            RECORDS[3] | {"image": "red.png"},
            r"record 2 \(id 7\): it names 1 image.* <image> <image>",
        ),
        (RECORDS[0] | {"instruction": "?"}, "record 2: it names 1 image.* markers are: none"),
        (RECORDS[0] | {"image": None}, "it names 0 image"),
        (RECORDS[0] | {"image": "gone.png"}, "record 2: can't read .*gone.png: No such file"),
        (RECORDS[0] | {"image": "records.json"}, "records.json: it is not an image"),
        (RECORDS[0] | {"image": 5}, "must be a file's path"),
        (RECORDS[4] | {"video": "records.json"}, "record 2: can't read .*records.json"),
        (RECORDS[4] | {"output": ["a"]}, "`output` must be one of the same length"),
        ({"conversations": turns("a", "<image>")}, "an answer has the marker"),
    ],
)
def test_a_bad_record_is_reported(tmp_path, record, message):
    with pytest.raises(JobError, match=message):
        open_vlm(tmp_path, [RECORDS[0], record])


def saved(folder, kind, config):
    model = kind(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["Dinov2", "ViT", "CLIP", "Siglip"])
def test_a_pretrained_encoder_keeps_its_features_and_trained_weights_get_gradients(
    tmp_path, family
):
    has_text = family in ("CLIP", "Siglip")
    sizes = (
        {"vision_config": VISION_SIZES, "text_config": SIZES | {"vocab_size": 9}}
        if has_text
        else VISION_SIZES
    )
    config = getattr(transformers, f"{family}Config")(**sizes)
    reference = saved(tmp_path / "encoder", getattr(transformers, f"{family}Model"), config)
    workload = open_vlm(tmp_path, vision=NO_SIZES | {"pretrained": "encoder"}, freeze=[])
    model, pixels = initial_model(workload), torch.randn(2, 3, 8, 8)
    expected = (reference.vision_model if has_text else reference)(pixels).last_hidden_state
    torch.testing.assert_close(model.vision(pixels).last_hidden_state, expected)

    workload.summed_loss(model, workload.training_samples().batch([5], 0).tensors).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_blip_2_supplies_the_encoder_the_qformer_and_the_queries(tmp_path):
    text = SIZES | {"model_type": "llama", "vocab_size": 9}
    config = transformers.Blip2Config(
        vision_config=VISION_SIZES, qformer_config=SIZES, text_config=text, num_query_tokens=3
    )
    reference = saved(tmp_path / "blip", transformers.Blip2ForConditionalGeneration, config)
    connector = {"type": "qformer", "pretrained": "blip"}
    model = initial_model(
        open_vlm(tmp_path, vision=NO_SIZES | {"pretrained": "blip"}, connector=connector)
    ).eval()
    features = reference.vision_model(pixels := torch.randn(1, 3, 8, 8))[0]
    expected = reference.qformer(
        query_embeds=reference.query_tokens, encoder_hidden_states=features
    )[0]
    torch.testing.assert_close(model.encode_images(pixels), model.connector.projection(expected))


def test_unsupported_model_families_are_rejected(tmp_path):
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    ).save_pretrained(tmp_path / "m")
    byte_tokenizer().save_pretrained(tmp_path / "m")
    with pytest.raises(JobError, match="is a gpt2, and must be one of llama, mistral, qwen2"):
        open_vlm(tmp_path, language=NO_SIZES | {"pretrained": "m"})
    with pytest.raises(JobError, match="is a gpt2, and must be a DINOv2"):
        open_vlm(tmp_path, vision=NO_SIZES | {"pretrained": "m"})


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({}, {"connector.projection", "language.model", "language.lm_head"}),
        (
            {"freeze": ["vision", "language", "qformer"], "connector": QFORMER},
            {"connector.queries", "connector.projection"},
        ),
        ({"freeze": ["vision", "connector"], "lora": {}}, {"language.model"}),
        (
            {"freeze": ["vision", "connector", "language"], "vision": {"trainPositions": True}},
            {"vision.embeddings"},
        ),
    ],
)
def test_each_part_can_be_frozen(tmp_path, changes, parts):
    weights = open_vlm(tmp_path, **changes).build_model().named_parameters()
    assert {".".join(name.split(".")[:2]) for name, p in weights if p.requires_grad} == parts


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"freeze": []},
        {"freeze": ["vision", "language"], "connector": QFORMER},
        pytest.param({"lora": {}}, marks=pytest.mark.slow),
    ],
)
def test_flops_match_pytorchs_counter(tmp_path, changes, recomputes):
    workload = open_vlm(tmp_path, recomputes=recomputes, **changes)
    batch = workload.training_samples().batch([3, 5], 0)
    assert batch.work.hardware_flops == pytest.approx(counted_flops(workload, batch), rel=0.02)
    one = workload.training_samples().batch([3], 0).work
    assert (one.flops == one.hardware_flops) != recomputes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(1, 5))
def test_balanced_partitioning_minimizes_the_heaviest_stage(costs, parts):
    def heaviest(bounds):
        return max(sum(costs[start:end]) for start, end in itertools.pairwise(bounds))

    parts = min(parts, len(costs))
    cuts = [
        [0, *inner, len(costs)] for inner in itertools.combinations(range(1, len(costs)), parts - 1)
    ]
    assert (bounds := stages.balanced(costs, parts)) in cuts
    assert heaviest(bounds) == min(map(heaviest, cuts))


def test_each_partition_method_balances_its_own_measure(tmp_path):
    """The encoder has few parameters but many FLOPs, so the methods disagree."""
    changes = {
        "vision": {"imageSize": 96, "layers": 1},
        "language": {"layers": 8},
        "connector": QFORMER,
    }
    workload = open_vlm(tmp_path, **changes)
    with meta_parameters():
        layers = workload.layers(workload.build_model())
    first = {
        method: len(stages.cut(layers, 2, method)[0])
        for method in ("uniform", "parameters", "cost")
    }
    assert first == {"uniform": 5, "parameters": 3, "cost": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel": {"pipeline": 2, "zero": 2}}, "can't be used with ZeRO stage 2"),
        (
            {"parallel": {"pipeline": 6}},
            "must be at most 5: the model's blocks, its embedding and its head",
        ),
        (
            {"parallel": {"pipeline": 2}, "offload": {"optimizer": "cpu"}},
            "can't be used with parallel.pipeline",
        ),
    ],
)
def test_settings_that_conflict_with_a_pipeline_are_rejected(changes, message):
    train = Train.model_validate({"vlm": TINY, "stop": {"steps": 1}, **changes})
    assert [problem for _, problem in conflicts(train, 6)] == [message]
