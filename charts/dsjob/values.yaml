# The namespaces to serve, with a Role in each. Empty: all of them, with a ClusterRole.
namespaces: []

crd:
  # Install and upgrade the CRD with the chart. `helm uninstall` keeps it, and all jobs.
  install: true

rbac:
  # Aggregate permissions on DeepSpeedJobs into the `view`, `edit` and `admin` roles.
  aggregate: true
  # The groups that may read the operator's Lease, so that `dsjob` can warn of a stale status.
  leaseReaders: ["system:authenticated"]

operator:
  # Every job's pods also pull this image, for the init container that installs the runtime.
  image: localhost/dsjob-operator:0.1.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  # One replica is the leader, and the others wait for its Lease.
  replicas: 2
  logLevel: info
  # How often all jobs and pods are listed, to repair what a watch missed.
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
  # The default for spec.image.
  image: localhost/dsjob-trainer:0.1.0
  # The resource that spec.gpusPerWorker requests.
  gpuResourceName: nvidia.com/gpu
  # The user, group and fsGroup of jobs' pods. null leaves them to the image or to OpenShift.
  runAsUser: 1000
  # How long a job that can't start holds its pods, or its turn. See docs/tasks/scheduling.md.
  holdSeconds: 60
  # The order of jobs that have no gang scheduler.
  queue:
    enabled: true
    # Whether pending pods bring more nodes. null: yes, if the nodes have a cloud's providerID.
    autoscaling: null
    # A job whose activeDeadlineSeconds is at most this may pass a waiting job. 0: none may.
    shortJobSeconds: 600
  # Nodes that jobs have found faulty. See docs/concepts/hardware-faults.md.
  badNodes:
    # Keep the job's workers off such a node. false: they only prefer others, which Karpenter needs.
    exclude: true
    # How long other jobs prefer other nodes, and the node's metric and alert last.
    rememberSeconds: 86400
  # Merged into all jobs' pods, and overridden by each job's templates. For example:
  #   spec: {runtimeClassName: nvidia, imagePullSecrets: [{name: registry}]}
  podTemplate: {}
  # Pools of nodes, which a job chooses with spec.preset. Each has any of image, workerTemplate
  # and launcherTemplate. For example:
  #   h100: {workerTemplate: {spec: {nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}}}
  presets: {}
  networkPolicy:
    enabled: true
    # Who may read workers' /metrics, as NetworkPolicy peers.
    scrapers:
      - namespaceSelector: {}

monitoring:
  # For OpenShift's user-workload Prometheus, which confines monitors and rules to their own
  # namespace: the namespaces that run jobs. Each gets a PodMonitor and a PrometheusRule.
  namespaces: []
  # These two are created only where the Prometheus Operator's CRDs exist. kube-prometheus-stack
  # selects them only by its label, such as `labels: {release: kube-prometheus-stack}`.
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
    # Defaults to the release's namespace.
    namespace: ""
