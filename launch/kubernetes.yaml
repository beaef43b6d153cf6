# Push the image where your cluster can pull it, name it below, and: kubectl apply -f launch/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: grpo}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 200Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: grpo}
spec:
  backoffLimit: 2                 # each new pod resumes from the last checkpoint
  podReplacementPolicy: Failed    # only once the old pod has saved, and let go of the run folder
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}    # preempted or drained
      - {action: Ignore, onExitCodes: {containerName: grpo, operator: In, values: [143]}}
      - {action: FailJob, onExitCodes: {containerName: grpo, operator: In, values: [2]}} # bad config or input
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false             # a Service called grpo would overwrite GRPO_PORT
      terminationGracePeriodSeconds: 960    # supervisor.save_timeout, and a minute to close
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: grpo
          image: grpo
          args: [train, --config, quickstart, service.host=0.0.0.0]    # the kubelet probes from outside the pod
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 20}
          resources: {limits: {nvidia.com/gpu: 1}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /work/runs, subPath: runs}
            - {name: data, mountPath: /cache, subPath: cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: grpo}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
