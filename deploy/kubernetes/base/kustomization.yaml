apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources: [namespace.yaml, etcd.yaml, store.yaml, engine.yaml, router.yaml]
# Both are placeholders.
images:
  - {name: kvferry, newName: your-registry/kvferry, newTag: your-tag}
  - {name: etcd, newName: your-registry/etcd, newTag: your-tag}
