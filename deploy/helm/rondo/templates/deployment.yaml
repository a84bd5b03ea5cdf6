{{- $gpu := ne .Values.variant "cpu" }}
{{- $models := .Values.models }}
{{- $server := .Values.server }}
{{- if not (or $models.volume $models.initContainer) }}
{{- fail "there are no models; set models.volume or models.initContainer" }}
{{- end }}
{{- include "rondo.checkTraining" . }}
{{- $training := .Values.training | default dict }}
{{- $access := .Values.access }}
{{- if and $access.clientCertificates (not $access.tlsSecret) }}
{{- fail "access.clientCertificates needs access.tlsSecret" }}
{{- end }}
{{- $http := .Values.http | default dict }}
{{- if and $http.allowedOrigins (not $http.enabled) }}
{{- fail "http.allowedOrigins needs http.enabled" }}
{{- end }}
{{- $tracing := .Values.tracing | default dict }}
{{- if and (or $tracing.headersSecret $tracing.authoritySecret) (not $tracing.endpoint) }}
{{- fail "tracing.headersSecret and tracing.authoritySecret need tracing.endpoint" }}
{{- end }}
{{- $clients := .Values.clients | default dict }}
{{- $socket := "unix:/run/rondo/grpc.sock" }}
{{- $sharedMounts := list }}
{{- if $clients.containers }}
{{- $sharedMounts = append $sharedMounts (dict "name" "socket" "mountPath" "/run/rondo") }}
{{- end }}
{{- if $clients.sharedMemory }}
{{- if not $clients.containers }}
{{- fail "clients.sharedMemory needs clients.containers" }}
{{- end }}
{{- $sharedMounts = append $sharedMounts (dict "name" "shared-memory" "mountPath" "/dev/shm") }}
{{- end }}
{{- $secrets := dict "tls" $access.tlsSecret "tokens" $access.tokensSecret "collector" $tracing.authoritySecret }}
{{- /* The kubelet's probes have no TLS. */}}
{{- $probePort := ternary 50051 50052 (empty $access.tlsSecret) }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if $gpu }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- $tolerations = concat $tolerations (.Values.gpu.tolerations | default list) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rondo.name" . }}
  labels: {{- include "rondo.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $server.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "rondo.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "rondo.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ add $server.preStopSeconds $server.drainSeconds 5 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with and $gpu .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson $tolerations }}
      topologySpreadConstraints: {{ toJson .Values.topologySpreadConstraints }}
      volumes:
        - name: models
          {{- $models.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $training.checkpoints }}
        - name: checkpoints
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
        {{- end }}
        {{- if $clients.containers }}
        - name: socket
          emptyDir: {}
        {{- end }}
        {{- with $clients.sharedMemory }}
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: {{ . }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      {{- with $models.initContainer }}
      initContainers:
        {{- $own := dict "name" "models" "securityContext" $.Values.securityContext }}
        {{- $own = mergeOverwrite (deepCopy $own) . }}
        {{- $mounts := .volumeMounts | default list }}
        {{- $mounts = prepend $mounts (dict "name" "models" "mountPath" "/models") }}
        - {{ set $own "volumeMounts" $mounts | toJson }}
      {{- end }}
      containers:
        - name: rondo
          image: {{ include "rondo.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- /* A subPath would not follow the swap of a symbolic link. */}}
            - {{ printf "--models=%s" (clean (printf "/models/%s" $models.path)) | quote }}
            - --devices={{ ternary "cuda" "cpu" $gpu }}
            - --cpu-threads=$(CPU_REQUEST)
            - --drain-seconds={{ int $server.drainSeconds }}
            - --max-connection-seconds={{ int $server.maxConnectionSeconds }}
            - --max-sequences={{ int $server.maxSequences }}
            - --log-format=json
            - --log-level={{ $server.logLevel }}
            {{- if $access.tlsSecret }}
            - --tls-certificate=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --probe-listen=[::]:{{ $probePort }}
            {{- end }}
            {{- if $access.clientCertificates }}
            - --tls-client-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- if $access.tokensSecret }}
            - --tokens=/secrets/tokens/tokens
            {{- end }}
            {{- if $http.enabled }}
            - --http-listen=[::]:8000
            {{- end }}
            {{- with $http.allowedOrigins }}
            - {{ printf "--http-allow-origin=%s" (join "," .) | quote }}
            {{- end }}
            {{- with $tracing.endpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            - --trace-attributes=k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD_NAME)
            - {{ printf "--trace-service-name=%s" ($tracing.serviceName | default (include "rondo.name" $)) | quote }}
            {{- if hasKey $tracing "ratio" }}
            - --trace-ratio={{ $tracing.ratio }}
            {{- end }}
            {{- end }}
            {{- if $tracing.authoritySecret }}
            - --otlp-ca=/secrets/collector/ca.crt
            {{- end }}
            {{- if hasKey $tracing "slowRequestSeconds" }}
            - --slow-request-seconds={{ $tracing.slowRequestSeconds }}
            {{- end }}
            {{- if $training.enabled }}
            - --allow-training
            {{- end }}
            {{- if $training.publishing }}
            - --allow-publishing
            {{- end }}
            {{- if $training.checkpoints }}
            - --checkpoints=/checkpoints
            {{- end }}
            {{- if $clients.containers }}
            - --listen=[::]:50051,{{ $socket }}
            {{- end }}
            {{- if $clients.sharedMemory }}
            - --allow-shared-memory
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: CPU_REQUEST
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
                  divisor: "1"
            {{- if $tracing.endpoint }}
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- end }}
            {{- with $tracing.headersSecret }}
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: headers
            {{- end }}
          ports:
            - name: grpc
              containerPort: 50051
            {{- if $http.enabled }}
            - name: http
              containerPort: 8000
            {{- end }}
            - name: metrics
              containerPort: 9464
          # The port opens only once every model is loaded or refused.
          startupProbe:
            grpc:
              port: {{ $probePort }}
            periodSeconds: 1
            failureThreshold: {{ int $server.startupSeconds }}
          readinessProbe:
            grpc:
              port: {{ $probePort }}
            periodSeconds: 5
            timeoutSeconds: 3
          # Health turns for good when a GPU fails, and only a restart mends that.
          livenessProbe:
            grpc:
              port: {{ $probePort }}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep:
                seconds: {{ int $server.preStopSeconds }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: {{ not $models.writable }}
            {{- if $training.checkpoints }}
            - name: checkpoints
              mountPath: /checkpoints
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - name: {{ $name }}
              mountPath: /secrets/{{ $name }}
              readOnly: true
            {{- end }}
            {{- end }}
            {{- range concat $sharedMounts (.Values.extraVolumeMounts | default list) }}
            - {{ toJson . }}
            {{- end }}
        {{- range $clients.containers }}
        {{- $own := mergeOverwrite (deepCopy (dict "securityContext" $.Values.securityContext)) (deepCopy .) }}
        {{- $_ := set $own "volumeMounts" (concat $sharedMounts (.volumeMounts | default list)) }}
        {{- $_ = set $own "env" (prepend (.env | default list) (dict "name" "RONDO_SERVER" "value" $socket)) }}
        - {{ toJson $own }}
        {{- end }}
