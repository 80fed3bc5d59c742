#!/usr/bin/env bash
# The part of `run` that is inside the namespaces.
set -euo pipefail
here=$(dirname "$0") scratch=$1 engines=$2
# shellcheck disable=SC2034 # The script that is sourced below reads it.
tools=$(cd "$here/../../../.tools" && pwd)
shift 2

# Starts a server, with its output in /var/log.
serve() {
    "${@:2}" < /dev/null &>> "/var/log/$1.log" &
}

await() {
    local end=$((SECONDS + 120))
    until "$@" &> /dev/null; do
        if ((SECONDS > end)); then
            tail -n 20 /var/log/*.log >&2
            echo "Gave up waiting for: $*" >&2
            exit 1
        fi
        sleep 0.2
    done
}

# Mounted afresh, each hierarchy has our own group as its root.
hierarchies=$(findmnt -nro TARGET,FSTYPE,FS-OPTIONS -t cgroup,cgroup2)
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while read -r target kind options; do
    mkdir -p "$target"
    [[ $kind == cgroup ]] || options=rw
    mount -t "$kind" -o "$options" "$kind" "$target"
done <<< "$hierarchies"
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    mkdir /sys/fs/cgroup/init
    for pid in 1 $$; do echo "$pid" > /sys/fs/cgroup/init/cgroup.procs; done
    read -ra controllers < /sys/fs/cgroup/cgroup.controllers
    echo "${controllers[@]/#/+}" > /sys/fs/cgroup/cgroup.subtree_control
fi

# The engines write only to the scratch folder.
mkdir "$scratch"/{lib,log,etc,etc-work}
mount --bind "$scratch/lib" /var/lib
mount --bind "$scratch/log" /var/log
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$scratch/etc,workdir=$scratch/etc-work" /etc
for folder in /run /dev/shm; do mount -t tmpfs -o mode=1777 tmpfs "$folder"; done
mount --make-rshared /
hostname engines
rm -f /etc/hosts /etc/resolv.conf
echo '127.0.0.1 localhost engines' > /etc/hosts
echo 'nameserver 127.0.0.1' > /etc/resolv.conf
ip link set lo up

# The layer of an image that gives its tools to its own user.
(
    mkdir -p "$scratch"/own/{etc,home/ci/{.tool,bin}} && cd "$scratch/own"
    echo ci:x:1001:1001::/home/ci:/bin/sh > etc/passwd
    echo stable > home/ci/.tool/default
    printf '#!/bin/sh\ncat ~/.tool/default\n' > home/ci/bin/tool
    chmod -R u+x,go= home/ci && chown -R 1001:1001 home/ci
    tar --create --blocking-factor 1 --numeric-owner --file /var/lib/own-user.tar etc/passwd home
)

# shellcheck source=/dev/null
. "$here/$engines.sh"
SANDLEASE_ENGINES=$engines "$@"
