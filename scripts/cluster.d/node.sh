# shellcheck shell=bash
# containerd, the kubelet, Services, DNS and volumes. Runs in the cluster's folder.

PAUSE_IMAGE=localhost/pause:1
VOLUMES=128

# Keeps the kubelet's and containerd's writes away from the host's folders and sysctls.
isolate_node() {
  local dir name resolver
  # On many hosts this is a link into /run, which is about to be hidden.
  resolver=$(realpath -m /etc/resolv.conf)
  for dir in /run /var/lib /var/log; do
    mkdir -p "host$dir"
    # The checkout or the tools may be in there, as under /var/lib/jenkins.
    for name in "$ROOT" "$CARDINAL_TOOLS" "${CARGO_TARGET_DIR:-$ROOT}"; do
      [[ $name != "$dir"/* ]] || { mkdir -p "host$name" && mount --rbind "$name" "host$name"; }
    done
    mount --rbind "host$dir" "$dir"
  done
  [[ $resolver != /run/* ]] || install -D /dev/null "$resolver"
  printf 'nameserver %s\nsearch svc.cluster.local cluster.local\noptions ndots:5\n' "$NODE_IP" >resolv.conf
  mount --bind resolv.conf "$resolver"
  for name in vm/overcommit_memory kernel/panic kernel/panic_on_oops; do
    echo 0 >"sysctl-${name#*/}" && mount --bind "sysctl-${name#*/}" "/proc/sys/$name"
  done
  mount --make-rshared /
}

write_node_config() {
  mkdir -p cni
  cat >cni/local.conflist <<END
{"cniVersion": "1.0.0", "name": "local", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/22", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = { bin_dir = "$(dirname "$(find "$CARDINAL_TOOLS/conda" -name host-local -print -quit)")", conf_dir = "$STATE/cni" }
END
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
featureGates: {KubeletInUserNamespace: true, KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $STATE/plugins
failSwapOn: false
makeIPTablesUtilChains: false
maxPods: 250
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
END
  printf 'cluster.local {\n bind %s\n kubernetes {\n kubeconfig %s local\n }\n}\n' "$NODE_IP" "$KUBECONFIG" >Corefile
}

# A default StorageClass backed by a fixed pool of folders.
add_volumes() {
  local number
  {
    echo '{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: kubernetes.io/no-provisioner,
  metadata: {name: local, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}'
    for number in $(seq $VOLUMES); do
      mkdir -p "volumes/$number"
      echo "---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: local-$number}, spec: {storageClassName: local,
  capacity: {storage: 10Gi}, accessModes: [ReadWriteOnce], local: {path: $STATE/volumes/$number},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}}}"
    done
  } | sed '1i ---' | kubectl create -f - >/dev/null
}

start_node() {
  "$ROOT/scripts/image" $PAUSE_IMAGE pause.tar /bin/sleep infinity
  isolate_node
  write_node_config
  daemon containerd --config containerd.toml
  await ctr version
  ctr --namespace k8s.io images import pause.tar
  daemon kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip "$NODE_IP" --hostname-override node
  daemon kube-proxy --kubeconfig kubeconfig --proxy-mode nftables --hostname-override node \
    --cluster-cidr 10.244.0.0/22 --conntrack-max-per-core 0 --oom-score-adj 0
  daemon coredns -conf Corefile
  add_volumes
  await kubectl wait --for condition=Ready node/node --timeout 1s
}
