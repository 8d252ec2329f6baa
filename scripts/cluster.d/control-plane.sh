# shellcheck shell=bash
# etcd, the API server and the controller manager. Runs in the cluster's folder.

write_credentials() {
  local token
  token=$(openssl rand -hex 24)
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=cardinal-ca -keyout ca.key -out ca.crt
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=kubernetes -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -keyout api.key -out api.crt \
    -addext "subjectAltName=IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
  openssl genrsa -out sa.key 2048
  echo "$token,admin,admin,system:masters" >tokens.csv
  kubectl config set-cluster local --server "https://$NODE_IP:6443" --certificate-authority ca.crt --embed-certs
  kubectl config set-credentials admin --token "$token"
  kubectl config set-context local --cluster local --user admin
  kubectl config use-context local
}

# The tests count the controller's writes in this log.
write_audit_policy() {
  cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: Metadata, userGroups: ["system:serviceaccounts"], verbs: [create, update, patch, delete]}
END
}

start_control_plane() {
  write_credentials &>log/credentials.log
  write_audit_policy
  daemon etcd --data-dir etcd
  supervised kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file sa.key --service-account-signing-key-file sa.key \
    --kubelet-preferred-address-types InternalIP \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement \
    --audit-policy-file audit.yaml --audit-log-path log/audit.log
  await kubectl get --raw /readyz
  daemon kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --flex-volume-plugin-dir plugins --pvclaimbinder-sync-period 1s \
    --root-ca-file ca.crt --service-account-private-key-file sa.key --kube-api-qps 200 --kube-api-burst 400
  daemon kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
  await kubectl get serviceaccount default
}
