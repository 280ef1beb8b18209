apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2 # each remembers only its own requests, and a wrong guess costs a fetch from a peer
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry-router}
    spec:
      enableServiceLinks: false # a Service named kvferry would set KVFERRY_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # longer than the sleep and --drain-timeout-ms
      securityContext:
        runAsNonRoot: true
        runAsUser: 4703
        runAsGroup: 4703
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: kvferry
          command: [kvferry, route]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --replicas=http://engines:8000
            - --drain-timeout-ms=60000
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe: # not /health, which fails while no engine is healthy
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5} # until the Service sends it no more
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app.kubernetes.io/name: kvferry-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
