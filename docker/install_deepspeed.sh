#!/bin/sh
# Install DeepSpeed for a device (cpu or cuda), with its ops (prebuilt) or without them (none).
# The compilers stay out of the image.
set -eu
device=$1 ops=$2

case $device in
  cpu) ;;
  cuda)
    version=$(python -c 'import torch; print(torch.version.cuda or "")')
    [ -n "$version" ] || { echo "DEVICE=cuda, but pip found a CPU build of torch" >&2; exit 1; }
    pip install nvidia-ml-py
    ;;
  *) echo "DEVICE must be cpu or cuda, not $device" >&2; exit 1 ;;
esac

case $ops in
  prebuilt) ;;
  none) exec pip install -c /pins.txt deepspeed ;;
  *) echo "OPS must be prebuilt or none, not $ops" >&2; exit 1 ;;
esac

apt-get update
apt-get install -y --no-install-recommends g++ libaio-dev python3-dev
work=$(mktemp -d)
cd "$work"

if [ "$device" = cuda ]; then
  # nvcc comes from NVIDIA's wheels, in the version that this torch was built with.
  pip install --target toolkit "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==$version.*"
  export CUDA_HOME="$work/toolkit/nvidia/cu${version%%.*}"
  # The wheels have versioned libraries only, and the linker asks for plain names.
  libraries=$(echo /opt/dsjob/lib/python3*/site-packages/nvidia/cu"${version%%.*}")
  for library in "$libraries"/lib/lib*.so.*; do
    name=${library##*/}
    ln -sf "$library" "$CUDA_HOME/lib/${name%%.so.*}.so"
  done
  export CPATH="$libraries/include" LIBRARY_PATH="$CUDA_HOME/lib"
fi

pip download -c /pins.txt --no-deps --no-binary deepspeed deepspeed
tar -xf deepspeed-*.tar.gz --strip-components 1
pip install -r requirements/requirements.txt
# Python's own -g would double the time and make each op 10 MB.
CFLAGS=-g0 CXXFLAGS=-g0 python /build_deepspeed.py "$device"
pip install --no-deps dist/deepspeed-*.whl
rm -rf "$work"
