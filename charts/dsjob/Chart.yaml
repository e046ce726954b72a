apiVersion: v2
name: dsjob
description: A Kubernetes operator and trainer for DeepSpeed
type: application
version: 0.1.0
appVersion: 0.1.0
# The CRD's rules use CEL's optional fields.
kubeVersion: ">=1.29.0-0"
