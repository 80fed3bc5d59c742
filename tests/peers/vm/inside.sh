#!/usr/bin/env bash
# The part of `run` that is inside the machine, as a service of its systemd.
set -euo pipefail
root='' command=() status=0
# shellcheck source=/dev/null
. /job/job
mkdir -p "$root"
mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose checkout "$root"
cd "$root"

loginctl enable-linger tester
systemctl start user@1000 docker
docker import .tools/images/base.tar localhost/base:1 > /dev/null

try() {
    echo "== $1"
    "${@:2}" env "SANDLEASE_VM=$1" "${command[@]}" || status=$?
}
try root systemd-run --quiet --scope
command+=(--skip a_container_)
try user runuser -u tester -- env XDG_RUNTIME_DIR=/run/user/1000 systemd-run --quiet --user --scope
try session systemd-run --quiet --pipe --wait --same-dir --uid tester -p PAMName=login
echo "$status" > /job/status
