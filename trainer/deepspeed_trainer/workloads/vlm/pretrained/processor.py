"""A model's own processor, for text and images alone."""

import copy
import functools
import inspect
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from deepspeed_trainer.contracts import Tensors
from deepspeed_trainer.data.images import Size
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.data.text.tokenizers import load_tokenizer
from deepspeed_trainer.workloads.common.processors import load_image_processor, processor_files

FIELD = "vlm.pretrained"
_CHANGES_FIELD = "vlm.imageProcessor"
_TYPE_IDS = ("mm_token_type_ids", "token_type_ids")
_PER_TOKEN = ("input_ids", "attention_mask", *_TYPE_IDS)
_CACHED_SIZES = 4096


class Processor:
    """Gives images their tokens and their pixels, as the model gets them at inference."""

    def __init__(self, folder: Path, config: Any, changes: Mapping[str, Any] | None = None) -> None:
        """`changes` override the settings of the image processor."""
        self._folder, self._changes = folder, dict(changes or {})
        self.tokenizer = load_tokenizer(FIELD, folder)
        self.image_token: int = config.image_token_id  # whose embedding comes from an image
        self.blank = Image.new("RGB", (64, 64))
        self.image_text = functools.lru_cache(_CACHED_SIZES)(self._image_text)
        try:
            self._processor = _load(folder, config, self.tokenizer, self._changes)
            self.placeholder: str = self._processor.image_token  # which a chat template writes
            example = self._process([self.blank])
        except Exception as error:  # transformers raises many types
            cause = str(error).strip().partition("\n")[0]
            raise bad_data(FIELD, f"can't use the processor in {folder}: {cause}") from error
        self.tokenizer.chat_template = self._processor.chat_template or self.tokenizer.chat_template
        self.blank_tokens: list[int] = example["input_ids"][0].tolist()
        self._type_ids = [name for name in _TYPE_IDS if name in example]
        if self.image_token not in self.blank_tokens:
            raise bad_data(FIELD, "its processor and its config disagree about the image token")
        self._check_changes()

    def inputs(self, tokens: torch.Tensor, images: Sequence[Image.Image]) -> Tensors:
        """Return what the model needs beside a batch's tokens, given its images in order."""
        processed = self._process(images) if images else {}
        pixels = {name: tensor for name, tensor in processed.items() if name not in _PER_TOKEN}
        return pixels | dict.fromkeys(self._type_ids, (tokens == self.image_token).long())

    def save(self, folder: Path) -> None:
        """Copy the processor's settings, with the changes. Those for video and audio stay too."""
        for file in processor_files(self._folder):
            shutil.copyfile(file, folder / file.name)
        if self._changes:
            self._processor.image_processor.save_pretrained(folder)
        if (file := folder / "processor_config.json").exists():
            stored = json.loads(file.read_bytes())
            stored.pop("chat_template", None)  # it would override the one that was trained with
            if self._changes and "image_processor" in stored:
                stored["image_processor"] = json.loads(
                    self._processor.image_processor.to_json_string()
                )
            file.write_text(json.dumps(stored, indent=2))

    def _image_text(self, size: Size) -> str:
        """Return the text that replaces the placeholder of an image of this size."""
        return decode(self.tokenizer, self._process([Image.new("RGB", size)])["input_ids"][0])

    def _process(self, images: Sequence[Image.Image]) -> Tensors:
        """Process images as one sample. The models assign them to the tokens of all rows."""
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        text = self.placeholder * len(images)
        return dict(self._processor(text=[text], images=[list(images)], **options))

    def _check_changes(self) -> None:
        images = self._processor.image_processor
        known = images.valid_kwargs.__annotations__
        # The processor's own defaults come before the image processor's settings.
        used = json.loads(images.to_json_string()) | getattr(self._processor, "images_kwargs", {})
        for name, value in self._changes.items():
            if name not in known:
                raise bad_spec(_CHANGES_FIELD, f"has no {name}, only {', '.join(sorted(known))}")
            if used.get(name, value) != value:
                raise bad_spec(_CHANGES_FIELD, f"the processor would use {used[name]} as {name}")


def decode(tokenizer: Any, tokens: Any) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _load(folder: Path, config: Any, tokenizer: Any, changes: dict[str, Any]) -> Any:
    """Build the processor with Pillow, and without its video part, which needs torchvision."""
    own = transformers.PROCESSOR_MAPPING[type(config)]

    def check_part(self: Any, name: str, part: Any) -> Any:
        return part is not None and own.check_argument_for_proper_class(self, name, part)

    lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": check_part})
    stored, _ = own.get_processor_dict(folder)
    images = load_image_processor(folder, **copy.deepcopy(changes))  # it edits them
    accepted = inspect.signature(own.__init__).parameters
    settings = {name: value for name, value in stored.items() if name in accepted}
    parts = dict.fromkeys(own.get_attributes()) | {
        "image_processor": images,
        "tokenizer": tokenizer,
    }
    return lenient(**settings | parts)
