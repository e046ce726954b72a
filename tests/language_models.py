"""Tiny language models of many families, and runs of `gpt` on them in the test's process."""

import contextlib
import json
from unittest import mock

import torch
import transformers

from deepspeed_trainer.checkpoint.export import Exporter
from deepspeed_trainer.checkpoint.initial_weights import InitialWeights, import_weights, read_export
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.shards import write_shards
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.weights import stored_tensors
from deepspeed_trainer.workloads.common import nf4
from dsjob_runtime.rank import records
from tests.train_jobs import TEXT
from tests.training import open_gpt

nf4.import_bitsandbytes()  # before peft or transformers does, which would contact the hub

START, END, EOS, SPARE = range(256, 260)  # the tokens that `chat_tokenizer` adds
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low"}]
TOKENS = torch.tensor([[START, *b"The value of", END]])

SIZES = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": EOS}
WIDTHS = {"intermediate_size": 48, "num_key_value_heads": 2}
EXPERTS = WIDTHS | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
LATENT_ATTENTION = {"num_key_value_heads": 4, "n_group": 2, "topk_group": 1, "v_head_dim": 8}
LATENT_ATTENTION |= dict.fromkeys(
    ["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8
)
FAMILIES = {
    "llama": WIDTHS | {"tie_word_embeddings": True},
    "gpt2": {},
    "bloom": {},
    "cohere": WIDTHS,
    "mistral": WIDTHS,
    "phi3": WIDTHS,
    "gpt_neox": {"intermediate_size": 48},
    "phi": WIDTHS,  # its head has a bias
    "qwen3": WIDTHS | {"head_dim": 16},
    "gemma2": WIDTHS | {"head_dim": 8},  # it scales its embeddings
    # The files of these have a weight for each expert.
    "mixtral": WIDTHS | {"num_local_experts": 4},
    "phimoe": WIDTHS | {"num_local_experts": 4},
    "qwen2_moe": SHARED_EXPERT,
    "qwen3_moe": EXPERTS | {"num_experts": 12},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "head_dim": 8},  # its router has a buffer
    "deepseek_v3": EXPERTS | LATENT_ATTENTION | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "gpt_oss": WIDTHS | {"num_local_experts": 4, "head_dim": 8},
    "granitemoe": WIDTHS | {"num_local_experts": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
# The text's settings and the vision tower's. Only Gemma's causal model includes the tower.
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma2"], _SIGLIP),
    "qwen3_5": (WIDTHS | LINEAR_ATTENTION, _QWEN_TOWER),
    "qwen3_5_moe": (SHARED_EXPERT | LINEAR_ATTENTION, _QWEN_TOWER),
    "llama4": (
        WIDTHS | {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 16},
        _SIGLIP | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 16),
    ),
}


def chat_tokenizer():
    """Return a base model's tokenizer: its EOS is not the token that ends a turn."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<s>", "</s>", "<eos>", "<|endoftext|>"], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<eos>", TEMPLATE
    return tokenizer


def save_model(folder, family="llama", untrained=None, **changes):
    """Save a random model. `untrained` is the value of every weight of its added tokens."""
    torch.manual_seed(0)
    if family in MULTIMODAL:
        text, tower = MULTIMODAL[family]
        settings = {"text_config": SIZES | text | changes, "vision_config": tower}
        auto = transformers.AutoModelForImageTextToText
    else:
        settings, auto = SIZES | FAMILIES[family] | changes, transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    for buffer in (t for name, t in stored_tensors(model).items() if "correction_bias" in name):
        buffer.normal_()
    if untrained is not None:
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight.data[START:] = untrained
    model.save_pretrained(folder, max_shard_size="60KB")
    chat_tokenizer().save_pretrained(folder)
    return model


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def read_json(path):
    return json.loads(path.read_text())


def assert_same_logits(model, other, tokens=TOKENS):
    logits = [m.eval()(input_ids=tokens, use_cache=False).logits for m in (model, other)]
    torch.testing.assert_close(*logits)


@contextlib.contextmanager
def notices():
    """Collect the messages of notices by their reasons."""
    seen = {}
    with mock.patch.object(records, "send", lambda n: seen.update({n.reason: n.message})):
        yield seen


def save_export(workload, model, run, precision="fp32", file_bytes=None, **options):
    """Save what a checkpoint would hold of `model`, and export it to the run's model/."""
    tensors = stored_tensors(model).items()
    saved = [(n, t) for n, t in tensors if t.requires_grad or not isinstance(t, torch.nn.Parameter)]
    shards, frozen, target = (FolderStorage(run / name) for name in ("shards", "frozen", "model"))
    write_shards([TensorShard(n, WEIGHT, t.detach(), t.shape) for n, t in saved], shards, 0)
    exporter = Exporter(workload, frozen=frozen, precision=precision, **options)
    exporter.file_bytes = file_bytes or exporter.file_bytes
    exporter.write(ShardReader(shards), target, step=1)
    return run / "model"


class Run:
    """A run of `gpt` on the model in base/, with no engine."""

    def __init__(self, storage, name="run", data="chat.jsonl", context=None, **options):
        (storage / "corpus.txt").write_text(TEXT)
        if not (storage / "chat.jsonl").exists():
            (storage / "chat.jsonl").write_text(json.dumps({"messages": CHAT}))
        self.folder = storage / name
        data = {"sequenceLength": 64} | ({"path": data} if isinstance(data, str) else data)
        options = {"model": {"pretrained": "base"}, "data": data} | options
        context = {"frozen": self.folder / "frozen"} | (context or {})
        with notices() as self.notices:
            self.workload = workload = open_gpt(options, storage, f"{name}/cache", **context)
            imported = {}
            if source := context.get("init_from"):
                import_weights(storage / source, workload, FolderStorage(context["frozen"]))
                imported = read_export(storage / source, workload)
        self.model = workload.build_model().eval()
        for key, tensor in stored_tensors(self.model).items():
            if (value := InitialWeights(workload, imported)(key, tensor.shape)) is not None:
                tensor.data.copy_(value)

    def train(self, steps=2):
        """Train, checking that every trained weight gets a gradient, as DDP requires."""
        trained = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(trained, 0.01)
        batch = self.workload.training_samples().batch([0], 0)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = self.workload.summed_loss(self.model, batch.tensors) / batch.work.weight
            loss.backward()
            assert all(p.grad is not None for p in trained)
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
        self.loss = loss.item()
        return self

    def export(self, **options):
        return save_export(self.workload, self.model, self.folder, **options)
