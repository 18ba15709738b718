# Trains on v6e-16 slices of a GKE cluster. docs/guide/schedulers.md says how to use it.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: podling
  annotations:
    # A node pool is a slice, and each Job needs one to itself.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  network:
    # The hosts find each other by their pods' names.
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 3  # after the script's own failures
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1  # slices
      template:
        spec:
          completionMode: Indexed
          # The hosts of a slice: the topology's chips, divided by a host's.
          parallelism: 4
          completions: 4
          # A pod cannot rejoin a running job, so all start again.
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              # When one host gets SIGTERM, all save a checkpoint and end with this status.
              - action: FailJob
                onExitCodes:
                  operator: In
                  values: [143]
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120  # to save in, unless the machine goes sooner
              # Traffic between slices bypasses the pod network.
              hostNetwork: true
              dnsPolicy: ClusterFirstWithHostNet
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: train
                  image: IMAGE
                  command:
                    - python
                    - examples/frames_from_bucket/train.py
                    - --data=gs://BUCKET/frames
                    - --output=gs://BUCKET/run
                  env:
                    - name: PYTHONUNBUFFERED
                      value: "1"
                    - name: PODLING_JOB_KEY
                      valueFrom:
                        secretKeyRef:
                          name: podling-job-key
                          key: key
                  resources:
                    limits:
                      google.com/tpu: "4"  # all chips of a host
                  volumeMounts:
                    - name: shared-memory
                      mountPath: /dev/shm
              volumes:
                # DataLoader workers pass batches through it, and a container's own has 64 MB.
                - name: shared-memory
                  emptyDir:
                    medium: Memory
