"""The stops of a `vlm`, and the tokens that its language model never learnt."""

import pytest
import torch

from deepspeed_trainer.workloads.vlm import exports
from tests.language_models import END, EOS, START, read_json, save_export, save_model
from tests.media import RECORDS, vlm, write_media
from tests.training import initial_model, open_workload, predictions


@pytest.fixture
def open_vlm(tmp_path, notices):
    save_model(tmp_path / "base", untrained=0, initializer_range=0.3, tie_word_embeddings=False)
    write_media(tmp_path, RECORDS[:1])

    def opened(**changes):
        workload = open_workload(
            "vlm", vlm(**changes) | {"language": {"pretrained": "base"}}, tmp_path
        )
        workload._language.use_tokens(special=[START, END], stop=[END])
        return workload

    return opened


def test_lora_learns_to_end_an_answer_and_the_export_stops_there(tmp_path, open_vlm):
    workload = open_vlm(lora={})
    model, batch = (
        initial_model(workload),
        workload.training_samples().for_validation().batch([0], 0),
    )
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        workload.summed_loss(model, batch.tensors).backward()
        optimizer.step()

    export = save_export(workload, model, tmp_path / "run")
    assert read_json(export / "generation_config.json")["eos_token_id"] == [EOS, END]
    inputs = {name: tensor for name, tensor in batch.tensors.items() if name != "targets"}
    torch.testing.assert_close(
        exports.load(export)[0](**inputs), model(**inputs), atol=1e-4, rtol=0
    )
    assert predictions(export, tmp_path / "media/records.json")[0]["answer"] == "red"


def test_a_frozen_language_model_gets_a_warning(open_vlm, notices):
    open_vlm(freeze=["vision", "language"])
    assert "(<s>, </s>)" in notices["TokensUntrained"]
