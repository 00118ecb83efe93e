# One run on a cluster of its own, which goes when the run ends: kubectl apply -f rayjob.yaml
# Set the entrypoint, the image, MLflow's address, and the claim, which must be ReadWriteMany.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: raynpu-pythia, namespace: default}
spec:
  # The device is named because no NPU is up yet. With a fixed run.name, each retry resumes.
  entrypoint: >-
    python jobs/pretrain.py configs/pretrain/pythia-410m.yaml run.name=pythia-410m
    data.train=/shared/data/corpus data.tokenizer=/shared/data/tokenizer.json
    cluster.device=npu 'cluster.workers=[8,64]'
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    # KubeRay keeps the token in a secret of the cluster's name.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      # The head runs the drivers, and takes no workers.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image registry.example.com/raynpu:0.1.0
              env: &env
                - {name: RAYNPU_STORAGE, value: /shared/runs}
                # That server must have MLFLOW_SERVER_ALLOWED_HOSTS=mlflow:5000, or it refuses the name.
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Time for a stopped job to save.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "300"}
                # The same for a pod that is told to end. Ray's own 30 s would cut the grace period below short.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "280"}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - &shared-mount {name: shared, mountPath: /shared}
                - &memory-mount {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - &shared {name: shared, persistentVolumeClaim: {claimName: raynpu-shared}}
            # It holds the snapshots, and counts against the pod's memory.
            - &memory {name: shared-memory, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: ascend
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        # The autoscaler does not infer this from the limit below. Keep the two equal.
        rayStartParams: {resources: '"{\"NPU\": 8}"'}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 300
            containers:
              - name: worker
                image: *image
                # A pod that takes part of a node under Volcano needs `schedulerName: volcano`, and this in its env:
                #   {name: ASCEND_VISIBLE_DEVICES,
                #    valueFrom: {fieldRef: {fieldPath: "metadata.annotations['huawei.com/Ascend910']"}}}
                env: *env
                resources:
                  limits: {cpu: "160", memory: 1000Gi, huawei.com/Ascend910: "8"}
                volumeMounts:
                  - *shared-mount
                  - *memory-mount
                  - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
                  - {name: dcmi, mountPath: /usr/local/dcmi, readOnly: true}
                  - {name: npu-smi, mountPath: /usr/local/bin/npu-smi, readOnly: true}
                  - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
            volumes:
              - *shared
              - *memory
              - {name: driver, hostPath: {path: /usr/local/Ascend/driver}}
              - {name: dcmi, hostPath: {path: /usr/local/dcmi}}
              - {name: npu-smi, hostPath: {path: /usr/local/bin/npu-smi, type: File}}
              - {name: hccn, hostPath: {path: /etc/hccn.conf, type: File}}
