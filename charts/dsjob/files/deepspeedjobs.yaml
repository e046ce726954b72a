# Generated from deepspeed_operator.api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: deepspeedjobs.dsjob.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: dsjob.io
  scope: Namespaced
  names:
    kind: DeepSpeedJob
    plural: deepspeedjobs
    singular: deepspeedjob
    shortNames:
    - dsjob
    - dsjobs
    categories:
    - all
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.workers
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .status.workers
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: TFLOPS
      type: number
      jsonPath: .status.progress.tflops
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Position
      type: integer
      jsonPath: .status.queuePosition
      priority: 1
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 1
    - name: Goodput
      type: number
      jsonPath: .status.goodput
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Trains a model with DeepSpeed on a launcher pod and worker pods.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to run, and on how many workers. Only workers and runPolicy can be edited
              later.
            properties:
              workers:
                description: 'Number of worker pods. Changing it restarts the ranks from a checkpoint.
                  Default: 1.'
                maximum: 2048
                minimum: 1
                type: integer
              minWorkers:
                maximum: 2048
                minimum: 1
                type: integer
                description: 'Makes the job elastic: it runs on as few as this many workers while the
                  cluster lacks capacity, and scales back up when capacity returns.'
              gpusPerWorker:
                description: 'Number of GPUs that each worker requests. 0 trains on the CPU. Default:
                  0.'
                maximum: 128
                minimum: 0
                type: integer
              ranksPerWorker:
                maximum: 128
                minimum: 1
                type: integer
                description: Number of processes on each worker. Defaults to one per GPU, or one without
                  GPUs.
              storage:
                description: The volume that holds data and results. It is mounted at /storage on every
                  worker.
                properties:
                  claimName:
                    description: Name of a PersistentVolumeClaim. It must be ReadWriteMany if workers
                      span nodes.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - claimName
                type: object
              output:
                maxLength: 1024
                minLength: 1
                pattern: ^[^\x00]*$
                type: string
                description: 'The run directory: a path, absolute or relative to the storage root, or
                  a URL such as s3://bucket/prefix. Defaults to the job''s name.'
              outputSyncSeconds:
                maximum: 86400
                minimum: 1
                type: integer
                description: How often a command's output folder is uploaded, if output is a URL. Defaults
                  to 30.
              train:
                description: A workload, and how to train it.
                properties:
                  gpt:
                    description: A causal language model.
                    properties:
                      model:
                        description: A pretrained model, or a randomly initialized Llama-style decoder
                          of a given size.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          preset:
                            type: string
                            description: Model size, named for the number of parameters in its transformer
                              blocks.
                            enum:
                            - 42m
                            - 300m
                            - 680m
                            - 1b
                            - 1.2b
                            - 1.9b
                            - 2b
                            - 4b
                            - 6b
                            - 8b
                            - 10b
                            - 11b
                            - 12b
                            - 13b
                            - 16b
                            - 18b
                            - 18b-wide
                            - 20b
                            - 39b
                            - 40b
                            - 50b
                            - 60b
                            - 68b
                            - 76b
                            - 175b
                            - 220b
                            - 250b
                            - 412b
                            - 454b
                          quantization:
                            type: string
                            description: 'QLoRA: keep the frozen linear layers in 4-bit NormalFloat. Needs
                              `lora`. Set it too for a model that bitsandbytes has already quantized.'
                            enum:
                            - nf4
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained, preset and layers
                          rule: '[has(self.pretrained), has(self.preset), has(self.layers)].exists_one(given,
                            given)'
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of twice the heads, since rotary embeddings need
                            an even head size
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads)
                            == 0'
                      lora:
                        description: 'LoRA: train low-rank adapters, and freeze the base model''s weights.'
                        properties:
                          rank:
                            description: 'Rank of the adapters. Default: 8.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          alpha:
                            description: 'Scaling parameter. An adapter''s output is multiplied by `alpha`
                              / `rank`. Default: 16.0.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          dropout:
                            description: 'Dropout probability for the adapters'' inputs. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          targets:
                            items:
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Names of the modules to adapt, such as q_proj. Defaults to all
                              linear layers except the output layer.
                          experts:
                            description: 'Whether to adapt the experts of a mixture-of-experts model too.
                              Only for gpt. Default: false.'
                            type: boolean
                          dora:
                            description: 'Whether to use DoRA, which also trains the magnitude of each
                              row of an adapted weight. Only for gpt. Default: false.'
                            type: boolean
                          modulesToSave:
                            items:
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Names of modules to train in full and save with the adapter,
                              such as lm_head. Only for gpt.
                          adapter:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Folder or Hugging Face Hub ID of a peft adapter to train further.
                              It sets all the other fields except `dropout`.
                        type: object
                      data:
                        description: 'Training data: text or conversations, as text files, JSON Lines,
                          JSON, Parquet, Arrow, CSV or a Hub dataset.'
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: File, folder or glob, relative to the storage root, or a URL
                              such as s3://bucket/data.
                          dataset:
                            maxLength: 256
                            pattern: ^[\w.-]+/[\w.-]+$
                            type: string
                            description: Dataset on the Hugging Face Hub, as org/name, instead of `path`.
                          subset:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Configuration of the Hub dataset, if it has several.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit of the Hub dataset. A run stays on the
                              commit that it started with.
                          split:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Split of the Hub dataset, or of a folder saved by `save_to_disk`.
                              Defaults to train.
                          textField:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Record field to train on as plain text. By default, a record
                              is read as a conversation, or else its `text` field is used, or else its
                              `prompt` and `completion`.
                          encoding:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Encoding of the data files, such as cp1251 or shift_jis. Defaults
                              to UTF-8 or what a byte-order mark says.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several files, folders, globs or URLs, instead of `path`.
                          mix:
                            items:
                              description: One source of a mix. `textField` and `encoding` default to
                                those of `data`.
                              properties:
                                path:
                                  maxLength: 1024
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: File, folder or glob, relative to the storage root, or
                                    a URL such as s3://bucket/data.
                                dataset:
                                  maxLength: 256
                                  pattern: ^[\w.-]+/[\w.-]+$
                                  type: string
                                  description: Dataset on the Hugging Face Hub, as org/name, instead of
                                    `path`.
                                subset:
                                  maxLength: 256
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: Configuration of the Hub dataset, if it has several.
                                revision:
                                  maxLength: 256
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: Branch, tag or commit of the Hub dataset. A run stays on
                                    the commit that it started with.
                                split:
                                  maxLength: 256
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: Split of the Hub dataset, or of a folder saved by `save_to_disk`.
                                    Defaults to train.
                                textField:
                                  maxLength: 256
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: Record field to train on as plain text. By default, a record
                                    is read as a conversation, or else its `text` field is used, or else
                                    its `prompt` and `completion`.
                                encoding:
                                  maxLength: 64
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                  description: Encoding of the data files, such as cp1251 or shift_jis.
                                    Defaults to UTF-8 or what a byte-order mark says.
                                weight:
                                  description: 'This source''s share of each step''s samples, relative
                                    to the other weights. Default: 1.0.'
                                  maximum: 1000000.0
                                  minimum: 1.0e-06
                                  type: number
                              type: object
                              x-kubernetes-validations:
                              - message: give exactly one of path and dataset
                                rule: '[has(self.path), has(self.dataset)].exists_one(given, given)'
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Several sources with weights, instead of `path`. An epoch lasts
                              until every sample has been seen, so sources that run out earlier are repeated.
                          synthetic:
                            description: Random tokens, for benchmarking.
                            properties:
                              samples:
                                description: 'Number of samples per epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              vocabulary:
                                description: 'Vocabulary size, if the model has no tokenizer. Default:
                                  50304.'
                                maximum: 4194304
                                minimum: 256
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Validation data, in the same format as the training data.
                          validationSplit:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Split of `dataset`, or of the saved dataset in `path`, to validate
                              on.
                          sequenceLength:
                            description: 'Tokens per sample. Text is packed to this length, and longer
                              conversations are truncated. Default: 1024.'
                            maximum: 16777216
                            minimum: 1
                            type: integer
                          chatTemplate:
                            maxLength: 65536
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Jinja chat template that overrides the tokenizer's.
                          templateArguments:
                            description: Variables for the chat template, such as enable_thinking. A record's
                              `chat_template_kwargs` override them.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          allowDropped:
                            description: 'Whether to train on what is left, with a warning, if part of
                              a record would not reach the model, such as tool calls that the chat template
                              drops. By default that fails the job. Default: false.'
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path, paths, dataset, mix and synthetic
                          rule: '[has(self.path), has(self.paths), has(self.dataset), has(self.mix), has(self.synthetic)].exists_one(given,
                            given)'
                        - fieldPath: .validationSplit
                          message: can't be used with validationPath
                          rule: '!has(self.validationSplit) || !has(self.validationPath)'
                      objective:
                        description: What the model learns from the data.
                        properties:
                          name:
                            description: '`sft` predicts the data''s tokens. `dpo` and `orpo` learn from
                              pairs of a chosen and a rejected answer, and `kto` from single answers that
                              are labelled good or bad. `reward` trains a reward model on pairs. `distill`
                              learns a teacher''s predictions. Default: "sft".'
                            enum:
                            - sft
                            - dpo
                            - kto
                            - orpo
                            - reward
                            - distill
                            type: string
                          beta:
                            description: 'dpo and kto: higher values keep the model closer to its initial
                              weights. orpo: the weight of the odds-ratio loss. Default: 0.1.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          loss:
                            description: 'dpo: the original loss, IPO, or Robust DPO. Default: "sigmoid".'
                            enum:
                            - sigmoid
                            - ipo
                            - robust
                            type: string
                          labelSmoothing:
                            description: 'dpo: the probability that a pair is labelled the wrong way round.
                              Not for `ipo`. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 0.5
                          desirableWeight:
                            description: 'kto: the weight of the good answers'' loss. Default: 1.0.'
                            minimum: 0
                            type: number
                          undesirableWeight:
                            description: 'kto: the weight of the bad answers'' loss. Default: 1.0.'
                            minimum: 0
                            type: number
                          centerRewards:
                            description: 'reward: the weight of a penalty that keeps the mean reward near
                              zero, such as 0.01. Default: 0.0.'
                            minimum: 0
                            type: number
                          teacher:
                            description: 'distill: the model to imitate. It must have the same tokenizer.'
                            properties:
                              pretrained:
                                maxLength: 1024
                                minLength: 1
                                pattern: ^[^\x00]*$
                                type: string
                                description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                                  for private or gated models.
                              revision:
                                maxLength: 256
                                minLength: 1
                                pattern: ^[^\x00]*$
                                type: string
                                description: Branch, tag or commit on the Hub. A run stays pinned to the
                                  commit that it started with.
                            type: object
                          temperature:
                            description: 'distill: both models'' logits are divided by this. Default:
                              1.0.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          interpolation:
                            description: 'distill: 0 is the forward KL divergence, 1 the reverse one,
                              and a value between them the generalized Jensen-Shannon divergence. Default:
                              0.0.'
                            maximum: 1
                            minimum: 0
                            type: number
                        type: object
                      tokenizer:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Tokenizer folder or Hugging Face Hub ID. Defaults to the pretrained
                          model's tokenizer, or else a byte-level one.
                      specialTokens:
                        items:
                          maxLength: 256
                          minLength: 1
                          pattern: ^[^\x00]*$
                          type: string
                        maxItems: 4096
                        minItems: 1
                        type: array
                        description: Special tokens to add to the tokenizer. The embedding grows if it
                          has no spare rows, and the tokens are trained under LoRA too.
                      loadBalancing:
                        minimum: 0
                        type: number
                        description: Weight of a mixture-of-experts model's load-balancing loss. Defaults
                          to the `router_aux_loss_coef` of its config.
                      mlpTiles:
                        description: 'Number of tiles that each MLP splits its tokens into. They are computed
                          one at a time, and again in the backward pass, which saves memory on long sequences.
                          Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      sample:
                        description: Generate text with the trained model, and write it to result.json.
                        properties:
                          prompt:
                            description: Text to continue, or the user's message if the model was trained
                              on conversations.
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          tokens:
                            description: 'Maximum number of tokens to generate. Default: 100.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          temperature:
                            description: 'Sampling temperature. 0 means greedy decoding. Default: 0.7.'
                            minimum: 0
                            type: number
                        required:
                        - prompt
                        type: object
                    required:
                    - model
                    - data
                    type: object
                  bert:
                    description: A BERT-style encoder, for masked language modeling or sequence classification.
                    properties:
                      model:
                        description: 'The encoder: pretrained, or randomly initialized from a preset or
                          explicit sizes.'
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          preset:
                            enum:
                            - tiny
                            - base
                            - large
                            type: string
                            description: One of BERT's published sizes.
                          feedForward:
                            maximum: 262144
                            minimum: 1
                            type: integer
                            description: Intermediate size of the feed-forward layers. Defaults to 4 times
                              `hidden`.
                          norm:
                            description: 'Normalization in each block: pre-LayerNorm, post-LayerNorm or
                              pre-RMSNorm. Default: "pre".'
                            enum:
                            - pre
                            - post
                            - rms
                            type: string
                          dropout:
                            description: 'Dropout probability for hidden states and attention. Default:
                              0.1.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          maxPositions:
                            description: 'Maximum sequence length that the model supports. Default: 512.'
                            maximum: 1048576
                            minimum: 3
                            type: integer
                          vocabulary:
                            maximum: 4194304
                            minimum: 8
                            type: integer
                            description: Vocabulary size, rounded up to a multiple of 8. Defaults to the
                              tokenizer's, or to 30,522 with `data.shards`.
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained, preset and layers
                          rule: '[has(self.pretrained), has(self.preset), has(self.layers)].exists_one(given,
                            given)'
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      data:
                        description: 'Training data: raw text, labelled texts, or pre-tokenized and pre-masked
                          shards.'
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: File, folder or glob, relative to the storage root, or a URL
                              such as s3://bucket/data.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several files, folders, globs or URLs, instead of `path`.
                          shards:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Folder or glob of HDF5 shards. Files with `test` in their names
                              are used for validation.
                          synthetic:
                            description: Random tokens, for benchmarking.
                            properties:
                              samples:
                                description: 'Number of samples per epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              vocabulary:
                                description: 'Vocabulary size, if the model has no tokenizer. Default:
                                  30522.'
                                maximum: 4194304
                                minimum: 256
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Validation data, in the same format as `path`.
                          encoding:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Encoding of the text files, such as cp1251 or shift_jis. Defaults
                              to UTF-8 or what a byte-order mark says, and to Windows-1252 for a table
                              that is neither.
                          sequenceLength:
                            description: 'Tokens per sample, including the two special tokens. Ignored
                              with `shards`. Default: 128.'
                            maximum: 1048576
                            minimum: 3
                            type: integer
                          textField:
                            description: 'Record field or table column that contains the text. Default:
                              "text".'
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          maskRate:
                            description: 'Fraction of each sample''s tokens to mask and predict. Ignored
                              with `shards`. Default: 0.15.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path, paths, shards and synthetic
                          rule: '[has(self.path), has(self.paths), has(self.shards), has(self.synthetic)].exists_one(given,
                            given)'
                        - fieldPath: .validationPath
                          message: needs path or paths
                          rule: '!has(self.validationPath) || has(self.path) || has(self.paths)'
                      tokenizer:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Tokenizer folder or Hugging Face Hub ID. Defaults to the pretrained
                          model's tokenizer, or to BERT's for text data.
                      classify:
                        description: Train for sequence classification instead of masked language modeling.
                        properties:
                          labelField:
                            description: 'Record field or table column that contains the label. Default:
                              "label".'
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          pairField:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Field or column that contains the second text, for sentence-pair
                              tasks.
                        type: object
                    required:
                    - model
                    - data
                    type: object
                  vit:
                    description: A vision transformer that classifies images or volumes.
                    properties:
                      model:
                        description: 'The model: a ViT from a preset or explicit sizes, a Mix Transformer,
                          or any pretrained image classifier of transformers.'
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          preset:
                            type: string
                            description: Model size, by its usual name or its number of parameters.
                            enum:
                            - tiny
                            - base
                            - large
                            - huge
                            - giant
                            - enormous
                            - 1b
                            - 2b
                            - 3b
                            - 4b
                            - 6b
                            - 8b
                            - 13b
                            - 22b
                            - 112b
                          mit:
                            enum:
                            - b0
                            - b1
                            - b2
                            - b3
                            - b4
                            - b5
                            type: string
                            description: Use SegFormer's Mix Transformer of this size instead of a ViT.
                              Only for 2D images.
                          feedForward:
                            maximum: 262144
                            minimum: 1
                            type: integer
                            description: Intermediate size of the feed-forward layers. Defaults to the
                              preset's, or 4 times `hidden`.
                          patch:
                            description: 'Patch size: the side of the square or cube that becomes one
                              token. Default: 16.'
                            maximum: 1024
                            minimum: 1
                            type: integer
                          pooling:
                            description: 'Input of the classification head: the class token, or the mean
                              of the patch tokens. Default: "classToken".'
                            enum:
                            - classToken
                            - mean
                            type: string
                          positions:
                            description: 'Type of position embeddings. Default: "sinusoidal".'
                            enum:
                            - sinusoidal
                            - learned
                            type: string
                          dropout:
                            description: 'Dropout probability for hidden states. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          imageSize:
                            maximum: 65536
                            minimum: 1
                            type: integer
                            description: Side length of a pretrained model's inputs. Defaults to that
                              of its image processor.
                          freeze:
                            items:
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            type: array
                            description: Modules of a pretrained model that are not trained, such as vit.embeddings.
                              Names can have the wildcards of a shell.
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of preset, layers, mit and pretrained
                          rule: '[has(self.preset), has(self.layers), has(self.mit), has(self.pretrained)].exists_one(given,
                            given)'
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      data:
                        description: 'Training data: an image folder with one subfolder per class, or
                          NumPy arrays.'
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Image folder, or a .npy or .npz file, relative to the storage
                              root or as a URL. `set.npz#name` selects one array.
                          labels:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Array of labels, for array data. Defaults to the only 1D array
                              in the same .npz file.
                          synthetic:
                            description: Random inputs, for benchmarking. Each has a fixed label, so the
                              model can memorize them.
                            properties:
                              samples:
                                description: 'Number of samples per epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              classes:
                                description: 'Number of classes. Default: 20.'
                                maximum: 1000000
                                minimum: 2
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Validation data, in the same format as the training data.
                          validationLabels:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Array of labels for `validationPath`, for array data.
                          size:
                            description: 'Input size: height and width, or depth, height and width. Images
                              are resized to it, and arrays must match it. Default: [224, 224].'
                            items:
                              maximum: 65536
                              minimum: 1
                              type: integer
                            maxItems: 3
                            minItems: 2
                            type: array
                          channels:
                            maximum: 65536
                            minimum: 1
                            type: integer
                            description: Number of input channels. Defaults to 3, or to 1 for volumes.
                              Image files support 1 or 3.
                          augment:
                            items:
                              enum:
                              - crop
                              - flip
                              - color
                              - autoAugment
                              type: string
                            maxItems: 4
                            type: array
                            description: Training augmentations. Defaults to all four for images, and
                              none for arrays.
                          classFraction:
                            description: 'Fraction of the classes to use, taking the first by name. Default:
                              1.0.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          imageFraction:
                            description: 'Fraction of each class''s samples to train on, taking the first
                              by name. Default: 1.0.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          broken:
                            description: 'How to handle an unreadable file: `refuse` fails the job, and
                              `skip` omits it with a warning. Default: "refuse".'
                            enum:
                            - refuse
                            - skip
                            type: string
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path and synthetic
                          rule: '[has(self.path), has(self.synthetic)].exists_one(given, given)'
                    required:
                    - model
                    - data
                    type: object
                  forecast:
                    description: Time series forecasting of one column of a table. The schedule defaults
                      to oneCycle.
                    properties:
                      data:
                        description: A time series, as a table with one row per time step.
                        properties:
                          path:
                            description: CSV or Parquet file, relative to the storage root, or a URL such
                              as s3://bucket/data.csv.
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          target:
                            description: Column to forecast. Its past values are always an input.
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          features:
                            items:
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 1024
                            type: array
                            description: Other input columns. Defaults to all but the time column.
                          categories:
                            description: Numeric columns to treat as categorical. Text columns always
                              are.
                            items:
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 1024
                            type: array
                          time:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Column to sort the rows by. Defaults to the first date column,
                              or else the file's order.
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A second table, used for validation.
                          validationFrom:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Use the rows from this time on for validation, such as "2014-01-01".
                          validationFraction:
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            description: Fraction of the rows, taken from the end, to use for validation.
                              Defaults to 0.2 unless `validationPath` or `validationFrom` is set.
                            maximum: 1
                          missing:
                            description: 'How to handle a missing input: `fill` repeats the previous value,
                              `skip` drops the windows that contain it, and `refuse` fails the job. Missing
                              targets never count in the loss or the metrics. Default: "fill".'
                            enum:
                            - fill
                            - skip
                            - refuse
                            type: string
                          missingValues:
                            description: Numbers that mark a missing value in any column, such as -999.
                            items:
                              type: number
                            maxItems: 32
                            type: array
                          missingTargets:
                            description: Numbers that mark a missing value in the target column only,
                              such as 0.
                            items:
                              type: number
                            maxItems: 32
                            type: array
                          gaps:
                            description: 'How to handle gaps in time: `split` lets no window cross a gap,
                              `fill` inserts rows of missing values, `ignore` treats the rows as consecutive,
                              and `refuse` fails the job. Default: "split".'
                            enum:
                            - split
                            - fill
                            - ignore
                            - refuse
                            type: string
                          encoding:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Encoding of the tables, such as cp1251 or shift_jis. Defaults
                              to UTF-8 or what a byte-order mark says, or else to Windows-1252.
                          dateOrder:
                            enum:
                            - dayFirst
                            - monthFirst
                            - yearFirst
                            type: string
                            description: How to parse dates such as 01/02/24, if the file is ambiguous.
                          decimal:
                            enum:
                            - point
                            - comma
                            type: string
                            description: Decimal separator for numbers such as 1,234, if the file is ambiguous.
                        required:
                        - path
                        - target
                        type: object
                        x-kubernetes-validations:
                        - message: give only one of validationPath, validationFrom and validationFraction
                          rule: '[has(self.validationPath), has(self.validationFrom), has(self.validationFraction)].filter(given,
                            given).size() <= 1'
                      window:
                        description: 'Number of past rows that the model takes as input. Default: 24.'
                        maximum: 100000
                        minimum: 1
                        type: integer
                      horizon:
                        description: 'Number of future rows to forecast. Default: 1.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      model:
                        description: Stacked LSTMs, with a linear head on the last time step.
                        properties:
                          widths:
                            description: 'Hidden size of each LSTM layer. Default: [32, 16].'
                            items:
                              maximum: 65536
                              minimum: 1
                              type: integer
                            maxItems: 32
                            minItems: 1
                            type: array
                          dropout:
                            description: 'Dropout probability for each LSTM layer''s output. Default:
                              0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                        type: object
                    required:
                    - data
                    type: object
                  vlm:
                    description: A whole pretrained Qwen-VL, Gemma or SmolVLM model, or else a vision
                      encoder, a connector and a Llama-, Mistral- or Qwen-style language model.
                    properties:
                      pretrained:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN for
                          private or gated models.
                      revision:
                        maxLength: 256
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                          that it started with.
                      imageProcessor:
                        type: object
                        description: Settings that override those of the image processor of `pretrained`,
                          by their names in transformers, such as do_image_splitting.
                        x-kubernetes-preserve-unknown-fields: true
                      vision:
                        description: 'The vision encoder: a pretrained DINOv2, ViT, CLIP, SigLIP or BLIP-2,
                          or a new ViT.'
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          imageSize:
                            maximum: 8192
                            minimum: 1
                            type: integer
                            description: Side length that images are resized to. Defaults to 224, or to
                              what the encoder requires.
                          patch:
                            description: 'Patch size, for an encoder that is not pretrained. Default:
                              16.'
                            maximum: 1024
                            minimum: 1
                            type: integer
                          trainPositions:
                            description: 'Whether to train the position embeddings even if the encoder
                              is frozen. Default: false.'
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained and layers
                          rule: '[has(self.pretrained), has(self.layers)].exists_one(given, given)'
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      connector:
                        description: The module that maps image features to input tokens of the language
                          model. `pretrained` (a BLIP-2 model) and the sizes apply to a Q-Former, which
                          defaults to the size of BERT-base.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          type:
                            description: 'Connector type. mlp and linear produce one token per patch,
                              and qformer one per query. Default: "mlp".'
                            enum:
                            - mlp
                            - linear
                            - qformer
                            type: string
                          queries:
                            description: 'Number of query tokens, for a Q-Former that is not pretrained.
                              Default: 32.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                        type: object
                        x-kubernetes-validations:
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      language:
                        description: A pretrained model, or a randomly initialized Llama-style decoder
                          of a given size.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN
                              for private or gated models.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Branch, tag or commit on the Hub. A run stays pinned to the commit
                              that it started with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: Hidden size.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Number of attention heads.
                          preset:
                            type: string
                            description: Model size, named for the number of parameters in its transformer
                              blocks.
                            enum:
                            - 42m
                            - 300m
                            - 680m
                            - 1b
                            - 1.2b
                            - 1.9b
                            - 2b
                            - 4b
                            - 6b
                            - 8b
                            - 10b
                            - 11b
                            - 12b
                            - 13b
                            - 16b
                            - 18b
                            - 18b-wide
                            - 20b
                            - 39b
                            - 40b
                            - 50b
                            - 60b
                            - 68b
                            - 76b
                            - 175b
                            - 220b
                            - 250b
                            - 412b
                            - 454b
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained, preset and layers
                          rule: '[has(self.pretrained), has(self.preset), has(self.layers)].exists_one(given,
                            given)'
                        - message: layers, hidden and heads must be set together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of twice the heads, since rotary embeddings need
                            an even head size
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads)
                            == 0'
                      freeze:
                        description: 'Parts of the model to freeze. `connector` covers `qformer`, `queries`
                          and `projection`. Default: ["vision"].'
                        items:
                          enum:
                          - vision
                          - connector
                          - qformer
                          - queries
                          - projection
                          - language
                          type: string
                        maxItems: 6
                        type: array
                      lora:
                        description: 'LoRA: train low-rank adapters, and freeze the base model''s weights.'
                        properties:
                          rank:
                            description: 'Rank of the adapters. Default: 8.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          alpha:
                            description: 'Scaling parameter. An adapter''s output is multiplied by `alpha`
                              / `rank`. Default: 16.0.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          dropout:
                            description: 'Dropout probability for the adapters'' inputs. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          targets:
                            items:
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Names of the modules to adapt, such as q_proj. Defaults to all
                              linear layers except the output layer.
                          experts:
                            description: 'Whether to adapt the experts of a mixture-of-experts model too.
                              Only for gpt. Default: false.'
                            type: boolean
                          dora:
                            description: 'Whether to use DoRA, which also trains the magnitude of each
                              row of an adapted weight. Only for gpt. Default: false.'
                            type: boolean
                          modulesToSave:
                            items:
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Names of modules to train in full and save with the adapter,
                              such as lm_head. Only for gpt.
                          adapter:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Folder or Hugging Face Hub ID of a peft adapter to train further.
                              It sets all the other fields except `dropout`.
                        type: object
                      data:
                        description: 'Training data: conversations about images and videos, as JSON or
                          JSON Lines.'
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: File, folder or glob, relative to the storage root, or a URL
                              such as s3://bucket/data.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several files, folders, globs or URLs, instead of `path`.
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Validation data, in the same format as the training data.
                          encoding:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Encoding of the data files, such as cp1251 or shift_jis. Defaults
                              to UTF-8 or what a byte-order mark says.
                          mediaRoot:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Folder or URL that the records' media paths are relative to.
                              Defaults to the data file's folder, or to the storage root if that file
                              is at a URL.
                          sequenceLength:
                            description: 'Maximum tokens per sample, including image tokens. Longer samples
                              are truncated, but never inside an image. Default: 2048.'
                            maximum: 16777216
                            minimum: 2
                            type: integer
                          frames:
                            description: 'Maximum number of frames to sample from a video, evenly spaced.
                              Default: 32.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          augment:
                            description: 'Training augmentations. `vlm.pretrained` has none. Default:
                              ["crop", "flip"].'
                            items:
                              enum:
                              - crop
                              - flip
                              type: string
                            maxItems: 2
                            type: array
                          chatTemplate:
                            maxLength: 65536
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Jinja chat template that overrides the tokenizer's.
                          allowDropped:
                            description: 'Whether to train on what is left, with a warning, if part of
                              a record would not reach the model, such as tool calls that the chat template
                              drops. By default that fails the job. Default: false.'
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path and paths
                          rule: '[has(self.path), has(self.paths)].exists_one(given, given)'
                      tokenizer:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Tokenizer folder or Hugging Face Hub ID. Defaults to the language
                          model's tokenizer, or else a byte-level one.
                    required:
                    - data
                    type: object
                    x-kubernetes-validations:
                    - message: give either pretrained, or both vision and language
                      rule: has(self.vision) == has(self.language) && has(self.vision) != has(self.pretrained)
                  custom:
                    description: A user-defined workload.
                    properties:
                      class:
                        description: Import path, as module:Class, of a subclass of deepspeed_trainer.contracts.Workload.
                        maxLength: 256
                        pattern: ^[\w.]+:\w+$
                        type: string
                      folder:
                        description: 'Folder to search for the module after the image''s packages, relative
                          to the storage root. Default: ".".'
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                      options:
                        description: Options passed unchanged to the class.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - class
                    type: object
                  engine:
                    description: 'Training engine. `torch` is plain DistributedDataParallel with autocast.
                      `chunked` moves model state between GPU, host and disk, to train models larger than
                      memory. Default: "deepspeed".'
                    enum:
                    - deepspeed
                    - torch
                    - chunked
                    type: string
                  seed:
                    description: 'Random seed for weight initialization, sample order and all other randomness.
                      Default: 0.'
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  initFrom:
                    maxLength: 1024
                    minLength: 1
                    pattern: ^[^\x00]*$
                    type: string
                    description: Run folder, checkpoint or export to load the initial weights from, as
                      a path or a URL.
                  globalBatchSize:
                    description: 'Samples per optimizer step, across all ranks. Need not be divisible
                      by the rank count. Default: 32.'
                    maximum: 16777216
                    minimum: 1
                    type: integer
                  microBatchSize:
                    minimum: 1
                    type: integer
                    description: Maximum samples per rank in one forward pass. Gradients are accumulated
                      up to `globalBatchSize`. Defaults to the most that is estimated to fit in memory.
                  precision:
                    description: 'Training precision. `auto` is bf16 on GPUs that support it, fp16 on
                      older ones, and fp32 on CPUs. Default: "auto".'
                    enum:
                    - auto
                    - fp32
                    - bf16
                    - fp16
                    type: string
                  optimizerPrecision:
                    description: 'Precision of the master weights and the optimizer state. bf16 halves
                      their memory, but rounds small updates away. It needs `precision: bf16` and ZeRO,
                      with no optimizer offload. Default: "fp32".'
                    enum:
                    - fp32
                    - bf16
                    type: string
                  optimizer:
                    description: The optimizer and its hyperparameters.
                    properties:
                      name:
                        description: 'Optimizer to use. lamb and adafactor need unsharded weights, and
                          so ZeRO stage 0. muon updates the hidden matrices, and leaves embeddings, heads,
                          norms and biases to adamw. Default: "adamw".'
                        enum:
                        - adamw
                        - adam
                        - lamb
                        - adafactor
                        - muon
                        type: string
                      lr:
                        description: 'Peak learning rate. Default: 0.0003.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      betas:
                        description: 'Decay rates of the first and second moment estimates. Ignored by
                          adafactor. Default: [0.9, 0.999].'
                        items:
                          exclusiveMaximum: true
                          minimum: 0
                          type: number
                          maximum: 1
                        maxItems: 2
                        minItems: 2
                        type: array
                      eps:
                        description: 'Term added to the denominator for numerical stability. Ignored by
                          adafactor. Default: 1e-08.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      weightDecay:
                        description: 'Weight decay for all parameters except biases and normalization
                          weights. adam adds it to the gradient, as an L2 penalty. Default: 0.01.'
                        minimum: 0
                        type: number
                      gradientClipping:
                        description: 'Maximum global gradient norm. 0 disables clipping. Default: 1.0.'
                        minimum: 0
                        type: number
                      lrScales:
                        description: Learning rate multipliers by parameter name. The first match applies.
                        items:
                          description: A learning rate multiplier for some parameters.
                          properties:
                            match:
                              description: Pattern for parameter names, where * matches any characters.
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            scale:
                              description: Factor to multiply their learning rate by.
                              exclusiveMinimum: true
                              type: number
                              minimum: 0
                          required:
                          - match
                          - scale
                          type: object
                        maxItems: 32
                        type: array
                      minTrust:
                        description: 'Minimum trust ratio. Only for lamb. Default: 0.01.'
                        minimum: 0
                        type: number
                      maxTrust:
                        description: 'Maximum trust ratio. Only for lamb. Default: 10.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      biasCorrection:
                        description: 'Whether to apply bias correction to the moment estimates. Only for
                          lamb. Default: true.'
                        type: boolean
                      momentum:
                        description: 'Nesterov momentum of the hidden matrices. Only for muon. Default:
                          0.95.'
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                    type: object
                  schedule:
                    description: The learning rate schedule. It advances by steps or by time, as its durations
                      are given.
                    properties:
                      name:
                        description: 'Shape of the schedule after the warm-up. wsd (warm-up, stable, decay)
                          stays at the peak until the last `decay` of `horizon`. Default: "constant".'
                        enum:
                        - constant
                        - linear
                        - cosine
                        - exponential
                        - step
                        - oneCycle
                        - wsd
                        type: string
                      warmup:
                        description: Length of the warm-up. Defaults to none, or to 20% of `horizon` for
                          oneCycle.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: Fraction of the run's total length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      warmupCurve:
                        enum:
                        - linear
                        - quadratic
                        - logarithmic
                        - cosine
                        type: string
                        description: Shape of the warm-up. Defaults to linear, or to cosine for oneCycle.
                      startLr:
                        minimum: 0
                        type: number
                        description: Learning rate at the start of the warm-up. Defaults to 0, or to lr
                          / 25 for oneCycle.
                      minLr:
                        minimum: 0
                        type: number
                        description: Learning rate at the end of the decay. Defaults to 0, or to `startLr`
                          / 10,000 for oneCycle.
                      horizon:
                        description: When linear, cosine, oneCycle and wsd reach `minLr`, where they then
                          stay. Defaults to `stop`.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      decay:
                        description: Length of wsd's decay, as a fraction of `horizon` or in its units.
                          Defaults to 10%.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: Fraction of the run's total length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      decayCurve:
                        enum:
                        - linear
                        - cosine
                        - sqrt
                        type: string
                        description: Shape of wsd's decay. sqrt is 1 minus the square root of its progress.
                          Defaults to linear.
                      rate:
                        description: 'Factor by which exponential and step multiply the learning rate
                          per `every`. Default: 0.9.'
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      every:
                        description: Decay period of exponential and step. Defaults to one epoch.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: Fraction of the run's total length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      peakMomentum:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: If set, beta1 cycles inversely to the learning rate, and has this
                          value at its peak.
                        maximum: 1
                    type: object
                  lossScale:
                    description: Loss scaling for fp16. On a gradient overflow, the step is skipped and
                      the scale halved.
                    properties:
                      initial:
                        description: 'Initial loss scale. Default: 65536.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      dynamic:
                        description: 'Whether to adjust the scale. If false, it stays at `initial`. Default:
                          true.'
                        type: boolean
                      window:
                        description: 'Number of consecutive steps without overflow after which the scale
                          is doubled. Default: 1000.'
                        minimum: 1
                        type: integer
                      hysteresis:
                        description: 'Number of overflows since the last increase at which halving begins.
                          Default: 2.'
                        minimum: 1
                        type: integer
                      minimum:
                        description: 'Minimum loss scale. Default: 1.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                    type: object
                  stop:
                    description: 'When to stop training: steps, epochs, time or tokens, whichever comes
                      first.'
                    properties:
                      steps:
                        minimum: 1
                        type: integer
                        description: Number of optimizer steps.
                      epochs:
                        exclusiveMinimum: true
                        type: number
                        description: Number of passes over the training data, such as 3 or 0.5. Rounded
                          up to a step.
                        minimum: 0
                      time:
                        maxLength: 32
                        pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                        type: string
                        description: Training time, such as 90m or 1h30m. Time between attempts does not
                          count.
                      tokens:
                        maximum: 1000000000000000
                        minimum: 1
                        type: integer
                        description: Number of tokens to train on, over all ranks, with prompts and without
                          padding. The step that reaches it is the last.
                    type: object
                    x-kubernetes-validations:
                    - message: give steps, epochs, time or tokens
                      rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.tokens)
                  loader:
                    description: Data loading.
                    properties:
                      shuffle:
                        description: 'Whether to reshuffle the samples every epoch. Default: true.'
                        type: boolean
                      groupByLength:
                        description: 'Whether to batch samples of similar length together, to reduce padding.
                          Default: false.'
                        type: boolean
                      workers:
                        description: 'Number of threads per rank that prefetch batches. 0 loads them in
                          the training loop. If it is not set, images are decoded on the rank''s share
                          of the cores, up to 16. Default: 1.'
                        maximum: 64
                        minimum: 0
                        type: integer
                    type: object
                  validation:
                    description: Periodic evaluation on held-out data. It also runs at the end of training.
                    properties:
                      holdOut:
                        exclusiveMaximum: true
                        exclusiveMinimum: true
                        type: number
                        description: Fraction of the training samples to hold out, if the workload has
                          no validation data.
                        minimum: 0
                        maximum: 1
                      every:
                        description: How often to validate. Defaults to every 10% of the run.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: Fraction of the run's total length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      dense:
                        description: More frequent validation at the start and the end of the run.
                        properties:
                          every:
                            description: How often to validate in those periods.
                            properties:
                              steps:
                                minimum: 1
                                type: integer
                                description: Number of optimizer steps.
                              epochs:
                                exclusiveMinimum: true
                                type: number
                                description: Number of passes over the training data, such as 3 or 0.5.
                                  Rounded up to a step.
                                minimum: 0
                              time:
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                                type: string
                                description: Training time, such as 90m or 1h30m. Time between attempts
                                  does not count.
                              fraction:
                                exclusiveMinimum: true
                                maximum: 1
                                type: number
                                description: Fraction of the run's total length.
                                minimum: 0
                            type: object
                            x-kubernetes-validations:
                            - message: give steps, epochs, time or fraction
                              rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                          first:
                            description: 'Fraction of the run that counts as its start. Default: 0.1.'
                            maximum: 1
                            minimum: 0
                            type: number
                          last:
                            description: 'Fraction of the run that counts as its end. Default: 0.1.'
                            maximum: 1
                            minimum: 0
                            type: number
                        required:
                        - every
                        type: object
                      batchSize:
                        minimum: 1
                        type: integer
                        description: Maximum samples per rank in one forward pass. Defaults to the training
                          micro-batch size.
                      limit:
                        minimum: 1
                        type: integer
                        description: Maximum number of samples to evaluate. They are evenly spaced, and
                          the same each time.
                    type: object
                  earlyStop:
                    description: Early stopping. For a loss that is not finite, see `onDivergence`.
                    properties:
                      patience:
                        minimum: 1
                        type: integer
                        description: Stop successfully, with reason NoImprovement, after this many consecutive
                          validations without improvement.
                      minImprovement:
                        description: 'The loss must fall below the best so far by more than this to count
                          as an improvement. Default: 0.0.'
                        minimum: 0
                        type: number
                      validationLimit:
                        description: Fail the job with reason ValidationLossTooHigh if the validation
                          loss exceeds a limit.
                        properties:
                          loss:
                            description: Maximum allowed validation loss.
                            type: number
                          after:
                            description: How far into the run the limit starts to apply.
                            properties:
                              steps:
                                minimum: 1
                                type: integer
                                description: Number of optimizer steps.
                              epochs:
                                exclusiveMinimum: true
                                type: number
                                description: Number of passes over the training data, such as 3 or 0.5.
                                  Rounded up to a step.
                                minimum: 0
                              time:
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                                type: string
                                description: Training time, such as 90m or 1h30m. Time between attempts
                                  does not count.
                              fraction:
                                exclusiveMinimum: true
                                maximum: 1
                                type: number
                                description: Fraction of the run's total length.
                                minimum: 0
                            type: object
                            x-kubernetes-validations:
                            - message: give steps, epochs, time or fraction
                              rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                        required:
                        - loss
                        - after
                        type: object
                      overflowsAtFloor:
                        description: 'Fail with reason LossScaleCollapsed after this many overflows at
                          the minimum fp16 loss scale. Default: 100.'
                        minimum: 1
                        type: integer
                    type: object
                  onDivergence:
                    description: What to do about a step whose loss or gradient is not finite. The run
                      first goes back to its last checkpoint and repeats the step. If the result is then
                      good, training goes on.
                    properties:
                      action:
                        description: 'What to do if the step is bad again: fail with reason Diverged,
                          or skip its batch. Default: "fail".'
                        enum:
                        - fail
                        - skip
                        type: string
                      maxSkips:
                        description: 'Fail if a step is bad after the run has skipped this many times.
                          Default: 10.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      skipSteps:
                        description: 'Number of steps that one skip covers, starting with the bad one.
                          Default: 1.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      maxReplays:
                        description: 'Fail if the run would go back to the same checkpoint more often
                          than this. With 0, `action` applies at once. Default: 10.'
                        maximum: 1000
                        minimum: 0
                        type: integer
                      spikeFactor:
                        exclusiveMinimum: true
                        type: number
                        description: Also treat a step as bad if its loss is more than this many times
                          the median of the last 32 steps. Disabled by default.
                        minimum: 1
                      compareGradients:
                        description: 'Whether each rank measures its gradients before they are reduced,
                          so that a fault in a backward pass can be traced to its rank. It reads each
                          gradient once more. Default: true.'
                        type: boolean
                    type: object
                  checkpoint:
                    description: Periodic checkpoints. One is also saved at the end, and when the job
                      is asked to stop.
                    properties:
                      every:
                        description: 'How often to save: steps, epochs or time, whichever comes first.
                          Defaults to 15 minutes.'
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      keep:
                        description: 'Number of most recent checkpoints to keep. Default: 2.'
                        minimum: 1
                        type: integer
                      background:
                        description: 'Whether to save asynchronously: copy the checkpoint to host memory,
                          if it fits, and write it while training continues. Default: true.'
                        type: boolean
                      memory:
                        description: 'Whether to also keep frequent snapshots in each worker''s memory,
                          if they fit, so that a crash or a hang loses seconds of training. They take
                          under 2% of the time. Default: true.'
                        type: boolean
                    type: object
                  export:
                    description: Export of the model for use elsewhere. The final model is always exported.
                    properties:
                      at:
                        description: Fractions of the run at which to export as well.
                        items:
                          exclusiveMaximum: true
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                          maximum: 1
                        maxItems: 100
                        type: array
                      best:
                        description: 'Whether to also export the model with the lowest validation loss.
                          Default: false.'
                        type: boolean
                      precision:
                        description: 'Precision of the exported weights. Default: "fp32".'
                        enum:
                        - fp32
                        - bf16
                        - fp16
                        type: string
                      adapterOnly:
                        description: 'Whether to export only the adapter of `gpt.lora`, and not the merged
                          model. Default: false.'
                        type: boolean
                      hub:
                        description: Push the final export to the Hugging Face Hub. Set a write token
                          as HF_TOKEN in spec.env.
                        properties:
                          repository:
                            description: Model repository, as owner/name. It is created if it is missing.
                            maxLength: 193
                            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*$
                            type: string
                          private:
                            description: 'Whether the repository must be private. An existing one''s visibility
                              is never changed. Default: true.'
                            type: boolean
                          endpoint:
                            maxLength: 1024
                            pattern: ^https?://[^\s/@]+(/\S*)?$
                            type: string
                            description: URL of the Hub. Defaults to HF_ENDPOINT, or else to https://huggingface.co.
                        required:
                        - repository
                        type: object
                    type: object
                  logging:
                    description: Logging in addition to metrics.jsonl, which records every step.
                    properties:
                      tensorboard:
                        description: 'Whether to write TensorBoard event files to the run''s folder. Default:
                          false.'
                        type: boolean
                      wandb:
                        description: Log to Weights & Biases. Set WANDB_API_KEY and other wandb variables
                          in spec.env.
                        properties:
                          project:
                            description: Project name.
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          entity:
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Team or user that owns the project.
                          name:
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Run name. Defaults to the name of the run's folder.
                          offline:
                            description: 'Whether to log only to the run''s folder, for a later `wandb
                              sync`. Default: false.'
                            type: boolean
                        required:
                        - project
                        type: object
                      mlflow:
                        description: Log to MLflow. Set MLFLOW_TRACKING_TOKEN or other credentials in
                          spec.env.
                        properties:
                          trackingUri:
                            description: URL of the tracking server.
                            maxLength: 1024
                            pattern: ^https?://[^\s/@]+(/\S*)?$
                            type: string
                          experiment:
                            description: 'Experiment name. It is created if it is missing. Default: "Default".'
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          name:
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Run name. Defaults to the name of the run's folder.
                        required:
                        - trackingUri
                        type: object
                      every:
                        description: How often to log to the trackers. Defaults to every 10 steps. Validation
                          results are always logged.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      histograms:
                        description: How often to log histograms of the weights and gradients. Disabled
                          by default.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Number of optimizer steps.
                          epochs:
                            exclusiveMinimum: true
                            type: number
                            description: Number of passes over the training data, such as 3 or 0.5. Rounded
                              up to a step.
                            minimum: 0
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Training time, such as 90m or 1h30m. Time between attempts does
                              not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      samples:
                        description: 'Whether to record in metrics.jsonl which samples each rank trained
                          on, for debugging. Default: false.'
                        type: boolean
                    type: object
                  profile:
                    description: Profile selected steps, which slows them down. `dsjob report` shows the
                      results.
                    properties:
                      steps:
                        description: Steps to profile, counting from 1.
                        items:
                          minimum: 1
                          type: integer
                        maxItems: 100
                        minItems: 1
                        type: array
                      ranks:
                        description: 'Ranks to profile. Default: [0].'
                        items:
                          minimum: 0
                          type: integer
                        maxItems: 100
                        minItems: 1
                        type: array
                    required:
                    - steps
                    type: object
                  parallel:
                    description: How training is parallelized across the ranks.
                    properties:
                      zero:
                        maximum: 3
                        minimum: 0
                        type: integer
                        description: 'ZeRO stage: 1 shards the optimizer state, 2 also the gradients,
                          and 3 also the parameters. Defaults to the stage that other settings require,
                          or else the fastest that fits in memory.'
                      tensor:
                        description: 'Tensor parallel size: the number of ranks that each weight matrix
                          is split across. Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      sequence:
                        description: 'Sequence parallel size: the number of ranks that each sample''s
                          tokens are split across, with DeepSpeed-Ulysses. Only for gpt and vit. Default:
                          1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        description: 'Number of pipeline stages. Only for gpt and vlm, with ZeRO stage
                          0 or 1. Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      expert:
                        description: 'Expert parallel size: the number of ranks that a mixture-of-experts
                          model''s experts are split across, with DeepSpeed''s AutoEP. Each rank keeps
                          its own samples. Only for gpt, with ZeRO stage 1 or 2. Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      partition:
                        description: 'What to balance across pipeline stages: estimated FLOPs (`cost`),
                          parameter count (`parameters`) or layer count (`uniform`). Default: "cost".'
                        enum:
                        - cost
                        - parameters
                        - uniform
                        type: string
                      shardGroupSize:
                        maximum: 262144
                        minimum: 1
                        type: integer
                        description: Keep a secondary copy of the parameters in each group of this many
                          ranks, such as one worker's, and gather from it when it is up to date (ZeRO++
                          hpZ). Requires ZeRO stage 3.
                    type: object
                  offload:
                    description: Offloading of training state from the GPU to host memory or disk.
                    properties:
                      optimizer:
                        description: 'Where to keep and update the optimizer state. nvme requires ZeRO
                          stage 3. Default: "none".'
                        enum:
                        - none
                        - cpu
                        - nvme
                        type: string
                      parameters:
                        description: 'Where to offload the parameters. Requires ZeRO stage 3. Default:
                          "none".'
                        enum:
                        - none
                        - cpu
                        - nvme
                        type: string
                      path:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Folder on each worker's fast disk, for nvme. Mount one with spec.volumeMounts.
                    type: object
                  chunks:
                    description: Where the chunked engine keeps model state. Sizes are quantities such
                      as 512Mi or 1.5G.
                    properties:
                      gpuMemory:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: Maximum memory for chunks on each GPU. Defaults to what the first
                          step leaves free.
                      hostMemory:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: Maximum host memory for chunks on each worker. Defaults to what is
                          free under its limit.
                      path:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: Folder on each worker's fast disk, for chunks that don't fit in memory.
                          If unset, no disk is used.
                      diskSpace:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: Maximum disk space for each worker's chunks in `path`. Defaults to
                          all free space.
                      offloadActivations:
                        description: 'Whether to offload activations until the backward pass: to host
                          memory, or to `path` when there is no GPU. Default: false.'
                        type: boolean
                    type: object
                  activationCheckpointing:
                    description: 'Whether to recompute each block''s activations in the backward pass,
                      to save memory. If it is not set, it is turned on for a job that is estimated not
                      to fit without it. Default: false.'
                    type: boolean
                  activationCheckpointingPolicy:
                    description: 'What `activationCheckpointing: true` recomputes. `selective` keeps the
                      results of attention and matrix products, so it costs less time than `full` and
                      saves less memory. Default: "full".'
                    enum:
                    - full
                    - selective
                    type: string
                  compile:
                    description: 'Whether to use torch.compile. Requires a compiler in the image, and
                      slows the first steps. Default: false.'
                    type: boolean
                  deterministic:
                    description: 'Whether to use only deterministic kernels, which is slower on GPUs.
                      Default: false.'
                    type: boolean
                required:
                - stop
                type: object
                x-kubernetes-validations:
                - message: give exactly one of gpt, bert, vit, forecast, vlm and custom
                  rule: '[has(self.gpt), has(self.bert), has(self.vit), has(self.forecast), has(self.vlm),
                    has(self.custom)].exists_one(given, given)'
                - fieldPath: .microBatchSize
                  message: must not be larger than globalBatchSize
                  rule: '!has(self.microBatchSize) || !has(self.globalBatchSize) || self.microBatchSize
                    <= self.globalBatchSize'
                - fieldPath: .stop.tokens
                  message: can't be used with forecast, which has no tokens. Use steps, epochs or time
                  rule: '!has(self.forecast) || !has(self.stop) || !has(self.stop.tokens)'
              command:
                items:
                  pattern: ^[^\x00]*$
                  type: string
                minItems: 1
                type: array
                description: Your program, run without a shell as in a pod. It may begin with deepspeed,
                  torchrun or accelerate launch.
              args:
                items:
                  pattern: ^[^\x00]*$
                  type: string
                type: array
                description: Arguments appended to the command.
              launch:
                description: 'perRank runs the command once for each rank. perWorker runs it once on each
                  worker, and the command starts the ranks itself. Default: "perRank".'
                enum:
                - perRank
                - perWorker
                type: string
              autoResume:
                description: 'Makes a command''s transformers Trainer save when the job is asked to stop,
                  and resume from its newest complete checkpoint. Default: false.'
                type: boolean
              deepspeed:
                type: object
                description: A DeepSpeed config. A command finds its path in DSJOB_DEEPSPEED_CONFIG. With
                  train, each value must match train's or be "auto".
                x-kubernetes-preserve-unknown-fields: true
              deepspeedText:
                maxLength: 65536
                type: string
                description: A DeepSpeed config as JSON text, instead of deepspeed.
              preset:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: Name of one of the chart's jobs.presets, which sets the image, node selector,
                  tolerations and devices for a pool of nodes.
              image:
                maxLength: 512
                pattern: ^\S+$
                type: string
                description: Container image, with Python 3.10 or later as python3. Defaults to the preset's,
                  or else the chart's trainer image.
              code:
                description: Files to unpack at /dsjob/code on every worker, which is then the default
                  workingDir.
                properties:
                  secretName:
                    description: Name of a Secret with the key code-v1.tar.xz. `dsjob submit --code` creates
                      one.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - secretName
                type: object
              workingDir:
                maxLength: 1024
                minLength: 1
                pattern: ^[^\x00]*$
                type: string
                description: Working directory of the ranks, as in a container.
              env:
                items:
                  description: An environment variable, as in a container.
                  properties:
                    name:
                      description: Name of the variable.
                      pattern: ^[ -<>-~]+$
                      type: string
                    value:
                      pattern: ^[^\x00]*$
                      type: string
                      description: Value of the variable. $(NAME) expands to an earlier variable, and
                        $$ to a dollar sign.
                    valueFrom:
                      type: object
                      description: Source of the value, such as a secretKeyRef, as in a container.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                type: array
                description: Environment variables of the launcher and the workers, as in a container.
              envFrom:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: ConfigMaps and Secrets to take environment variables from, as in a container.
              resources:
                description: Compute resources of each worker. Request GPUs with gpusPerWorker.
                properties:
                  requests:
                    type: object
                    description: Minimum resources of each worker, as in a container.
                    x-kubernetes-preserve-unknown-fields: true
                  limits:
                    type: object
                    description: Maximum resources of each worker, as in a container.
                    x-kubernetes-preserve-unknown-fields: true
                  claims:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    description: Resource claims that each worker uses. Define them in workerTemplate.spec.resourceClaims.
                type: object
              volumes:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: Volumes of the worker pods, as in a pod. The launcher does not get them.
              volumeMounts:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: Volume mounts of the workers, as in a container.
              workerTemplate:
                description: Overrides merged into the pod that the operator creates. Its container is
                  named main.
                properties:
                  metadata:
                    description: Metadata to add to the pod.
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                        description: Labels to add to the pod.
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                        description: Annotations to add to the pod.
                    type: object
                  spec:
                    type: object
                    description: Any fields of a PodSpec.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              launcherTemplate:
                description: Overrides merged into the pod that the operator creates. Its container is
                  named main.
                properties:
                  metadata:
                    description: Metadata to add to the pod.
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                        description: Labels to add to the pod.
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                        description: Annotations to add to the pod.
                    type: object
                  spec:
                    type: object
                    description: Any fields of a PodSpec.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              metrics:
                description: How the job's metrics are collected.
                properties:
                  hook:
                    description: 'Instrument a command''s training loop for metrics, progress and hang
                      detection. Default: true.'
                    type: boolean
                  peakTflops:
                    exclusiveMinimum: true
                    maximum: 1000000
                    type: number
                    description: Peak TFLOPS of one rank's device, for MFU. Defaults to a built-in table
                      of GPUs.
                    minimum: 0
                  lingerSeconds:
                    description: 'Maximum time that a worker waits for a final scrape after the job ends,
                      holding its GPUs. Default: 0.'
                    maximum: 600
                    minimum: 0
                    type: integer
                type: object
              scheduling:
                description: Gang scheduling, queueing and priority of the job's pods.
                properties:
                  provider:
                    enum:
                    - volcano
                    - coscheduling
                    - kueue
                    type: string
                    description: Gang scheduler that admits all pods together. Kueue's queue-name label
                      implies kueue.
                  queue:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: Name of the Volcano Queue or Kueue LocalQueue.
                  priorityClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: Name of the PriorityClass of all the job's pods.
                type: object
                x-kubernetes-validations:
                - fieldPath: .queue
                  message: needs the provider volcano or kueue
                  rule: '!has(self.queue) || (has(self.provider) && self.provider != ''coscheduling'')'
              runPolicy:
                description: Suspension, retries, deadlines and cleanup.
                properties:
                  suspend:
                    description: 'Stop the ranks gracefully and delete the pods. Set it back to false
                      to resume. Default: false.'
                    type: boolean
                  backoffLimit:
                    description: 'Number of retries before the job fails. Evictions don''t count. Default:
                      3.'
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  backoffResetSeconds:
                    description: 'Time in new steps after which earlier retries no longer count. With
                      0 they always do. Default: 1800.'
                    maximum: 315360000
                    minimum: 0
                    type: integer
                  failureRules:
                    description: Rules for handling failures. The first rule that matches applies.
                    items:
                      description: The action for failures that match one of the reasons and one of the
                        exit codes.
                      properties:
                        action:
                          description: Fail ends the job. Retry counts against backoffLimit, and RetryUncounted
                            does not. ReplacePod moves the worker to another node, uncounted, or is a
                            Retry if moving it has not helped.
                          enum:
                          - Fail
                          - Retry
                          - RetryUncounted
                          - ReplacePod
                          type: string
                        reasons:
                          items:
                            enum:
                            - AccessDenied
                            - CommandNotFound
                            - Diverged
                            - DownloadFailed
                            - Evicted
                            - GpuOutOfMemory
                            - Hang
                            - HardwareFault
                            - HostOutOfMemory
                            - InvalidData
                            - InvalidSpec
                            - LaunchError
                            - LossScaleCollapsed
                            - NestedLaunch
                            - NodeLost
                            - OutputConflict
                            - PodFailed
                            - PreflightFailed
                            - ProgramError
                            - SharedMemoryFull
                            - StorageFull
                            - StorageNotShared
                            - StorageNotWritable
                            - StorageUnavailable
                            - UnusableImage
                            - UploadFailed
                            - ValidationLossTooHigh
                            type: string
                          maxItems: 32
                          minItems: 1
                          type: array
                          description: Failure reasons to match, as in status.lastFailure.reason. Defaults
                            to any.
                        exitCodes:
                          items:
                            maximum: 255
                            minimum: 1
                            type: integer
                          maxItems: 255
                          minItems: 1
                          type: array
                          description: Exit codes of the failed rank or pod to match; 128 + N for signal
                            N. Defaults to any.
                      required:
                      - action
                      type: object
                      x-kubernetes-validations:
                      - message: give reasons or exitCodes
                        rule: has(self.reasons) || has(self.exitCodes)
                    maxItems: 32
                    type: array
                  activeDeadlineSeconds:
                    maximum: 315360000
                    minimum: 1
                    type: integer
                    description: Total run time after which the job fails, excluding time Queued or Suspended.
                  startDeadlineSeconds:
                    maximum: 315360000
                    minimum: 1
                    type: integer
                    description: Time allowed for each start or restart before the job fails. Time in
                      a gang scheduler's queue does not count.
                  gracePeriodSeconds:
                    description: 'Time that the ranks get to save a checkpoint and exit after SIGTERM.
                      Default: 30.'
                    maximum: 86400
                    minimum: 0
                    type: integer
                  hangTimeoutSeconds:
                    description: 'Minimum time without progress that counts as a hang. Slow or new phases
                      get longer. 0 disables hang detection. Default: 120.'
                    maximum: 315360000
                    minimum: 0
                    type: integer
                  firstStepDeadlineSeconds:
                    maximum: 315360000
                    minimum: 1
                    type: integer
                    description: Time after which an attempt that has not finished a step counts as a
                      hang.
                  preflight:
                    description: A check of the workers before the first attempt on new pods, and after
                      an unexplained fault. A worker that fails it twice is moved to another node.
                    properties:
                      enabled:
                        type: boolean
                        description: Have each GPU compute a known product, and pairs of workers time
                          a collective. By default this is done on a cluster if the job has GPUs. It needs
                          PyTorch in the image.
                      command:
                        items:
                          maxLength: 4096
                          type: string
                        maxItems: 64
                        minItems: 1
                        type: array
                        description: A command that each worker runs too, unless enabled is false. It
                          must exit with 0.
                      timeoutSeconds:
                        description: 'Time allowed for the built-in check, and again for the command.
                          Default: 300.'
                        maximum: 86400
                        minimum: 1
                        type: integer
                      replaceSlowWorkers:
                        description: 'Save a checkpoint and move a worker that is steadily slower than
                          its peers in training. Default: false.'
                        type: boolean
                    type: object
                  warmSpares:
                    description: 'Keep a process on each worker with the slow imports done, so that ranks
                      start quickly. Default: true.'
                    type: boolean
                  ttlSecondsAfterFinished:
                    maximum: 315360000
                    minimum: 0
                    type: integer
                    description: Time after which a finished job is deleted.
                  cleanPodPolicy:
                    description: 'Which pods to delete when the job finishes. Terminated pods keep logs
                      and hold no GPU. Default: "Running".'
                    enum:
                    - Running
                    - All
                    type: string
                  keepFailedWorkersSeconds:
                    description: 'Time that the workers stay for `dsjob exec` after the ranks have failed
                      the job, holding their GPUs. `dsjob release` ends it early. Default: 0.'
                    maximum: 86400
                    minimum: 0
                    type: integer
                  maxLogMegabytes:
                    description: 'Size limit of each worker''s logs in the run directory, and of the launcher''s.
                      The oldest lines are dropped, except for the first. 0 stores no logs. Default: 64.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                type: object
            type: object
            x-kubernetes-validations:
            - message: give exactly one of train and command
              rule: has(self.train) != has(self.command)
            - fieldPath: .args
              message: needs command
              rule: '!has(self.args) || has(self.command)'
            - fieldPath: .launch
              message: can be perWorker only with command
              rule: self.?launch.orValue('') != 'perWorker' || has(self.command)
            - fieldPath: .autoResume
              message: needs command, as train always resumes
              rule: '!self.?autoResume.orValue(false) || has(self.command)'
            - message: give only one of deepspeed and deepspeedText
              rule: '!(has(self.deepspeed) && has(self.deepspeedText))'
            - fieldPath: .ranksPerWorker
              message: must not be more than gpusPerWorker, as each rank of train takes a GPU
              rule: '!has(self.train) || !has(self.ranksPerWorker) || !has(self.gpusPerWorker) || self.gpusPerWorker
                == 0 || self.ranksPerWorker <= self.gpusPerWorker'
            - fieldPath: .minWorkers
              message: must not be more than workers
              rule: '!has(self.minWorkers) || self.minWorkers <= (has(self.workers) ? self.workers : 1)'
            - fieldPath: .minWorkers
              message: can't be used with Kueue, whose groups have a fixed size
              rule: '!has(self.minWorkers) || self.?scheduling.?provider.orValue('''') != ''kueue'''
            - fieldPath: .train.parallel.tensor
              message: must divide the job's ranks, which are its workers times the GPUs or ranks of each
              rule: 'self.?workers.orValue(1) * self.?ranksPerWorker.orValue(self.?gpusPerWorker.orValue(0)
                > 0 ? self.gpusPerWorker : 1) % self.?train.?parallel.?tensor.orValue(1) == 0'
            - fieldPath: .train.parallel.sequence
              message: must divide the job's ranks, which are its workers times the GPUs or ranks of each
              rule: 'self.?workers.orValue(1) * self.?ranksPerWorker.orValue(self.?gpusPerWorker.orValue(0)
                > 0 ? self.gpusPerWorker : 1) % self.?train.?parallel.?sequence.orValue(1) == 0'
            - fieldPath: .train.parallel.pipeline
              message: must divide the job's ranks, which are its workers times the GPUs or ranks of each
              rule: 'self.?workers.orValue(1) * self.?ranksPerWorker.orValue(self.?gpusPerWorker.orValue(0)
                > 0 ? self.gpusPerWorker : 1) % self.?train.?parallel.?pipeline.orValue(1) == 0'
            - fieldPath: .train.parallel.expert
              message: must divide the job's ranks, which are its workers times the GPUs or ranks of each
              rule: 'self.?workers.orValue(1) * self.?ranksPerWorker.orValue(self.?gpusPerWorker.orValue(0)
                > 0 ? self.gpusPerWorker : 1) % self.?train.?parallel.?expert.orValue(1) == 0'
            - fieldPath: .train.parallel.shardGroupSize
              message: must divide the job's ranks, which are its workers times the GPUs or ranks of each
              rule: 'self.?workers.orValue(1) * self.?ranksPerWorker.orValue(self.?gpusPerWorker.orValue(0)
                > 0 ? self.gpusPerWorker : 1) % self.?train.?parallel.?shardGroupSize.orValue(1) == 0'
            - rule: self.?minWorkers.hasValue() == oldSelf.?minWorkers.hasValue() && (!self.?minWorkers.hasValue()
                || self.minWorkers == oldSelf.minWorkers)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .minWorkers
            - rule: self.?gpusPerWorker.hasValue() == oldSelf.?gpusPerWorker.hasValue() && (!self.?gpusPerWorker.hasValue()
                || self.gpusPerWorker == oldSelf.gpusPerWorker)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .gpusPerWorker
            - rule: self.?ranksPerWorker.hasValue() == oldSelf.?ranksPerWorker.hasValue() && (!self.?ranksPerWorker.hasValue()
                || self.ranksPerWorker == oldSelf.ranksPerWorker)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .ranksPerWorker
            - rule: self.?storage.hasValue() == oldSelf.?storage.hasValue() && (!self.?storage.hasValue()
                || self.storage == oldSelf.storage)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .storage
            - rule: self.?output.hasValue() == oldSelf.?output.hasValue() && (!self.?output.hasValue()
                || self.output == oldSelf.output)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .output
            - rule: self.?outputSyncSeconds.hasValue() == oldSelf.?outputSyncSeconds.hasValue() && (!self.?outputSyncSeconds.hasValue()
                || self.outputSyncSeconds == oldSelf.outputSyncSeconds)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .outputSyncSeconds
            - rule: self.?train.hasValue() == oldSelf.?train.hasValue() && (!self.?train.hasValue() ||
                self.train == oldSelf.train)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .train
            - rule: self.?command.hasValue() == oldSelf.?command.hasValue() && (!self.?command.hasValue()
                || self.command == oldSelf.command)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .command
            - rule: self.?args.hasValue() == oldSelf.?args.hasValue() && (!self.?args.hasValue() || self.args
                == oldSelf.args)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .args
            - rule: self.?launch.hasValue() == oldSelf.?launch.hasValue() && (!self.?launch.hasValue()
                || self.launch == oldSelf.launch)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .launch
            - rule: self.?autoResume.hasValue() == oldSelf.?autoResume.hasValue() && (!self.?autoResume.hasValue()
                || self.autoResume == oldSelf.autoResume)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .autoResume
            - rule: self.?deepspeed.hasValue() == oldSelf.?deepspeed.hasValue() && (!self.?deepspeed.hasValue()
                || self.deepspeed == oldSelf.deepspeed)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .deepspeed
            - rule: self.?deepspeedText.hasValue() == oldSelf.?deepspeedText.hasValue() && (!self.?deepspeedText.hasValue()
                || self.deepspeedText == oldSelf.deepspeedText)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .deepspeedText
            - rule: self.?preset.hasValue() == oldSelf.?preset.hasValue() && (!self.?preset.hasValue()
                || self.preset == oldSelf.preset)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .preset
            - rule: self.?image.hasValue() == oldSelf.?image.hasValue() && (!self.?image.hasValue() ||
                self.image == oldSelf.image)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .image
            - rule: self.?code.hasValue() == oldSelf.?code.hasValue() && (!self.?code.hasValue() || self.code
                == oldSelf.code)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .code
            - rule: self.?workingDir.hasValue() == oldSelf.?workingDir.hasValue() && (!self.?workingDir.hasValue()
                || self.workingDir == oldSelf.workingDir)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .workingDir
            - rule: self.?env.hasValue() == oldSelf.?env.hasValue() && (!self.?env.hasValue() || self.env
                == oldSelf.env)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .env
            - rule: self.?envFrom.hasValue() == oldSelf.?envFrom.hasValue() && (!self.?envFrom.hasValue()
                || self.envFrom == oldSelf.envFrom)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .envFrom
            - rule: self.?resources.hasValue() == oldSelf.?resources.hasValue() && (!self.?resources.hasValue()
                || self.resources == oldSelf.resources)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .resources
            - rule: self.?volumes.hasValue() == oldSelf.?volumes.hasValue() && (!self.?volumes.hasValue()
                || self.volumes == oldSelf.volumes)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .volumes
            - rule: self.?volumeMounts.hasValue() == oldSelf.?volumeMounts.hasValue() && (!self.?volumeMounts.hasValue()
                || self.volumeMounts == oldSelf.volumeMounts)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .volumeMounts
            - rule: self.?workerTemplate.hasValue() == oldSelf.?workerTemplate.hasValue() && (!self.?workerTemplate.hasValue()
                || self.workerTemplate == oldSelf.workerTemplate)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .workerTemplate
            - rule: self.?launcherTemplate.hasValue() == oldSelf.?launcherTemplate.hasValue() && (!self.?launcherTemplate.hasValue()
                || self.launcherTemplate == oldSelf.launcherTemplate)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .launcherTemplate
            - rule: self.?metrics.hasValue() == oldSelf.?metrics.hasValue() && (!self.?metrics.hasValue()
                || self.metrics == oldSelf.metrics)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .metrics
            - rule: self.?scheduling.hasValue() == oldSelf.?scheduling.hasValue() && (!self.?scheduling.hasValue()
                || self.scheduling == oldSelf.scheduling)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .scheduling
            - rule: self.?runPolicy.?gracePeriodSeconds.hasValue() == oldSelf.?runPolicy.?gracePeriodSeconds.hasValue()
                && (!self.?runPolicy.?gracePeriodSeconds.hasValue() || self.runPolicy.gracePeriodSeconds
                == oldSelf.runPolicy.gracePeriodSeconds)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.gracePeriodSeconds
            - rule: self.?runPolicy.?preflight.hasValue() == oldSelf.?runPolicy.?preflight.hasValue()
                && (!self.?runPolicy.?preflight.hasValue() || self.runPolicy.preflight == oldSelf.runPolicy.preflight)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.preflight
            - rule: self.?runPolicy.?warmSpares.hasValue() == oldSelf.?runPolicy.?warmSpares.hasValue()
                && (!self.?runPolicy.?warmSpares.hasValue() || self.runPolicy.warmSpares == oldSelf.runPolicy.warmSpares)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.warmSpares
            - rule: self.?runPolicy.?keepFailedWorkersSeconds.hasValue() == oldSelf.?runPolicy.?keepFailedWorkersSeconds.hasValue()
                && (!self.?runPolicy.?keepFailedWorkersSeconds.hasValue() || self.runPolicy.keepFailedWorkersSeconds
                == oldSelf.runPolicy.keepFailedWorkersSeconds)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.keepFailedWorkersSeconds
            - rule: self.?runPolicy.?maxLogMegabytes.hasValue() == oldSelf.?runPolicy.?maxLogMegabytes.hasValue()
                && (!self.?runPolicy.?maxLogMegabytes.hasValue() || self.runPolicy.maxLogMegabytes ==
                oldSelf.runPolicy.maxLogMegabytes)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.maxLogMegabytes
          status:
            description: The observed state of the job.
            properties:
              phase:
                enum:
                - Queued
                - Pending
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: The job's phase in its life cycle. Succeeded and Failed are final.
              reason:
                description: Machine-readable reason for the phase.
                type: string
              message:
                description: Human-readable explanation of the phase.
                type: string
              conditions:
                description: Standard conditions, as used by `kubectl wait --for=condition=Succeeded`.
                items:
                  description: A standard Kubernetes condition.
                  properties:
                    type:
                      description: Running, Suspended, Succeeded or Failed.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Machine-readable reason for the status.
                      type: string
                    message:
                      description: Human-readable explanation of the status.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The metadata.generation that the condition is based on.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: The metadata.generation that this status is based on.
              queuePosition:
                type: integer
                description: 'For a Queued job with no gang scheduler: its place among the jobs that wait
                  for the same resources, from 1.'
              workers:
                description: Number of running workers.
                type: integer
              progress:
                description: Metrics of the latest step. They lag by a few seconds.
                properties:
                  loss:
                    type: number
                    description: The last step's loss.
                  validationLoss:
                    type: number
                    description: The latest validation loss.
                  tflops:
                    type: number
                    description: Model TFLOPS, summed over the ranks.
                  samplesPerSecond:
                    type: number
                    description: Throughput, summed over the ranks.
                  step:
                    description: Number of completed steps.
                    type: integer
                  totalSteps:
                    type: integer
                    description: The step at which training ends, if known.
                  memoryBytes:
                    type: integer
                    description: 'Highest memory use of any rank: peak GPU memory, or host memory if it
                      has no GPU.'
                  keptSeconds:
                    type: number
                    description: Time spent in steps, excluding steps lost to a failure.
                  firstStep:
                    type: integer
                    description: 'For a command: the step from which keptSeconds counts.'
                  slowRank:
                    type: integer
                    description: 'A straggler: a rank that is consistently slower than its peers.'
                  slowRatio:
                    type: number
                    description: The straggler's time divided by that of its peers.
                  unmeasured:
                    items:
                      type: string
                    type: array
                    description: 'For a command: why each figure that is missing can''t be measured.'
                required:
                - step
                type: object
              restarts:
                description: Number of times that the ranks were restarted after a failure.
                type: integer
              restartsByReason:
                additionalProperties:
                  type: integer
                type: object
                description: Number of restarts for each failure reason.
              goodput:
                type: number
                description: Time in steps that were not lost to a failure, divided by time with running
                  workers.
              gpuSeconds:
                type: integer
                description: GPU time that the job's pods have held. It lags by up to five minutes.
              idleGpuSeconds:
                type: integer
                description: The part of gpuSeconds in which no rank ran.
              wastedGpuSeconds:
                type: integer
                description: The part of gpuSeconds outside the steps that were kept, or the idle part
                  if it has none.
              lastFailure:
                description: The latest failure, whether or not it was retried.
                properties:
                  reason:
                    description: Machine-readable cause of the failure.
                    type: string
                  message:
                    description: Human-readable explanation of the failure.
                    type: string
                  rank:
                    type: integer
                    description: The rank that failed.
                  exitCode:
                    type: integer
                    description: Exit code of the rank or its pod.
                  pod:
                    type: string
                    description: The pod in which it failed.
                  node:
                    type: string
                    description: The node of that pod.
                  logTail:
                    type: string
                    description: The last lines of its output.
                required:
                - reason
                - message
                type: object
              avoidedNodes:
                items:
                  type: string
                type: array
                description: Nodes that the job avoids after a fault. To clear them, give the annotation
                  dsjob.io/clear-avoided-nodes a new value.
              result:
                description: The result of a job that succeeded. Rates are medians over its steps.
                properties:
                  loss:
                    type: number
                    description: The last step's loss.
                  validationLoss:
                    type: number
                    description: The latest validation loss.
                  tflops:
                    type: number
                    description: Model TFLOPS, summed over the ranks.
                  samplesPerSecond:
                    type: number
                    description: Throughput, summed over the ranks.
                  output:
                    description: The run directory, as a path on the workers. Empty if the job saved nothing
                      there.
                    type: string
                  steps:
                    type: integer
                    description: Number of completed steps.
                  reason:
                    type: string
                    description: 'Why training ended: BudgetSpent or NoImprovement.'
                required:
                - output
                type: object
              startTime:
                format: date-time
                type: string
                description: When the ranks first ran.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              run:
                description: The operator's internal state. Programs should not rely on it.
                properties:
                  generation:
                    description: The current generation of pods. Each generation has a new launcher.
                    type: integer
                  oldestGeneration:
                    description: Workers created before this generation are stale.
                    type: integer
                  podsStarted:
                    description: Whether every pod of this generation has run, so that a missing pod counts
                      as lost.
                    type: boolean
                  recovering:
                    description: Whether the job was running and is replacing pods, so that it keeps its
                      place in a queue.
                    type: boolean
                  firstVersion:
                    type: integer
                    description: The job's first resourceVersion, which orders the jobs that were created
                      in one second.
                  kueueQueue:
                    type: string
                    description: The LocalQueue that Kueue gives the pods of a job that names none.
                  images:
                    description: Images pinned at the first start, so that an upgrade never mixes versions
                      within a job.
                    properties:
                      job:
                        description: Image of the launcher and the workers.
                        type: string
                      runtime:
                        description: Image of the init container that installs the launcher and the agent.
                        type: string
                    required:
                    - job
                    - runtime
                    type: object
                  reader:
                    type: object
                    description: The part of the workers' pod spec that a client's pod needs to read the
                      run directory. Empty if none can. Absent if the job was started by a release that
                      stored no logs.
                    x-kubernetes-preserve-unknown-fields: true
                  firstWorkers:
                    type: integer
                    description: spec.workers when the job first started.
                  workers:
                    type: integer
                    description: spec.workers when this generation started.
                  members:
                    items:
                      type: integer
                    type: array
                    description: Indices of the workers that this generation uses, if not all.
                  unfitSince:
                    format: date-time
                    type: string
                    description: Since when an elastic job's running workers have differed from those
                      that it uses.
                  standbyAt:
                    format: date-time
                    type: string
                    description: No standby worker is recreated before this time.
                  condemned:
                    items:
                      type: string
                    type: array
                    description: UIDs of pods that the operator abandoned while they still appeared to
                      be running.
                  replaced:
                    items:
                      type: string
                    type: array
                    description: UIDs of worker pods that are being replaced, to change their node or
                      their node affinity.
                  faults:
                    items:
                      description: Why a node is in avoidedNodes.
                      properties:
                        node:
                          description: The node's name.
                          type: string
                        time:
                          description: When a worker was moved away from it.
                          format: date-time
                          type: string
                        attempt:
                          description: The attempt that failed there.
                          type: integer
                        suspected:
                          description: Whether the cause may still be the program, so that the node is
                            used if no other is free.
                          type: boolean
                      required:
                      - node
                      - time
                      - attempt
                      type: object
                    type: array
                    description: The details of avoidedNodes.
                  cleared:
                    type: string
                    description: The last value of the annotation that clears avoidedNodes.
                  history:
                    type: string
                    description: What the launcher has learned about the job's failures, as JSON for its
                      successor.
                  attempts:
                    description: Number of attempts started.
                    type: integer
                  retriesSpent:
                    description: Failures counted against backoffLimit.
                    type: integer
                  repeats:
                    description: Consecutive pod failures with the same reason and no progress in between.
                    type: integer
                  lostAtStep:
                    type: integer
                    description: The highest step at which a pod failed.
                  noticesSeen:
                    description: Number of this launcher's notices that have been posted as Events.
                    type: integer
                  setbacks:
                    description: Generations abandoned since the job was last Running.
                    type: integer
                  notBefore:
                    format: date-time
                    type: string
                    description: No pod is created before this time.
                  holdingSince:
                    format: date-time
                    type: string
                    description: Since when the job has been unable to start in its turn, or with the
                      pods that it holds.
                  stalledUntil:
                    format: date-time
                    type: string
                    description: Until this time the job goes behind all others, because it could not
                      start in its turn.
                  stalls:
                    description: Turns in a row in which the job could not start.
                    type: integer
                  waitingSince:
                    format: date-time
                    type: string
                    description: Since when the start deadline has been running.
                  waitedSeconds:
                    description: Time counted against the start deadline before waitingSince.
                    type: integer
                  activeSince:
                    format: date-time
                    type: string
                    description: Since when the active deadline has been running.
                  activeSeconds:
                    description: Time counted against the active deadline before activeSince.
                    type: integer
                  heldSince:
                    format: date-time
                    type: string
                    description: Since when the job has had running workers.
                  heldSeconds:
                    description: Time with running workers before heldSince.
                    type: integer
                  supported:
                    description: Whether the Service, Secret, NetworkPolicy and PodGroup remain from an
                      earlier generation.
                    type: boolean
                  released:
                    description: Whether the Service, Secret, NetworkPolicy and PodGroup have been deleted.
                    type: boolean
                  lease:
                    type: string
                    description: The operator's Lease, as namespace/name. While nobody holds it, the status
                      is stale.
                  gpusCountedAt:
                    format: date-time
                    type: string
                    description: The time up to which gpuSeconds counts.
                  gpusHeld:
                    type: integer
                    description: GPUs that the job's pods held at that time.
                  gpusBusy:
                    type: integer
                    description: GPUs on which ranks ran at that time.
                  stepGpuSeconds:
                    type: number
                    description: GPU time in steps that were not lost.
                type: object
            type: object
        x-kubernetes-validations:
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?workers.hasValue()
            == oldSelf.?spec.?workers.hasValue() && (!self.?spec.?workers.hasValue() || self.spec.workers
            == oldSelf.spec.workers))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.workers
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?suspend.hasValue()
            == oldSelf.?spec.?runPolicy.?suspend.hasValue() && (!self.?spec.?runPolicy.?suspend.hasValue()
            || self.spec.runPolicy.suspend == oldSelf.spec.runPolicy.suspend))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.suspend
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?activeDeadlineSeconds.hasValue()
            == oldSelf.?spec.?runPolicy.?activeDeadlineSeconds.hasValue() && (!self.?spec.?runPolicy.?activeDeadlineSeconds.hasValue()
            || self.spec.runPolicy.activeDeadlineSeconds == oldSelf.spec.runPolicy.activeDeadlineSeconds))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.activeDeadlineSeconds
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?startDeadlineSeconds.hasValue()
            == oldSelf.?spec.?runPolicy.?startDeadlineSeconds.hasValue() && (!self.?spec.?runPolicy.?startDeadlineSeconds.hasValue()
            || self.spec.runPolicy.startDeadlineSeconds == oldSelf.spec.runPolicy.startDeadlineSeconds))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.startDeadlineSeconds
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?backoffLimit.hasValue()
            == oldSelf.?spec.?runPolicy.?backoffLimit.hasValue() && (!self.?spec.?runPolicy.?backoffLimit.hasValue()
            || self.spec.runPolicy.backoffLimit == oldSelf.spec.runPolicy.backoffLimit))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.backoffLimit
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?backoffResetSeconds.hasValue()
            == oldSelf.?spec.?runPolicy.?backoffResetSeconds.hasValue() && (!self.?spec.?runPolicy.?backoffResetSeconds.hasValue()
            || self.spec.runPolicy.backoffResetSeconds == oldSelf.spec.runPolicy.backoffResetSeconds))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.backoffResetSeconds
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?failureRules.hasValue()
            == oldSelf.?spec.?runPolicy.?failureRules.hasValue() && (!self.?spec.?runPolicy.?failureRules.hasValue()
            || self.spec.runPolicy.failureRules == oldSelf.spec.runPolicy.failureRules))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.failureRules
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?firstStepDeadlineSeconds.hasValue()
            == oldSelf.?spec.?runPolicy.?firstStepDeadlineSeconds.hasValue() && (!self.?spec.?runPolicy.?firstStepDeadlineSeconds.hasValue()
            || self.spec.runPolicy.firstStepDeadlineSeconds == oldSelf.spec.runPolicy.firstStepDeadlineSeconds))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.firstStepDeadlineSeconds
        - rule: '!(oldSelf.?status.?phase.orValue('''') in [''Succeeded'', ''Failed'']) || (self.?spec.?runPolicy.?hangTimeoutSeconds.hasValue()
            == oldSelf.?spec.?runPolicy.?hangTimeoutSeconds.hasValue() && (!self.?spec.?runPolicy.?hangTimeoutSeconds.hasValue()
            || self.spec.runPolicy.hangTimeoutSeconds == oldSelf.spec.runPolicy.hangTimeoutSeconds))'
          message: 'can''t be changed: the job has finished'
          fieldPath: .spec.runPolicy.hangTimeoutSeconds
