"""The tokens that a resumed run has already trained on."""

import dataclasses
import itertools

from deepspeed_trainer.metrics.history import logged_tokens
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat


def resume_token_count(run: Run) -> None:
    """Count the tokens if the checkpoint has no count. Raise if they are past `stop.tokens`."""
    state, limit = run.state, run.config.stop.tokens
    if state.position.step and not state.position.tokens:
        positions = state.position, state.scores.at, state.exported_to
        totals = run.comm.run_on_rank_zero(lambda: _totals(run, [p.step for p in positions]))
        state.position, state.scores.at, state.exported_to = (
            dataclasses.replace(position, tokens=total)
            for position, total in zip(positions, totals, strict=True)
        )
    now = state.position
    if limit and now.tokens > limit:  # as it may be after the run's last step
        last = run.comm.run_on_rank_zero(lambda: _count(run, now.step))
        if now.tokens - last >= limit:
            problem = f"has trained on {now.tokens:,} tokens, past train.stop ({limit:,} tokens)"
            raise run.directory.conflict(problem)


def _totals(run: Run, steps: list[int]) -> list[int]:
    """Return the tokens up to each of these steps, from metrics.jsonl where it has them."""
    logged = logged_tokens(run.directory.root)
    counts = (logged[n] if n in logged else _count(run, n) for n in range(1, max(steps) + 1))
    totals = [0, *itertools.accumulate(counts)]
    return [totals[step] for step in steps]


def _count(run: Run, step: int) -> int:
    """Load a step's batches again, and return their tokens."""
    heartbeat.beat(heartbeat.PREPARING)
    indices, epoch = run.order.share(step), run.order.epoch(step)
    size, _ = run.config.micro_batches(run.comm.size)
    parts = (indices[start : start + size] for start in range(0, len(indices), size))
    return round(sum(run.training.batch(part, epoch).work.tokens for part in parts))
