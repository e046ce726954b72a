"""The `vit` workload: its models, patches, image folders and arrays."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.config.deepspeed.merge import ConfigError
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.vit import PRESETS, Vit
from deepspeed_trainer.contracts import Share
from deepspeed_trainer.data.images import read_image
from deepspeed_trainer.data.splits import hold_out
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.workloads.vit.patches import Patches, sinusoids
from dsjob_runtime.failures import JobError
from tests.training import counted_flops, initial_model, open_workload

SMALL = {"layers": 2, "hidden": 24, "heads": 4, "patch": 4}
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8, 3), np.uint8)
VOLUMES = np.random.default_rng(1).normal(5, 2, (6, 4, 8, 5)).astype("f4")
LABELS = np.array([10, 2, 2, 10, 1, 1])


def open_vit(folder, data, model=SMALL, **more):
    return open_workload("vit", {"model": model, "data": {"size": [12, 8]} | data}, folder, **more)


def all_tensors(samples, epoch=0):
    return samples.batch(range(len(samples)), epoch).tensors


def save_classes(root, count=4, classes=("cat", "dog")):
    for name, number in itertools.product(classes, range(count)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PIXELS, number, 0)).save(root / name / f"{number}.png")


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=3),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["classToken", "mean"]),
    st.integers(1, 7),
)
def test_the_ranks_together_hold_each_patch_once(size, patch, channels, pooling, ranks):
    model, data = SMALL | {"patch": patch, "pooling": pooling}, {"size": size, "channels": channels}
    options = Vit.model_validate({"model": model, "data": data | {"path": "-"}})
    sample = 1 + np.arange(np.prod(size) * channels).reshape(*size, channels)
    rows = np.concatenate(
        [Patches(options, Share(n, ranks)).patchify(sample, 0, 1) for n in range(ranks)]
    )

    padded = np.pad(sample, [*((0, -side % patch) for side in size), (0, 0)])
    corners = itertools.product(*(range(0, side, patch) for side in size))
    expected = [padded[tuple(slice(n, n + patch) for n in corner)].ravel() for corner in corners]
    first = pooling == "classToken"
    assert np.array_equal(rows[first : first + len(expected)], expected)
    assert rows.sum() == sample.sum()


def test_positions_stay_distinct_at_a_million_tokens_in_16_bits():
    table = sinusoids(range(1_000_000), 32, torch.device("cpu"))
    assert table[999_999, :2].tolist() == pytest.approx([np.sin(999_999), np.cos(999_999)])
    rows = table.bfloat16().view(torch.int16).numpy().view("V64")
    assert len(np.unique(rows)) == 1_000_000


@pytest.mark.parametrize("pooling", ["classToken", "mean"])
def test_the_model_matches_pytorchs_transformer_encoder(tmp_path, pooling):
    workload = open_vit(tmp_path, {"synthetic": {}}, SMALL | {"pooling": pooling})
    model, rows = initial_model(workload).eval(), torch.randn(3, 6 + (pooling != "mean"), 48)
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    hidden = model.embedding.projection(rows)
    if pooling == "classToken":
        hidden[:, 0] = model.embedding.class_token
    hidden = hidden + sinusoids(range(rows.shape[1]), 24, rows.device).float()
    for block in model.blocks:
        layer = torch.nn.TransformerEncoderLayer(
            24, 4, 96, 0, "gelu", batch_first=True, norm_first=True
        )
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.qkv.parameters()
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.out, block.up, block.down
        layer.norm1, layer.norm2 = block.attention_norm, block.feed_forward_norm
        hidden = layer(hidden)
    pooled = model.norm(hidden).mean(dim=1) if pooling == "mean" else model.norm(hidden)[:, 0]
    torch.testing.assert_close(model(rows), model.head(model.pooler(pooled).tanh()))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("size", [[40, 32], [8, 12, 16]])
def test_flops_match_pytorchs_counter(tmp_path, size, recomputes):
    workload = open_vit(tmp_path, {"synthetic": {}, "size": size}, recomputes=recomputes)
    batch = workload.training_samples().batch(range(3), 0)
    patches = workload._classifier.patches
    batch.tensors["inputs"] = torch.empty(
        len(batch.tensors.pop("chosen")), patches.tokens, patches.width
    )
    assert batch.work.hardware_flops == counted_flops(workload, batch)
    plain = open_vit(tmp_path, {"synthetic": {}, "size": size})  # model FLOPs exclude recomputation
    assert batch.work.flops == pytest.approx(counted_flops(plain, batch), rel=0.02)


def test_presets_match_the_published_sizes(tmp_path):
    def weights(model):
        workload = open_vit(tmp_path, {"synthetic": {"classes": 1000}, "size": [224, 224]}, model)
        with torch.device("meta"):
            count = sum(p.numel() for p in workload.build_model().parameters())
        return count, workload.training_samples().batch([0], 0).work.flops

    for preset in (name for name in PRESETS if name[0].isdigit()):
        assert weights({"preset": preset})[0] == pytest.approx(
            int(preset[:-1]) * 1e9, rel=0.1, abs=0.5e9
        )
    # A forward pass has 17.6 and 0.5 G multiply-adds.
    assert weights({"preset": "base"}) == pytest.approx((87e6, 6 * 17.6e9), rel=0.01)
    assert weights({"mit": "b0"}) == pytest.approx((3.6e6, 6 * 0.5e9), rel=0.15)


def test_images_of_any_mode_are_read_as_they_are_shown(tmp_path):
    image, upright = Image.fromarray(PIXELS), Image.Exif()
    upright[0x0112] = 6
    hidden = np.dstack([PIXELS, np.where(np.arange(8) < 4, 0, 255) * np.ones((12, 1))]).astype("u1")
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=upright)
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(hidden).save(tmp_path / "rgba.png")
    Image.fromarray(PIXELS[..., 0].astype("u2") * 257).save(tmp_path / "deep.png")
    for name, expected in {
        "turned.png": PIXELS,
        "cmyk.tif": PIXELS,
        "rgba.png": np.where(hidden[..., 3:], PIXELS, 255),
        "deep.png": PIXELS[..., :1].repeat(3, 2),
    }.items():
        assert np.array_equal(read_image(tmp_path / name), expected), name


def test_an_image_folder_loads_and_a_broken_image_is_reported(tmp_path, notices):
    save_classes(root := tmp_path / "pets")
    (root / "dog" / "old").mkdir()
    (root / ".ipynb_checkpoints").mkdir()
    Image.fromarray(PIXELS).resize((90, 30)).convert("L").save(root / "dog/old/GREY.JPG")
    Image.fromarray(PIXELS).convert("P").save(root / "cat/palette.gif")
    for stray in ("README.txt", "cat/Thumbs.db", "cat/._0.png", ".ipynb_checkpoints/0.png"):
        (root / stray).write_text("no image")
    workload = open_vit(tmp_path, {"path": "pets"})
    assert all_tensors(workload.training_samples())["labels"].tolist() == [0] * 5 + [1] * 5
    assert "2 file(s)" in notices["FilesPassedOver"]

    Image.fromarray(PIXELS).resize((300, 300)).save(cut := root / "dog/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(JobError, match=r"dog/cut\.jpg: image file is truncated.* 1 of 11"):
        open_vit(tmp_path, {"path": "pets"})
    skipping = open_vit(tmp_path, {"path": "pets", "broken": "skip"})
    assert skipping.data_fingerprints() == workload.data_fingerprints()
    assert "cut.jpg" in notices["BrokenFiles"]


def test_fractions_select_the_first_classes_in_both_splits(tmp_path):
    for part in ("train", "test"):
        save_classes(tmp_path / part, 10, "abcd")
    data = {"path": "train", "validationPath": "test", "classFraction": 0.5, "imageFraction": 0.3}
    workload = open_vit(tmp_path, data)
    assert all_tensors(workload.training_samples())["labels"].tolist() == [0] * 3 + [1] * 3
    assert all_tensors(workload.validation_samples())["labels"].tolist() == [0] * 10 + [1] * 10
    save_classes(tmp_path / "test", 1, "z")
    with pytest.raises(JobError, match="no training sample has the class 'z'"):
        open_vit(tmp_path, data)


@pytest.mark.parametrize("channels", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_augmentation_depends_on_the_epoch_and_skips_held_out_images(tmp_path, channels):
    save_classes(tmp_path / "pets", 10)
    data = {"path": "pets", "channels": channels}
    plain = open_vit(tmp_path, data | {"augment": []}).training_samples()
    for augmentations in (None, ["crop"], ["flip"], ["color"], ["autoAugment"]):
        samples = open_vit(tmp_path, data | {"augment": augmentations}).training_samples()
        epochs = [all_tensors(samples, epoch)["inputs"] for epoch in (0, *range(8))]
        assert torch.equal(*epochs[:2])
        assert not torch.equal(*epochs[1:3])
        held = (all_tensors(hold_out(part, 0.5)[1])["inputs"] for part in (samples, plain))
        assert torch.equal(*held)


def test_every_array_format_reads_the_same_and_is_memory_mapped_if_possible(tmp_path):
    np.save(tmp_path / "x.npy", VOLUMES)
    np.save(tmp_path / "y.npy", LABELS)
    np.savez(tmp_path / "plain.npz", labels=LABELS[:, None], volumes=VOLUMES[:, None])
    np.savez_compressed(tmp_path / "small.npz", x=VOLUMES[..., None], y=LABELS.astype(float))
    np.savez(tmp_path / "many.npz", a=VOLUMES[::-1], b=np.asfortranarray(VOLUMES), y=LABELS)
    results = []
    for data, mapped in (
        ({"path": "x.npy", "labels": "y.npy"}, True),
        ({"path": "plain.npz"}, True),
        ({"path": "small.npz"}, False),
        ({"path": "many.npz#b"}, True),
    ):
        samples = open_vit(tmp_path, data | {"size": [4, 8, 5]}).training_samples()
        assert isinstance(samples.reader.stack, np.memmap) == mapped
        results.append(all_tensors(samples))
    torch.testing.assert_close(results, [results[0]] * 4)
    assert results[0]["labels"].tolist() == [2, 1, 1, 2, 0, 0]
    assert results[0]["inputs"].square().sum() == pytest.approx(VOLUMES.size)

    np.savez(tmp_path / "pickled.npz", x=np.array([[{}, {}]]), y=[1])
    for data, message in (
        (
            {"path": "many.npz"},
            r"has the arrays a, b, y. Select the samples as many.npz#NAME",
        ),
        ({"path": "x.npy"}, "Set its labels in vit.data.labels"),
        ({"path": "x.npy", "labels": "x.npy"}, "but labels of shape"),
        (
            {"path": "plain.npz", "size": [8, 5]},
            r"the shape \[1, 4, 8, 5\], but vit.data.size is \[8, 5\]",
        ),
        ({"path": "pickled.npz"}, "Object arrays cannot be loaded"),
        ({"path": "none.npz"}, "No such file"),
    ):
        with pytest.raises(JobError, match=message):
            open_vit(tmp_path, {"size": [4, 8, 5]} | data)


def train(**changes):
    vit = {"model": {"preset": "base"}, "data": {"synthetic": {}}}
    return Train.model_validate(merge({"vit": vit, "stop": {"steps": 1}}, changes))


@pytest.mark.parametrize(
    ("changes", "ranks", "message"),
    [
        ({"parallel": {"sequence": 8}}, 8, "must divide the model's 12 heads, as 6 and 12 do"),
        ({"parallel": {"sequence": 3}}, 8, "must divide the job's 8 rank(s), as 2 and 4 do"),
        ({"parallel": {"shardGroupSize": 16}}, 8, "must divide the job's 8 rank(s), as 8 does"),
        ({"parallel": {"shardGroupSize": 2, "zero": 2}}, 8, "needs ZeRO stage 3, not 2"),
        ({"parallel": {"sequence": 2}, "engine": "torch"}, 8, "needs the deepspeed engine"),
        ({"parallel": {"pipeline": 2}}, 8, "can't be used with this workload"),
        (
            {"parallel": {"sequence": 2}, "vit": {"model": {"preset": None, "mit": "b0"}}},
            2,
            "can't be used with vit.model.mit",
        ),
    ],
)
def test_invalid_parallel_sizes_are_rejected_with_the_nearest_valid_ones(changes, ranks, message):
    assert [problem for _, problem in conflicts(train(**changes), ranks)] == [message]


def test_a_config_for_mics_becomes_shard_groups():
    mics = {"stage": 3, "mics_shard_size": 4, "mics_hierarchical_params_gather": False}
    translation = translate(train(), {"zero_optimization": mics}, 8)
    assert (translation.train.parallel.shard_group_size, translation.passthrough) == (4, {})
    assert "parallel.shardGroupSize: 4" in translation.notices["MicsTranslated"]
    assert not translate(train(), {"zero_optimization": mics | {"mics_shard_size": -1}}, 8).notices
    with pytest.raises(ConfigError, match="mics_shard_size asks for 4"):
        translate(train(parallel={"shardGroupSize": 2}), {"zero_optimization": mics}, 8)
