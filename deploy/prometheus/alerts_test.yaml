# promtool test rules alerts_test.yaml
# Each alert is silent at first, and then fires for the faulty series alone.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: up{node="a", job="kvferry-store"}
        values: 0x20
      - series: up{node="b", job="kvferry-store"}
        values: 1x20
    alert_rule_test:
      - {alertname: KvferryStoreDown, eval_time: 4m}
      - alertname: KvferryStoreDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, job: kvferry-store}
            exp_annotations:
              summary: The store on a does not answer.
              description: Its engines compute every prompt. Read the pod's log.
  - interval: 1m
    input_series:
      - series: kvferry_drive_up{node="a", path="/kv"}
        values: 1x4 0x15
      - series: kvferry_drive_up{node="b", path="/kv"}
        values: 1x20
    alert_rule_test:
      - {alertname: KvferryDriveFailed, eval_time: 4m}
      - alertname: KvferryDriveFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, path: /kv}
            exp_annotations:
              summary: The store on a has given up /kv.
              description: Its log has the cause. Mend the drive and restart the store.
  - interval: 1m
    input_series:
      - series: kvferry_checksum_failures_total{node="a"}
        values: 0x9 1x10
      - series: kvferry_checksum_failures_total{node="b"}
        values: 3x20
    alert_rule_test:
      - {alertname: KvferryDamagedData, eval_time: 4m}
      - alertname: KvferryDamagedData
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: KV on a failed its checksum.
              description: It was dropped, not used. Suspect a drive, memory or the fabric.
  - interval: 1m
    input_series:
      - series: kvferry_unwritten_chunks_total{node="a"}
        values: 0+60x20
      - series: kvferry_unwritten_chunks_total{node="b"}
        values: 0x2 60x17
    alert_rule_test:
      - {alertname: KvferryDiskFallsBehind, eval_time: 4m}
      - alertname: KvferryDiskFallsBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, node: a}
            exp_annotations:
              summary: Chunks on a do not reach the disk.
              description: The drives are too slow or too small for what engines store.
  - interval: 1m
    input_series:
      - series: kvferry_quarantined_bytes{node="a"}
        values: 4096x20
      - series: kvferry_quarantined_bytes{node="b"}
        values: 0x16 4096x3
    alert_rule_test:
      - {alertname: KvferryRamInQuarantine, eval_time: 4m}
      - alertname: KvferryRamInQuarantine
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: An unfinished transfer holds RAM on a.
              description: Look for a frozen engine on that node, and restart it.
  - interval: 1m
    input_series:
      - series: kvferry_peer_up{node="a", address="c:9401"}
        values: 0x20
      - series: kvferry_peer_up{node="b", address="c:9401"}
        values: 0x20
      - series: kvferry_peer_up{node="a", address="b:9401"}
        values: 1x17 0x2
    alert_rule_test:
      - {alertname: KvferryPeerUnreachable, eval_time: 4m}
      - alertname: KvferryPeerUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, address: "c:9401"}
            exp_annotations:
              summary: Some stores cannot reach c:9401.
              description: "`kvferry stat` on them shows why: the network, the key or the version."
  - interval: 1m
    input_series:
      - series: kvferry_peer_timeouts_total{node="a"}
        values: 0+10x20
      - series: kvferry_peer_timeouts_total{node="b"}
        values: 0+1x20
      - series: kvferry_peer_requests_total{node="a"}
        values: 0+100x20
      - series: kvferry_peer_requests_total{node="b"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: KvferryPeersAnswerLate, eval_time: 4m}
      - alertname: KvferryPeersAnswerLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: Lookups from a time out at its peers.
              description: Each is a miss. Look for a busy store, or raise --peer-timeout-ms.
  - interval: 1m
    input_series:
      - series: kvferry_etcd_up{node="a"}
        values: 0x20
      - series: kvferry_etcd_up{node="b"}
        values: 1x20
    alert_rule_test:
      - {alertname: KvferryEtcdUnreachable, eval_time: 4m}
      - alertname: KvferryEtcdUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Stores without etcd: 1."
              description: Known peers keep working, but new stores are not found.
  - interval: 1m
    input_series:
      - series: kvferry_engine_store_failures_total{instance="a", operation="load"}
        values: 0+5x20
      - series: kvferry_engine_store_failures_total{instance="b", operation="load"}
        values: 5x20
    alert_rule_test:
      - {alertname: KvferryEngineCannotUseStore, eval_time: 4m}
      - alertname: KvferryEngineCannotUseStore
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The calls of a to its store fail.
              description: Check the store on its node, and that the pod has the socket's group.
  - interval: 1m
    input_series:
      - series: up{job="kvferry-router", instance="a"}
        values: 1x20
      - series: up{job="kvferry-router", instance="b"}
        values: 1x20
      - series: kvferry_route_replica_healthy{instance="b", replica="1"}
        values: 0x20
      - series: kvferry_route_replica_healthy{instance="b", replica="2"}
        values: 1x20
    alert_rule_test:
      - {alertname: KvferryNoHealthyEngine, eval_time: 1m}
      - alertname: KvferryNoHealthyEngine
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: kvferry-router}
            exp_annotations:
              summary: a has no engine to send requests to.
              description: Read the engines' logs, and check that their Service resolves.
  - interval: 1m
    input_series:
      - series: up{job="kvferry-router", instance="a"}
        values: 1x4 0x15
    alert_rule_test:
      - {alertname: KvferryNoRouter, eval_time: 4m}
      - alertname: KvferryNoRouter
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router answers.
              description: No request reaches an engine. Read the routers' logs.
  - interval: 1m
    input_series:
      - series: kvferry_route_requests_total{status="200"}
        values: 0+100x20
      - series: kvferry_route_requests_total{status="429"}
        values: 0+50x20
      - series: kvferry_route_requests_total{status="503"}
        values: 0x9 20+20x10
    alert_rule_test:
      - {alertname: KvferryRequestsFail, eval_time: 9m}
      - alertname: KvferryRequestsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 2% of requests fail.
              description: The router's log names the engines that fail them.
