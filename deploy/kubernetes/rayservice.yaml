# Kimi K2.5 on KubeRay 1.6 or later: a head, and a prefill and a decode pod of 8 H200s.
# It has never run on Kubernetes. docs/operations.md has the steps, docs/tested.md what was validated.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: baton-weights}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1500Gi}}  # two revisions of the weights, as an upgrade needs
---
# Ray keeps its control store here, so that a new head pod takes the workers back.
apiVersion: v1
kind: Service
metadata: {name: baton-redis}
spec:
  selector: {app: baton-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: baton-redis}
spec:
  serviceName: baton-redis
  selector: {matchLabels: {app: baton-redis}}
  updateStrategy: {type: OnDelete}  # the head restarts if Redis does, so a new image must not
  template:
    metadata: {labels: {app: baton-redis}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: redis
          image: registry.example.com/baton:0.1.0  # yours, which has Debian's Redis
          # The password goes in on standard input, so that no command line shows it.
          command:
            - bash
            - -c
            - exec redis-server - --dir /store --appendonly yes --appendfsync always <<< "requirepass ${REDIS_PASSWORD:?}"
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: baton-redis, key: password}}}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}}
          resources: {limits: {cpu: "1", memory: 1Gi}}
          volumeMounts: [{name: store, mountPath: /store}]
  volumeClaimTemplates:
    - metadata: {name: store}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 4Gi}}}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
  annotations: {ray.io/overwrite-container-cmd: "true"}  # so that `baton node` can start Ray
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: baton
      import_path: cluster.builder:build
      external_scaler_enabled: true
      args:
        listen:
          host: 0.0.0.0
          port: 8000
          grpc_port: 9000
        database: postgresql://baton@postgres/baton
        routers: 2
        models:
        - name: '@cf/moonshotai/kimi-k2.5'
          source: moonshotai/Kimi-K2.5
          draft: lightseekorg/kimi-k2.5-eagle3-mla
          price:
            input: 0.6
            cached_input: 0.1
            output: 3.0
          groups:
          - role: prefill
            nodes: prefill
            tp: 8
            dcp: 8
            accelerator: H200
          - role: decode
            nodes: decode
            dp: 8
            ep: 8
            accelerator: H200
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    # There is no externalStorageNamespace, so that an upgrade's second cluster has a store of its own.
    gcsFaultToleranceOptions:
      redisAddress: baton-redis:6379
      redisPassword: {valueFrom: {secretKeyRef: {name: baton-redis, key: password}}}
    headGroupSpec:
      serviceType: ClusterIP  # which keeps the dashboard inside the Kubernetes cluster
      rayStartParams: {}
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          terminationGracePeriodSeconds: 60  # more than `drain_seconds`
          containers:
            - name: ray
              image: &image registry.example.com/baton:0.1.0  # yours, from deploy/Dockerfile
              command: [baton, node, --name, head, --, bash, -c, $(KUBERAY_GEN_RAY_START_CMD)]
              env: &env
                - {name: BATON_LOG_FILE, value: /proc/1/fd/1}  # for `kubectl logs`
                - {name: XDG_STATE_HOME, value: /home/baton/state}
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}  # KubeRay sets 600
              lifecycle: &drain {preStop: {exec: {command: [baton, node, --drain]}}}
              envFrom: &secret [{secretRef: {name: baton}}]  # PGPASSWORD, HF_TOKEN, OTEL_*
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: grpc, containerPort: 9000}
              resources: {limits: {cpu: "8", memory: 32Gi}}
              volumeMounts: &mounts [{name: weights, mountPath: /data/huggingface}]
          volumes: &volumes [{name: weights, persistentVolumeClaim: {claimName: baton-weights}}]
    workerGroupSpecs:
      - groupName: prefill
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec: &pod
            securityContext: *user
            terminationGracePeriodSeconds: 150
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - &worker
                name: ray
                image: *image
                command: [baton, node, --name, prefill, --, bash, -c, $(KUBERAY_GEN_RAY_START_CMD)]
                env: *env
                envFrom: *secret
                lifecycle: *drain
                # Add your RDMA resource, such as vpc.amazonaws.com/efa, or KV will move over TCP.
                # EFA also needs the image built with NETWORK=efa. docs/operations.md covers RoCE.
                resources: {limits: {cpu: "64", memory: 1000Gi, nvidia.com/gpu: "8"}}
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: decode
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            containers:
              - <<: *worker
                command: [baton, node, --name, decode, --, bash, -c, $(KUBERAY_GEN_RAY_START_CMD)]
