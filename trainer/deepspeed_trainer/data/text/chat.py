"""Tokenize a conversation, with labels for what the assistant would generate and nothing else."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from deepspeed_trainer.data.text.conversations import Conversation, check_text
from deepspeed_trainer.data.text.findings import BadRecord, Finding
from deepspeed_trainer.data.text.labels import Answer, Labelled, Labeller
from deepspeed_trainer.data.text.layouts import Layouts
from deepspeed_trainer.data.text.rendering import ARGUMENT, CALL, CONTENT, REASONING, Rendering
from deepspeed_trainer.data.text.template import ChatTemplate, Ending, common_prefix_length

_MAX_HEADERS = 10_000
_REST_OF_LINE = re.compile(r"(\s*\n)?")
_LOOKS_SPECIAL = re.compile(r"<\|[^<>\s]+\|>|<[a-z_]+_turn>")

_EMPTY_ANSWER = Finding(
    "EmptyAnswers", "have an empty answer, which teaches the model to give none"
)
_INLINE_REASONING = Finding(
    "PromptDiffers",
    "have <think> in an answer's text, which this chat template does not render as reasoning",
    "Move the reasoning to the turn's `reasoning_content`.",
)
_CONTROL_TOKENS = Finding(
    "PromptDiffers",
    "quote a control token, which this tokenizer would encode as plain text at inference",
)


class ChatEncoder:
    """Tokenizes conversations through the chat template, as the model is prompted at inference.

    A template's {% generation %} blocks are not consulted. Few templates have them, and many of
    those leave out the stop token or take in the turn's header.
    """

    def __init__(
        self, tokenizer: Any, eos_token_ids: Sequence[int], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, eos_token_ids, variables)
        self._labeller = Labeller(tokenizer)
        self._layouts = Layouts()
        self._prompt_lengths: dict[int, int] = {}  # how much of a header belongs to the prompt

    def encode(self, conversation: Conversation) -> tuple[Labelled, list[Finding]]:
        """Return the tokens, and findings about what the template made of the conversation."""
        rendering, findings = self._render(conversation)
        check_text(rendering.text, "the conversation")
        answers = [
            answer
            for message in conversation.answers
            if rendering.ends_of(message)
            for answer in self._find_answer(rendering, message, findings)
        ]
        for number, (answer, following) in enumerate(itertools.pairwise(answers.copy())):
            if not rendering.text[answer.end : following.start].strip():  # the template joins them
                answers[number] = answer._replace(end=max(answer.end, following.start), stop=None)
        labelled = self._labeller.encode(rendering.text, answers)
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            added = self._tokenizer.get_added_vocab()
            if any(token in part.text for part in rendering.parts for token in added):
                findings.append(_CONTROL_TOKENS)
        return labelled, findings

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens from which the model generates the next answer."""
        form = self._render(conversation)[0].conversation
        prompt = self._template.render(form.messages, form.variables, as_prompt=True)
        ids: list[int] = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        return ids

    def encode_whole(self, conversation: Conversation) -> list[int]:
        """Return the tokens of all that the template renders, also after the last answer."""
        text = self._render(conversation)[0].text
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _render(self, conversation: Conversation) -> tuple[Rendering, list[Finding]]:
        """Render the first form that loses nothing, or else the first that the template accepts."""
        lossy, errors = [], []
        for messages in self._template.forms(conversation.messages):
            try:
                form = dataclasses.replace(conversation, messages=messages)
                rendering = Rendering(self._template, form, self._layouts)
            except BadRecord as error:
                errors.append(error)
                continue
            findings = list(rendering.findings())
            if not any(finding.is_loss for finding in findings):
                return rendering, findings
            lossy.append((rendering, findings))
        if lossy:
            return lossy[0]
        raise errors[0]

    def _find_answer(
        self, rendering: Rendering, message: int, findings: list[Finding]
    ) -> Iterator[Answer]:
        """Yield the text that the assistant generates for a message, and add to `findings`."""
        start, unmatched = self._prompt_end(rendering, message)
        if unmatched.strip() and message == rendering.conversation.answers[-1]:
            problem = (
                f"have an answer that the chat template renders without the {unmatched[-40:]!r} "
                "that ends its prompt at inference"
            )
            remedy = "Begin answers with it, or set data.templateArguments or data.chatTemplate."
            findings.append(Finding("PromptDiffers", problem, remedy))
        own = [part for part in rendering.parts if part.message == message]
        if not any(part.kind == CALL or (part.kind != REASONING and part.text) for part in own):
            findings.append(_EMPTY_ANSWER)
        if any("</think>" in part.text for part in own) and self._template.needs_reasoning_field:
            findings.append(_INLINE_REASONING)

        calls = rendering.ends_of(message, CALL, ARGUMENT)
        ending = self._template.ending(bool(calls), "tools" in rendering.conversation.variables)
        if tag := _LOOKS_SPECIAL.match(ending.trailer):
            problem = f"end answers with {tag[0]}, which is not one of the tokenizer's tokens"
            findings.append(Finding("NoStopToken", problem, "Add it to specialTokens."))
        last_part = max(calls or rendering.ends_of(message))
        end, stop = self._find_end(rendering, message, last_part, ending)
        yield Answer(start, end, self._token_id(stop))

        if max(rendering.ends_of(message, CONTENT), default=0) > end:
            yield self._text_after_results(rendering, message)

    def _prompt_end(self, rendering: Rendering, message: int) -> tuple[int, str]:
        """Call `rendering.prompt_end`, which renders the prompt, once for each kind of header."""
        if not (found := rendering.header(message)):
            return rendering.prompt_end(message)
        position, header = found
        messages, variables = rendering.conversation.messages, rendering.conversation.variables
        system = messages[0] if messages[0]["role"] == "system" else None  # it may set a mode
        key = hash((header, messages[message - 1]["role"], repr(system), repr(variables)))
        if key in self._prompt_lengths:
            return position + self._prompt_lengths[key], ""
        end, unmatched = rendering.prompt_end(message)
        is_in_header = not unmatched and position <= end <= position + len(header)
        if is_in_header and len(self._prompt_lengths) < _MAX_HEADERS:
            self._prompt_lengths[key] = end - position
        return end, unmatched

    def _text_after_results(self, rendering: Rendering, message: int) -> Answer:
        """Find the text beside a call, which Gemma 4 renders after the call's results."""
        end = max(rendering.ends_of(message, CONTENT))
        results = max(other for other in rendering.ends.values() if other < end)
        own = (p.text for p in rendering.parts if (p.message, p.kind) == (message, CONTENT))
        text = "".join(own).strip()
        if 0 <= (start := rendering.text.find(text, results)) < end:
            end = start + len(text)
        else:  # the template changed it
            start = max(results, end - len(text))
        stop = self._template.ending(False, True).stop
        is_closed = stop and rendering.text.startswith(stop, end)
        return Answer(start, end, self._token_id(stop if is_closed else None))

    def _token_id(self, token: str | None) -> int | None:
        return self._tokenizer.convert_tokens_to_ids(token) if token else None

    def _find_end(
        self, rendering: Rendering, message: int, last_part: int, ending: Ending
    ) -> tuple[int, str | None]:
        """Return where the generated text of a message ends, and the token that must follow."""
        text, conversation = rendering.text, rendering.conversation
        others = (end for n, end in rendering.ends.items() if rendering.parts[n].message != message)
        limit = min((end for end in others if end > last_part), default=len(text))
        found = [(text.find(token, last_part, limit), token) for token in ending.terminators]
        if found := [(position, token) for position, token in found if position >= 0]:
            end, token = min(found)
            return end, token if token in self._template.eos_tokens else ending.stop
        end = last_part
        if "tool_calls" in conversation.messages[message]:  # the call's own syntax follows
            as_last = self._template.render(
                conversation.messages[: message + 1], conversation.variables
            )
            end = max(end, common_prefix_length(as_last.removesuffix(ending.trailer), text))
        rest = _REST_OF_LINE.match(text, end)
        assert rest
        return rest.end(), ending.stop
