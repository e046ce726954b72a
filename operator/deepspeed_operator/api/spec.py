"""`spec`: the desired state of a job."""

import json
from typing import Annotated, Any, Literal, Self

import hjson
from pydantic import Field, field_validator, model_validator

from deepspeed_operator.api.pod import Code, Opaque, PodTemplate, Resources, Storage, Variable
from deepspeed_operator.api.policy import ObjectName, RunPolicy, Scheduling
from deepspeed_trainer.config.base import Cel, FilePath, Model, Text, field_error
from deepspeed_trainer.config.deepspeed.merge import ConfigError
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.parallel import Parallel
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.conflicts import conflicts
from dsjob_runtime.rank.command import CommandError, parse_rank_command
from dsjob_runtime.wire.urls import is_url, url_problem

MAX_WORKERS = 2048
MAX_CONFIG_CHARACTERS = 65536

_ONE_PROGRAM = Cel("has(self.train) != has(self.command)", "give exactly one of train and command")
_ARGS_NEED_COMMAND = Cel("!has(self.args) || has(self.command)", "needs command", "args")
_PER_WORKER_NEEDS_COMMAND = Cel(
    "self.?launch.orValue('') != 'perWorker' || has(self.command)",
    "can be perWorker only with command",
    "launch",
)
_AUTO_RESUME_NEEDS_COMMAND = Cel(
    "!self.?autoResume.orValue(false) || has(self.command)",
    "needs command, as train always resumes",
    "autoResume",
)
_ONE_CONFIG = Cel(
    "!(has(self.deepspeed) && has(self.deepspeedText))",
    "give only one of deepspeed and deepspeedText",
)
_ONE_GPU_PER_RANK = Cel(
    "!has(self.train) || !has(self.ranksPerWorker) || !has(self.gpusPerWorker)"
    " || self.gpusPerWorker == 0 || self.ranksPerWorker <= self.gpusPerWorker",
    "must not be more than gpusPerWorker, as each rank of train takes a GPU",
    "ranksPerWorker",
)
_MIN_WITHIN_WORKERS = Cel(
    "!has(self.minWorkers) || self.minWorkers <= (has(self.workers) ? self.workers : 1)",
    "must not be more than workers",
    "minWorkers",
)
NO_ELASTIC_WITH_KUEUE = Cel(
    "!has(self.minWorkers) || self.?scheduling.?provider.orValue('') != 'kueue'",
    "can't be used with Kueue, whose groups have a fixed size",
    "minWorkers",
)
# `conflicts` checks this too, but too late for a job that is being resized.
_GROUPS_DIVIDE = [
    Cel(
        "self.?workers.orValue(1) * self.?ranksPerWorker.orValue("
        "self.?gpusPerWorker.orValue(0) > 0 ? self.gpusPerWorker : 1)"
        f" % self.?train.?parallel.?{field}.orValue(1) == 0",
        "must divide the job's ranks, which are its workers times the GPUs or ranks of each",
        f"train.parallel.{field}",
    )
    for field in ("tensor", "sequence", "pipeline", "expert", "shardGroupSize")
]


class Metrics(Model):
    """How the job's metrics are collected."""

    hook: bool = True
    """Instrument a command's training loop for metrics, progress and hang detection."""
    peak_tflops: float | None = Field(None, gt=0, le=1_000_000)
    """Peak TFLOPS of one rank's device, for MFU. Defaults to a built-in table of GPUs."""
    linger_seconds: int = Field(0, ge=0, le=600)
    """Maximum time that a worker waits for a final scrape after the job ends, holding its GPUs."""


