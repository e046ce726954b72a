"""Tiny random image classifiers of transformers, and a folder of images to tune them on."""

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

SIDE = 32
_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
_VIT |= {"patch_size": 8, "intermediate_size": 32}
_SQUARE = {"size": {"height": SIDE, "width": SIDE}}
_CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": SIDE, "width": SIDE}}
_CONVNEXT = "ConvNext", {"size": {"shortest_edge": SIDE}}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_SWIN = {"image_size": SIDE, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2]}
_PVT = {"image_size": SIDE, "depths": [1] * 4, "hidden_sizes": [8] * 4, "num_labels": 4}
_PVT |= {"num_attention_heads": [1] * 4}
_TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# By model type: its config, and the class and the settings of its image processor.
FAMILIES = {
    "vit": (_VIT, "ViT", _SQUARE),
    "resnet": (_STAGES | {"embedding_size": 8}, *_CONVNEXT),
    "convnext": (_STAGES | {"num_stages": 2}, *_CONVNEXT),
    "deit": (_VIT, "DeiT", _CROPPED | {"size": {"height": 40, "width": 40}}),
    "beit": (_VIT | {"use_relative_position_bias": True}, "Beit", _SQUARE),
    "dinov2": (_VIT, "Bit", _CROPPED),
    "swin": (_SWIN | {"window_size": 2}, "ViT", _SQUARE),
    "mobilenet_v2": ({"depth_multiplier": 0.1, "image_size": SIDE}, "MobileNetV2", _CROPPED),
    "pvt": (_PVT, "Pvt", _SQUARE),
    "clip": ({"vision_config": _VIT, "text_config": _TEXT}, "CLIP", _CROPPED),
    "siglip": ({"vision_config": _VIT, "text_config": _TEXT}, "Siglip", _SQUARE),
}
CLASSES = ["ant", "bee", "cat"]


def save_classifier(folder, family, labels=("x", "y", "z"), auto="AutoModelForImageClassification"):
    settings, processor, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **settings, id2label=dict(enumerate(labels)))
    config.architectures = []  # DeiT has two classes, and transformers looks here to choose
    model = getattr(transformers, auto).from_config(config)
    for name, tensor in model.state_dict().items():  # so that nothing has its default value
        if tensor.is_floating_point():
            noise = torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor)
            tensor.add_(0.05 * noise)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**sizes).save_pretrained(folder)


def write_images(folder, count=11):
    rng = np.random.default_rng(0)
    for number in range(count):
        (file := folder / CLASSES[number % 3] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        pixels = rng.integers(256, size=(*rng.integers(20, 70, 2), 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file)


def plain_logits(folder, files, **options):
    """Classify image files with nothing but transformers."""
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor([Image.open(file) for file in files], return_tensors="pt")
    return model(**inputs, **options).logits
