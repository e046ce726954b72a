"""Tiny random image-text models with their families' own chat templates, and records for them."""

import importlib.util
import json
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from tests.media import turns

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_TEXT = _SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": 320}
_SIGLIP = _SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}


def _qwen(template, vision, rope=None, **text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]} | (rope or {})
    vision |= {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
    size = {"shortest_edge": 64, "longest_edge": 1024}
    return {
        "template": template,
        "tokens": {"eos": "<|im_end|>", "image": "<|image_pad|>", "video": "<|video_pad|>"}
        | {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"},
        "others": ["<|im_start|>"],
        "config": {
            "text_config": _TEXT | {"rope_parameters": rope} | text,
            "vision_config": vision,
        },
        "images": ("Qwen2VL", {"patch_size": 4, "size": size}),
    }


def _smol(kind):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return {
        "template": kind.lower(),
        "tokens": {"eos": "<end_of_utterance>", "image": "<image>"},
        "others": ["<|im_start|>", "<fake_token_around_image>", "<global-img>", *tiles],
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP,
            "pad_token_id": 0,
        },
        "images": (kind, sizes),
        "processor": {"image_seq_len": 4},
    }


_QWEN = {"intermediate_size": 32, "out_hidden_size": 32}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_GEMMA = _TEXT | {"head_dim": 16, "sliding_window": 16}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen2_vl": _qwen("qwen2_5_vl", {"embed_dim": 16}),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("qwen3_vl", _QWEN3 | {"deepstack_visual_indexes": [0]}, head_dim=16),
    "qwen3_5": _qwen(
        "qwen3_vl",
        dict(_QWEN3),
        {"partial_rotary_factor": 1.0},
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        **{f"linear_{kind}_head_dim": 8 for kind in ("key", "value")},
        **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    ),
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "gemma3": {
        "template": "gemma3",
        "tokens": {"eos": "<end_of_turn>", "bos": "<bos>", "image": "<image_soft_token>"}
        | {"boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "others": ["<start_of_turn>"],
        "config": {"text_config": _GEMMA, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
        "images": ("Gemma3", {"size": {"height": 16, "width": 16}}),
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": {"eos": "<turn|>", "bos": "<bos>", "image": "<|image|>", "video": "<|video|>"}
        | {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"}
        | {"audio": "<|audio|>"},
        "others": ["<|turn>", "<|channel>", "<channel|>"],
        "config": {
            "text_config": _GEMMA
            | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
            | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
            # Its attention is unscaled, so the default heads of 512 would magnify rounding errors.
            | {"global_head_dim": 8}
            | {"layer_types": 2 * _GEMMA["layer_types"]}
            | {"final_logit_softcapping": 3.0, "use_bidirectional_attention": "vision"},
            "vision_config": _SIZES
            | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
            | {"position_embedding_size": 64},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"output_proj_dims": 16},
        },
        "images": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
    },
}
# Each has its images, and its turns.
CONVERSATIONS = [
    (["0.png"], ["<image>What is it?", "Noise."]),
    ([], ["Hello", "Hello to you too"]),
    (["1.png", "2.png"], ["Is <image> like <image>", "No."]),
    (["2.png", "0.png"], ["<image>", "One", "And\n<image>?", "Two"]),
    ([], ["Two and two?", "Four", "Sure?", "Yes"]),
]


def write_records(storage, conversations=CONVERSATIONS):
    rng = np.random.default_rng(0)
    for number, size in enumerate([(20, 44), (37, 16), (24, 24)]):
        pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(storage / f"{number}.png")
    records = [{"image": files, "conversations": turns(*texts)} for files, texts in conversations]
    (storage / "records.json").write_text(json.dumps(records))


def save_image_text_model(folder, family):
    recipe = FAMILIES[family]
    tokens = {f"{name}_token": text for name, text in recipe["tokens"].items()}
    usual = {name: tokens.pop(name, None) for name in ("bos_token", "eos_token")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer, extra_special_tokens=tokens, **usual
    )
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.add_tokens(recipe["others"], special_tokens=True)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in Gemma's, where an image's text begins so
    tokenizer.chat_template = (TEMPLATES / f"{recipe['template']}.jinja").read_text()
    tokenizer.save_pretrained(folder)

    settings = json.loads(json.dumps(recipe["config"]))
    settings["text_config"] |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(family, **settings)
    for name, text in tokens.items():
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(text))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # some begin as zeros, which would hide the images
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)

    kind, sizes = recipe["images"]
    getattr(transformers, f"{kind}ImageProcessorPil")(**sizes).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(recipe.get("processor", {})))


def plain_processor(folder):
    """Load a processor as a user would, but with mocks for video and audio."""
    unused = types.SimpleNamespace(num_frames=None, fps=None, sampling_rate=16000)
    stubs = {"check_argument_for_proper_class": mock.DEFAULT, "__repr__": object.__repr__}
    with mock.patch.multiple(transformers.ProcessorMixin, **stubs):
        own = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        others = set(own.get_attributes()) - {"tokenizer", "image_processor"}
        return own.from_pretrained(folder, **dict.fromkeys(others, unused))


def plain_inputs(processor, storage, files, texts, **options):
    """Apply the chat template to a conversation, with transformers alone."""
    images, messages = iter(files), []
    for number, text in enumerate(texts):
        content = []
        for place, piece in enumerate(text.split("<image>")):
            if place:
                content.append({"type": "image", "image": Image.open(storage / next(images))})
            if piece:
                content.append({"type": "text", "text": piece})
        messages.append({"role": ("user", "assistant")[number % 2], "content": content})
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def plain_loss(folder, storage, conversations=CONVERSATIONS):
    """Return transformers' mean loss on the answers and their stops, one sample at a time."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    processor, total, count = plain_processor(folder), 0, 0
    stop = processor.tokenizer.convert_tokens_to_ids(
        FAMILIES[model.config.model_type]["tokens"]["eos"]
    )
    for files, texts in conversations:
        inputs = plain_inputs(processor, storage, files, texts)
        ids = inputs["input_ids"]
        labels = torch.full_like(ids, -100)
        for answer in range(1, len(texts), 2):
            prompt = plain_inputs(
                processor, storage, files, texts[:answer], add_generation_prompt=True
            )
            start = prompt["input_ids"].shape[1]
            end = ids[0].tolist().index(stop, start) + 1
            labels[0, start:end] = ids[0, start:end]
        trained = (labels != -100).sum()
        total, count = total + trained * model(**inputs, labels=labels).loss, count + trained
    return total / count, model
