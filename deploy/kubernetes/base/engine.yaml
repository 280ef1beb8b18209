# Nothing here waits for the store. An engine that starts first misses until its node's store
# answers, and finds it again after a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # needs no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-engine}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-engine}
    spec:
      nodeSelector: {kvferry/store: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      enableServiceLinks: false # a Service named kvferry would set KVFERRY_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # longer than --drain-timeout-ms
      securityContext:
        runAsNonRoot: true
        runAsUser: 4701
        runAsGroup: 4701
        supplementalGroups: [4700] # the store's --socket-group, which can read all of its KV
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: kvferry
          command: [kvferry, serve]
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --device=cuda
            - --host=0.0.0.0
            - --port=8000
            - --store=/run/kvferry/socket
            - --drain-timeout-ms=60000
          env:
            - {name: XDG_CACHE_HOME, value: /cache}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hub-token, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # half an hour to download and load a model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The directory and not the socket, which each start of the store makes anew.
            - {name: socket, mountPath: /run/kvferry, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: socket
          hostPath: {path: /run/kvferry, type: DirectoryOrCreate}
        - name: cache
          emptyDir: {}
---
# Headless, so that the router gets each ready engine's address from DNS.
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kvferry-engine}
  ports:
    - {name: http, port: 8000, targetPort: http}
