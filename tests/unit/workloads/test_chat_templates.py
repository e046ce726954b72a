"""Properties of tokenized conversations that hold for every real chat template.

The references are `apply_chat_template`, TRL's generation blocks and `generate`. Each part of a
conversation is a word of its own, so a part was rendered if and only if its word is in the text.
"""

import copy
import datetime
import functools
import random
import re
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from transformers.utils import chat_template_utils

from deepspeed_trainer.data.text import conversations
from deepspeed_trainer.data.text.chat import ChatEncoder
from deepspeed_trainer.data.text.findings import BadRecord
from deepspeed_trainer.data.text.labels import IGNORED
from deepspeed_trainer.data.text.layouts import Layouts
from tests.chats import (
    CHATML,
    TEMPLATES,
    assistant,
    call,
    result,
    shown,
    tokenizer_for,
    tool,
    turns,
    user,
)
from tests.helpers import CORPUS

torch.set_num_threads(1)

SLOW = pytest.mark.slow
TOOLS = [tool("Tool1", port="string", days="integer")]
# Words that begin with Said are the assistant's, and must be trained on. No others may be.
CONVERSATIONS = {
    "turns": turns("Ask1", "Said1", "Ask2", " Said2\n", "Ask3", "Said3"),
    "system": {
        "messages": [{"role": "system", "content": "Rule1"}, user("Ask1"), assistant("Said1")]
    },
    "unweighted": {
        "messages": [user("Ask1"), assistant("Bad1", weight=0), user("Ask2"), assistant("Said1")]
    },
    "reasoning": {"messages": [user("Ask1"), assistant("Said2", reasoning_content="Said1")]},
    "think tags": turns("Ask1", "<think>\nSaid1\n</think>\n\nSaid2"),
    "call": {
        "tools": TOOLS,
        "messages": [
            user("Ask1"),
            assistant("", tool_calls=[call("Said1", port="Said2", days=2)]),
            result("Found1", "Lookup"),
            assistant("Said3"),
            user("Ask2"),
            assistant("", tool_calls=[call("Said4", 2, port="Said5")]),
        ],
    },
    "greeting": {
        "messages": [assistant("Said1"), user("Ask1"), assistant("Said2")],
        "tools": TOOLS,
    },
    "two answers": {"messages": [user("Ask1"), assistant("Said1"), assistant("Said2")]},
    "parallel calls": {
        "messages": [
            user("Ask1"),
            assistant("Said1", tool_calls=[call("Said2", a="Said3"), call("Said4", 2, a="Said5")]),
            result("Found1", "Lookup"),
            result("Found2", "Lookup", 2),
            assistant("Said6"),
        ]
    },
}
NEED_PARTS = [text for name, text in TEMPLATES.items() if re.match("idefics|llava|smolvlm", name)]
WORD = re.compile(r"(?:Ask|Said|Rule|Bad|Found|Tool)\d")


def every_template(names=TEMPLATES):
    """Revisions and training variants of a template are slow cases."""
    is_variant = re.compile(r"_v\d+|_training").search
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=SLOW) if is_variant(name) else name for name in names]
    )


@functools.cache
def encoder_for(template):
    tokenizer = tokenizer_for(template)
    return tokenizer, ChatEncoder(tokenizer, [tokenizer.eos_token_id], {})


def encode(template, record):
    tokenizer, encoder = encoder_for(template)
    example, findings = encoder.encode(conversations.parse(copy.deepcopy(record)))
    return shown(tokenizer, example), example, findings


def rendered(tokenizer, record, **options):
    """Return what transformers renders, on the date that the trainer gives to templates."""
    messages = record["messages"]
    if tokenizer.chat_template in NEED_PARTS:
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 7, 26)
        return tokenizer.apply_chat_template(
            messages, tools=record.get("tools"), **{"tokenize": False} | options
        )


