#!/bin/sh
# Rewrites the lock files. Run `make locks`; pass ARGS=--upgrade to move versions.
set -eu
cd "$(dirname "$0")"
TENSORFLOW=2.22.0

lock() {
    output=$1
    shift
    uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.11 -o "$output" "$@"
}

# tf_keras asks for `tensorflow`, which on x86-64 Linux would overwrite tensorflow-cpu's files.
overrides=$(mktemp)
trap 'rm -f "$overrides"' EXIT
echo "tensorflow==$TENSORFLOW; sys_platform != 'linux' or platform_machine != 'x86_64'" >"$overrides"

lock dev.txt "$@" --universal --override "$overrides" --extra local ../pyproject.toml build.in dev.in
lock host.txt "$@" --universal --constraint dev.txt ../pyproject.toml build.in

# pip does not evaluate markers for another platform, so each image has a lock of its own.
echo "tensorflow-cpu==$TENSORFLOW" | lock image-x86_64.txt "$@" --constraint dev.txt \
    --python-platform x86_64-manylinux_2_36 --override "$overrides" - image.in
echo "tensorflow==$TENSORFLOW" | lock image-aarch64.txt "$@" --constraint dev.txt \
    --python-platform aarch64-manylinux_2_36 - image.in
echo "tensorflow[and-cuda]==$TENSORFLOW" | lock image-x86_64-cuda.txt "$@" --constraint dev.txt \
    --python-platform x86_64-manylinux_2_36 - image.in
