apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: store
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-store}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # a node's socket and drives take one store
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-store}
    spec:
      nodeSelector: {kvferry/store: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      enableServiceLinks: false # a Service named kvferry would set KVFERRY_PORT
      automountServiceAccountToken: false
      # It serves its leases and then flushes, each for up to --flush-timeout-ms.
      terminationGracePeriodSeconds: 75
      securityContext:
        # Root with no capabilities, since the kubelet makes the host's directories for root.
        runAsUser: 0
        runAsGroup: 4700
        # This usually forbids io_uring, and the store then uses threads. The README shows how to
        # make a profile that allows it.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: store
          image: kvferry
          command: [kvferry, store]
          args:
            - --socket=/run/kvferry/socket
            - --socket-group=4700
            - --ram=64GiB
            - --disk=/var/lib/kvferry
            - --disk-size=500GiB
            - --flush-timeout-ms=30000
            - --metrics=0.0.0.0:9400
            - --listen=$(POD_IP):9401
            - --key-file=/etc/kvferry/cluster/key
            - --etcd=https://etcd:2379
            - --etcd-ca=/etc/kvferry/etcd/ca.crt
            - --etcd-cert=/etc/kvferry/etcd/tls.crt
            - --etcd-key=/etc/kvferry/etcd/tls.key
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 9400}
            - {name: peers, containerPort: 9401}
          startupProbe: # a large disk tier's index takes a while to read
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: # --ram, and room for the index and the transport's buffers
            requests: {cpu: "2", memory: 68Gi}
            limits: {memory: 68Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvferry}
            - {name: disk, mountPath: /var/lib/kvferry}
            - {name: cluster-key, mountPath: /etc/kvferry/cluster, readOnly: true}
            - {name: etcd-client, mountPath: /etc/kvferry/etcd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          hostPath: {path: /run/kvferry, type: DirectoryOrCreate}
        - name: disk # mount a local drive here
          hostPath: {path: /var/lib/kvferry, type: DirectoryOrCreate}
        - name: cluster-key
          secret: {secretName: cluster-key, defaultMode: 0400}
        - name: etcd-client
          secret: {secretName: etcd-client, defaultMode: 0400}
        - name: tmp
          emptyDir: {}