def answers(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


def test_there_are_many_templates():
    assert len(TEMPLATES) > 200


@every_template()
def test_only_answers_are_trained_on_and_nothing_is_dropped_in_silence(name):
    tokenizer, _ = encoder_for(TEMPLATES[name])
    for kind, record in CONVERSATIONS.items():
        words = set(WORD.findall(str(record)))
        try:
            reference = rendered(tokenizer, record)
        except Exception:
            reference = ""
        try:
            text, example, findings = encode(TEMPLATES[name], record)
        except BadRecord:
            assert not reference, kind
            continue
        if any(finding.is_loss for finding in findings):
            assert words - set(WORD.findall(reference)), kind
            continue
        assert set(WORD.findall(text)) == words, kind
        trained = set(WORD.findall("".join(answers(text))))
        assert trained == {word for word in words if word.startswith("Said")}, kind

        # The tokens are transformers', if it can render the conversation as it is written.
        if set(WORD.findall(reference)) == words and "{'" not in reference:
            ids = tokenizer(reference, add_special_tokens=False)["input_ids"]
            assert example.ids[:-1].tolist() == ids[: len(example.ids) - 1], kind
        assert text.count("<bos>") <= 1


@every_template()
def test_a_conversations_tokens_do_not_depend_on_those_before_it(name):
    """The encoder remembers layouts and headers, so as to render less."""
    rng = random.Random(0)
    texts = ["a", " b\n", "\nc", "a a", "<think>t</think>d", "e /nothink", "</think>"]
    tokenizer, used = encoder_for(TEMPLATES[name])
    for _ in range(8):
        conversation = conversations.parse(turns(*rng.choices(texts, [4, 4, 4, 4, 1, 1, 1], k=4)))
        fresh = copy.copy(used)
        fresh._layouts, fresh._prompt_lengths = Layouts(), {}
        (one, found), (other, expected) = (e.encode(conversation) for e in (used, fresh))
        assert (shown(tokenizer, one), found) == (shown(tokenizer, other), expected)


@every_template()
def test_each_answer_begins_after_its_prompt_and_ends_with_one_stop_token(name):
    tokenizer, _ = encoder_for(TEMPLATES[name])
    text, example, findings = encode(TEMPLATES[name], CONVERSATIONS["turns"])
    stops = tokenizer.convert_ids_to_tokens(list(example.stops))
    assert len(answers(text)) == 3
    for answer in answers(text):
        assert sum(map(answer.count, stops)) == 1
        assert answer.endswith(tuple(stops))

    text, _, findings = encode(TEMPLATES[name], turns("Ask1", "Said1"))
    prompt = rendered(tokenizer, turns("Ask1"), add_generation_prompt=True)
    is_warned = "PromptDiffers" in [finding.reason for finding in findings]
    assert (text.partition("⟦")[0].strip() == prompt.strip()) != is_warned


@every_template([name for name in TEMPLATES if f"{name}_training" in TEMPLATES])
def test_the_trained_tokens_are_those_of_trls_generation_blocks(name):
    """TRL's blocks may also hold the end of the prompt, and a line break after the stop token."""
    template, record = TEMPLATES[f"{name}_training"], CONVERSATIONS["turns"]
    tokenizer, _ = encoder_for(template)
    encoded = rendered(tokenizer, record, tokenize=True, return_assistant_tokens_mask=True)
    theirs = {at for at, is_trained in enumerate(encoded["assistant_masks"]) if is_trained}
    _, example, _ = encode(template, record)
    ours = {at for at, label in enumerate(example.labels) if label not in (IGNORED, *example.stops)}
    only_ours = tokenizer.decode([encoded["input_ids"][at] for at in sorted(ours - theirs)])
    assert only_ours.replace("</think>", "").strip() == ""  # it answers a <think> in the prompt
    only_theirs = tokenizer.decode([encoded["input_ids"][at] for at in sorted(theirs - ours)])
    assert not WORD.search(only_theirs)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        *(
            pytest.param(name, marks=SLOW)
            for name in ("gemma4", "glm4moe", "llama3_1", "mistral_large_4", "gptoss")
        ),
    ],
)
def test_a_model_that_learnt_a_conversation_generates_each_answer_and_stops(name):
    # A short prompt, which a tiny model learns quickly. The template adds no list of tools to it.
    record = {"messages": CONVERSATIONS["call"]["messages"][:4]}
    tokenizer, encoder = encoder_for(TEMPLATES[name])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    # As two records, because a template may render an answer differently once more turns follow.
    records = [{"messages": record["messages"][:end]} for end in (2, 4)]
    records[1]["messages"][1] = records[1]["messages"][1] | {"weight": 0}
    encoded = [encode(TEMPLATES[name], record) for record in records]
    batches = [[torch.tensor(array[None]).long() for array in e[:2]] for _, e, _ in encoded]
    for _ in range(500):
        loss = sum(model(ids, labels=labels).loss for ids, labels in batches)
        if loss < 0.01:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    stops = [stop for _, example, _ in encoded for stop in example.stops]
    for record, (text, _, _) in zip(records, encoded, strict=True):
        asked = {"messages": record["messages"][:-1]}
        prompt = rendered(tokenizer, asked, tokenize=True, add_generation_prompt=True)["input_ids"]
        assert prompt == encoder.encode_prompt(conversations.parse(asked))
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=200, eos_token_id=stops)
        assert [tokenizer.decode(tokens[0, len(prompt) :])] == answers(text)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        # An earlier answer ends with <|end|> in the text, but the model must generate <|return|>.
        ("gptoss", "turns", ["<|channel|>final<|message|>Said1<|return|>"]),
        ("glm4moe", "turns", ["\n<think></think>\nSaid1<|user|>"]),  # the next header ends it
        ("cohere2", "turns", ["Said1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("phi3", "turns", ["Said1<|end|>"]),  # and not the EOS that ends the conversation
        ("llama3_1_v2", "turns", ["Said1<|eot_id|>"]),  # it always prompts for another answer
        (
            "gemma4",
            "call",
            [
                '<|tool_call>call:Said1{days:2,port:<|"|>Said2<|"|>}<tool_call|><|tool_response>',
                "Said3<turn|>",
            ],
        ),
        (
            "llama3_1",
            "call",
            ['{"name": "Said1", "parameters": {"port": "Said2", "days": 2}}<|eot_id|>'],
        ),
    ],
)
def test_templates_with_unusual_endings(name, kind, expected):
    text, _, _ = encode(TEMPLATES[name], CONVERSATIONS[kind])
    assert answers(text)[: len(expected)] == expected


