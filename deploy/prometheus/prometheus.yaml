# To merge into your own. The alerts and the dashboard rely on the labels `job`, `instance` and
# `node` as they are set here.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvferry
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [kvferry]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: http
        action: keep
      # kvferry-store, kvferry-engine or kvferry-router
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name]
        target_label: job
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
