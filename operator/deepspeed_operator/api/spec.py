"""`spec`: what the user asks for."""

import json
from typing import Annotated, Any, Literal, Self

import hjson
from pydantic import Field, model_validator

from deepspeed_operator.api.pod import Code, Opaque, PodTemplate, Resources, Storage, Variable
from deepspeed_operator.api.policy import RunPolicy, Scheduling
from deepspeed_operator.api.watching import Metrics
from deepspeed_trainer.config.base import Cel, FilePath, Model, Text, refusal
from deepspeed_trainer.config.conflicts import conflicts
from deepspeed_trainer.config.deepspeed.adopting import adopt
from deepspeed_trainer.config.deepspeed.merge import ConfigError
from deepspeed_trainer.config.placement import Parallel
from deepspeed_trainer.config.train import Train
from dsjob_runtime.commands import CommandError, for_each_rank

MAX_WORKERS = 2048
MAX_CONFIG_CHARACTERS = 65536

_ONE_PROGRAM = Cel("has(self.train) != has(self.command)", "give exactly one of train and command")
_ARGS_FOLLOW = Cel("!has(self.args) || has(self.command)", "needs command", "args")
_LAUNCH_FITS = Cel(
    "self.?launch.orValue('') != 'perWorker' || has(self.command)",
    "can be perWorker only with command",
    "launch",
)
_ONE_CONFIG = Cel(
    "!(has(self.deepspeed) && has(self.deepspeedText))",
    "give only one of deepspeed and deepspeedText",
)
_A_GPU_EACH = Cel(
    "!has(self.train) || !has(self.ranksPerWorker) || !has(self.gpusPerWorker)"
    " || self.gpusPerWorker == 0 || self.ranksPerWorker <= self.gpusPerWorker",
    "must not be more than gpusPerWorker, as each rank of train takes a GPU",
    "ranksPerWorker",
)
_MIN_FITS = Cel(
    "!has(self.minWorkers) || self.minWorkers <= (has(self.workers) ? self.workers : 1)",
    "must not be more than workers",
    "minWorkers",
)
KUEUE_IS_RIGID = Cel(
    "!has(self.minWorkers) || self.?scheduling.?provider.orValue('') != 'kueue'",
    "can't be used with Kueue, whose groups have a fixed size",
    "minWorkers",
)
# Train.conflicts says the same, but too late for a job that is being resized.
_GROUPS_DIVIDE = [
    Cel(
        "self.?workers.orValue(1) * self.?ranksPerWorker.orValue("
        "self.?gpusPerWorker.orValue(0) > 0 ? self.gpusPerWorker : 1)"
        f" % self.?train.?parallel.?{field}.orValue(1) == 0",
        "must divide the job's ranks, which are its workers times the GPUs or ranks of each",
        f"train.parallel.{field}",
    )
    for field in ("tensor", "sequence", "pipeline", "shardGroupSize")
]


