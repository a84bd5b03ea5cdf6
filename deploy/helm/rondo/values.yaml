# cpu, cuda or another name in variants.yaml. It settles the image's tag, and whether pods take GPUs.
variant: cuda

image:
  repository: rondo
  # Replaces the tag that the chart's version and the variant make.
  tag: ""
  pullPolicy: IfNotPresent
  # As in a pod's imagePullSecrets: [{name: my-secret}].
  pullSecrets: []

# Ignored under autoscaling.
replicas: 2

# Set volume, initContainer or both.
models:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  # The folder of models within the volume.
  path: ""
  # A container (image, command, args, env and so on) that writes the models into /models. Without
  # a volume, that is an empty folder.
  initContainer: {}
  # Mounts the volume so that the server can write to it, as training.publishing needs.
  writable: false

training:
  # Lets callers train copies of the models. A trainer lives in one pod, so this needs one replica or
  # service.affinity.
  enabled: false
  # Lets trainers add versions to models.volume. Needs models.writable.
  publishing: false
  # A volume source for checkpoints, such as {persistentVolumeClaim: {claimName: checkpoints}}.
  # Without one, the server refuses to save any.
  checkpoints: {}

server:
  # How long loading the models may take before the pod is restarted.
  startupSeconds: 300
  # How long a stopping pod goes on serving while the Services and DNS forget it.
  preStopSeconds: 5
  # How long running calls may then take. The grace period follows from these two.
  drainSeconds: 25
  # A connection takes no new calls after this long, so that clients look for replicas again. Its
  # live streams go on. 0 is never.
  maxConnectionSeconds: 120
  # Live sequences on each device: the slots that autoscaling.slotPercent is a share of.
  maxSequences: 100000
  logLevel: info
  # Further flags of rondo-server, such as --max-device-bytes=2GiB.
  extraArgs: []

# Existing Secrets. Running pods follow changes to them.
access:
  # Turns TLS on, with the keys tls.crt and tls.key.
  tlsSecret: ""
  # Clients need a certificate from the authority under that Secret's key ca.crt.
  clientCertificates: false
  # Callers need a token from the file under the key tokens.
  tokensSecret: ""

# REST, WebSockets and the page, with the same TLS and tokens as gRPC.
http:
  enabled: false
  # The Service's port. A pod's own is 8000.
  port: 8000
  # Other sites whose pages may call the server, such as https://app.example.com.
  allowedOrigins: []

# OpenTelemetry's spans, and the log's lines about slow requests.
tracing:
  # A collector's port for OTLP over gRPC, such as http://collector.monitoring.svc:4317. It turns
  # the spans on.
  endpoint: ""
  # The share that is traced, of the requests that come with no traceparent.
  ratio: 1
  # What traces call the server. By default it is the Deployment's name.
  serviceName: ""
  # Existing Secrets, which pods read when they start. The first has the collector's headers under
  # the key headers, as KEY=VALUE with commas. The second has its authority under ca.crt.
  headersSecret: ""
  authoritySecret: ""
  # A request that takes this long is logged, with or without an endpoint. 0 is none.
  slowRequestSeconds: 1

# Clients that run in the server's own pod.
clients:
  # Containers (name, image, command and so on). Each finds the server's Unix socket in RONDO_SERVER.
  containers: []
  # The size of a /dev/shm that they share with the server, such as 256Mi. It lets Triton's clients
  # pass tensors there, as the server's user, which is the default. With any size, Rondo's own clients
  # share memory by themselves.
  sharedMemory: ""

# Unused by the cpu variant.
gpu:
  count: 1
  resource: nvidia.com/gpu
  runtimeClassName: ""
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule

# The server computes on as many threads as it requests processors.
resources:
  requests:
    cpu: 2
    memory: 4Gi

# A surge needs a spare GPU. Without one, set maxSurge to 0 and maxUnavailable to 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

service:
  type: ClusterIP
  port: 50051
  # Sends each client address to one pod, as trainers and sequences of the Open Inference Protocol need.
  affinity: false
  # SingleStack keeps the Service to the cluster's first IP family.
  ipFamilyPolicy: PreferDualStack
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs prometheus-adapter with the rules in deploy/monitoring/adapter-values.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The share of slots in use to aim at, on each pod's fullest device.
  slotPercent: 70
  # The mean wait for a batch to aim at.
  queueMilliseconds: 5

# Further volumes of the server.
extraVolumes: []
extraVolumeMounts: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
affinity: {}
tolerations: []
topologySpreadConstraints: []
# An existing account, for an init container that takes its cloud identity from one.
serviceAccountName: ""

# These two meet the "restricted" Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
