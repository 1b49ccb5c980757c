# A standing cluster, for notebooks and several jobs. Set the image first. See docs/deploying.md.

# Whoever reaches the scheduler or a worker can run code on the cluster. Keep the names equal to the one below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dasktree
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dasktree}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: dasktree}
        - podSelector:  # clients in this namespace
            matchLabels: {dasktree/client-of: dasktree}
        - namespaceSelector:  # the operator, which retires workers
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dasktree
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &non-root
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: &image registry.example/dasktree:0.1.0
          # Only args: a command would replace the entry point, which puts the compiled kernels in place.
          args: [dask, scheduler, --host=0.0.0.0, --port=8786, "--dashboard-address=0.0.0.0:8787"]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts: &mounts
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: dasktree
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: *non-root
      containers:
        - name: worker
          image: *image
          args:  # the operator sets both variables
            - dask
            - worker
            - $(DASK_SCHEDULER_ADDRESS)
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=4
            - --memory-limit=8GiB
            - --local-directory=/scratch
            - --dashboard-address=0.0.0.0:8788
          env:  # the kubelet does not count spill files toward sizeLimit, since they are unlinked
            - {name: DASK_DASKTREE__SPILL_LIMIT, value: 48GiB}
          envFrom:
            - secretRef: {name: dasktree-s3}
          securityContext: *confined
          ports:
            - {name: http-dashboard, containerPort: 8788, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
            timeoutSeconds: 10
          resources:  # keep these equal to --nthreads, --memory-limit and the scratch volume's size
            requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 50Gi}
            limits: {memory: 8Gi}
          volumeMounts: *mounts
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 50Gi}}
