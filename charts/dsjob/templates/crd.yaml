{{- /* A template, since Helm never upgrades what is in a chart's crds/ folder. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/deepspeedjobs.yaml" }}
{{- end }}
