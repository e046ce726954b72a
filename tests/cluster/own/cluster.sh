#!/usr/bin/env bash
# A real, throw-away Kubernetes cluster without Docker, a registry or a network.
#
#   cluster.sh install                    fetch the tools, make the pause and busybox images
#   cluster.sh up [--control-plane-only] [--nodes N]
#   cluster.sh exec CMD...                run CMD in the cluster's namespaces, KUBECONFIG set
#   cluster.sh load IMAGE_TAR             import an OCI or docker archive on every running node
#   cluster.sh node-stop N                pull node N's plug (its disk survives)
#   cluster.sh node-start N               boot it again
#   cluster.sh down                       remove processes, cgroups and state
#
# Needs root, Debian, micromamba and cgroup v1 (or hybrid).
#
# Layout. One "control" set of namespaces (mount, net, pid, uts, ipc) holds etcd, the control
# plane, CoreDNS and a bridge; it has no link to the host. Each node is a further set nested
# in it (plus a cgroup namespace) with its own containerd, kubelet and kube-proxy. Killing the
# control namespace's PID 1 therefore ends every process, mount and interface at once.
#
#   10.200.0.1      API server (:6443) and DNS     10.96.0.0/16     Services
#   10.200.0.10+N   nodeN                          10.244.N.0/24    nodeN's pods
#
# Nodes see the host's files read-only. For hostPath and local volumes use /mnt/local (one per
# node) or /mnt/shared (the same on all nodes, like NFS; $K8S_STATE_DIR/shared outside).
set -euo pipefail

SELF=$(readlink -f "$0")
export K8S_TOOLS_DIR=${K8S_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/dsjob/cluster/tools}
export K8S_STATE_DIR=${K8S_STATE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/dsjob/cluster/state}
export K8S_FAKE_GPUS=${K8S_FAKE_GPUS:-2}         # nvidia.com/gpu advertised by each node
export K8S_MEMORY_LIMIT=${K8S_MEMORY_LIMIT:-16G} # for the whole cluster, pods included
export K8S_NODE_GRACE=${K8S_NODE_GRACE:-20s}     # silence before a node counts as NotReady
export K8S_CONTROLLER_QPS=${K8S_CONTROLLER_QPS:-20} # built-in controllers; 20 is upstream's default

K8S_TOOLS_DIR=$(readlink -m "$K8S_TOOLS_DIR")
K8S_STATE_DIR=$(readlink -m "$K8S_STATE_DIR")
TOOLS=$K8S_TOOLS_DIR
STATE=$K8S_STATE_DIR
PKI=$STATE/pki
CGROUP=k8s-test-$(printf %s "$STATE" | cksum | cut -d' ' -f1) # one subtree per state dir
CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)
API_IP=10.200.0.1
SERVICE_CIDR=10.96.0.0/16
POD_CIDR=10.244.0.0/16
PAUSE_IMAGE=localhost/pause:local

for part in sandbox install pki control nodes; do
  # shellcheck disable=SC1090
  source "${SELF%/*}/$part.sh"
done

check_number() { [[ ${1:-} =~ ^[1-9]$ ]] || die "expected a number from 1 to 9, got '${1:-}'"; }

cmd_up() {
  local nodes=1 control_only=false c
  while (($#)); do
    case $1 in
      --control-plane-only) control_only=true ;;
      --nodes) check_number "${2:-}"; nodes=$2; shift ;;
      *) die "unknown option: $1" ;;
    esac
    shift
  done
  [[ -f $TOOLS/images/busybox.tar ]] || die "run '$0 install' first"
  for c in "${CONTROLLERS[@]}"; do
    [[ -f /sys/fs/cgroup/$c/tasks ]] || die "no cgroup v1 hierarchy at /sys/fs/cgroup/$c"
  done
  case $STATE/:$TOOLS/ in
    /run/* | /mnt/* | /var/l[io][bg]/* | *:/run/* | *:/mnt/* | *:/var/l[io][bg]/*)
      die "nodes mount over /run, /mnt, /var/lib and /var/log: keep state and tools elsewhere" ;;
  esac
  ! sandbox_pid control >/dev/null || die "the cluster is already up"
  cmd_down # clear what a killed cluster left

  mkdir -p "$STATE/log"
  touch "$STATE/.cluster-state"
  mkdir -m 1777 "$STATE/shared"
  make_pki
  cgroup_make "$CGROUP"
  echo "$K8S_MEMORY_LIMIT" >"/sys/fs/cgroup/memory/$CGROUP/memory.limit_in_bytes"

  KUBECONFIG=$PKI/admin.conf KUBECACHEDIR=$STATE/kubectl-cache PATH=$TOOLS/bin:$PATH \
    sandbox control "" _control_init
  wait_for 130 "the control plane" test -f "$STATE/control.started"
  # The last thing a pod needs, and proof that the controller manager works.
  wait_for 60 "the default service account" inside kubectl get serviceaccount/default configmap/kube-root-ca.crt
  log "control plane ready"
  $control_only && return
  # shellcheck disable=SC2046
  inside "$SELF" _nodes_start $(seq "$nodes")
  log "$nodes node(s) ready"
}

cmd_down() {
  if [[ -d $STATE && ! -f $STATE/.cluster-state && -n $(ls -A "$STATE") ]]; then
    die "$STATE was not made by this script; leaving it alone"
  fi
  sandbox_kill control
  wait_for 30 "the cgroups to empty" cgroup_remove "$CGROUP"
  rm -rf --one-file-system "$STATE"
}

subcommand=${1:-}
shift || true
[[ -z $subcommand || $EUID == 0 ]] || die "must run as root"
case $subcommand in
  install) cmd_install ;;
  up) cmd_up "$@" ;;
  down) cmd_down ;;
  exec) (($#)) || die "usage: exec CMD..."; inside "$@" ;;
  load) [[ -f ${1:-} ]] || die "usage: load IMAGE_TAR"; inside "$SELF" _nodes_load "$(readlink -f "$1")" ;;
  node-stop) check_number "${1:-}"; inside "$SELF" _node_stop "$1" ;;
  node-start) check_number "${1:-}"; inside "$SELF" _nodes_start "$1" ;;
  # Internal. These change mounts and interfaces, so each checks that it is not on the host.
  _control_init | _node_init) (($$ == 1)) || die "internal subcommand"; "${subcommand#_}" "$@" ;;
  _nodes_start | _node_stop | _nodes_load)
    grep -q "/$CGROUP/control" /proc/1/cgroup || die "internal subcommand"
    "${subcommand#_}" "$@" ;;
  *) sed -n '2,10s/^# \?//p' "$SELF" >&2; exit 2 ;;
esac