class Spec(Model):
    """What to run, and on how many workers. Once applied, workers and runPolicy can be edited."""

    cel = (
        _ONE_PROGRAM,
        _ARGS_FOLLOW,
        _LAUNCH_FITS,
        _ONE_CONFIG,
        _A_GPU_EACH,
        _MIN_FITS,
        KUEUE_IS_RIGID,
        *_GROUPS_DIVIDE,
    )

    workers: int = Field(1, ge=1, le=MAX_WORKERS)
    """Worker pods. Changing it restarts the ranks from a checkpoint."""
    min_workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    """Go on with as few as this where there is no room for all, and grow back when there is."""
    gpus_per_worker: int = Field(0, ge=0, le=128)
    """GPUs that each worker requests. 0 trains on the CPU."""
    ranks_per_worker: int | None = Field(None, ge=1, le=128)
    """Processes in each worker. By default one for each GPU, or one if it has none."""
    storage: Storage | None = None
    output: FilePath | None = None
    """The run's folder; a relative path starts at the storage root. By default, the job's name."""

    train: Train | None = None
    command: list[Text] | None = Field(None, min_length=1)
    """Your own program. As in a pod, no shell reads it. It may begin with deepspeed or torchrun."""
    args: list[Text] | None = None
    """Added to the command."""
    launch: Literal["perRank", "perWorker"] = "perRank"
    """The command runs once for each rank, or once on each worker and starts the ranks itself."""
    deepspeed: Opaque | None = None
    """A DeepSpeed config. A command finds its file in DSJOB_DEEPSPEED_CONFIG. With train, its
    values must agree with train's, or be "auto"."""
    deepspeed_text: str | None = Field(None, max_length=MAX_CONFIG_CHARACTERS)
    """The same, as JSON text."""

    image: Annotated[str, Field(pattern=r"^\S+$", max_length=512)] | None = None
    """It needs Python 3.10 or later as python3. By default, the chart's trainer image."""
    code: Code | None = None
    working_dir: FilePath | None = None
    """As in a pod."""
    env: list[Variable] | None = None
    """As in a pod."""
    env_from: list[Opaque] | None = None
    """As in a pod."""
    resources: Resources | None = None
    volumes: list[Opaque] | None = None
    """As in a pod. Only workers get them."""
    volume_mounts: list[Opaque] | None = None
    """As in a pod."""
    worker_template: PodTemplate | None = None
    launcher_template: PodTemplate | None = None

    metrics: Metrics = Metrics()
    scheduling: Scheduling = Scheduling()
    run_policy: RunPolicy = RunPolicy()

    _parallel: Parallel = Parallel()  # with the groups of ranks that a DeepSpeed config makes

    @property
    def ranks_on_a_worker(self) -> int:
        return self.ranks_per_worker or self.gpus_per_worker or 1

    def can_run_on(self, workers: int) -> bool:
        suits = self._parallel.suits(workers * self.ranks_on_a_worker)
        return suits and workers >= (self.min_workers or 1)

    def deepspeed_config(self) -> str | None:
        """As plain JSON. The text is read as DeepSpeed reads a file, comments and all."""
        if self.deepspeed_text is None:
            return None if self.deepspeed is None else json.dumps(self.deepspeed, indent=1)
        try:
            text = self.deepspeed_text.removeprefix("\ufeff")
            config = hjson.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, IndexError, OverflowError, RecursionError) as error:
            raise refusal(f"is not valid JSON: {error}", "deepspeedText") from error
        if not isinstance(config, dict) or not config:
            raise refusal("must be a JSON object with settings in it", "deepspeedText")
        return json.dumps(config, indent=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_config = [self.deepspeed is not None, self.deepspeed_text is not None]
        for rule, broken in (
            (_ONE_PROGRAM, bool(self.train) == bool(self.command)),
            (_ARGS_FOLLOW, self.args is not None and not self.command),
            (_LAUNCH_FITS, self.launch == "perWorker" and not self.command),
            (_ONE_CONFIG, all(has_config)),
            (_A_GPU_EACH, self.train and 0 < self.gpus_per_worker < self.ranks_on_a_worker),
            (_MIN_FITS, (self.min_workers or 0) > self.workers),
            (KUEUE_IS_RIGID, self.min_workers and self.scheduling.provider == "kueue"),
        ):
            if broken:
                raise rule.broken()
        if len(json.dumps(self.deepspeed, separators=(",", ":"))) > MAX_CONFIG_CHARACTERS:
            raise refusal(f"must be at most {MAX_CONFIG_CHARACTERS} characters", "deepspeed")
        config = self.deepspeed_config()
        if self.train:
            self._check_train(self.train, config)
        if self.command and self.launch == "perRank":
            try:
                for_each_rank([*self.command, *(self.args or ())])
            except CommandError as error:
                raise refusal(str(error), "command") from error
        return self

    def _check_train(self, train: Train, config: str | None) -> None:
        ranks = self.workers * self.ranks_on_a_worker
        if config:
            field = "deepspeed" if self.deepspeed_text is None else "deepspeedText"
            if train.engine != "deepspeed":
                raise refusal(f"can't be used with train.engine: {train.engine}", field)
            try:
                train = adopt(train, json.loads(config), ranks).train
            except ConfigError as error:
                raise refusal(str(error), field) from error
        for field, problem in conflicts(train, ranks):
            raise refusal(problem, f"train.{field}")
        self._parallel = train.parallel


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"the key {key!r} appears twice")
        settings[key] = value
    return settings
