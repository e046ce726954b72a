# Teaches a small chat model to call tools. Its own template has none, so the job gives it one.
#   python examples/tool_calls.py >runs/tool-calls.jsonl
#   dsjob inspect examples/tool-calls.yaml --storage runs
#   dsjob run examples/tool-calls.yaml --storage runs
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: tool-calls}
spec:
  workers: 1
  storage: {claimName: runs}
  train:
    gpt:
      model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      lora: {rank: 8, alpha: 16}
      data:
        path: tool-calls.jsonl
        chatTemplate: |-
          {% if tools %}<|im_start|>system
          Tools: {{ tools | map(attribute='function') | list | tojson }}<|im_end|>
          {% endif %}
          {% for m in messages %}<|im_start|>{{ m.role }}
          {{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
          {% endfor %}
          {% if add_generation_prompt %}<|im_start|>assistant
          {% endif %}
    globalBatchSize: 4
    optimizer: {lr: 0.002}
    schedule: {name: cosine, warmup: {steps: 3}}
    stop: {epochs: 1.5}