QA = (
    "{% for m in messages %}{% if m.role == 'user' %}Q:{{ m.content }} A:"
    "{% else %}ANSWER{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("{{ m.content }}</s>", "Q:A A:⟦A</s>⟧Q:b A:⟦ A: </s>⟧"),
        ("{{ m.content | trim }} </s>", "Q:A A:⟦A </s>⟧Q:b A:⟦A: </s>⟧"),
        ("{{ m.content | lower }}</s>", "Q:A A:⟦a</s>⟧Q:b A:⟦ a: </s>⟧"),
        ("{{ m.content }}{{ '\n' }}", "Q:A A:⟦A\n<eos>⟧Q:b A:⟦ A: \n<eos>⟧"),
        ("{{ m.content }}</a></s>.", "Q:A A:⟦A</a></s>⟧.Q:b A:⟦ A: </a></s>⟧"),
        # A marker at the end of the text sends this template down another branch.
        ("{{ m.content }}{{ '!' if m.content[-1] == 'A' }}</s>", "Q:A A:⟦A!</s>⟧Q:b A:⟦ A: </s>⟧"),
        (
            "{% generation %}>{{ m.content }}{% endgeneration %}</s>",
            "Q:A A:⟦>A</s>⟧Q:b A:⟦> A: </s>⟧",
        ),
    ],
)
def test_hand_written_templates(answer, expected):
    record = turns("A", "A", "b", " A: ", "unanswered")
    assert encode(QA.replace("ANSWER", answer), record)[::2] == (expected, [])


