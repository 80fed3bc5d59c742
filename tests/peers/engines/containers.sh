# shellcheck shell=bash disable=SC2154 # inside.sh sets the variables.
# Docker at its usual socket, and Podman at /run/root/podman.sock and /run/rootless/podman.sock.
# Each has the image localhost/base:1, which has no Claude Code. A registry is at 127.0.0.1:5000.

# Docker is also at tcp://localhost:2376, with the certificates in /var/lib/tls.
mkdir /var/lib/tls
certify() {
    openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -config /dev/null "$@" 2> /dev/null
}
certify -subj /CN=authority -keyout /var/lib/tls/ca.key -out /var/lib/tls/ca.pem -addext basicConstraints=CA:TRUE
certify -subj /CN=localhost -keyout /var/lib/tls/key.pem -out /var/lib/tls/cert.pem \
    -CA /var/lib/tls/ca.pem -CAkey /var/lib/tls/ca.key -addext subjectAltName=DNS:localhost,IP:127.0.0.1
serve docker dockerd -H unix:// -H tcp://127.0.0.1:2376 --tlsverify \
    --tlscacert /var/lib/tls/ca.pem --tlscert /var/lib/tls/cert.pem --tlskey /var/lib/tls/key.pem
echo '{version: 0.1, http: {addr: "127.0.0.1:5000"}, storage: {filesystem: {rootdirectory: /var/lib/registry}}}' \
    > /run/registry.yaml
serve registry docker-registry serve /run/registry.yaml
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
