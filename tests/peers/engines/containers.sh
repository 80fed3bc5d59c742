# shellcheck shell=bash disable=SC2154 # inside.sh sets the variables.
# Docker at its usual socket, and Podman at /run/root/podman.sock and /run/rootless/podman.sock.
# Each has the image localhost/base:1, which has no Claude Code.

serve docker dockerd
useradd --no-create-home rootless
for user in root rootless; do
    install -d -o "$user" "/run/$user" "/var/lib/$user"
    cat > "/run/$user/containers.conf" << END
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
END
    serve "podman-$user" setpriv --reuid "$user" --regid "$user" --clear-groups env -C / \
        HOME="/var/lib/$user" XDG_RUNTIME_DIR="/run/$user" CONTAINERS_CONF="/run/$user/containers.conf" \
        podman --storage-driver overlay system service --time 0 "unix:///run/$user/podman.sock"
done

imports=()
for socket in /run/docker.sock /run/{root,rootless}/podman.sock; do
    await docker -H "unix://$socket" version
    docker -H "unix://$socket" import "$tools/images/base.tar" localhost/base:1 > /dev/null &
    imports+=($!)
done
for import in "${imports[@]}"; do wait "$import"; done