class Spec(Model):
    """What to run, and on how many workers. Only workers and runPolicy can be edited later."""

    cel = (
        _ONE_PROGRAM,
        _ARGS_NEED_COMMAND,
        _PER_WORKER_NEEDS_COMMAND,
        _AUTO_RESUME_NEEDS_COMMAND,
        _ONE_CONFIG,
        _ONE_GPU_PER_RANK,
        _MIN_WITHIN_WORKERS,
        NO_ELASTIC_WITH_KUEUE,
        *_GROUPS_DIVIDE,
    )

    workers: int = Field(1, ge=1, le=MAX_WORKERS)
    """Number of worker pods. Changing it restarts the ranks from a checkpoint."""
    min_workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    """Makes the job elastic: it runs on as few as this many workers while the cluster lacks
    capacity, and scales back up when capacity returns."""
    gpus_per_worker: int = Field(0, ge=0, le=128)
    """Number of GPUs that each worker requests. 0 trains on the CPU."""
    ranks_per_worker: int | None = Field(None, ge=1, le=128)
    """Number of processes on each worker. Defaults to one per GPU, or one without GPUs."""
    storage: Storage | None = None
    output: FilePath | None = None
    """The run directory: a path, absolute or relative to the storage root, or a URL such as
    s3://bucket/prefix. Defaults to the job's name."""
    output_sync_seconds: int | None = Field(None, ge=1, le=86400)
    """How often a command's output folder is uploaded, if output is a URL. Defaults to 30."""

    train: Train | None = None
    command: list[Text] | None = Field(None, min_length=1)
    """Your program, run without a shell as in a pod. It may begin with deepspeed, torchrun or
    accelerate launch."""
    args: list[Text] | None = None
    """Arguments appended to the command."""
    launch: Literal["perRank", "perWorker"] = "perRank"
    """perRank runs the command once for each rank. perWorker runs it once on each worker, and the
    command starts the ranks itself."""
    auto_resume: bool = False
    """Makes a command's transformers Trainer save when the job is asked to stop, and resume from
    its newest complete checkpoint."""
    deepspeed: Opaque | None = None
    """A DeepSpeed config. A command finds its path in DSJOB_DEEPSPEED_CONFIG. With train, each
    value must match train's or be "auto"."""
    deepspeed_text: str | None = Field(None, max_length=MAX_CONFIG_CHARACTERS)
    """A DeepSpeed config as JSON text, instead of deepspeed."""

    preset: ObjectName | None = None
    """Name of one of the chart's jobs.presets, which sets the image, node selector, tolerations
    and devices for a pool of nodes."""
    image: Annotated[str, Field(pattern=r"^\S+$", max_length=512)] | None = None
    """Container image, with Python 3.10 or later as python3. Defaults to the preset's, or else
    the chart's trainer image."""
    code: Code | None = None
    working_dir: FilePath | None = None
    """Working directory of the ranks, as in a container."""
    env: list[Variable] | None = None
    """Environment variables of the launcher and the workers, as in a container."""
    env_from: list[Opaque] | None = None
    """ConfigMaps and Secrets to take environment variables from, as in a container."""
    resources: Resources | None = None
    volumes: list[Opaque] | None = None
    """Volumes of the worker pods, as in a pod. The launcher does not get them."""
    volume_mounts: list[Opaque] | None = None
    """Volume mounts of the workers, as in a container."""
    worker_template: PodTemplate | None = None
    launcher_template: PodTemplate | None = None

    metrics: Metrics = Metrics()
    scheduling: Scheduling = Scheduling()
    run_policy: RunPolicy = RunPolicy()

    _parallel: Parallel = Parallel()  # includes the process groups that a DeepSpeed config defines

    @property
    def ranks_on_a_worker(self) -> int:
        return self.ranks_per_worker or self.gpus_per_worker or 1

    @property
    def output_url(self) -> str | None:
        return self.output.rstrip("/") if self.output and is_url(self.output) else None

    @property
    def syncs_output(self) -> bool:
        """Whether the command writes to a folder of its worker, which is synced to the URL."""
        return bool(self.output_url and not self.train)

    @property
    def fewest_workers(self) -> int:
        sizes = range(self.min_workers or self.workers, self.workers)
        return next(filter(self.can_run_on, sizes), self.workers)

    def can_run_on(self, workers: int) -> bool:
        """Return whether minWorkers and the parallel layout allow this many workers."""
        suits = self._parallel.divides(workers * self.ranks_on_a_worker)
        return suits and workers >= (self.min_workers or 1)

    def deepspeed_config(self) -> str | None:
        """Return the DeepSpeed config as plain JSON. Like DeepSpeed, accept comments in it."""
        if self.deepspeed_text is None:
            return None if self.deepspeed is None else json.dumps(self.deepspeed, indent=1)
        try:
            text = self.deepspeed_text.removeprefix("\ufeff")
            config = hjson.loads(text, object_pairs_hook=_reject_duplicate_keys)
        except (ValueError, IndexError, OverflowError, RecursionError) as error:
            raise field_error(f"is not valid JSON: {error}", "deepspeedText") from error
        if not isinstance(config, dict) or not config:
            raise field_error("must be a JSON object with settings in it", "deepspeedText")
        return json.dumps(config, indent=1)

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: str | None) -> str | None:
        if output and is_url(output) and (problem := url_problem(output)):
            raise field_error(problem)
        return output

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_config = [self.deepspeed is not None, self.deepspeed_text is not None]
        for rule, broken in (
            (_ONE_PROGRAM, bool(self.train) == bool(self.command)),
            (_ARGS_NEED_COMMAND, self.args is not None and not self.command),
            (_PER_WORKER_NEEDS_COMMAND, self.launch == "perWorker" and not self.command),
            (_AUTO_RESUME_NEEDS_COMMAND, self.auto_resume and not self.command),
            (_ONE_CONFIG, all(has_config)),
            (_ONE_GPU_PER_RANK, self.train and 0 < self.gpus_per_worker < self.ranks_on_a_worker),
            (_MIN_WITHIN_WORKERS, (self.min_workers or 0) > self.workers),
            (NO_ELASTIC_WITH_KUEUE, self.min_workers and self.scheduling.provider == "kueue"),
        ):
            if broken:
                raise rule.error()
        if len(json.dumps(self.deepspeed, separators=(",", ":"))) > MAX_CONFIG_CHARACTERS:
            raise field_error(f"must be at most {MAX_CONFIG_CHARACTERS} characters", "deepspeed")
        if self.output_sync_seconds and not self.syncs_output:
            raise field_error("needs a command, and a URL as output", "outputSyncSeconds")
        config = self.deepspeed_config()
        if self.train:
            self._check_train(self.train, config)
        if self.command and self.launch == "perRank":
            try:
                parse_rank_command([*self.command, *(self.args or ())])
            except CommandError as error:
                raise field_error(str(error), "command") from error
        return self

    def _check_train(self, train: Train, config: str | None) -> None:
        ranks = self.workers * self.ranks_on_a_worker
        if config:
            field = "deepspeed" if self.deepspeed_text is None else "deepspeedText"
            if train.engine != "deepspeed":
                raise field_error(f"can't be used with train.engine: {train.engine}", field)
            try:
                train = translate(train, json.loads(config), ranks).train
            except ConfigError as error:
                raise field_error(str(error), field) from error
        for field, problem in conflicts(train, ranks):
            raise field_error(problem, f"train.{field}")
        self._parallel = train.parallel


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"the key {key!r} appears twice")
        settings[key] = value
    return settings
