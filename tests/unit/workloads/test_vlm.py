"""The vision-language model, its records, and how layers are cut into stages."""

import itertools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_trainer.config.conflicts import conflicts
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from deepspeed_trainer.engines import stages
from deepspeed_trainer.weights import without_values
from dsjob_runtime.failures import JobError
from tests.media import QFORMER, RECORDS, TINY, turns, vlm, write_media
from tests.training import counted_flops, first_model, open_workload

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
SEEING = SIZES | {"image_size": 8, "patch_size": 4}
NO_SIZES = dict.fromkeys(["layers", "hidden", "heads", "patch"])


def opened(folder, records=RECORDS, recomputes=False, **changes):
    write_media(folder, records)
    return open_workload("vlm", vlm(**changes), folder, recomputes=recomputes)


def learnt(tensors):
    return bytes(t if t < 256 else ord("$") for t in tensors["targets"].tolist()).decode()


def test_records_of_every_kind_share_a_batch_and_only_answers_are_learnt(tmp_path):
    workload = opened(tmp_path)
    samples, model = workload.training_samples().for_validation(), first_model(workload)
    batch = samples.batch(range(7), 0)
    assert learnt(batch.tensors) == "red$green$blue$b$r$It fades.$No.$Hello to you too$both$"
    assert (batch.work.weight, len(batch.tensors["places"])) == (
        len(batch.tensors["targets"]),
        12 * 4,
    )

    design = workload._sight.design
    colours = batch.tensors["pixels"].mean(dim=(2, 3)) * torch.tensor(
        design.deviation
    ) + torch.tensor(design.mean)
    red, green, blue, fading = (
        [1, 0, 0],
        [0, 0.5, 0],
        [0, 0, 1],
        [[n / 255] * 3 for n in (240, 165, 90)],
    )
    expected = [red, green, blue, blue, red, *fading, *fading, red]
    torch.testing.assert_close(colours, torch.tensor(expected), atol=0.03, rtol=0)

    alone = sum(workload.summed_loss(model, samples.batch([n], 0).tensors) for n in range(7))
    torch.testing.assert_close(workload.summed_loss(model, batch.tensors), alone)


