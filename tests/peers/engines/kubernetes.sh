# shellcheck shell=bash disable=SC2154 # inside.sh sets the variables.
# A cluster of one node, with the image localhost/agent:1, which has both agents. KUBECONFIG has the
# contexts `admin`, `stranger`, who has no rights, and `runner`, who has those of rbac.yaml.
# enforcer.py applies NetworkPolicies in each namespace but `ignored`.

PATH=$tools/kubernetes/bin:$PATH
state=/var/lib/cluster node=10.99.0.1
export KUBECONFIG=$state/config
mkdir -p "$state/cni"

# The kubelet sets these for the whole machine, so it is given files in their place.
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$name" > "$state/${name##*/}"
    mount --bind "$state/${name##*/}" "/proc/sys/$name"
done
ip link add node type bridge
ip address add "$node/24" dev node
ip link set node up
ip route add default dev node

cat > "$state/cni/pods.conflist" << END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "ptp", "ipam": {"type": "host-local", "subnet": "10.98.0.0/22", "routes": [{"dst": "0.0.0.0/0"}]}
}]}
END
cat > "$state/containerd.toml" << END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$state/cni"}
END
serve containerd containerd --config "$state/containerd.toml"
serve etcd etcd --data-dir "$state/etcd" --unsafe-no-fsync

openssl genrsa -out "$state/accounts.key" 2048 2> /dev/null
printf '%s\n' admin,admin,1,system:masters runner,runner,2 stranger,stranger,3 > "$state/tokens"
# In a loop, so that a test can restart it by killing it.
api_server() {
    while true; do
        kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$node" \
            --cert-dir "$state" --token-auth-file "$state/tokens" --authorization-mode RBAC \
            --service-cluster-ip-range 10.96.0.0/24 --service-account-issuer https://cluster.test \
            --service-account-{,signing-}key-file="$state/accounts.key" \
            --kubelet-preferred-address-types InternalIP || true
    done
}
serve apiserver api_server

# Imports an image: its name, its entry point as JSON, and its layers. `user` names its user.
import_image() {
    local folder layers=() ids=() layer
    folder=$(mktemp -d -p "$state")
    for layer in "${@:3}"; do
        ln -s "$layer" "$folder"
        layers+=("\"${layer##*/}\"") ids+=("\"sha256:$(sha256sum < "$layer" | cut -d ' ' -f 1)\"")
    done
    local IFS=,
    echo "[{\"Config\": \"config\", \"RepoTags\": [\"$1\"], \"Layers\": [${layers[*]}]}]" > "$folder/manifest.json"
    cat > "$folder/config" << END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "rootfs": {"type": "layers", "diff_ids": [${ids[*]}]},
 "config": {"Entrypoint": $2, "User": "${user-}", "Env": ["PATH=/home/ci/bin:/usr/local/bin:/usr/bin:/bin"]}}
END
    (cd "$folder" && tar --create --dereference -- *) | ctr --namespace k8s.io images import - > /dev/null
}
tar --create --file "$state/pause.tar" --directory /usr/bin catatonit
tar --create --file "$state/claude.tar" --dereference --directory "$tools/claude/node_modules/.bin" \
    --transform 's,^,usr/local/bin/,' claude
# As npm installs it, behind a launcher.
ln -s ../lib/@openai/codex/bin/codex.js "$state/codex"
tar --append --file "$state/claude.tar" --directory "$state" --transform 's,^,usr/local/bin/,S' codex
tar --append --file "$state/claude.tar" --directory "$tools/codex/node_modules" \
    --exclude codex-resources --transform 's,^,usr/local/lib/,' @openai
await ctr version
import_image localhost/pause:1 '["/catatonit", "-P"]' "$state/pause.tar"
import_image localhost/agent:1 null "$tools/images/base.tar" "$state/claude.tar"
user=1001 import_image localhost/own:1 null "$tools/images/base.tar" /var/lib/own-user.tar

await test -s "$state/apiserver.crt"
{
    kubectl config set-cluster test --server "https://$node:6443" --certificate-authority "$state/apiserver.crt"
    for user in admin runner stranger; do
        kubectl config set-credentials "$user" --token "$user"
        kubectl config set-context "$user" --cluster test --user "$user" --namespace agents
    done
    kubectl config use-context admin
} > /dev/null
await kubectl get --raw /readyz
serve controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false \
    --controllers garbagecollector,nodelifecycle,resourcequota,serviceaccount
serve scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false
cat > "$state/kubelet.yaml" << END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
clusterDNS: [10.96.0.10]
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {nodefs.available: 1Gi}
failSwapOn: false
imageGCHighThresholdPercent: 100
maxOpenFiles: $(ulimit -Hn)
maxPods: 200
oomScoreAdj: $(< /proc/self/oom_score_adj)
volumePluginDir: $state/plugins
END
serve kubelet kubelet --config "$state/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "$node"
serve enforcer "$tools/shoreguard/bin/python" "$here/enforcer.py" "https://$node:6443" "$state/apiserver.crt"

for namespace in agents ignored least limited opened small; do
    kubectl create namespace "$namespace"
    kubectl label namespace "$namespace" pod-security.kubernetes.io/enforce=restricted
    kubectl --namespace "$namespace" apply --filename "$here/../../../sandbox-kubernetes/rbac.yaml"
    kubectl --namespace "$namespace" create rolebinding sandlease --role sandlease --user runner
    await kubectl --namespace "$namespace" get serviceaccount default
done > /dev/null
is_schedulable() {
    [[ $(kubectl get node engines --output 'jsonpath={.kind}{.spec.taints}') == Node ]]
}
await is_schedulable
