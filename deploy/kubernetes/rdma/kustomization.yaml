# The base, with KV moving between stores over InfiniBand or RoCE.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: store.yaml
  - target: {kind: DaemonSet, name: store}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --no-tcp}