def test_no_length_cuts_into_an_image(tmp_path, told):
    whole, counts = len(opened(tmp_path, RECORDS[3:4]).training_samples().store[0].tokens), set()
    for length in range(whole - 33, whole, 2):
        workload = opened(tmp_path, RECORDS[3:4], data={"sequenceLength": length})
        tensors = workload.training_samples().batch([0], 0).tensors
        assert tensors["inputs"].shape[1] <= length
        assert len(tensors["places"]) == 4 * len(tensors["pixels"])
        counts.add(len(tensors["pixels"]))
    assert counts == {1, 2}
    assert "1 are cut" in told["ConversationsCut"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (
            RECORDS[3] | {"image": "red.png"},
            r"record 2 \(id 7\): it names 1 image.* <image> <image>",
        ),
        (RECORDS[0] | {"instruction": "?"}, "record 2: it names 1 image.* markers are: none"),
        (RECORDS[0] | {"image": None}, "it names 0 image"),
        (RECORDS[0] | {"image": "gone.png"}, "record 2: can't read .*gone.png: No such file"),
        (RECORDS[0] | {"image": "records.json"}, "records.json: it is no image"),
        (RECORDS[0] | {"image": 5}, "must be a file's path"),
        (RECORDS[4] | {"video": "records.json"}, "record 2: can't read .*records.json"),
        (RECORDS[4] | {"output": ["a"]}, "`output` must be one of the same length"),
        ({"conversations": turns("a", "<image>")}, "an answer has the marker"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, words):
    with pytest.raises(JobError, match=words):
        opened(tmp_path, [RECORDS[0], record])


def saved(folder, kind, config):
    model = kind(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["Dinov2", "ViT", "CLIP", "Siglip"])
def test_a_pretrained_encoder_gives_its_own_features_and_all_that_is_trained_has_a_gradient(
    tmp_path, family
):
    has_text = family in ("CLIP", "Siglip")
    sizes = (
        {"vision_config": SEEING, "text_config": SIZES | {"vocab_size": 9}} if has_text else SEEING
    )
    config = getattr(transformers, f"{family}Config")(**sizes)
    theirs = saved(tmp_path / "eyes", getattr(transformers, f"{family}Model"), config)
    workload = opened(tmp_path, vision=NO_SIZES | {"pretrained": "eyes"}, freeze=[])
    model, pixels = first_model(workload), torch.randn(2, 3, 8, 8)
    expected = (theirs.vision_model if has_text else theirs)(pixels).last_hidden_state
    torch.testing.assert_close(model.vision(pixels).last_hidden_state, expected)

    workload.summed_loss(model, workload.training_samples().batch([5], 0).tensors).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_blip_2_gives_its_encoder_its_qformer_and_its_queries(tmp_path):
    text = SIZES | {"model_type": "llama", "vocab_size": 9}
    config = transformers.Blip2Config(
        vision_config=SEEING, qformer_config=SIZES, text_config=text, num_query_tokens=3
    )
    theirs = saved(tmp_path / "blip", transformers.Blip2ForConditionalGeneration, config)
    connector = {"type": "qformer", "pretrained": "blip"}
    model = first_model(
        opened(tmp_path, vision=NO_SIZES | {"pretrained": "blip"}, connector=connector)
    ).eval()
    features = theirs.vision_model(pixels := torch.randn(1, 3, 8, 8))[0]
    expected = theirs.qformer(query_embeds=theirs.query_tokens, encoder_hidden_states=features)[0]
    torch.testing.assert_close(model.see(pixels), model.connector.projection(expected))


def test_other_families_are_refused_by_name(tmp_path):
    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    ).save_pretrained(tmp_path / "m")
    byte_tokenizer().save_pretrained(tmp_path / "m")
    with pytest.raises(JobError, match="is a gpt2, and must be one of llama, mistral, qwen2"):
        opened(tmp_path, language=NO_SIZES | {"pretrained": "m"})
    with pytest.raises(JobError, match="is a gpt2, and must be a DINOv2"):
        opened(tmp_path, vision=NO_SIZES | {"pretrained": "m"})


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
    weights = opened(tmp_path, **changes).build_model().named_parameters()
    assert {".".join(name.split(".")[:2]) for name, p in weights if p.requires_grad} == parts


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    "changes",
    [{"freeze": []}, {"freeze": ["vision", "language"], "connector": QFORMER}, {"lora": {}}],
)
def test_flops_are_those_that_pytorch_counts(tmp_path, changes, recomputes):
    workload = opened(tmp_path, recomputes=recomputes, **changes)
    batch = workload.training_samples().batch([3, 5], 0)
    assert batch.work.hardware_flops == pytest.approx(counted_flops(workload, batch), rel=0.02)
    one = workload.training_samples().batch([3], 0).work
    assert (one.flops == one.hardware_flops) != recomputes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(1, 5))
def test_no_other_cut_has_a_lighter_heaviest_stage(amounts, parts):
    def heaviest(bounds):
        return max(sum(amounts[start:end]) for start, end in itertools.pairwise(bounds))

    parts = min(parts, len(amounts))
    cuts = [
        [0, *inner, len(amounts)]
        for inner in itertools.combinations(range(1, len(amounts)), parts - 1)
    ]
    assert (bounds := stages.balanced(amounts, parts)) in cuts
    assert heaviest(bounds) == min(map(heaviest, cuts))


def test_each_way_to_cut_follows_its_own_measure(tmp_path):
    """The encoder has few weights, and much to do."""
    changes = {
        "vision": {"imageSize": 96, "layers": 1},
        "language": {"layers": 8},
        "connector": QFORMER,
    }
    workload = opened(tmp_path, **changes)
    with without_values():
        layers = workload.layers(workload.build_model())
    first = {way: len(stages.cut(layers, 2, way)[0]) for way in ("uniform", "parameters", "cost")}
    assert first == {"uniform": 5, "parameters": 3, "cost": 1}


@pytest.mark.parametrize(
    ("changes", "words"),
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
def test_what_a_pipeline_cannot_do_is_refused(changes, words):
    train = Train.model_validate({"vlm": TINY, "stop": {"steps": 1}, **changes})
    assert [problem for _, problem in conflicts(train, 6)] == [words]
