"""`gpt.data.mix`: several sources with weights."""

import collections
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.data.sampling import MixtureOrder, draws_per_epoch
from deepspeed_trainer.data.splits import split, training_order
from tests.chats import CHATML, marked, turns
from tests.data_files import jsonl
from tests.train_jobs import GPT
from tests.training import initial_model

SOURCES = st.lists(
    st.tuples(st.integers(1, 30), st.sampled_from([0.1, 0.7, 1, 2, 3])), min_size=1, max_size=4
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SOURCES, st.integers(1, 40), st.none() | st.integers(0, 9), st.integers(1, 5))
def test_steps_follow_the_weights_and_no_sample_repeats_before_its_source_is_spent(
    sources, batch_size, seed, ranks
):
    order = MixtureOrder(sources, batch_size, seed)
    steps = [order.share(step) for step in range(1, 2 * order.steps_per_epoch + 1)]
    owners = [source for source, (size, _) in enumerate(sources) for _ in range(size)]
    assert set(itertools.chain(*steps[: order.steps_per_epoch])) == set(range(len(owners)))

    draws = draws_per_epoch(sources)
    for source, (size, weight) in enumerate(sources):
        share = draws[source] / sum(draws)
        exact = weight / sum(weight for _, weight in sources)
        assert abs(share - exact) <= len(sources) / sum(draws)
        for step in steps:
            count = sum(owners[index] == source for index in step)
            assert abs(count - share * len(step)) < len(sources)
        drawn = [index for step in steps for index in step if owners[index] == source]
        for start in range(0, len(drawn), size):
            assert len(set(drawn[start : start + size])) == len(drawn[start : start + size])

    last = len(steps)  # asked for first, as after a resume
    shares = [MixtureOrder(sources, batch_size, seed).share(last, r, ranks) for r in range(ranks)]
    assert sorted(itertools.chain(*shares)) == sorted(steps[-1])


def test_weights_of_three_to_one_are_exact_in_every_step():
    order = MixtureOrder([(10, 3), (10**12, 1)], batch_size=8, seed=0)
    for step in (1, 2, 10**11):
        assert sum(index < 10 for index in order.share(step)) == 6


def test_text_and_conversations_mix_and_no_held_out_sample_is_trained_on(open_data, notices):
    files = {
        "chat.jsonl": jsonl(*(turns(f"q{n}", f"a{n}") for n in range(5))),
        "text.jsonl": jsonl(*({"body": f"{n:062d}"} for n in range(60))),
    }
    mix = [{"path": "chat.jsonl", "weight": 3}, {"path": "text.jsonl", "textField": "body"}]
    workload = open_data(files, "words", mix=mix, chatTemplate=CHATML, sequenceLength=63)
    assert list(workload.data_fingerprints()) == ["gpt.data.mix[0]", "gpt.data.mix[1]"]
    assert "repeats gpt.data.mix[0] 36 times" in notices["SourceRepeated"]

    config = Train.model_validate(
        GPT | {"globalBatchSize": 4, "microBatchSize": 4, "validation": {"holdOut": 0.2}}
    )
    training, validation = split(config, workload)
    order = training_order(config, training)

    def text(samples, index):
        return marked(workload.show_sample(samples.batch([index], 0).tensors))

    seen = collections.Counter()
    for step in range(1, order.steps_per_epoch + 1):
        texts = [text(training, index) for index in order.share(step)]
        assert sum("<|im_end|>" in sample for sample in texts) == 3
        seen.update(texts)
    held = {text(validation, index) for index in range(len(validation))}
    assert (len(seen), len(held), held & seen.keys()) == (52, 13, set())

    model, indices = initial_model(workload), order.share(1)
    together, *alone = (
        workload.summed_loss(model, training.batch(part, 0).tensors).item()
        for part in [indices, *([index] for index in indices)]
    )
    assert together == pytest.approx(sum(alone), rel=1e-5)
