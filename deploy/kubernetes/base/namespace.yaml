apiVersion: v1
kind: Namespace
metadata:
  name: kvferry
  labels:
    # The stricter levels forbid hostPath, through which engines reach their node's store.
    pod-security.kubernetes.io/enforce: privileged
