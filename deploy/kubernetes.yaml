# A soak from inside a cluster: one coordinator and two workers. docs/workers.md says what to set.
apiVersion: batch/v1
kind: Job
metadata:
  name: batchlens-coordinator
spec:
  backoffLimit: 0 # A failed SLO is an answer, and must not be retried.
  template:
    metadata:
      labels: { app: batchlens, role: coordinator }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: bench
          image: batchlens
          args:
            - run
            - $(URL)
            - --profile=$(PROFILE)
            - --rate=$(RATE)
            - --duration=$(DURATION)
            - --slo=$(SLO)
            - --slo=error_rate<1%
            - --abort-early
            - --api-key-env=API_KEY
            - --remote-workers=2 # The same as the workers' parallelism and completions.
            - --master=0.0.0.0:5557
            - --join-timeout=5m
            - --out=/results/$(POD_NAME)
          env:
            - { name: BATCHLENS_WORKER_TOKEN, valueFrom: { secretKeyRef: { name: batchlens, key: worker-token } } }
            - { name: API_KEY, valueFrom: { secretKeyRef: { name: batchlens, key: api-key } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: URL, value: "http://model-server:8000" }
            - { name: PROFILE, value: assistant }
            - { name: RATE, value: "200" }
            - { name: DURATION, value: 1h }
            - { name: SLO, value: ttft.p99<500ms }
          ports:
            - containerPort: 5557
          resources:
            requests: { cpu: 1, memory: 2Gi }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: results, mountPath: /results }
      volumes:
        - { name: results, persistentVolumeClaim: { claimName: batchlens-results } }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: batchlens-workers
spec:
  parallelism: 2
  completions: 2
  backoffLimit: 2
  template:
    metadata:
      labels: { app: batchlens, role: worker }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: bench
          image: batchlens
          args: [worker, "--master=batchlens-coordinator:5557", --exit-when-done]
          env:
            - { name: BATCHLENS_WORKER_TOKEN, valueFrom: { secretKeyRef: { name: batchlens, key: worker-token } } }
            - { name: API_KEY, valueFrom: { secretKeyRef: { name: batchlens, key: api-key } } }
            - { name: BATCHLENS_HEADER_AUTHORIZATION, value: Bearer $(API_KEY) }
          resources:
            requests: { cpu: 1, memory: 512Mi } # A CPU limit would pause the generator, and add to the latencies.
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
---
apiVersion: v1
kind: Service
metadata:
  name: batchlens-coordinator
spec:
  selector: { app: batchlens, role: coordinator }
  ports:
    - port: 5557
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchlens
spec:
  podSelector:
    matchLabels: { app: batchlens }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: batchlens, role: worker }
      ports:
        - port: 5557
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: batchlens-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
