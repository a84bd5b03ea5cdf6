# Lets KServe serve a folder of Rondo's models. Set the image, and for a GPU take a CUDA one and add
# nvidia.com/gpu to the limits.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: rondo
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "9464"
  supportedModelFormats:
    - name: rondo
      autoSelect: true
    - name: onnx
      version: "1"
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: rondo:0.1.0-cpu
      args: [--models=/mnt/models, --log-format=json]
      ports:
        - name: h2c
          containerPort: 50051
          protocol: TCP
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: rondo-rest
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "9464"
  supportedModelFormats:
    - name: rondo
      autoSelect: true
    - name: onnx
      version: "1"
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: rondo:0.1.0-cpu
      args: [--models=/mnt/models, --log-format=json, --http-listen=0.0.0.0:8080]
      ports:
        - name: http1
          containerPort: 8080
          protocol: TCP
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: recurrent
spec:
  predictor:
    # A sequence of the Open Inference Protocol lives in one replica.
    minReplicas: 1
    maxReplicas: 1
    model:
      modelFormat:
        name: rondo
      # For REST, these two are v2 and rondo-rest.
      protocolVersion: grpc-v2
      runtime: rondo
      storageUri: pvc://models/
