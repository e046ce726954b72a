# The namespaces to serve, with a Role in each. Empty: all of them, with a ClusterRole.
namespaces: []

crd:
  # Install and upgrade the CRD with the chart. `helm uninstall` leaves it, and so every job.
  install: true

rbac:
  # Give the holders of `view`, `edit` and `admin` the usual rights on DeepSpeedJobs.
  aggregate: true

operator:
  # Every job's pods also pull this image, for the init container that brings the runtime.
  image: localhost/dsjob-operator:0.1.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  # One leads, and the others wait for its Lease.
  replicas: 2
  logLevel: info
  # How often all jobs and pods are listed, to mend what a watch missed.
  resyncSeconds: 60
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

jobs:
  # For a job with no spec.image.
  image: localhost/dsjob-trainer:0.1.0
  # What spec.gpusPerWorker requests.
  gpuResourceName: nvidia.com/gpu
  # The user, group and fsGroup of jobs' pods. null leaves them to the image or to OpenShift.
  runAsUser: 1000
  # How long a job keeps nodes for only some of its workers before it may let go of them for
  # another job. docs/scheduling.md has the rules.
  holdSeconds: 60
  # Merged into all jobs' pods, below each job's own templates. For example:
  #   spec: {runtimeClassName: nvidia, imagePullSecrets: [{name: registry}]}
  podTemplate: {}
  networkPolicy:
    enabled: true
    # Who may read workers' /metrics, as NetworkPolicy peers.
    scrapers:
      - namespaceSelector: {}

monitoring:
  # These two are made only where the Prometheus Operator's CRDs exist. kube-prometheus-stack
  # heeds them only with its own label, such as `labels: {release: kube-prometheus-stack}`.
  podMonitor:
    # Without it, pods get prometheus.io/scrape annotations.
    enabled: true
    labels: {}
    interval: 15s
  prometheusRule:
    enabled: true
    labels: {}
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
    annotations: {}
    # By default the release's.
    namespace: ""
