# Fetch the cluster's programs, and make its pause and busybox images.

# make_image NAME ROOTFS CMD_JSON: write a one-layer docker archive to $TOOLS/images.
make_image() {
  local name=$1 rootfs=$2 cmd=$3 dir
  dir=$(mktemp -d "$TOOLS/tmp/image.XXXXXX")
  tar -C "$rootfs" -cf "$dir/layer.tar" .
  cat >"$dir/config.json" <<E
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Cmd": $cmd, "Env": ["PATH=/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$dir/layer.tar" | cut -c1-64)"]}}
E
  cat >"$dir/manifest.json" <<E
[{"Config": "config.json", "RepoTags": ["localhost/$name:local"], "Layers": ["layer.tar"]}]
E
  tar -C "$dir" -cf "$TOOLS/images/$name.tar" manifest.json config.json layer.tar
}

cmd_install() {
  local tmp=$TOOLS/tmp name
  mkdir -p "$TOOLS"/{bin,images} "$tmp"/{deb,pause,busybox/{bin,tmp}}

  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    containerd runc iptables conntrack iproute2 procps openssl buildah mmdebstrap

  [[ -x $TOOLS/conda/bin/kubelet ]] ||
    MAMBA_ROOT_PREFIX=$tmp/mamba micromamba create -q -y -p "$TOOLS/conda" -c conda-forge \
      kubernetes-{server,node,client}=1.34 etcd coredns cni-plugins kubernetes-helm prometheus
  for name in etcd kube-{apiserver,controller-manager,scheduler,proxy} kubelet kubectl \
    coredns helm prometheus; do
    ln -sfn "../conda/bin/$name" "$TOOLS/bin/$name"
  done

  # Unpacked, not installed: only single programs are wanted. Prometheus comes in two halves:
  # Debian's server lacks kubernetes_sd, and conda-forge's package lacks promtool.
  (cd "$tmp" && apt-get -qq -o APT::Sandbox::User=root download busybox-static catatonit prometheus)
  for name in "$tmp"/*.deb; do dpkg -x "$name" "$tmp/deb"; done
  install "$tmp"/deb/usr/bin/{catatonit,promtool} "$TOOLS/bin/"

  install "$tmp/deb/usr/bin/catatonit" "$tmp/pause/"
  make_image pause "$tmp/pause" '["/catatonit", "-P"]'
  install "$tmp/deb/bin/busybox" "$tmp/busybox/bin/"
  chmod 1777 "$tmp/busybox/tmp"
  for name in $("$tmp/busybox/bin/busybox" --list); do
    [[ $name == busybox ]] || ln -sf busybox "$tmp/busybox/bin/$name"
  done
  make_image busybox "$tmp/busybox" '["/bin/sh"]'

  rm -rf "$tmp"
  log "tools are in $TOOLS"
}
