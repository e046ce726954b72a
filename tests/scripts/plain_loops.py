"""Trains in the ways that plain PyTorch scripts do, and prints the hook's records for each."""

import contextlib
import copy
import dataclasses
import io
import json
import os
import sys
import warnings

import torch
from torch import nn

from dsjob_runtime import job
from dsjob_runtime.hook import loops
from dsjob_runtime.rank import records
from dsjob_runtime.rank.outbox import outbox

ROWS = 3


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def update(model, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = model(torch.randn(ROWS, 4)).square().mean()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


def train(model, *optimizers):
    return [update(model, *optimizers) for _ in range(4)]


def two_optimizers():
    model = mlp()
    return train(model, *(torch.optim.SGD(model[n].parameters(), 0.1) for n in (0, 2)))


def adversarial():
    generator, critic = nn.Linear(4, 4), mlp()
    first, second = (torch.optim.Adam(part.parameters()) for part in (critic, generator))
    first.zero_grad, second.zero_grad, losses = critic.zero_grad, generator.zero_grad, []
    for _ in range(4):
        losses.append(update(lambda x: critic(generator(x).detach()), first))
        update(lambda x: critic(generator(x)), second)
    return losses


def out_of_memory():
    """The first optimizer fails, and the script tries again with another."""
    model = mlp()
    failing = torch.optim.SGD(model.parameters(), 0.1)
    failing.param_groups[0]["lr"] = None
    with contextlib.suppress(TypeError):
        update(model, failing)
    losses = train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert loops.loop.watcher.phase == records.OTHER
    return losses


def frozen_attention():
    """Returns a frozen encoder's outputs, which have zeros for padding on its fast path."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, head = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False), nn.Linear(4, 1)
    optimizer, x, sums = torch.optim.SGD(head.parameters(), 0.1), torch.randn(2, 3, 4), []
    for _ in range(5):
        features = encoder(x, src_key_padding_mask=torch.tensor([[0, 0, 0], [0, 1, 1]]).bool())
        torch.autograd.backward(tensors=head(features).mean())
        optimizer.step()
        sums.append(features.abs().sum().item())
    return sums


def closure():
    model, x, losses = mlp(), torch.randn(ROWS, 4), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def evaluate():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        losses[-1] = loss.item()
        return loss

    for _ in range(4):
        losses.append(None)
        optimizer.step(evaluate)
    return losses


def sharded_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    return overflow(ShardedGradScaler)


def overflow(kind=torch.amp.GradScaler):
    model, scaler, losses = mlp(), kind("cpu"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        loss = model(torch.randn(ROWS, 4)).square().mean()
        (scaler.scale(2 * loss) / 2).backward()
        if step == 1:
            model[0].weight.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        losses.append(loss.item())
    return losses


def teacher():
    student, frozen = mlp(), mlp().eval()

    def difference(x):
        with torch.no_grad():
            target = frozen(x)
        return student(x) - target

    return train(difference, torch.optim.SGD(student.parameters(), 0.1))


def resumed(kind, **settings):
    model = mlp()
    earlier, optimizer = (kind(model.parameters(), 0.1, **settings) for _ in range(2))
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for _ in range(10):
        earlier.step()
    optimizer.load_state_dict(earlier.state_dict())
    return train(model, optimizer)


def recomputed():
    model = mlp()
    outer = nn.Sequential(model)
    outer.forward = lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    return train(outer, torch.optim.SGD(model.parameters(), 0.1))


def saved_whole():
    """The model must carry nothing of the hook's."""
    model = mlp()
    losses = train(model, torch.optim.SGD(model.parameters(), 0.1))
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    assert b"dsjob" not in file.getvalue()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(model)(torch.ones(1, 4))
        torch.jit.trace(model, torch.ones(1, 4))
    return losses


def inference():
    model = mlp()
    for _ in range(4):
        model(torch.ones(1, 4))


def own_steps():
    model, losses = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.report(step=100)
    for step in (101, 102):
        losses.append(update(model, optimizer))
        job.report(step=step)


def compiled():
    """More kinds of module than dynamo would compile one function for, each as a single graph."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def block(number):
        source = f"def forward(self, x): return self.inner(x) * {number}"
        exec(source, names := {})
        module = type(f"Block{number}", (nn.Module,), {"forward": names["forward"]})()
        module.inner = nn.Linear(4, 4)
        return torch.compile(module, backend=backend, fullgraph=True)

    model = nn.Sequential(*map(block, range(1, 11)))
    losses = train(model, torch.optim.SGD(model.parameters(), 0))
    assert len(graphs) == 10, len(graphs)
    return losses


def compiled_whole():
    model = torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        return train(model, torch.optim.SGD(model.parameters(), 0.1))


def compiled_optimizer():
    model, graphs = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    step = torch.compile(lambda: optimizer.step(), backend=backend)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(torch.randn(ROWS, 4)).square().mean()).backward()
        step()
        losses.append(loss.item())
    assert len(graphs) == 1, len(graphs)
    return losses


def compiled_step():
    model = mlp()
    step = torch.compile(update, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return [step(model, optimizer) for _ in range(4)]


def on_a_gpu():
    """Returns where the host waited for the simulated device, after the first step."""
    from tests.simulated_gpu.counts import counts

    model, x = mlp().cuda(), torch.randn(ROWS, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        model(x).square().mean().backward()
        optimizer.step()
        if step == 0:
            counts.take()
    syncs = counts.take()["syncs"]
    torch.cuda.synchronize()
    loops.loop.watcher._flush_at_exit()
    return syncs


CASES = {
    "on a GPU": on_a_gpu,
    "two optimizers": two_optimizers,
    "adversarial": adversarial,
    "closure": closure,
    "overflow": overflow,
    "sharded scaler": sharded_scaler,
    "out of memory": out_of_memory,
    "frozen attention": frozen_attention,
    "teacher": teacher,
    "resumed Adam": lambda: resumed(torch.optim.Adam),
    "resumed SGD": lambda: resumed(torch.optim.SGD, momentum=0.9),
    "recomputed": recomputed,
    "saved whole": saved_whole,
    "inference": inference,
    "own steps": own_steps,
    "compiled": compiled,
    "compiled whole": compiled_whole,
    "compiled optimizer": compiled_optimizer,
    "compiled step": compiled_step,
}
os.environ["DSJOB_PREVIOUS_STEP"] = "12"
seen, sent = {}, []
outbox.put = outbox.heart._send = sent.append
for name in sys.argv[1:]:
    sent.clear()
    loops.loop.__init__()
    outbox.script_counts_steps = False
    seen[name] = {
        "losses": CASES[name](),
        "steps": [dataclasses.asdict(r) for r in sent if isinstance(r, records.Step)],
        "beats": sum(isinstance(record, records.Beat) for record in sent),
        "notices": [r.message for r in sent if isinstance(r, records.Notice)],
    }
print("records", json.dumps(seen))
