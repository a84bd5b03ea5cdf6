{{- $protocol := ternary "kubernetes.io/h2c" "https" (empty .Values.access.tlsSecret) }}
{{- $http := .Values.http | default dict }}
{{- $httpPort := int ($http.port | default 8000) }}
{{- $httpProtocol := ternary "http" "https" (empty .Values.access.tlsSecret) }}
{{- if and $http.enabled (eq $httpPort (int .Values.service.port)) }}
{{- fail "http.port and service.port have to differ" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rondo.name" . }}
  labels: {{- include "rondo.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  ipFamilyPolicy: {{ .Values.service.ipFamilyPolicy | default "PreferDualStack" }}
  sessionAffinity: {{ ternary "ClientIP" "None" (.Values.service.affinity | default false) }}
  selector: {{- include "rondo.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      appProtocol: {{ $protocol }}
    {{- if $http.enabled }}
    - name: http
      port: {{ $httpPort }}
      targetPort: http
      appProtocol: {{ $httpProtocol }}
    {{- end }}
---
# Its name resolves to every ready pod. It alone has the metrics' port, which so stays in the cluster.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rondo.name" . }}-headless
  labels: {{- include "rondo.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "rondo.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
      appProtocol: {{ $protocol }}
    {{- if $http.enabled }}
    - name: http
      port: 8000
      appProtocol: {{ $httpProtocol }}
    {{- end }}
    - name: metrics
      port: 9464
