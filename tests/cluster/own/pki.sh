# The cluster's certificates and kubeconfigs.

# identity NAME SUBJECT [SANS]: a key, a certificate and a kubeconfig that uses them.
identity() {
  local base=$PKI/$1
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -keyout "$base.key" -out "$base.crt" \
    -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} 2>/dev/null
  cat >"$base.conf" <<E
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test, namespace: default}}]
clusters: [{name: test, cluster: {server: "https://$API_IP:6443", certificate-authority: $PKI/ca.crt}}]
users: [{name: test, user: {client-certificate: $base.crt, client-key: $base.key}}]
E
}

make_pki() {
  mkdir -m 700 "$PKI"
  # Python 3.13's strict X.509 checks want keyUsage on the CA.
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=test-ca \
    -addext keyUsage=critical,keyCertSign,digitalSignature \
    -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>/dev/null
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/sa.key"
  identity apiserver /CN=kube-apiserver \
    "IP:$API_IP,IP:10.96.0.1,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  identity admin /O=system:masters/CN=admin
  identity controller-manager /CN=system:kube-controller-manager
  identity scheduler /CN=system:kube-scheduler
  identity proxy /CN=system:kube-proxy
}
