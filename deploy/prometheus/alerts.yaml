# A cache fault costs time and not answers, so only the alerts on serving are critical.
groups:
  - name: kvferry-store
    rules:
      - alert: KvferryStoreDown
        expr: up{job="kvferry-store"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store on {{ $labels.node }} does not answer.
          description: Its engines compute every prompt. Read the pod's log.
      - alert: KvferryDriveFailed
        expr: kvferry_drive_up == 0
        labels: {severity: warning}
        annotations:
          summary: The store on {{ $labels.node }} has given up {{ $labels.path }}.
          description: Its log has the cause. Mend the drive and restart the store.
      - alert: KvferryDamagedData
        expr: increase(kvferry_checksum_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: KV on {{ $labels.node }} failed its checksum.
          description: It was dropped, not used. Suspect a drive, memory or the fabric.
      - alert: KvferryDiskFallsBehind
        expr: rate(kvferry_unwritten_chunks_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Chunks on {{ $labels.node }} do not reach the disk.
          description: The drives are too slow or too small for what engines store.
      - alert: KvferryRamInQuarantine
        expr: kvferry_quarantined_bytes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An unfinished transfer holds RAM on {{ $labels.node }}.
          description: Look for a frozen engine on that node, and restart it.
  - name: kvferry-cluster
    rules:
      - alert: KvferryPeerUnreachable
        expr: count by (address) (kvferry_peer_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some stores cannot reach {{ $labels.address }}.
          description: "`kvferry stat` on them shows why: the network, the key or the version."
      - alert: KvferryPeersAnswerLate
        expr: |
          rate(kvferry_peer_timeouts_total[5m]) / rate(kvferry_peer_requests_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Lookups from {{ $labels.node }} time out at its peers.
          description: Each is a miss. Look for a busy store, or raise --peer-timeout-ms.
      - alert: KvferryEtcdUnreachable
        expr: count(kvferry_etcd_up == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Stores without etcd: {{ $value }}."
          description: Known peers keep working, but new stores are not found.
  - name: kvferry-serving
    rules:
      - alert: KvferryEngineCannotUseStore
        expr: sum by (instance) (rate(kvferry_engine_store_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The calls of {{ $labels.instance }} to its store fail.
          description: Check the store on its node, and that the pod has the socket's group.
      - alert: KvferryNoHealthyEngine
        expr: |
          up{job="kvferry-router"} == 1 unless on (instance) kvferry_route_replica_healthy == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no engine to send requests to."
          description: Read the engines' logs, and check that their Service resolves.
      - alert: KvferryNoRouter
        expr: absent(up{job="kvferry-router"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers.
          description: No request reaches an engine. Read the routers' logs.
      - alert: KvferryRequestsFail
        expr: |
          sum(rate(kvferry_route_requests_total{status=~"5.."}[5m]))
            / sum(rate(kvferry_route_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail.
          description: The router's log names the engines that fail them.
