# One member with no lasting volume is enough. Stores keep their peers while it is away, and
# register again when it returns empty.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etcd
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would each know only some of the stores
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-etcd}
    spec:
      enableServiceLinks: false # etcd reads ETCD_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 4702
        runAsGroup: 4702
        fsGroup: 4702
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: etcd
          command: [etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://etcd:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/tls/ca.crt
            - --client-cert-auth
            - --auto-compaction-retention=1h
          ports:
            - {name: client, containerPort: 2379}
            - {name: health, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: data
          emptyDir: {}
        - name: tls
          secret: {secretName: etcd-server, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector: {app.kubernetes.io/name: kvferry-etcd}
  ports:
    - {name: client, port: 2379, targetPort: client}
