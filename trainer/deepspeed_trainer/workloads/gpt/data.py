"""The data of the `gpt` workload, from its files to its samples."""

from deepspeed_trainer.config.gpt_data import GptData
from deepspeed_trainer.contracts import Context, Samples
from deepspeed_trainer.data.sources import find_splits
from deepspeed_trainer.data.text import corpus, tokenization
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.gpt import samples

_TRAINING, _VALIDATION = "gpt.data", "gpt.data.validationPath"


class Data:
    def __init__(self, config: GptData, context: Context, model: LanguageModel) -> None:
        self._config, self._context, self._model = config, context, model

    def find(self) -> None:
        storage = self._context.storage
        self._found = find_splits(_TRAINING, self._config, storage, tokenization.SUFFIXES)

    def open(self) -> None:
        data, tokenizer = self._config, self._model.tokenizer
        self._corpora = {}
        self.find()
        for name, sources in self._found.items():
            key = [*(s.stamp() for s in sources), self._model.fingerprints(), data.as_json()]
            folder = self._context.cache / f"{name}-{__import__('os').environ.get('RANK')}"
            if not corpus.is_cached(folder, key):
                chunks = tokenization.tokenize(sources, data, tokenizer)
                corpus.write(name, chunks, len(tokenizer), data.sequence_length, folder, key)
            self._corpora[name] = corpus.Corpus(folder)

        if self.has_conversations:
            c = self._corpora[_TRAINING]
            used = set(c.tokens.tolist()) & set(tokenizer.added_tokens_decoder)
            self._model.use_tokens(used, used & set(c.tokens[c.bounds[1:] - 1].tolist()))

    @property
    def has_conversations(self) -> bool:
        return _TRAINING in self._corpora and self._corpora[_TRAINING].has_conversations

    def fingerprints(self) -> dict[str, str]:
        return {name: tokens.digest for name, tokens in self._corpora.items()}

    def training_samples(self, packed: bool) -> Samples:
        if not (synthetic := self._config.synthetic):
            return self._samples(self._corpora[_TRAINING], packed)
        return samples.RandomTokens(
            flops=self._model.flops,
            count=synthetic.samples,
            length=self._config.sequence_length,
            vocabulary=self._model.config.get_text_config().vocab_size,
            seed=self._context.seed,
        )

    def validation_samples(self, packed: bool) -> Samples | None:
        tokens = self._corpora.get(_VALIDATION)
        return self._samples(tokens, packed) if tokens else None

    def _samples(self, tokens: corpus.Corpus, packed: bool) -> Samples:
        if tokens.has_conversations:
            samples_class = samples.PackedConversations if packed else samples.Conversations
            return samples_class(self._model.flops, tokens)
        return samples.PackedText(self._model.flops, tokens, self._config.sequence_length)
