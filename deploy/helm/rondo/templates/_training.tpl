{{/* Fails where the volume source cannot be written. Takes the value's name, and the source. */}}
{{- define "rondo.checkWritable" -}}
{{- $name := index . 0 }}
{{- range $kind, $source := index . 1 }}
{{- if has $kind (list "configMap" "secret" "downwardAPI" "projected" "image") }}
{{- fail (printf "%s needs a volume that can be written, and Kubernetes mounts every %s read-only; use a persistentVolumeClaim" $name $kind) }}
{{- else if ($source | default dict).readOnly }}
{{- fail (printf "%s needs a volume that can be written; remove readOnly from its %s" $name $kind) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Fails where training, its checkpoints or publishing could not work. */}}
{{- define "rondo.checkTraining" -}}
{{- $models := .Values.models }}
{{- $volume := $models.volume | default dict }}
{{- $training := .Values.training | default dict }}
{{- $checkpoints := $training.checkpoints | default dict }}
{{- $pods := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled }}
{{- $several := gt (int $pods) 1 }}

{{- if $models.writable }}
{{- include "rondo.checkWritable" (list "models.writable" $volume) }}
{{- end }}

{{- if and (or $training.publishing $checkpoints) (not $training.enabled) }}
{{- fail "training.publishing and training.checkpoints need training.enabled" }}
{{- end }}
{{- if and $training.enabled $several (not .Values.service.affinity) }}
{{- fail "a trainer lives in one pod, so training.enabled needs one replica, or service.affinity to keep each client on its pod" }}
{{- end }}

{{- include "rondo.checkWritable" (list "training.checkpoints" $checkpoints) }}
{{- $claim := dig "persistentVolumeClaim" "claimName" "" $checkpoints }}
{{- if and $claim (eq $claim (dig "persistentVolumeClaim" "claimName" "" $volume)) }}
{{- fail "training.checkpoints needs another claim than models.volume, or the checkpoints would lie among the models" }}
{{- end }}

{{- if $training.publishing }}
{{- if not $models.writable }}
{{- fail "training.publishing needs models.writable" }}
{{- else if not $volume }}
{{- fail "training.publishing needs models.volume, or a published version would be lost with its pod" }}
{{- else if and $several (or (hasKey $volume "emptyDir") (hasKey $volume "ephemeral")) }}
{{- fail "training.publishing needs a models.volume that all pods share, or only one would serve a published version" }}
{{- end }}
{{- end }}
{{- end }}