def with_arguments(arguments, shape=lambda function: {"function": function}):
    calls = [shape({"name": "f", "arguments": arguments})]
    return {"messages": [user("a"), assistant(None, tool_calls=calls)]}


@pytest.mark.parametrize("arguments", [{"é": [1, None]}, '{"é": [1, null]}'], ids=["dict", "text"])
@pytest.mark.parametrize("shape", [lambda f: {"function": f}, dict], ids=["nested", "flat"])
@pytest.mark.parametrize(
    "rendering",
    ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"],
)
def test_arguments_reach_the_model_as_json_whichever_type_a_template_wants(
    arguments, shape, rendering
):
    answer = (
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ " + rendering + " }}{% endfor %}</s>"
    )
    text, _, findings = encode(QA.replace("ANSWER", answer), with_arguments(arguments, shape))
    assert (text, findings) == ('Q:a A:⟦f{"é": [1, null]}</s>⟧', [])


@pytest.mark.parametrize(
    ("name", "record", "problem"),
    [
        ("smollm2", with_arguments({}), "have tool calls that the chat template drops"),
        ("smollm2", turns("a", "b") | {"tools": TOOLS}, "have tools that"),
        ("smollm2", turns("a", "b") | {"documents": [{"text": "c"}]}, "have documents that"),
        ("smollm2", turns("a", "b") | {"documents": [{"content": "c"}]}, "have documents that"),
        ("qwen2_5", {"messages": [user("a"), assistant("", function_calls="f()")]}, "have `func"),
        ("llama3", CONVERSATIONS["reasoning"], "have reasoning that"),
        ("deepseek_r1_distill_v2", CONVERSATIONS["think tags"], "have reasoning that"),
        ("gptoss", CONVERSATIONS["parallel calls"], "have tool calls that"),
        ("phi3", CONVERSATIONS["call"], "have results of tools that"),
        ("gptoss", {"messages": [*turns("a", "b")["messages"], {"role": "system", "content": "c"}]},
         "have a system prompt that"),
    ],
)  # fmt: skip
def test_a_dropped_part_is_named(name, record, problem):
    findings = encode(TEMPLATES[name], record)[2]
    assert any(finding.is_loss and finding.problem.startswith(problem) for finding in findings)


@pytest.mark.parametrize(
    ("name", "record", "reason"),
    [
        ("qwen3", turns("a", "<think>x</think>b", "c", "<think>y</think>d"), "ReasoningDropped"),
        ("qwen3", turns("a", ""), "EmptyAnswers"),
        ("deepseek_r1_distill", turns("a", "b"), "PromptDiffers"),  # the prompt ends with <think>
        ("gptoss", CONVERSATIONS["think tags"], "PromptDiffers"),
    ],
)
def test_what_a_template_means_to_do_is_a_warning(name, record, reason):
    findings = encode(TEMPLATES[name], record)[2]
    assert [(finding.reason, finding.is_loss) for finding in findings] == [(reason, False)]


@pytest.mark.parametrize("name", ["gemma4", "glm4moe", "llama3_1", "qwen3", "qwen3_vl"])
@pytest.mark.parametrize("found", [4711, {"a": 4711}, [4711], [{"image_id": 4711, "text": "b"}]])
def test_a_result_of_any_type_reaches_the_model(name, found):
    record = with_arguments({})
    record["messages"] += [{"role": "tool", "content": found}, assistant("b")]
    text, _, findings = encode(TEMPLATES[name], record)
    assert "4711" in text
    assert ("4711" not in "".join(answers(text)), findings) == (True, [])


