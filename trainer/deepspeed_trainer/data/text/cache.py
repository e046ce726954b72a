"""Find data in the token cache, or tokenize it with every core of every rank.

A corpus is named by a digest of all that its tokens depend on, and is never rewritten. Jobs can
therefore share the cache with no lock: two that tokenize the same data at once write two copies.
"""

import collections
import contextlib
import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import transformers

from deepspeed_trainer.contracts import Context, Share
from deepspeed_trainer.data.sources import Source, sampled_digest
from deepspeed_trainer.data.text import corpus
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.data.text.tokenization import Item, TextBlock, Tokenization
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.rank import records

_CHUNK_CHARACTERS = 1 << 19
_NESTED_CHARACTERS = 2048  # assumed for a list of turns, since measuring it would take time
_MIN_GROUP_BYTES = 1 << 20  # smaller files are read together, so that they share chunks
_MAX_PROCESSES = 16  # for each rank. One process can't read records for many more.
_FAILED = "failed"  # a file that tells the other ranks to give up


@dataclass(frozen=True)
class _Plan:
    """The work that the first rank found to do."""

    folder: Path  # of the corpus
    chunks: Path | None = None  # a temporary folder, unless the corpus is complete
    groups: tuple[tuple[list[Source], range], ...] = ()  # files, and the ranks that read them


def load(
    setting: str, sources: list[Source], tokenization: Tokenization, context: Context
) -> Corpus:
    """Return the corpus of `sources`. Every rank calls this, but only the first needs the list."""
    group = context.group
    plan = group.run_on_first(lambda: _plan(sources, tokenization, context))
    try:
        written = group.run_on_all(lambda: _tokenize(plan, tokenization, group.share, group.cores))
        group.run_on_first(
            lambda: _join(setting, plan, sorted(itertools.chain(*written)), tokenization)
        )
    finally:
        if plan.chunks and group.share.rank == 0:
            shutil.rmtree(plan.chunks, ignore_errors=True)
    return Corpus(plan.folder)


def files_key(sources: list[Source], *settings: object) -> str:
    """Return a digest that changes with the files, the settings or the code that reads them."""
    local = [source for source in sources if "file" in source.filesystem.protocol]
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    parts = [
        [source.stamp() for source in sources],
        sampled_digest(local, probes=8),  # a copy may have kept the size and time of another file
        settings,
        [
            transformers.__version__,
            tokenizers.__version__,
            *(file.read_text("utf-8") for file in code),
        ],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _plan(sources: list[Source], tokenization: Tokenization, context: Context) -> _Plan:
    key = files_key(sources, tokenization.cache_key())
    roots = [context.cache]
    if context.shared_cache and all(map(Source.is_versioned, sources)):
        roots.insert(0, context.shared_cache)
    for folder in (folder for root in roots for folder in sorted(root.glob(f"{key}-*"))):
        if Corpus.find(folder):
            return _Plan(folder)
    name = f"{key}-{secrets.token_hex(4)}"
    chunks = context.cache / f"chunks-{name}"
    chunks.mkdir(parents=True)
    with contextlib.suppress(OSError):  # the storage may be read-only outside the run
        roots[0].mkdir(exist_ok=True)
    root = roots[0] if os.access(roots[0], os.W_OK) else context.cache
    return _Plan(root / name, chunks, tuple(_assign(sources, context.group.share.ranks)))


def _assign(sources: list[Source], ranks: int) -> Iterator[tuple[list[Source], range]]:
    """Give each group of files to a share of the ranks that is in proportion to its size."""
    sizes = [max(1, source.size() or _MIN_GROUP_BYTES) for source in sources]
    total = sum(sizes)
    files: list[Source] = []
    start = 0
    for source, end in zip(sources, itertools.accumulate(sizes), strict=True):
        files.append(source)
        if end - start >= _MIN_GROUP_BYTES or end == total:
            first = min(round(start * ranks / total), ranks - 1)
            yield files, range(first, max(first + 1, round(end * ranks / total)))
            files, start = [], end


def _tokenize(plan: _Plan, tokenization: Tokenization, share: Share, cores: int) -> list[Path]:
    """Tokenize this rank's chunks, and return their files."""
    if not plan.chunks:
        return []
    files, failed = [], plan.chunks / _FAILED
    try:
        for file, failure in _run(_own_chunks(plan, tokenization, share.rank), tokenization, cores):
            if failure:
                raise JobError(failure.reason, failure.message)
            if failed.exists():
                break
            files.append(file)
    except JobError:
        failed.touch()
        raise
    return files


_Task = tuple[Path, list[Item], list[records.Notice]]


def _own_chunks(plan: _Plan, tokenization: Tokenization, rank: int) -> Iterator[_Task]:
    """Yield this rank's chunks. Where a chunk ends depends only on the data.

    All of a file's readers parse all of it, because most formats can't be entered in the middle.
    That is far quicker than tokenizing it.
    """
    assert plan.chunks
    for number, (sources, readers) in enumerate(plan.groups):
        if rank not in readers:
            continue
        items = (item for source in sources for item in tokenization.read(source))
        for position in itertools.count():
            with records.collect_notices() as notices:
                chunk = list(_take_chunk(items))
            if readers[position % len(readers)] == rank and (chunk or notices):
                yield plan.chunks / f"{number:09d}-{position:09d}.npz", chunk, notices
            if not chunk:
                break


def _take_chunk(items: Iterator[Item]) -> Iterator[Item]:
    size = 0
    while size < _CHUNK_CHARACTERS and (item := next(items, None)):
        yield item
        values = [item.value.text] if isinstance(item.value, TextBlock) else item.value.values()
        size += 100 + sum(len(v) for v in values if isinstance(v, str))
        size += _NESTED_CHARACTERS * sum(isinstance(v, list) for v in values)


def _run(
    tasks: Iterator[_Task], tokenization: Tokenization, cores: int
) -> Iterator[tuple[Path, Failure | None]]:
    """Run the tasks, in forked processes if there are several: Jinja holds the GIL.

    No model has been built yet, and the processes use neither MPI nor CUDA.
    """
    _current[:] = [tokenization]
    first = list(itertools.islice(tasks, 2))
    tasks = itertools.chain(first, tasks)
    if cores == 1 or len(first) < 2:
        yield from map(_write_chunk, tasks)
        return
    processes = min(cores, _MAX_PROCESSES)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the processes already use every core
    # A collection of the inherited objects would take time, and copy the pages that hold them.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, fork, initializer=gc.freeze) as pool:
        pending: collections.deque[Future[tuple[Path, Failure | None]]] = collections.deque()
        for task in tasks:
            pending.append(pool.submit(_write_chunk, task))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


_current: list[Tokenization] = []  # the processes inherit it, which is quicker than pickling it


def _write_chunk(task: _Task) -> tuple[Path, Failure | None]:
    file, items, notices = task
    try:
        chunk = _current[0].encode(items)
    except JobError as error:
        return file, error.failure
    chunk.summary.notices = notices
    chunk.save(file)
    return file, None


def _join(setting: str, plan: _Plan, chunks: list[Path], tokenization: Tokenization) -> None:
    if not plan.chunks:
        return
    plan.folder.mkdir()
    try:
        corpus.join(setting, chunks, plan.folder, tokenization.tokenizer, tokenization.length)
    except BaseException:
        shutil.rmtree(plan.folder, ignore_errors=True)
        raise
    print(f"Tokenized {setting}: {len(Corpus(plan.folder).tokens):,} tokens")
