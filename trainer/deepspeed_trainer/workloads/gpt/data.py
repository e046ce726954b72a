"""The data of the `gpt` workload, from its files to its samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.config.gpt_data import DataSource, GptData
from deepspeed_trainer.contracts import Segment, Tensors
from deepspeed_trainer.data import datasets
from deepspeed_trainer.data.sampling import draws_per_epoch
from deepspeed_trainer.data.sources import Source, bad_data, find_sources
from deepspeed_trainer.data.text import cache, format_1, tokenization
from deepspeed_trainer.data.text.corpus import CHAT, Corpus
from deepspeed_trainer.data.text.format_1 import ReleasedTokenization
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.workloads.common import hub
from deepspeed_trainer.workloads.gpt import samples
from deepspeed_trainer.workloads.gpt.objectives.base import Objective
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

_TRAINING = "gpt.data"
_MANY_PASSES = 10  # over one source of a mix in an epoch


@dataclass(frozen=True)
class _Part:
    """What becomes one corpus: the training data, a source of a mix, or the validation data."""

    setting: str
    config: DataSource
    paths: dict[str, str]  # by their fields. It is empty for a dataset on the Hub.
    split: str  # if the data has splits
    needs_split: bool
    is_training: bool = True


class Data:
    """Finds, tokenizes and samples what `gpt.data` names."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._config = objective.options.data
        self._context = objective.context
        self._model = objective.model
        self._parts = list(_parts(self._config))
        self._files: dict[str, list[Source]] = {}
        self._corpora: dict[str, Corpus] = {}
        self._digests: dict[str, str] = {}

    def find(self) -> None:
        """List the files, and download those on the Hub. The first rank of the cache calls this."""
        self._files = {part.setting: self._find(part) for part in self._parts}

    def open(self) -> None:
        """Tokenize what is not cached. Every rank calls this."""
        for part in self._parts:
            if self._context.run_version == 1:
                corpus = self._load_for_released_run(part)
            else:
                corpus = self._load(part, self._objective.tokenization)
                self._digests[part.setting] = corpus.digest
            self._corpora[part.setting] = corpus
            length = self._config.sequence_length
            self._context.group.warn(corpus.index.summary.warnings(part.setting, length))
        if training := self._training_corpora():
            self._model.use_tokens(
                special={token for corpus in training for token in corpus.index.special_tokens},
                stop={token for corpus in training for token in corpus.index.summary.stop_tokens},
                largest=max(corpus.index.largest_token for corpus in self._corpora.values()),
            )
        for setting, passes in self._mix_passes().items():
            if passes > _MANY_PASSES:
                message = (
                    f"An epoch repeats {setting} {passes:,.0f} times, because it is small for its "
                    "weight. Lower the weight, or stop after fewer steps or tokens."
                )
                self._warn("SourceRepeated", message)

    @property
    def has_conversations(self) -> bool:
        return any(CHAT in corpus.index.summary.kinds for corpus in self._training_corpora())

    def fingerprints(self) -> dict[str, str]:
        return self._digests

    def describe(self) -> dict[str, dict[str, Any]]:
        described = {setting: corpus.describe() for setting, corpus in self._corpora.items()}
        for setting, passes in self._mix_passes().items():
            described[setting]["passesPerEpoch"] = passes
        return described

    def show(self, tensors: Tensors) -> list[Segment]:
        if self._config.synthetic:
            return []
        return self._objective.show_sample(tensors)

    def training_rows(self) -> samples.TokenSamples:
        if synthetic := self._config.synthetic:
            return samples.RandomTokens(
                flops=self._model.flops,
                packs=self._packs_text,
                count=synthetic.samples * self._objective.rows_per_sample,
                length=self._config.sequence_length,
                vocabulary=self._model.config.get_text_config().vocab_size,
                seed=self._context.seed,
            )
        sources = [self._samples(corpus) for corpus in self._training_corpora()]
        if not (mix := self._config.mix):
            return sources[0]
        packs = any(source.packs for source in sources)
        return samples.Mixture(self._model.flops, packs, sources, [source.weight for source in mix])

    def validation_rows(self) -> samples.TokenSamples | None:
        part = next((part for part in self._parts if not part.is_training), None)
        return self._samples(self._corpora[part.setting]) if part else None

    def _find(self, part: _Part) -> list[Source]:
        context, config = self._context, part.config
        if config.dataset and not part.paths:
            field = f"{part.setting if part.is_training else _TRAINING}.dataset"
            files = datasets.fetch(
                field, config, part.split, hub.cache_folder(context), context.pins
            )
            if other := next((f for f in files if f.suffix not in tokenization.SUFFIXES), None):
                raise bad_data(field, f"it has files of an unsupported type, such as {other.name}")
            return files
        # A released run must not gain the files of a folder that the release passed over.
        suffixes = format_1.SUFFIXES if context.run_version == 1 else tokenization.SUFFIXES
        found = [
            source
            for field, path in part.paths.items()
            for source in find_sources(
                field, path, context.storage, suffixes, encoding=config.encoding
            )
        ]
        return datasets.select_saved(found, part.split, part.needs_split)

    def _load(self, part: _Part, rules: Callable[..., Tokenization]) -> Corpus:
        config, tokenizer = self._config, self._model.tokenizer
        tokenizing = rules(
            tokenizer=tokenizer,
            workload="gpt",
            text_field=part.config.text_field,
            separator=tokenizer.eos_token_id,
            adds_bos=True,
            length=config.sequence_length,
            eos_token_ids=self._model.eos_token_ids,
            template_arguments=config.template_arguments,
            allow_dropped=config.allow_dropped,
        )
        return cache.load(
            part.setting, self._files.get(part.setting, []), tokenizing, self._context
        )

    def _load_for_released_run(self, part: _Part) -> Corpus:
        """Return the corrected tokens if the run can continue on them, or else its earlier ones."""
        setting, group = part.setting, self._context.group
        saved = self._digests[setting] = self._context.fingerprints.get(setting, "")
        corrected, obstacle = None, "they make a different number of samples"
        try:
            corrected = self._load(part, Tokenization)
            if group.run_on_first(lambda: format_1.digest(corrected)) == saved:
                return corrected
        except JobError as error:
            if error.failure.reason != failures.INVALID_DATA:
                raise
            obstacle = f"a new job would be refused: {error}"

        released = self._load(part, ReleasedTokenization)
        digest = group.run_on_first(lambda: format_1.digest(released))
        has_date = released.has_examples and "strftime_now" in str(
            self._model.tokenizer.chat_template
        )
        if digest != saved and not has_date:
            self._digests[setting] = digest  # the data has changed, so the run will be refused
            return released
        start = f"An earlier release of dsjob began this run, and tokenized {setting} differently."
        if has_date:
            start += " Its tokens had the day's date, so the data can't be verified as unchanged."
        if corrected and len(self._samples(corrected)) == len(self._samples(released)):
            message = f"{start} The run continues on the corrected tokens, so its loss may jump."
            released = corrected
        else:
            message = f"{start} The run continues on the earlier, faulty tokens, since {obstacle}"
        self._warn("TokensChanged", message)
        return released

    def _training_corpora(self) -> list[Corpus]:
        return [self._corpora[part.setting] for part in self._parts if part.is_training]

    def _mix_passes(self) -> dict[str, float]:
        """Return how often an epoch takes each source of a mix."""
        if not (sources := self._config.mix and self.training_rows().mixture()):
            return {}
        drawn = zip(self._parts, sources, draws_per_epoch(sources), strict=False)
        return {part.setting: draws / size for part, (size, _), draws in drawn}

    def _samples(self, corpus: Corpus) -> samples.Examples | samples.PackedText:
        flops = self._model.flops
        if corpus.has_examples:
            return samples.Examples(flops, self._objective.can_pack, corpus)
        return samples.PackedText(flops, self._packs_text, corpus, self._config.sequence_length)

    @property
    def _packs_text(self) -> bool:
        """Text has no padding to save, but only packed attention applies a window with no mask."""
        window = getattr(self._model.config.get_text_config(), "sliding_window", None)
        return bool(window and window < self._config.sequence_length and self._objective.can_pack)

    def _warn(self, reason: str, message: str) -> None:
        self._context.group.warn([records.Notice(reason, message, warning=True)])


def _parts(data: GptData) -> Iterator[_Part]:
    """Yield the training data's parts, and then the validation data if there is any."""

    def training(setting: str, config: DataSource, paths: dict[str, str]) -> _Part:
        if config.path:
            paths = {f"{setting}.path": config.path}
        split = config.split or datasets.DEFAULT_SPLIT
        return _Part(setting, config, paths, split, needs_split=bool(config.split))

    if data.synthetic:
        return
    paths = {f"{_TRAINING}.paths[{n}]": path for n, path in enumerate(data.paths or ())}
    whole = training(_TRAINING, data, paths)
    for number, source in enumerate(data.mix or ()):
        inherited = {
            name: getattr(source, name) or getattr(data, name)
            for name in ("text_field", "encoding")
        }
        yield training(f"{_TRAINING}.mix[{number}]", source.model_copy(update=inherited), {})
    if not data.mix:
        yield whole
    if path := data.validation_path:
        setting = f"{_TRAINING}.validationPath"
        yield _Part(setting, data, {setting: path}, "validation", False, is_training=False)
    elif split := data.validation_split:
        setting = f"{_TRAINING}.validationSplit"
        yield _Part(setting, data, whole.paths, split, needs_split=True, is_training=False)
