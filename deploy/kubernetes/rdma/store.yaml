apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: store
  namespace: kvferry
spec:
  template:
    spec:
      # A shared card's addresses belong to the host. Ports 9400 and 9401 are then the node's.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: store
          resources:
            limits:
              rdma/hca_shared_devices_a: 1 # as your RDMA device plugin names it
          securityContext:
            capabilities:
              # Registering the RAM tier with a card locks all of it. This lifts the memlock limit,
              # and takes effect only for root.
              add: [IPC_LOCK]
