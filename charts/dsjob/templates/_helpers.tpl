{{- define "dsjob.name" -}}
{{- if contains "dsjob" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-dsjob{{ end }}
{{- end }}

{{- define "dsjob.selector" -}}
app.kubernetes.io/name: dsjob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dsjob.labels" -}}
{{ include "dsjob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "dsjob.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "dsjob.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* Our labels and those given, from a list of the context and a dictionary. */}}
{{- define "dsjob.labelsWith" -}}
{{- mergeOverwrite (include "dsjob.labels" (first .) | fromYaml) (last . | default dict) | toJson }}
{{- end }}

{{/* Empty if there is no PodMonitor, in which case pods get scrape annotations. */}}
{{- define "dsjob.hasPodMonitor" -}}
{{- if and .Values.monitoring.podMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}yes{{ end }}
{{- end }}

{{/* What `dsjob operator --settings` reads. */}}
{{- define "dsjob.settings" -}}
namespaces: {{ toJson .Values.namespaces }}
lease:
  namespace: {{ .Release.Namespace | quote }}
  name: {{ include "dsjob.name" . }}
port: 8080
logLevel: {{ .Values.operator.logLevel }}
resyncSeconds: {{ int .Values.operator.resyncSeconds }}
jobs:
  runtimeImage: {{ .Values.operator.image | quote }}
  scrapeAnnotations: {{ empty (include "dsjob.hasPodMonitor" .) }}
  {{- with .Values.jobs }}
  image: {{ .image | quote }}
  gpuResourceName: {{ .gpuResourceName | quote }}
  runAsUser: {{ toJson .runAsUser }}
  holdSeconds: {{ int .holdSeconds }}
  podTemplate: {{ toJson (.podTemplate | default dict) }}
  presets: {{ toJson (.presets | default dict) }}
  queue: {{ toJson (.queue | default dict) }}
  badNodes: {{ toJson (.badNodes | default dict) }}
  networkPolicy:
    enabled: {{ .networkPolicy.enabled }}
    scrapers: {{ toJson .networkPolicy.scrapers }}
  {{- end }}
    operator:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
        podSelector:
          matchLabels: {{- include "dsjob.selector" . | nindent 12 }}
{{- end }}