SYSTEM = {"role": "system", "content": "Use Tool1."}


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("mistral_v2", [user("a"), assistant("b"), assistant("c")], [" b\n\nc<eos>"]),
        ("olmo3_instruct", [user("a"), assistant("b"), assistant("c")], ["b<eos>", "c<eos>"]),
        ("qwen3_6", [SYSTEM, assistant("a"), user("b")], ["a<|im_end|>"]),
        ("qwen2_5", with_arguments({})["messages"][1:], ["<tool_call>\n"]),
    ],
)
def test_answers_that_follow_no_question(name, messages, expected):
    text, _, _ = encode(TEMPLATES[name], {"messages": messages})
    assert [a[: len(e)] for a, e in zip(answers(text), expected, strict=True)] == expected


def test_tools_that_the_system_prompt_describes_are_not_dropped():
    record = {"tools": TOOLS, "messages": [SYSTEM, user("a"), assistant("b")]}
    assert encode(CHATML, record)[2] == []


@pytest.mark.parametrize("name", ["gemma4", "qwen3"])
def test_a_long_trace_is_rendered_about_once_for_each_answer(name):
    step = assistant("<think>t</think>\n\n", tool_calls=[call("f", b=1, bb=2)])
    record = {"messages": [user("a"), *[step, result("r", "f")] * 20]}
    tokenizer, _ = encoder_for(TEMPLATES[name])
    encode(TEMPLATES[name], record)  # the template is probed only once
    with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template):
        trained = "".join(answers(encode(TEMPLATES[name], record)[0]))
        assert (trained.count("bb"), trained.count("</think>"), "sponse|" in trained) == (
            20,
            20,
            False,
        )
        assert tokenizer.apply_chat_template.call_count <= 2 * 20 + 2


def test_a_header_token_that_swallows_whitespace_is_not_trained_on():
    tokenizer = tokenizer_for("</s>")
    tokenizer.add_tokens([tokenizers.AddedToken("A:", rstrip=True)])
    tokenizer.chat_template = QA.replace("ANSWER", "{{ m.content }}</s>")
    example, _ = ChatEncoder(tokenizer, [], {}).encode(conversations.parse(turns("a", " b")))
    assert shown(tokenizer, example) == "Q:a A:⟦b</s>⟧"


def test_a_call_rendered_without_its_name_is_a_warning():
    template = QA.replace("ANSWER", "{{ m.tool_calls[0].function.arguments | tojson }}</s>")
    text, _, (finding,) = encode(template, with_arguments({"a": 1}))
    assert (text, finding.is_loss) == ('Q:a A:⟦{"a": 1}</s>⟧', False)
    assert "not the tool's name" in finding.problem


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_tokens_do_not_depend_on_the_day(name):
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime.datetime(2031, 1, 2)
        text, _, _ = encode(TEMPLATES[name], turns("a", "b"))
    assert re.search("2024-07-26|26 Jul 2024", text)


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (CHATML, "\nthe value"),
        (QA.replace("A:", "A: ").replace("ANSWER", "{{ m.content }}</s>"), "the"),
    ],
)
def test_a_prompt_keeps_its_tokens_where_they_would_merge_with_the_answer(template, answer):
    core = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    core.train_from_iterator([CORPUS[:20000], *["\n\n"] * 500], 600, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    special = ["<|im_start|>", "<|im_end|>"]
    tokenizer.add_special_tokens({"eos_token": "</s>", "extra_special_tokens": special})
    record = turns("a", "\n" + answer if template == CHATML else answer)
    prompt = rendered(tokenizer, turns("a"), tokenize=True, add_generation_prompt=True)["input_ids"]
    assert rendered(tokenizer, record, tokenize=True)["input_ids"][: len(prompt)] != prompt

    encoder = ChatEncoder(tokenizer, [tokenizer.eos_token_id], {})
    example, _ = encoder.encode(conversations.parse(record))
    assert example.ids[example.labels == IGNORED].tolist() == prompt
    assert tokenizer.decode(example.labels[len(prompt) : -1]) == record["messages"][1]["content"]
