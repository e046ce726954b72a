{{- if .Values.rbac.aggregate }}
{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $granted := $verbs }}
---
{{- /* Kubernetes itself aggregates view into edit, and edit into admin. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "dsjob.name" $ }}-{{ $role }}
  labels:
    {{- include "dsjob.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [dsjob.io]
    resources: [deepspeedjobs, deepspeedjobs/scale{{ if eq $role "view" }}, deepspeedjobs/status{{ end }}]
    verbs: {{ toJson $granted }}
{{- end }}
{{- end }}
