# A Prometheus rule file. docs/tasks/monitoring.md explains what to do about each alert.
# Where Prometheus overrides honorLabels, the operator's series have the job's namespace in
# exported_namespace.
groups:
  - name: dsjob
    rules:
      - alert: DsjobFailed
        # The series lasts for 15 minutes after the job fails, and last_over_time bridges a failover.
        expr: |
          max by (namespace, exported_namespace, dsjob, reason) (
            last_over_time(dsjob_job_phase{phase="Failed"}[2m])
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} failed with {{ $labels.reason }}."
      - alert: DsjobQueuedTooLong
        expr: |
          max by (namespace, exported_namespace, dsjob) (last_over_time(dsjob_job_phase{phase="Queued"}[2m]))
          unless on (namespace, exported_namespace, dsjob) dsjob_job_phase{phase!="Queued"}
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} has been queued for 2 hours."
      - alert: DsjobStalled
        expr: |
          max by (namespace, exported_namespace, dsjob) (dsjob_job_step)
            == max by (namespace, exported_namespace, dsjob) (dsjob_job_step offset 15m)
          and on (namespace, exported_namespace, dsjob) dsjob_job_phase{phase!~"Succeeded|Failed|Suspended|Queued"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} has not completed a step for 30 minutes."
      - alert: DsjobNeverStepped
        expr: |
          max by (namespace, exported_namespace, dsjob) (dsjob_gpus_held) > 0
          and on (namespace, exported_namespace, dsjob) dsjob_job_phase{phase=~"Running|Restarting"}
          unless on (namespace, exported_namespace, dsjob) dsjob_job_step
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} holds {{ $value }} GPU(s), and has not completed a first step in 30 minutes."
      - alert: DsjobBadNode
        # The wait lets a job withdraw its blame, if its failure follows it to the next node.
        expr: max by (namespace, exported_namespace, dsjob, node, verdict) (last_over_time(dsjob_bad_node[2m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is {{ $labels.verdict }}, according to {{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }}."
      - alert: DsjobRestartLoop
        expr: |
          max by (namespace, exported_namespace, dsjob) (dsjob_job_restarts)
            - min by (namespace, exported_namespace, dsjob) (min_over_time(dsjob_job_restarts[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} restarted {{ $value }} times in 30 minutes."
      - alert: DsjobStraggler
        expr: max by (namespace, exported_namespace, dsjob, rank) (dsjob_slow_rank_ratio)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} takes {{ $value | humanize }} times as long as its peers."
      - alert: DsjobHostMemoryNearLimit
        expr: max by (namespace, dsjob) (dsjob_worker_memory_bytes / dsjob_worker_memory_limit_bytes) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.namespace }}/{{ $labels.dsjob }} is at {{ $value | humanizePercentage }} of its memory limit."
      - alert: DsjobGpuMemoryNearLimit
        expr: |
          max by (namespace, dsjob) (
            dsjob_memory_bytes{kind="device_peak"} / ignoring (kind) dsjob_device_capacity_bytes
          ) > 0.95
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "A rank of {{ $labels.namespace }}/{{ $labels.dsjob }} has needed {{ $value | humanizePercentage }} of its GPU's memory."
      - alert: DsjobLossNotFinite
        # Only NaN and the infinities differ from themselves by something other than 0.
        expr: |
          count by (namespace, exported_namespace, dsjob) (
            dsjob_loss - dsjob_loss != 0 or dsjob_job_phase{phase="Failed", reason="Diverged"}
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The loss of {{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} is NaN or infinite."
      - alert: DsjobCheckpointOld
        expr: max by (namespace, dsjob) (dsjob_checkpoint_age_seconds) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.dsjob }} has not saved a checkpoint for {{ $value | humanizeDuration }}."
      - alert: DsjobGpusIdle
        expr: max by (namespace, exported_namespace, dsjob) (dsjob_gpus_idle) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.dsjob }} holds {{ $value }} GPU(s) on which no rank runs."
      - alert: DsjobOperatorDown
        expr: absent(dsjob_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the dsjob operator is the leader, or none is scraped.
