apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: /var/lib/cluster/pki/ca.crt
authorization:
  mode: AlwaysAllow
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
oomScoreAdj: 0
failSwapOn: false
maxOpenFiles: 20000
# A changed ConfigMap reaches its pods within this time.
syncFrequency: 5s
volumePluginDir: /var/lib/cluster/plugins
# No image can be pulled again, and the host's free space is not the test's concern.
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 100Mi
