# One run on two pods. Set the image and the storage class, then:
#   kubectl apply -f deploy/kubernetes.yaml
# When a pod is lost, the others end too. The Job replaces them all, and the run resumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: alf-ddp-runs
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: nfs  # NFS, Lustre or CephFS; not a mount of an object store
  resources:
    requests:
      storage: 20Gi
---
# Gives the first pod the name alf-ddp-0.alf-ddp.
apiVersion: v1
kind: Service
metadata:
  name: alf-ddp
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: alf-ddp
  ports:
    - name: rendezvous
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: alf-ddp
spec:
  completionMode: Indexed
  completions: 2  # keep completions, parallelism and --nnodes equal
  parallelism: 2
  backoffLimit: 20  # counts pods, so each interruption uses up to --nnodes of it
  podFailurePolicy:  # with this, a pod is also not replaced while it is still saving
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: alf-ddp
    spec:
      subdomain: alf-ddp
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      # As process 1, torchrun would ignore SIGTERM until it has started its workers.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      # All pods need the same kind of hardware. In a mixed cluster:
      # nodeSelector: {node.kubernetes.io/instance-type: ...}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: registry.example.com/alf-ddp:1  # built from deploy/Dockerfile
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=4  # one for each CPU below, or for each GPU
            - --node-rank=$(NODE_RANK)
            - --master-addr=alf-ddp-0.alf-ddp
            - --master-port=29500
          args:  # or a script and its arguments: [examples/plain_module.py]
            - -m
            - alf_ddp.train
            - --gin_file=ac_breakout.gin
            - --root_dir=/runs/breakout
          # The BERT example, with HF_HOME below and an image that has the transformers extra:
          # args:
          #   - examples/bert_classifier.py
          #   - --train_file=/runs/data/train.csv
          #   - --root_dir=/runs/bert
          env:
            # - {name: HF_HOME, value: /runs/huggingface}  # new pods need not download again
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # How long torchrun lets its workers save. Keep it below the grace period.
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "240"
          resources:
            limits:  # the requests default to these
              cpu: "4"
              memory: 8Gi
              # nvidia.com/gpu: 4
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: runs
              mountPath: /runs
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: alf-ddp-runs
        - name: shm  # a container's own 64 MB are too few for NCCL
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
