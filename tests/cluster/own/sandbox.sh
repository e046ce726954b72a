# Namespaces, cgroups and waiting: what keeps the cluster apart from the host.

log() { echo "[cluster +${SECONDS}s] $*" >&2; }
die() { log "error: $*"; exit 1; }
node_ip() { echo "10.200.0.$((10 + $1))"; }

# wait_for SECONDS WHAT CMD...: poll until CMD succeeds.
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; logs are in $STATE/log"
    sleep 0.25
  done
}

# daemon LOG_NAME CMD...: start CMD in the background; it ends with its PID namespace.
daemon() {
  local name=$1
  shift
  "$@" </dev/null >>"$STATE/log/$name.log" 2>&1 &
}

start_time() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | cut -d' ' -f20; }

# sandbox NAME UNSHARE_FLAGS SUBCOMMAND...: run one of this script's internal subcommands as PID 1 of new
# namespaces. `unshare` stays in the caller's cgroup, and takes everything along if it is killed.
sandbox() {
  local name=$1 flags=$2
  shift 2
  # shellcheck disable=SC2086
  daemon "$name" setsid unshare --mount --net --pid --uts --ipc $flags \
    --fork --kill-child --mount-proc "$SELF" "$@"
  echo "$! $(start_time $!)" >"$STATE/$name.pid"
}

# Print the id of a sandbox's PID 1. The start time guards against a recycled process id.
sandbox_pid() {
  local pid started
  [[ -f $STATE/$1.pid ]] && read -r pid started <"$STATE/$1.pid" &&
    [[ $(start_time "$pid") == "$started" ]] && pgrep -P "$pid"
}

sandbox_kill() {
  local pid
  if pid=$(sandbox_pid "$1"); then
    kill -KILL "$pid"
    wait_for 60 "$1 to end" test ! -e "/proc/$pid"
  fi
  rm -f "$STATE/$1.pid"
}

# Run a command in the control namespaces, from outside them.
inside() {
  local pid
  pid=$(sandbox_pid control) || die "the cluster is not up"
  nsenter -t "$pid" --mount --net --pid --uts --ipc env -C "$PWD" \
    KUBECONFIG="$PKI/admin.conf" KUBECACHEDIR="$STATE/kubectl-cache" PATH="$TOOLS/bin:$PATH" "$@"
}

# cgroup_make PATH: create PATH in every hierarchy. A new v1 cpuset is empty, so fill it.
cgroup_make() {
  local c dir
  for c in "${CONTROLLERS[@]}"; do mkdir -p "/sys/fs/cgroup/$c/$1"; done
  dir=/sys/fs/cgroup/cpuset/$1
  for c in cpuset.cpus cpuset.mems; do cat "$dir/../$c" >"$dir/$c"; done
}

# cgroup_join PATH: move this shell (and so its future children) into PATH.
cgroup_join() {
  local c
  cgroup_make "$1"
  for c in "${CONTROLLERS[@]}"; do echo 0 >"/sys/fs/cgroup/$c/$1/cgroup.procs"; done
}

cgroup_remove() {
  local c
  for c in "${CONTROLLERS[@]}"; do
    [[ ! -d /sys/fs/cgroup/$c/$1 ]] || find "/sys/fs/cgroup/$c/$1" -depth -type d -delete || return
  done
}

# cover PATH TEXT: in this mount namespace only, make the file PATH read as TEXT.
cover() {
  local file
  file=$(mktemp /run/cover.XXXXXX)
  printf '%b\n' "$2" >"$file"
  chmod 644 "$file"
  mount --bind "$file" "$1"
}
