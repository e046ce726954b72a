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
            description: What to run, and on how many workers. Once applied, workers and runPolicy can
              be edited.
            properties:
              workers:
                description: 'Worker pods. Changing it restarts the ranks from a checkpoint. Default:
                  1.'
                maximum: 2048
                minimum: 1
                type: integer
              minWorkers:
                maximum: 2048
                minimum: 1
                type: integer
                description: Go on with as few as this where there is no room for all, and grow back when
                  there is.
              gpusPerWorker:
                description: 'GPUs that each worker requests. 0 trains on the CPU. Default: 0.'
                maximum: 128
                minimum: 0
                type: integer
              ranksPerWorker:
                maximum: 128
                minimum: 1
                type: integer
                description: Processes in each worker. By default one for each GPU, or one if it has none.
              storage:
                description: The volume that holds data and results. It is mounted at /storage on every
                  worker.
                properties:
                  claimName:
                    description: A PersistentVolumeClaim. Workers on several nodes need one that is ReadWriteMany.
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
                description: The run's folder; a relative path starts at the storage root. By default,
                  the job's name.
              train:
                description: A workload, and how to train it.
                properties:
                  gpt:
                    description: A causal language model.
                    properties:
                      model:
                        description: A pretrained model, or a Llama-style decoder with random weights,
                          by preset or by sizes.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A model's folder, or its name on the Hugging Face hub. HF_TOKEN
                              is its token.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A branch, tag or commit on the hub. A run keeps to the commit
                              that it began with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
                          preset:
                            type: string
                            description: A size, by the weights in its blocks.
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
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of twice the heads, as rotary positions turn pairs
                            of a head's values
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads)
                            == 0'
                      lora:
                        description: Train a low-rank addition to some matrices, and leave the model's
                          own weights as they are.
                        properties:
                          rank:
                            description: 'The rank of each addition. Default: 8.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          alpha:
                            description: 'An addition is scaled by alpha over rank. Default: 16.0.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          dropout:
                            description: 'Of an addition''s input. Default: 0.0.'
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
                            description: The layers' last names, such as q_proj. By default, all linear
                              layers but the output's.
                        type: object
                      data:
                        description: Text or conversations, as text files, JSON Lines, JSON or Parquet.
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A file, folder or glob, under the storage root or as a URL such
                              as s3://bucket/data.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several of them.
                          synthetic:
                            description: Random tokens, for measuring speed.
                            properties:
                              samples:
                                description: 'Samples in an epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              vocabulary:
                                description: 'Tokens that a model with no tokenizer has. Default: 50304.'
                                maximum: 4194304
                                minimum: 256
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Data of the same kind, to validate on.
                          sequenceLength:
                            description: 'Tokens in a sample. Text is packed to it, and a longer conversation
                              is cut. Default: 1024.'
                            maximum: 16777216
                            minimum: 1
                            type: integer
                          textField:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Learn this field of each record as text. By default a conversation,
                              or else `text`.
                          chatTemplate:
                            maxLength: 65536
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A Jinja chat template, in place of the tokenizer's own.
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path, paths and synthetic
                          rule: '[has(self.path), has(self.paths), has(self.synthetic)].exists_one(given,
                            given)'
                      tokenizer:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: A folder, or a model on the hub. By default the pretrained model's,
                          or else bytes.
                      sample:
                        description: Text that the trained model writes into result.json.
                        properties:
                          prompt:
                            description: The text that it continues, or answers if it learnt conversations.
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          tokens:
                            description: 'The most tokens that it adds. Default: 100.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          temperature:
                            description: 'With 0 it always takes the likeliest token. Default: 0.7.'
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
                    description: An encoder that learns masked tokens, or the labels of texts.
                    properties:
                      model:
                        description: A pretrained encoder, or one with random weights, by preset or by
                          sizes.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A model's folder, or its name on the Hugging Face hub. HF_TOKEN
                              is its token.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A branch, tag or commit on the hub. A run keeps to the commit
                              that it began with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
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
                            description: The width inside a block's feed-forward part. By default, four
                              times hidden.
                          norm:
                            description: 'LayerNorm before or after each part of a block, or RMSNorm before
                              it. Default: "pre".'
                            enum:
                            - pre
                            - post
                            - rms
                            type: string
                          dropout:
                            description: 'Of hidden values and of attention. Default: 0.1.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          maxPositions:
                            description: 'The longest sample that the model can ever take. Default: 512.'
                            maximum: 1048576
                            minimum: 3
                            type: integer
                          vocabulary:
                            maximum: 4194304
                            minimum: 8
                            type: integer
                            description: Its tokens, rounded up to 8. By default the tokenizer's, or for
                              shards 30,522.
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained, preset and layers
                          rule: '[has(self.pretrained), has(self.preset), has(self.layers)].exists_one(given,
                            given)'
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      data:
                        description: Text, labelled texts, or shards that are tokenized and masked already.
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A file, folder or glob, under the storage root or as a URL such
                              as s3://bucket/data.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several of them.
                          shards:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A folder or glob of HDF5 files. Those with `test` in their names
                              are to validate on.
                          synthetic:
                            description: Random tokens, for measuring speed.
                            properties:
                              samples:
                                description: 'Samples in an epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              vocabulary:
                                description: 'Tokens that a model with no tokenizer has. Default: 30522.'
                                maximum: 4194304
                                minimum: 256
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Data of the same kind as path, to validate on.
                          sequenceLength:
                            description: 'Tokens in a sample, with its first and last. Shards have their
                              own. Default: 128.'
                            maximum: 1048576
                            minimum: 3
                            type: integer
                          textField:
                            description: 'The field of a record, or the column of a table, that holds
                              its text. Default: "text".'
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          maskRate:
                            description: 'The part of a sample''s tokens to predict. Shards have their
                              own. Default: 0.15.'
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
                        description: A folder, or a model on the hub. By default the pretrained model's,
                          or for text BERT's.
                      classify:
                        description: Learn each text's label, in place of its masked tokens.
                        properties:
                          labelField:
                            description: 'The field or column that holds the label. Default: "label".'
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          pairField:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: The one that holds a second text, where pairs are labelled.
                        type: object
                    required:
                    - model
                    - data
                    type: object
                  vit:
                    description: A vision transformer that learns the classes of images or volumes.
                    properties:
                      model:
                        description: A ViT, by preset or by sizes, or a Mix Transformer.
                        properties:
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
                          preset:
                            type: string
                            description: A size, by its usual name or by its weights.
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
                            description: SegFormer's Mix Transformer of this size, in place of a ViT.
                              It takes 2D images.
                          feedForward:
                            maximum: 262144
                            minimum: 1
                            type: integer
                            description: The width inside a block's feed-forward part. By default the
                              preset's, or 4 times hidden.
                          patch:
                            description: 'The side of the square or cube that makes a token. Default:
                              16.'
                            maximum: 1024
                            minimum: 1
                            type: integer
                          pooling:
                            description: 'What the head reads: a token of its own, or the mean of the
                              patches. Default: "classToken".'
                            enum:
                            - classToken
                            - mean
                            type: string
                          positions:
                            description: 'How a token knows its place. Default: "sinusoidal".'
                            enum:
                            - sinusoidal
                            - learned
                            type: string
                          dropout:
                            description: 'Of hidden values. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of preset, layers and mit
                          rule: '[has(self.preset), has(self.layers), has(self.mit)].exists_one(given,
                            given)'
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      data:
                        description: A folder with a folder for each class, or arrays.
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: The folder, or a .npy or .npz file. `set.npz#name` is one of
                              its arrays.
                          labels:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: 'For arrays: the one of labels. By default, the only list in
                              the same .npz file.'
                          synthetic:
                            description: Random values, for measuring speed. Each has a label of its own,
                              so they can be learnt.
                            properties:
                              samples:
                                description: 'Samples in an epoch. Default: 1000000.'
                                maximum: 1099511627776
                                minimum: 1
                                type: integer
                              classes:
                                description: 'Classes that the model tells apart. Default: 20.'
                                maximum: 1000000
                                minimum: 2
                                type: integer
                            type: object
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Data of the same kind, to validate on.
                          validationLabels:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Its labels, if it is an array.
                          size:
                            description: 'Height and width, or depth, height and width. Images are resized
                              to it; arrays have it. Default: [224, 224].'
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
                            description: By default 3, or 1 for a volume. Image files can be read as 1
                              or 3.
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
                            description: How images are varied in training. By default in all four ways,
                              and arrays in none.
                          classFraction:
                            description: 'The part of the classes to use, the first by name. Default:
                              1.0.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          imageFraction:
                            description: 'The part of each class''s samples to train on, the first by
                              name. Default: 1.0.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          broken:
                            description: 'Whether a file that can''t be read fails the job, or is left
                              out with a warning. Default: "refuse".'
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
                    description: The next values of a column of a table. By default its schedule is oneCycle.
                    properties:
                      data:
                        description: A table with a row for each point in time.
                        properties:
                          path:
                            description: A CSV or Parquet file, under the storage root or as a URL such
                              as s3://bucket/data.csv.
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          target:
                            description: The column to forecast. Its own past is always an input.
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
                            description: The other columns to learn from. By default, all but the time.
                          categories:
                            description: Columns whose numbers stand for categories. Columns of words
                              always do.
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
                            description: The column that orders the rows. By default the first of dates,
                              or else the file's order.
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A second table, to validate on.
                          validationFrom:
                            maxLength: 64
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Validate on the rows from this time on, such as "2014-01-01".
                          validationFraction:
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            description: Validate on this last part of the rows. With none of these three,
                              it is 0.2.
                            maximum: 1
                          missing:
                            description: 'An input that is missing repeats the one before, or its windows
                              are left out, or the job fails. A missing target is never learnt or scored.
                              Default: "fill".'
                            enum:
                            - fill
                            - skip
                            - refuse
                            type: string
                          missingValues:
                            description: Numbers that stand for a missing one in any column, such as -999.
                            items:
                              type: number
                            maxItems: 32
                            type: array
                          missingTargets:
                            description: The same, in the target alone, such as 0.
                            items:
                              type: number
                            maxItems: 32
                            type: array
                          gaps:
                            description: 'Where rows are missing in time: no window crosses the gap, or
                              they count as rows of missing values, or the rows count as neighbours, or
                              the job fails. Default: "split".'
                            enum:
                            - split
                            - fill
                            - ignore
                            - refuse
                            type: string
                          dateOrder:
                            enum:
                            - dayFirst
                            - monthFirst
                            - yearFirst
                            type: string
                            description: For dates such as 01/02/24, if the file leaves it open.
                          decimal:
                            enum:
                            - point
                            - comma
                            type: string
                            description: For numbers such as 1,234, if the file leaves it open.
                        required:
                        - path
                        - target
                        type: object
                        x-kubernetes-validations:
                        - message: give only one of validationPath, validationFrom and validationFraction
                          rule: '[has(self.validationPath), has(self.validationFrom), has(self.validationFraction)].filter(given,
                            given).size() <= 1'
                      window:
                        description: 'The rows that a forecast is made from. Default: 24.'
                        maximum: 100000
                        minimum: 1
                        type: integer
                      horizon:
                        description: 'The rows that it forecasts. Default: 1.'
                        maximum: 10000
                        minimum: 1
                        type: integer
                      model:
                        description: LSTMs on top of each other, and a linear layer on their last step.
                        properties:
                          widths:
                            description: 'The width of each LSTM. Default: [32, 16].'
                            items:
                              maximum: 65536
                              minimum: 1
                              type: integer
                            maxItems: 32
                            minItems: 1
                            type: array
                          dropout:
                            description: 'Of each LSTM''s output. Default: 0.0.'
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                        type: object
                    required:
                    - data
                    type: object
                  vlm:
                    description: A vision encoder, a connector and a Llama-, Mistral- or Qwen-style language
                      model.
                    properties:
                      vision:
                        description: 'The vision encoder: a pretrained DINOv2, ViT, CLIP, SigLIP or BLIP-2,
                          or a ViT by sizes.'
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A model's folder, or its name on the Hugging Face hub. HF_TOKEN
                              is its token.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A branch, tag or commit on the hub. A run keeps to the commit
                              that it began with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
                          imageSize:
                            maximum: 8192
                            minimum: 1
                            type: integer
                            description: The side that images are resized to. By default 224, or the one
                              that the encoder needs.
                          patch:
                            description: 'For one by sizes: the side of the square that makes a token.
                              Default: 16.'
                            maximum: 1024
                            minimum: 1
                            type: integer
                          trainPositions:
                            description: 'Train its position embeddings, though the rest of it is frozen.
                              Default: false.'
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of pretrained and layers
                          rule: '[has(self.pretrained), has(self.layers)].exists_one(given, given)'
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      connector:
                        description: 'What turns an image''s features into the language model''s tokens.
                          pretrained and the sizes are a Q-Former''s: that of a BLIP-2, or by default
                          one as large as BERT-base.'
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A model's folder, or its name on the Hugging Face hub. HF_TOKEN
                              is its token.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A branch, tag or commit on the hub. A run keeps to the commit
                              that it began with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
                          type:
                            description: 'The first two make a token of each patch, and a Q-Former one
                              of each of its queries. Default: "mlp".'
                            enum:
                            - mlp
                            - linear
                            - qformer
                            type: string
                          queries:
                            description: 'For a Q-Former that is not pretrained. Default: 32.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                        type: object
                        x-kubernetes-validations:
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of heads
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % self.heads ==
                            0'
                      language:
                        description: A pretrained model, or a Llama-style decoder with random weights,
                          by preset or by sizes.
                        properties:
                          pretrained:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A model's folder, or its name on the Hugging Face hub. HF_TOKEN
                              is its token.
                          revision:
                            maxLength: 256
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A branch, tag or commit on the hub. A run keeps to the commit
                              that it began with.
                          layers:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Transformer blocks.
                          hidden:
                            maximum: 65536
                            minimum: 2
                            type: integer
                            description: The width of the model.
                          heads:
                            maximum: 1024
                            minimum: 1
                            type: integer
                            description: Attention heads.
                          preset:
                            type: string
                            description: A size, by the weights in its blocks.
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
                        - message: give layers, hidden and heads together
                          rule: has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)
                        - fieldPath: .hidden
                          message: must be a multiple of twice the heads, as rotary positions turn pairs
                            of a head's values
                          rule: '!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads)
                            == 0'
                      freeze:
                        description: 'The parts that are not trained. The connector is its qformer, queries
                          and projection. Default: ["vision"].'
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
                        description: Train a low-rank addition to some matrices, and leave the model's
                          own weights as they are.
                        properties:
                          rank:
                            description: 'The rank of each addition. Default: 8.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          alpha:
                            description: 'An addition is scaled by alpha over rank. Default: 16.0.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          dropout:
                            description: 'Of an addition''s input. Default: 0.0.'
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
                            description: The layers' last names, such as q_proj. By default, all linear
                              layers but the output's.
                        type: object
                      data:
                        description: Conversations about images and videos, as JSON or JSON Lines.
                        properties:
                          path:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: A file, folder or glob, under the storage root or as a URL such
                              as s3://bucket/data.
                          paths:
                            items:
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                            description: Several of them.
                          validationPath:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Data of the same kind, to validate on.
                          mediaRoot:
                            maxLength: 1024
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: Where the records' paths start. By default, at the folder of
                              the file that has them.
                          sequenceLength:
                            description: 'Tokens in a sample, with its images''. A longer one is cut,
                              but never inside an image. Default: 2048.'
                            maximum: 16777216
                            minimum: 2
                            type: integer
                          frames:
                            description: 'The most frames that are taken of a video, evenly spaced. Default:
                              32.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          augment:
                            description: 'How images are varied in training. Default: ["crop", "flip"].'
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
                            description: A Jinja chat template, in place of the tokenizer's own.
                        type: object
                        x-kubernetes-validations:
                        - message: give exactly one of path and paths
                          rule: '[has(self.path), has(self.paths)].exists_one(given, given)'
                      tokenizer:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: A folder, or a model on the hub. By default the language model's,
                          or else bytes.
                    required:
                    - vision
                    - language
                    - data
                    type: object
                  custom:
                    description: A workload of your own.
                    properties:
                      class:
                        description: As module:Class. It is a subclass of deepspeed_trainer.contracts.Workload.
                        maxLength: 256
                        pattern: ^[\w.]+:\w+$
                        type: string
                      folder:
                        description: 'Where to look for the module, after the image''s own. It starts
                          at the storage root. Default: ".".'
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                      options:
                        description: Given to the class as they are.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - class
                    type: object
                  engine:
                    description: 'What runs a step. torch is plain DistributedDataParallel with autocast.
                      chunked moves the model between GPU, host and disk, and so trains one that is larger
                      than memory. Default: "deepspeed".'
                    enum:
                    - deepspeed
                    - torch
                    - chunked
                    type: string
                  seed:
                    description: 'Decides the first weights, the order of the samples and all other chance.
                      Default: 0.'
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  initFrom:
                    maxLength: 1024
                    minLength: 1
                    pattern: ^[^\x00]*$
                    type: string
                    description: Start from the weights in another run's folder, checkpoint or export.
                  globalBatchSize:
                    description: 'Samples in a step, over all ranks. The ranks need not divide it. Default:
                      32.'
                    maximum: 16777216
                    minimum: 1
                    type: integer
                  microBatchSize:
                    minimum: 1
                    type: integer
                    description: The most samples that a rank takes at once. By default, its whole share
                      of a step.
                  precision:
                    description: 'auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on
                      a CPU. Default: "auto".'
                    enum:
                    - auto
                    - fp32
                    - bf16
                    - fp16
                    type: string
                  optimizer:
                    description: How the weights are updated.
                    properties:
                      name:
                        description: 'The algorithm. lamb and adafactor work on whole matrices, so they
                          need ZeRO stage 0. Default: "adamw".'
                        enum:
                        - adamw
                        - adam
                        - lamb
                        - adafactor
                        type: string
                      lr:
                        description: 'The learning rate, at the peak of the schedule. Default: 0.0003.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      betas:
                        description: 'The decay rates of the two averages. adafactor has its own. Default:
                          [0.9, 0.999].'
                        items:
                          exclusiveMaximum: true
                          minimum: 0
                          type: number
                          maximum: 1
                        maxItems: 2
                        minItems: 2
                        type: array
                      eps:
                        description: 'Added to the denominator. adafactor has its own. Default: 1e-08.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      weightDecay:
                        description: 'Decay of all weights but biases and norms. adam adds it to the gradient.
                          Default: 0.01.'
                        minimum: 0
                        type: number
                      gradientClipping:
                        description: 'The largest norm of the whole gradient. 0 turns clipping off. Default:
                          1.0.'
                        minimum: 0
                        type: number
                      lrScales:
                        description: A weight takes the first of these that matches its name.
                        items:
                          description: Some weights' own learning rate.
                          properties:
                            match:
                              description: The weights' names, where * stands for any characters.
                              maxLength: 256
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            scale:
                              description: What their learning rate is multiplied by.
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
                        description: 'For lamb: the least that a step is scaled by. Default: 0.01.'
                        minimum: 0
                        type: number
                      maxTrust:
                        description: 'For lamb: the most that a step is scaled by. Default: 10.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      biasCorrection:
                        description: 'For lamb: whether the averages are corrected for starting at zero.
                          Default: true.'
                        type: boolean
                    type: object
                  schedule:
                    description: How the learning rate changes. It follows the steps or the clock, as
                      its spans do.
                    properties:
                      name:
                        description: 'What it does after the warm-up. Default: "constant".'
                        enum:
                        - constant
                        - linear
                        - cosine
                        - exponential
                        - step
                        - oneCycle
                        type: string
                      warmup:
                        description: How long it rises. By default it does not, or under oneCycle for
                          a fifth of the horizon.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: A part of the run's length.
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
                        description: How it rises. By default linear, or under oneCycle cosine.
                      startLr:
                        minimum: 0
                        type: number
                        description: Where the warm-up begins. By default 0, or under oneCycle a 25th
                          of the peak.
                      minLr:
                        minimum: 0
                        type: number
                        description: Where the decay ends. By default 0, or under oneCycle a 10,000th
                          of startLr.
                      horizon:
                        description: When linear, cosine and oneCycle reach minLr, and then stay there.
                          By default, at stop.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      rate:
                        description: 'For exponential and step: what it is multiplied by in each `every`.
                          Default: 0.9.'
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      every:
                        description: For exponential and step. By default, an epoch.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: A part of the run's length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      peakMomentum:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: If given, the first beta moves against the learning rate, and is
                          this at the peak.
                        maximum: 1
                    type: object
                  lossScale:
                    description: For fp16. A step whose gradient overflows is skipped, and the scale is
                      halved.
                    properties:
                      initial:
                        description: 'The first scale. Default: 65536.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      dynamic:
                        description: 'If false, it stays the first scale. Default: true.'
                        type: boolean
                      window:
                        description: 'It is doubled after this many steps with no overflow. Default: 1000.'
                        minimum: 1
                        type: integer
                      hysteresis:
                        description: 'It is first halved at this many overflows since it last grew. Default:
                          2.'
                        minimum: 1
                        type: integer
                      minimum:
                        description: 'Its floor. Default: 1.0.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                    type: object
                  stop:
                    description: 'When training ends: steps, epochs or time, whichever comes first.'
                    properties:
                      steps:
                        minimum: 1
                        type: integer
                        description: Optimizer steps.
                      epochs:
                        minimum: 1
                        type: integer
                        description: Passes over the data.
                      time:
                        maxLength: 32
                        pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                        type: string
                        description: Time spent training, such as 90m or 1h30m. Time between attempts
                          does not count.
                    type: object
                    x-kubernetes-validations:
                    - message: give steps, epochs or time
                      rule: has(self.steps) || has(self.epochs) || has(self.time)
                  loader:
                    description: How samples reach a step.
                    properties:
                      shuffle:
                        description: 'Whether each epoch takes them in an order of its own. Default: true.'
                        type: boolean
                      groupByLength:
                        description: 'Put samples of like length in one step, which saves padding. Default:
                          false.'
                        type: boolean
                      workers:
                        description: 'Threads in each rank that make batches ahead. With 0, the loop makes
                          them itself. Default: 1.'
                        maximum: 64
                        minimum: 0
                        type: integer
                    type: object
                  validation:
                    description: Measuring the model on data that it does not train on. It is also done
                      at the end.
                    properties:
                      holdOut:
                        exclusiveMaximum: true
                        exclusiveMinimum: true
                        type: number
                        description: The fraction of the samples to keep for it, if the workload has no
                          validation data.
                        minimum: 0
                        maximum: 1
                      every:
                        description: By default, each tenth of the run.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                          fraction:
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            description: A part of the run's length.
                            minimum: 0
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs, time or fraction
                          rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                      dense:
                        description: More validations at the start and the end of the run.
                        properties:
                          every:
                            description: The cadence there.
                            properties:
                              steps:
                                minimum: 1
                                type: integer
                                description: Optimizer steps.
                              epochs:
                                minimum: 1
                                type: integer
                                description: Passes over the data.
                              time:
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                                type: string
                                description: Time spent training, such as 90m or 1h30m. Time between attempts
                                  does not count.
                              fraction:
                                exclusiveMinimum: true
                                maximum: 1
                                type: number
                                description: A part of the run's length.
                                minimum: 0
                            type: object
                            x-kubernetes-validations:
                            - message: give steps, epochs, time or fraction
                              rule: has(self.steps) || has(self.epochs) || has(self.time) || has(self.fraction)
                          first:
                            description: 'The fraction of the run that counts as its start. Default: 0.1.'
                            maximum: 1
                            minimum: 0
                            type: number
                          last:
                            description: 'The fraction of the run that counts as its end. Default: 0.1.'
                            maximum: 1
                            minimum: 0
                            type: number
                        required:
                        - every
                        type: object
                      batchSize:
                        minimum: 1
                        type: integer
                        description: The most samples that a rank takes at once. By default, as in training.
                      limit:
                        minimum: 1
                        type: integer
                        description: Use only this many samples, evenly spaced and the same each time.
                    type: object
                  earlyStop:
                    description: Ending a run that is going nowhere. A loss that is not finite always
                      fails it as Diverged.
                    properties:
                      patience:
                        minimum: 1
                        type: integer
                        description: Succeed as NoImprovement after this many validations in a row with
                          no better loss.
                      minImprovement:
                        description: 'A loss is better only if it is lower than the best by more than
                          this. Default: 0.0.'
                        minimum: 0
                        type: number
                      validationLimit:
                        description: Fail as ValidationLossTooHigh if the model has not learnt enough.
                        properties:
                          loss:
                            description: The highest validation loss that is allowed.
                            type: number
                          after:
                            description: From when.
                            properties:
                              steps:
                                minimum: 1
                                type: integer
                                description: Optimizer steps.
                              epochs:
                                minimum: 1
                                type: integer
                                description: Passes over the data.
                              time:
                                maxLength: 32
                                pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                                type: string
                                description: Time spent training, such as 90m or 1h30m. Time between attempts
                                  does not count.
                              fraction:
                                exclusiveMinimum: true
                                maximum: 1
                                type: number
                                description: A part of the run's length.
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
                        description: 'Fail as LossScaleCollapsed after this many skipped steps with fp16''s
                          scale at its floor. Default: 100.'
                        minimum: 1
                        type: integer
                    type: object
                  checkpoint:
                    description: When the run is saved. It is also saved at its end, and when it is asked
                      to stop.
                    properties:
                      every:
                        description: Steps, epochs or time, whichever comes first. By default, 15 minutes.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      keep:
                        description: 'How many of the newest checkpoints stay. Default: 2.'
                        minimum: 1
                        type: integer
                      background:
                        description: 'Copy it to host memory, where there is room, and write it while
                          training goes on. Default: true.'
                        type: boolean
                    type: object
                  export:
                    description: Writing the model for use elsewhere. That is always done at the end.
                    properties:
                      at:
                        description: Fractions of the run at which it is done too.
                        items:
                          exclusiveMaximum: true
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                          maximum: 1
                        maxItems: 100
                        type: array
                      best:
                        description: 'Also keep the model that had the lowest validation loss. Default:
                          false.'
                        type: boolean
                      precision:
                        description: 'Of the weights written. Default: "fp32".'
                        enum:
                        - fp32
                        - bf16
                        - fp16
                        type: string
                    type: object
                  logging:
                    description: What is recorded besides metrics.jsonl, which has every step.
                    properties:
                      tensorboard:
                        description: 'Write TensorBoard''s events to the run''s folder. Default: false.'
                        type: boolean
                      wandb:
                        description: Weights & Biases. It reads WANDB_API_KEY and its other variables
                          from spec.env.
                        properties:
                          project:
                            description: The project.
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                          entity:
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: The team or user.
                          name:
                            maxLength: 128
                            minLength: 1
                            pattern: ^[^\x00]*$
                            type: string
                            description: The run's name. By default, that of its folder.
                          offline:
                            description: 'Write to the run''s folder only, for `wandb sync`. Default:
                              false.'
                            type: boolean
                        required:
                        - project
                        type: object
                      every:
                        description: How often the trackers get a step. By default, every 10. They get
                          every validation.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      histograms:
                        description: How often they get histograms of the weights and gradients. By default,
                          never.
                        properties:
                          steps:
                            minimum: 1
                            type: integer
                            description: Optimizer steps.
                          epochs:
                            minimum: 1
                            type: integer
                            description: Passes over the data.
                          time:
                            maxLength: 32
                            pattern: ^([0-9]+(\.[0-9]+)?[smhd])+$
                            type: string
                            description: Time spent training, such as 90m or 1h30m. Time between attempts
                              does not count.
                        type: object
                        x-kubernetes-validations:
                        - message: give steps, epochs or time
                          rule: has(self.steps) || has(self.epochs) || has(self.time)
                      samples:
                        description: 'For debugging: add the samples that each rank took to each line
                          of metrics.jsonl. Default: false.'
                        type: boolean
                    type: object
                  profile:
                    description: Look closely at some steps, which slows them. `dsjob report` draws what
                      is found.
                    properties:
                      steps:
                        description: Their numbers, from 1.
                        items:
                          minimum: 1
                          type: integer
                        maxItems: 100
                        minItems: 1
                        type: array
                      ranks:
                        description: 'The ranks that do it. Default: [0].'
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
                    description: How the work is shared among the ranks.
                    properties:
                      zero:
                        maximum: 3
                        minimum: 0
                        type: integer
                        description: 'The ZeRO stage: 1 shards the optimizer''s state, 2 the gradients
                          too, 3 the weights too. By default the one that the other settings need, or
                          else the quickest that fits.'
                      tensor:
                        description: 'How many ranks share each matrix, and work on the same samples.
                          Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      sequence:
                        description: 'For vit: how many ranks share each sample''s tokens, by DeepSpeed''s
                          Ulysses. Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        description: 'For gpt and vlm: how many stages the layers are cut into. It needs
                          ZeRO stage 0 or 1. Default: 1.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      partition:
                        description: 'What the stages have about as much of: estimated FLOPs, weights,
                          or layers. Default: "cost".'
                        enum:
                        - cost
                        - parameters
                        - uniform
                        type: string
                      shardGroupSize:
                        maximum: 262144
                        minimum: 1
                        type: integer
                        description: Keep a second copy of the weights in each group of this many ranks,
                          such as a worker's, and gather from that where it is fresh. It needs ZeRO stage
                          3.
                    type: object
                  offload:
                    description: What leaves the GPU between uses.
                    properties:
                      optimizer:
                        description: 'Where the optimizer''s state is kept, and updated. nvme needs ZeRO
                          stage 3. Default: "none".'
                        enum:
                        - none
                        - cpu
                        - nvme
                        type: string
                      parameters:
                        description: 'Where the weights are kept. It needs ZeRO stage 3. Default: "none".'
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
                        description: 'For nvme: a folder on a fast disk of each worker, which spec.volumeMounts
                          can give.'
                    type: object
                  chunks:
                    description: Where the chunked engine keeps the model's state. Sizes are such as 512Mi
                      or 1.5G.
                    properties:
                      gpuMemory:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: The most that chunks take of each GPU. By default, what the first
                          step leaves free.
                      hostMemory:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: The most that they take of a worker's memory. By default, what its
                          limit leaves free.
                      path:
                        maxLength: 1024
                        minLength: 1
                        pattern: ^[^\x00]*$
                        type: string
                        description: A folder on a fast disk of each worker, for the rest. Without it
                          no disk is used.
                      diskSpace:
                        maxLength: 20
                        pattern: ^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$
                        type: string
                        description: The most that a worker's chunks take there. By default, all that
                          is free.
                      offloadActivations:
                        description: 'Keep activations in host memory until the backward pass, or with
                          no GPU in `path`. Default: false.'
                        type: boolean
                    type: object
                  activationCheckpointing:
                    description: 'Compute each block''s activations again in the backward pass, to save
                      their memory. Default: false.'
                    type: boolean
                  compile:
                    description: 'Use torch.compile. It needs a compiler in the image, and slows the first
                      steps. Default: false.'
                    type: boolean
                  deterministic:
                    description: 'Use only kernels that give the same bits each time. It is slower on
                      a GPU. Default: false.'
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
              command:
                items:
                  pattern: ^[^\x00]*$
                  type: string
                minItems: 1
                type: array
                description: Your own program. As in a pod, no shell reads it. It may begin with deepspeed
                  or torchrun.
              args:
                items:
                  pattern: ^[^\x00]*$
                  type: string
                type: array
                description: Added to the command.
              launch:
                description: 'The command runs once for each rank, or once on each worker and starts the
                  ranks itself. Default: "perRank".'
                enum:
                - perRank
                - perWorker
                type: string
              deepspeed:
                type: object
                description: A DeepSpeed config. A command finds its file in DSJOB_DEEPSPEED_CONFIG. With
                  train, its values must agree with train's, or be "auto".
                x-kubernetes-preserve-unknown-fields: true
              deepspeedText:
                maxLength: 65536
                type: string
                description: The same, as JSON text.
              image:
                maxLength: 512
                pattern: ^\S+$
                type: string
                description: It needs Python 3.10 or later as python3. By default, the chart's trainer
                  image.
              code:
                description: Files to unpack at /dsjob/code on every worker, which is then the default
                  workingDir.
                properties:
                  secretName:
                    description: A Secret with the key code-v1.tar.xz. `dsjob submit --code` makes one.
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
                description: As in a pod.
              env:
                items:
                  description: An environment variable, as in a pod.
                  properties:
                    name:
                      description: Its name.
                      pattern: ^[ -<>-~]+$
                      type: string
                    value:
                      pattern: ^[^\x00]*$
                      type: string
                      description: Its value. $(NAME) stands for an earlier variable, and $$ for a dollar
                        sign.
                    valueFrom:
                      type: object
                      description: Where its value comes from, as in a pod.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                type: array
                description: As in a pod.
              envFrom:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: As in a pod.
              resources:
                description: What each worker asks for, beside its GPUs.
                properties:
                  requests:
                    type: object
                    description: As in a pod.
                    x-kubernetes-preserve-unknown-fields: true
                  limits:
                    type: object
                    description: As in a pod.
                    x-kubernetes-preserve-unknown-fields: true
                  claims:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    description: As in a pod. The claims themselves go in workerTemplate.spec.resourceClaims.
                type: object
              volumes:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: As in a pod. Only workers get them.
              volumeMounts:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: As in a pod.
              workerTemplate:
                description: Merged over the pod that the operator makes, whose container is named main.
                properties:
                  metadata:
                    description: Added to the pod's own.
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                        description: The pod's labels.
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                        description: The pod's annotations.
                    type: object
                  spec:
                    type: object
                    description: Any fields of a pod's spec.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              launcherTemplate:
                description: Merged over the pod that the operator makes, whose container is named main.
                properties:
                  metadata:
                    description: Added to the pod's own.
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                        description: The pod's labels.
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                        description: The pod's annotations.
                    type: object
                  spec:
                    type: object
                    description: Any fields of a pod's spec.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              metrics:
                description: How the job is measured.
                properties:
                  hook:
                    description: 'Watch a command''s DeepSpeed engine, for its metrics, its progress and
                      hang detection. Default: true.'
                    type: boolean
                  peakTflops:
                    exclusiveMinimum: true
                    maximum: 1000000
                    type: number
                    description: What one rank's device can do at best, for MFU. By default from a table
                      of GPUs.
                    minimum: 0
                  lingerSeconds:
                    description: 'When the job is over, a worker waits this long at most for one last
                      scrape, with its GPUs. Default: 0.'
                    maximum: 600
                    minimum: 0
                    type: integer
                type: object
              scheduling:
                description: How the job's pods are admitted.
                properties:
                  provider:
                    enum:
                    - volcano
                    - coscheduling
                    - kueue
                    type: string
                    description: What admits all pods together. Kueue's queue-name label on the job implies
                      kueue.
                  queue:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: Volcano's Queue, or Kueue's LocalQueue.
                  priorityClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: The PriorityClass of all the job's pods.
                type: object
                x-kubernetes-validations:
                - fieldPath: .queue
                  message: needs the provider volcano or kueue
                  rule: '!has(self.queue) || (has(self.provider) && self.provider != ''coscheduling'')'
              runPolicy:
                description: The job's life cycle.
                properties:
                  suspend:
                    description: 'Stop the ranks gracefully and remove the pods. Set it back to false
                      to go on. Default: false.'
                    type: boolean
                  backoffLimit:
                    description: 'How many failed attempts are tried again. Evictions don''t count. Default:
                      3.'
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  failureRules:
                    description: The first rule that matches a failure decides what follows it.
                    items:
                      description: What to do about a failure that has one of these reasons and one of
                        these exit codes.
                      properties:
                        action:
                          description: Retry counts against backoffLimit, and RetryUncounted does not.
                          enum:
                          - Fail
                          - Retry
                          - RetryUncounted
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
                            - HostOutOfMemory
                            - InvalidData
                            - InvalidSpec
                            - LaunchError
                            - LossScaleCollapsed
                            - NestedLaunch
                            - NodeLost
                            - OutputConflict
                            - PodFailed
                            - ProgramError
                            - SharedMemoryFull
                            - StorageFull
                            - StorageNotShared
                            - StorageNotWritable
                            - UnusableImage
                            - ValidationLossTooHigh
                            type: string
                          maxItems: 32
                          minItems: 1
                          type: array
                          description: As in status.lastFailure.reason. By default, any.
                        exitCodes:
                          items:
                            maximum: 255
                            minimum: 1
                            type: integer
                          maxItems: 255
                          minItems: 1
                          type: array
                          description: Of the rank or pod that failed; a signal gives 128 plus its number.
                            By default, any.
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
                    description: The job fails after this long in all, not counting time Queued or Suspended.
                  startDeadlineSeconds:
                    maximum: 315360000
                    minimum: 1
                    type: integer
                    description: The job fails if a start or restart takes this long, not counting time
                      Queued.
                  gracePeriodSeconds:
                    description: 'How long the ranks get to save and end after SIGTERM. Default: 30.'
                    maximum: 86400
                    minimum: 0
                    type: integer
                  hangTimeoutSeconds:
                    description: 'The least silence that can count as a hang. Slow or new phases get more.
                      0 turns it off. Default: 120.'
                    maximum: 315360000
                    minimum: 0
                    type: integer
                  warmSpares:
                    description: 'Keep a process on each worker with the heavy imports done, so that ranks
                      start at once. Default: true.'
                    type: boolean
                  ttlSecondsAfterFinished:
                    maximum: 315360000
                    minimum: 0
                    type: integer
                    description: The job is deleted this long after it finished.
                  cleanPodPolicy:
                    description: 'Which pods go when the job finishes. Pods that have ended hold logs,
                      and no GPU. Default: "Running".'
                    enum:
                    - Running
                    - All
                    type: string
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
            - rule: self.?deepspeed.hasValue() == oldSelf.?deepspeed.hasValue() && (!self.?deepspeed.hasValue()
                || self.deepspeed == oldSelf.deepspeed)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .deepspeed
            - rule: self.?deepspeedText.hasValue() == oldSelf.?deepspeedText.hasValue() && (!self.?deepspeedText.hasValue()
                || self.deepspeedText == oldSelf.deepspeedText)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .deepspeedText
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
            - rule: self.?runPolicy.?backoffLimit.hasValue() == oldSelf.?runPolicy.?backoffLimit.hasValue()
                && (!self.?runPolicy.?backoffLimit.hasValue() || self.runPolicy.backoffLimit == oldSelf.runPolicy.backoffLimit)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.backoffLimit
            - rule: self.?runPolicy.?failureRules.hasValue() == oldSelf.?runPolicy.?failureRules.hasValue()
                && (!self.?runPolicy.?failureRules.hasValue() || self.runPolicy.failureRules == oldSelf.runPolicy.failureRules)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.failureRules
            - rule: self.?runPolicy.?gracePeriodSeconds.hasValue() == oldSelf.?runPolicy.?gracePeriodSeconds.hasValue()
                && (!self.?runPolicy.?gracePeriodSeconds.hasValue() || self.runPolicy.gracePeriodSeconds
                == oldSelf.runPolicy.gracePeriodSeconds)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.gracePeriodSeconds
            - rule: self.?runPolicy.?hangTimeoutSeconds.hasValue() == oldSelf.?runPolicy.?hangTimeoutSeconds.hasValue()
                && (!self.?runPolicy.?hangTimeoutSeconds.hasValue() || self.runPolicy.hangTimeoutSeconds
                == oldSelf.runPolicy.hangTimeoutSeconds)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.hangTimeoutSeconds
            - rule: self.?runPolicy.?warmSpares.hasValue() == oldSelf.?runPolicy.?warmSpares.hasValue()
                && (!self.?runPolicy.?warmSpares.hasValue() || self.runPolicy.warmSpares == oldSelf.runPolicy.warmSpares)
              message: 'can''t be changed: delete the job and apply it again'
              fieldPath: .runPolicy.warmSpares
          status:
            description: What has become of the job.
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
                description: Where the job is in its life. Succeeded and Failed are final.
              reason:
                description: Why it is in this phase, in a word.
                type: string
              message:
                description: Why it is in this phase, in a sentence.
                type: string
              conditions:
                description: For `kubectl wait --for=condition=Succeeded`.
                items:
                  description: A standard Kubernetes condition.
                  properties:
                    type:
                      description: Running, Suspended, Succeeded or Failed.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in a word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The metadata.generation that it speaks of.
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
                description: The metadata.generation that this status speaks of.
              workers:
                description: Workers that are running now.
                type: integer
              progress:
                description: The latest step, a few seconds late.
                properties:
                  loss:
                    type: number
                    description: The last step's loss.
                  validationLoss:
                    type: number
                    description: The last validation's loss.
                  tflops:
                    type: number
                    description: Model TFLOPS, summed over the ranks.
                  samplesPerSecond:
                    type: number
                    description: Throughput, summed over the ranks.
                  step:
                    description: Steps finished.
                    type: integer
                  totalSteps:
                    type: integer
                    description: The step at which the job stops, where that is known.
                  memoryBytes:
                    type: integer
                    description: The most that a rank has needed of its GPU, or that one without a GPU
                      holds of the host's.
                  keptSeconds:
                    type: number
                    description: Time in steps, not counting those that a fault undid.
                  firstStep:
                    type: integer
                    description: 'For a command: the step from which keptSeconds counts.'
                  slowRank:
                    type: integer
                    description: A rank that is steadily slower than its peers.
                  slowRatio:
                    type: number
                    description: How many times their time it takes.
                required:
                - step
                type: object
              restarts:
                description: Times that the ranks were started again after a fault.
                type: integer
              restartsByReason:
                additionalProperties:
                  type: integer
                type: object
                description: The same, by the fault's reason.
              goodput:
                type: number
                description: The time in steps that were kept, over the time with running workers.
              lastFailure:
                description: The latest failure, whether it was tried again or not.
                properties:
                  reason:
                    description: The cause, in a word.
                    type: string
                  message:
                    description: The cause, in a sentence.
                    type: string
                  rank:
                    type: integer
                    description: The rank that failed.
                  exitCode:
                    type: integer
                    description: Its exit code, or its pod's.
                  pod:
                    type: string
                    description: Where it ran.
                  node:
                    type: string
                    description: Where that pod ran.
                  logTail:
                    type: string
                    description: Its last lines of output.
                required:
                - reason
                - message
                type: object
              result:
                description: What a job that succeeded has left. Its rates are medians over the steps.
                properties:
                  loss:
                    type: number
                    description: The last step's loss.
                  validationLoss:
                    type: number
                    description: The last validation's loss.
                  tflops:
                    type: number
                    description: Model TFLOPS, summed over the ranks.
                  samplesPerSecond:
                    type: number
                    description: Throughput, summed over the ranks.
                  output:
                    description: The run's folder, as the workers saw it.
                    type: string
                  steps:
                    type: integer
                    description: Steps finished.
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
                description: The operator's own bookkeeping. Programs should not rely on it.
                properties:
                  generation:
                    description: Each generation has a launcher of its own.
                    type: integer
                  oldestGeneration:
                    description: Workers made before this generation are no longer wanted.
                    type: integer
                  podsStarted:
                    description: Every pod of this generation has run, so one that is missing now is lost.
                    type: boolean
                  images:
                    description: Pinned at the first start, so that an upgrade never mixes versions inside
                      a job.
                    properties:
                      job:
                        description: What the launcher and the workers run.
                        type: string
                      runtime:
                        description: What brings them the launcher's and the agent's code.
                        type: string
                    required:
                    - job
                    - runtime
                    type: object
                  firstWorkers:
                    type: integer
                    description: spec.workers when the job began.
                  workers:
                    type: integer
                    description: spec.workers when this generation began.
                  members:
                    items:
                      type: integer
                    type: array
                    description: The workers that this generation uses, if not all.
                  unfitSince:
                    format: date-time
                    type: string
                    description: Since when an elastic job's running workers have not been those that
                      it uses.
                  standbyAt:
                    format: date-time
                    type: string
                    description: No worker that it does not use is made again until this time.
                  condemned:
                    items:
                      type: string
                    type: array
                    description: The uids of pods that we gave up on while they still looked alive.
                  attempts:
                    description: Attempts begun.
                    type: integer
                  retriesSpent:
                    description: Failures counted against backoffLimit.
                    type: integer
                  repeats:
                    description: Pods lost in a row for one reason, with no progress between.
                    type: integer
                  lostAtStep:
                    type: integer
                    description: The furthest step at which one was lost.
                  noticesSeen:
                    description: This launcher's notices that have become Events.
                    type: integer
                  setbacks:
                    description: Generations given up since the job last ran.
                    type: integer
                  notBefore:
                    format: date-time
                    type: string
                    description: No pod is made until this time.
                  holdingSince:
                    format: date-time
                    type: string
                    description: Since when the job has had room for only some of its workers.
                  waitingSince:
                    format: date-time
                    type: string
                    description: Since when the start deadline has been running.
                  activeSince:
                    format: date-time
                    type: string
                    description: Since when the active deadline has been running.
                  activeSeconds:
                    description: What it had counted before that.
                    type: integer
                  heldSince:
                    format: date-time
                    type: string
                    description: Since when it has had running workers.
                  heldSeconds:
                    description: For how long it had them before that.
                    type: integer
                  supported:
                    description: An earlier generation left the job's Service, Secret, NetworkPolicy and
                      PodGroup.
                    type: boolean
                  released:
                    description: They are gone.
                    type: boolean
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
