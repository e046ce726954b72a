# Nodes: their configuration, mounts, boot and loss.

# node_config N: write node N's configuration into its private /run.
node_config() {
  local n=$1 name=node$1
  mkdir /run/cni.d
  cat >/run/cni.d/10-bridge.conflist <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "dataDir": "/run/ipam", "subnet": "10.244.$n.0/24"}}]}
E
  cat >/run/containerd.toml <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  restrict_oom_score_adj = true # a negative score needs CAP_SYS_RESOURCE
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$TOOLS/conda/lib/cni"
    conf_dir = "/run/cni.d"
E
  cat >/run/kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/$name.crt
tlsPrivateKeyFile: $PKI/$name.key
clusterDNS: [$API_IP]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true # refuse to start rather than write a sysctl
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
volumePluginDir: /run/flexvolume
nodeLeaseDurationSeconds: 16 # renewed every quarter of this
# The disk is the host's: how full it is must neither evict pods nor delete images.
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
E
  cat >/run/kube-proxy.yaml <<E
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $PKI/proxy.conf}
mode: iptables
clusterCIDR: $POD_CIDR
oomScoreAdj: 0
# Zero means "leave alone": the conntrack table's size is global.
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
E
}

# node_mounts N: give the node a private disk and hide or freeze what belongs to the host.
node_mounts() {
  local disk=$STATE/node$1 c
  mkdir -p "$disk"/{lib,log,mnt/{local,shared}}
  mount --bind "$STATE" "$STATE" # a mount of its own, to stay writable below
  mount -t tmpfs -o mode=755 tmpfs /run
  mount --bind "$disk/lib" /var/lib
  mount --bind "$disk/log" /var/log
  mount --bind "$disk/mnt" /mnt
  mount --bind "$STATE/shared" /mnt/shared

  # Mounted from inside our cgroup namespace, each hierarchy shows only this node's subtree.
  umount -R /sys
  mount -t sysfs sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for c in "${CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/$c"
    mount -t cgroup -o "${c/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$c"
  done
  mount -o remount,bind,ro /sys

  # Only net.* (per namespace) stays writable. The kubelet is shown the six values it wants.
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  cover /proc/sys/vm/overcommit_memory 1
  cover /proc/sys/vm/panic_on_oom 0
  cover /proc/sys/kernel/panic 10
  cover /proc/sys/kernel/panic_on_oops 1
  cover /proc/sys/kernel/keys/root_maxkeys 1000000
  cover /proc/sys/kernel/keys/root_maxbytes 25000000
  mount --bind /dev/null /dev/kmsg # or the host's OOM kills would become node events

  mount -o remount,bind,ro / # "bind": this mount only, never the file system under it
  mount --make-rshared /
}

# PID 1 of a node's namespaces.
node_init() {
  local n=$1 name=node$1 image
  hostname "$name"
  node_mounts "$n"
  cgroup_join system
  export TMPDIR=/run XDG_RUNTIME_DIR=/run # /tmp is read-only here, and `runc exec` needs a temp file

  wait_for 30 "$name's link" ip link show eth0
  ip link set lo up
  ip address add "$(node_ip "$n")/24" dev eth0
  ip link set eth0 up
  ip route add default via "$API_IP" # to other nodes' pods; the control side has no way out
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

  node_config "$n"
  daemon "$name-containerd" containerd --config /run/containerd.toml
  wait_for 30 "$name's containerd" test -S /run/containerd/containerd.sock
  for image in "$TOOLS"/images/{pause,busybox}.tar; do ctr -n k8s.io images import "$image"; done
  daemon "$name-kubelet" kubelet --config /run/kubelet.yaml --kubeconfig "$PKI/$name.conf" \
    --node-ip "$(node_ip "$n")"
  daemon "$name-proxy" kube-proxy --config /run/kube-proxy.yaml
  exec catatonit -P
}

# Boot node N and plug it into the bridge. Runs in the control namespaces.
node_boot() {
  local n=$1 name=node$1 ip
  ip=$(node_ip "$n")
  ! sandbox_pid "$name" >/dev/null || die "$name is already running"
  identity "$name" "/O=system:nodes/CN=system:node:$name" "IP:$ip,DNS:$name"
  cgroup_join "$CGROUP/$name" # becomes the root of the node's cgroup namespace
  sandbox "$name" --cgroup _node_init "$n"
  wait_for 10 "$name's namespaces" sandbox_pid "$name"
  ip link add "$name" type veth peer name eth0 address "$(printf 02:00:00:00:01:%02x "$n")" \
    netns "$(sandbox_pid "$name")"
  ip link set "$name" master lan up
  ip route replace "10.244.$n.0/24" via "$ip"
  route_services
}

# Let `exec` reach ClusterIPs, through the kube-proxy of the first running node.
route_services() {
  local n
  for n in $(running_nodes); do
    ip route replace "$SERVICE_CIDR" via "$(node_ip "$n")"
    return
  done
}

running_nodes() { find "$STATE" -maxdepth 1 -name 'node*.pid' -printf '%f\n' | tr -dc '0-9\n' | sort -n; }

# node_is_ready N: is the Ready condition true, and reported since the node last booted?
node_is_ready() {
  local status beat
  read -r status beat < <(kubectl get node "node$1" \
    -o 'jsonpath={range .status.conditions[?(@.type=="Ready")]}{.status} {.lastHeartbeatTime}{"\n"}{end}')
  [[ $status == True ]] && (($(date -d "$beat" +%s) >= $(stat -c %Y "$STATE/node$1.pid")))
}

node_has_gpus() {
  [[ $(kubectl get node "node$1" -o 'jsonpath={.status.allocatable.nvidia\.com/gpu}') == "$K8S_FAKE_GPUS" ]]
}

# Boot the given nodes together and wait until pods can use them. Runs in the control namespaces.
nodes_start() {
  local n gpus="{\"nvidia.com/gpu\": \"$K8S_FAKE_GPUS\"}"
  for n; do (node_boot "$n"); done # subshell: node_boot changes its own cgroup
  for n; do
    wait_for 120 "node$n to be Ready" node_is_ready "$n"
    # Only a number for the scheduler: no device appears. A kubelet restart zeroes it.
    kubectl patch node "node$n" --subresource status --type merge \
      -p "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}" >/dev/null
    wait_for 30 "node$n's GPUs" node_has_gpus "$n"
  done
}

node_stop() {
  sandbox_pid "node$1" >/dev/null || die "node$1 is not running"
  ip link delete "node$1"
  sandbox_kill "node$1"
  wait_for 30 "node$1's cgroups to empty" cgroup_remove "$CGROUP/node$1"
  route_services
}

nodes_load() {
  local n pid pids=()
  for n in $(running_nodes); do
    nsenter -t "$(sandbox_pid "node$n")" --mount --pid ctr -n k8s.io images import - <"$1" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}
