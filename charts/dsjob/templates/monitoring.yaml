{{- $name := include "dsjob.name" . }}
{{- if include "dsjob.hasPodMonitor" . }}
{{- with .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-operator
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ include "dsjob.labelsWith" (list $ .labels) }}
spec:
  selector:
    matchLabels: {{- include "dsjob.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # The `namespace` of a job's series is the job's, not the operator's.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-workers
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ include "dsjob.labelsWith" (list $ .labels) }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" $.Values.namespaces) (empty $.Values.namespaces) | toJson }}
  selector:
    matchLabels: {dsjob.io/role: worker}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node, action: replace}
{{- end }}
{{- end }}

{{- if and .Values.monitoring.prometheusRule.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "dsjob.labelsWith" (list . .Values.monitoring.prometheusRule.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{ include "dsjob.labelsWith" (list $ .labels) }}
  annotations: {{ .annotations | default dict | toJson }}
data: {{- ($.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
{{- end }}
