#!/usr/bin/env bash
# Builds and pushes both images, and prints the command that installs them. `make images` runs it.
#
#   REGISTRY     where to push, such as registry.example.com/ml
#   TAG          by default, dsjob's version
#   ENGINE       by default, the first of docker, podman and buildah that works
#   BUILD_FLAGS  such as '--build-arg DEVICE=cpu'
#   PUSH_FLAGS   such as --tls-verify=false
set -euo pipefail
cd "$(dirname "$0")/.."

refuse() { echo "$1" >&2; exit 2; }

[[ -n ${REGISTRY:-} ]] || refuse "Set the registry to push to: make images REGISTRY=registry.example.com/ml"
[[ $REGISTRY =~ ^[a-zA-Z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*/?$ ]] ||
  refuse "REGISTRY must be a host and perhaps a path in lower case, with no https://, not $REGISTRY"
TAG=${TAG:-$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)}

if [[ -z ${ENGINE:-} ]]; then
  for candidate in docker podman buildah; do
    # Docker's client may be there without its daemon.
    if "$candidate" info >/dev/null 2>&1; then ENGINE=$candidate; break; fi
  done
fi
[[ -n ${ENGINE:-} ]] || refuse "None of docker, podman and buildah works here. Try: docker info"

export BUILDAH_LAYERS=true # buildah alone keeps no layers by default
image() { echo "${REGISTRY%/}/dsjob-$1:$TAG"; }

# The flags and the engine may each be several words.
# shellcheck disable=SC2086
for name in operator trainer; do
  $ENGINE build ${BUILD_FLAGS:-} -f "docker/$name.Dockerfile" -t "$(image "$name")" . >&2
  $ENGINE push ${PUSH_FLAGS:-} "$(image "$name")" >&2
done

echo "helm install dsjob charts/dsjob --namespace dsjob --create-namespace" \
  "--set operator.image=$(image operator) --set jobs.image=$(image trainer)"
