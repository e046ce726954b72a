"""Real chat templates, tokenizers for them, and conversations of every kind."""

import importlib.util
import itertools
import re
from pathlib import Path

from deepspeed_trainer.data import preview
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer

# TRL ships the templates of popular models. Each *_training one has generation blocks.
_TRL = Path(importlib.util.find_spec("trl").origin).parent
TEMPLATES = {path.stem: path.read_text() for path in sorted(_TRL.glob("chat_templates/*.jinja"))}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581\uff5c\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<[a-z]+_of_[a-z]+>"
    r"|</?(?:s|think|tool_call|tool_response|assistant|user)>"
)


def tokenizer_for(template):
    """Return a byte-level tokenizer with the template's control tokens.

    As in a base model, its EOS ends a turn only if the template writes `eos_token`.
    """
    tokenizer = byte_tokenizer()
    control = sorted(set(_CONTROL_TOKEN.findall(template)))
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": control}
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = template
    return tokenizer


def marked(segments):
    """Join a sample's segments, with the trained ones in brackets."""
    return "".join(f"⟦{text}⟧" if trained else text for text, trained in segments)


def shown(tokenizer, example):
    ids, labels = example.ids.tolist(), example.labels.tolist()
    return marked(preview.segments(tokenizer, ids[:-1], labels[1:]))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def turns(*contents):
    roles = itertools.cycle([user, assistant])
    return {"messages": [next(roles)(content) for content in contents]}


def call(name, number=1, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"id{number:07d}", "type": "function", "function": function}


def result(content, name, number=1):
    return {"role": "tool", "tool_call_id": f"id{number:07d}", "name": name, "content": content}


def tool(name, **types):
    properties = {key: {"type": kind, "description": key.title()} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": "Look it up", "parameters": parameters}
    return {"type": "function", "function": function}


def samples_of(workload):
    """Return every training sample of a workload as text."""
    samples = workload.training_samples()
    batches = (samples.batch([index], 0) for index in range(len(samples)))
    return [marked(workload.show_sample(batch.tensors)) for batch in batches]
