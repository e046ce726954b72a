"""A run that release 0.1 began still resumes where today's tokens differ, and says so."""

import pytest

from tests.chats import CHATML, assistant, call, samples_of, turns, user
from tests.data_files import jsonl

CALL = {"messages": [user("a"), assistant(None, tool_calls=[call("f")])]}
NO_STOP = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
CASES = {
    "unchanged": ("a.jsonl", jsonl(turns("a", "b"), turns("c", "d", "e", "f")), CHATML),
    "corrected": ("a.jsonl", jsonl(turns("a", "b")), NO_STOP),
    "text": ("a.jsonl", jsonl({"text": "a</s>"}), CHATML),
    "refused": ("a.jsonl", jsonl(CALL), CHATML),
    "fewer": ("a.jsonl", jsonl(turns("a", "b"), turns("a", "c") | {"label": False}), NO_STOP),
    "table": ("a.csv", "prompt,completion\na,b\nc,d\n", CHATML),
    "dated": ("a.jsonl", jsonl(turns("a", "b")), "{{ strftime_now('%d') }}" + NO_STOP),
}
# What the release stored in run.json for each case.
DIGESTS = {
    "unchanged": "93bbb22e5c74f2eb4b4e8b0c817e97d32d9e1bd759912b94581c87318d2b2a2d",
    "corrected": "dbbb22b79051da7d47637aec57349408cd0d5189a39d2333b498e9430c652fd9",
    "text": "d042e56d60dc4414e6b8dfdb98f27035433de1d71446dbd221992297fecb7979",
    "refused": "a993f15eb11fc59e3e771f9c2b3fbf5ae0f97dddd4a81d46a58bc7b5c34c61fe",
    "fewer": "b1f63717b5089099f0fb4e18df6f2ac3fdf2ac29db0bdd72bf7299f51f2f3a85",
    "table": "73ff0badac5c39b7451accfcfa7d4d68e4574c1a1d4557a7eac24ba3d52d017e",
    "dated": "62753782b70cfc16c524c42e37131ccc640445cf3b428e887d412e06d034d164",
}


def resume(open_data, case, contents=None):
    name, original, template = CASES[case]
    context = {"run_version": 1, "fingerprints": {"gpt.data": DIGESTS[case]}}
    files = {name: contents or original}
    return open_data(files, "words", context, chatTemplate=template, sequenceLength=99)


@pytest.mark.parametrize(
    ("case", "warning", "first_sample"),
    [
        ("unchanged", None, "⟦b<|im_end|>⟧"),
        ("corrected", "continues on the corrected tokens", "a\n⟦b\n</s>⟧"),
        ("text", "continues on the corrected tokens", "a⟦</s>⟧"),
        ("refused", "faulty tokens, since a new job would be refused", "assistant\n⟦<|im_end|>⟧"),
        ("fewer", "faulty tokens, since they make a different number of samples", "a\n⟦b\n⟧"),
        ("table", "faulty tokens", "p⟦rompt,completion\na,b\nc,d\n</s>⟧"),
        ("dated", "can't be verified as unchanged", "26a\n⟦b\n</s>⟧"),
    ],
)
def test_the_same_data_resumes(open_data, notices, case, warning, first_sample):
    workload = resume(open_data, case)
    assert workload.data_fingerprints() == {"gpt.data": DIGESTS[case]}
    assert samples_of(workload)[0].endswith(first_sample)
    assert (warning in notices["TokensChanged"]) if warning else (notices == {})


@pytest.mark.parametrize("case", ["unchanged", "corrected", "refused"])
def test_other_data_is_still_told_apart(open_data, case):
    workload = resume(open_data, case, contents=jsonl(turns("x", "y")))
    assert workload.data_fingerprints() != {"gpt.data": DIGESTS[case]}
