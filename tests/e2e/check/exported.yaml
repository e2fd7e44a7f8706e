# What `kubectl get job,pod,pv,pvc -o yaml` printed on Kubernetes 1.34.
apiVersion: v1
items:
- apiVersion: batch/v1
  kind: Job
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"batch/v1","kind":"Job","metadata":{"annotations":{},"name":"once","namespace":"default"},"spec":{"template":{"spec":{"containers":[{"command":["true"],"image":"localhost/busybox:test","name":"test","volumeMounts":[{"mountPath":"/data","name":"data"}]}],"restartPolicy":"Never","volumes":[{"name":"data","persistentVolumeClaim":{"claimName":"data"}}]}}}}
    creationTimestamp: "2026-12-25T07:03:12Z"
    generation: 1
    labels:
      batch.kubernetes.io/controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
      batch.kubernetes.io/job-name: once
      controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
      job-name: once
    name: once
    namespace: default
    resourceVersion: "268"
    uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
  spec:
    backoffLimit: 6
    completionMode: NonIndexed
    completions: 1
    manualSelector: false
    parallelism: 1
    podReplacementPolicy: TerminatingOrFailed
    selector:
      matchLabels:
        batch.kubernetes.io/controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
    suspend: false
    template:
      metadata:
        labels:
          batch.kubernetes.io/controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
          batch.kubernetes.io/job-name: once
          controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
          job-name: once
      spec:
        containers:
        - command:
          - "true"
          image: localhost/busybox:test
          imagePullPolicy: IfNotPresent
          name: test
          resources: {}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: File
          volumeMounts:
          - mountPath: /data
            name: data
        dnsPolicy: ClusterFirst
        restartPolicy: Never
        schedulerName: default-scheduler
        securityContext: {}
        terminationGracePeriodSeconds: 30
        volumes:
        - name: data
          persistentVolumeClaim:
            claimName: data
  status:
    completionTime: "2026-12-25T07:03:29Z"
    conditions:
    - lastProbeTime: "2026-12-25T07:03:29Z"
      lastTransitionTime: "2026-12-25T07:03:29Z"
      message: Reached expected number of succeeded pods
      reason: CompletionsReached
      status: "True"
      type: SuccessCriteriaMet
    - lastProbeTime: "2026-12-25T07:03:29Z"
      lastTransitionTime: "2026-12-25T07:03:29Z"
      message: Reached expected number of succeeded pods
      reason: CompletionsReached
      status: "True"
      type: Complete
    ready: 0
    startTime: "2026-12-25T07:03:12Z"
    succeeded: 1
    terminating: 0
    uncountedTerminatedPods: {}
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-12-25T07:03:12Z"
    generateName: once-
    generation: 1
    labels:
      batch.kubernetes.io/controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
      batch.kubernetes.io/job-name: once
      controller-uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
      job-name: once
    name: once-tss45
    namespace: default
    ownerReferences:
    - apiVersion: batch/v1
      blockOwnerDeletion: true
      controller: true
      kind: Job
      name: once
      uid: 1a8a09b9-3590-4ebd-88df-4246cef5d4af
    resourceVersion: "267"
    uid: 9ecad1cb-1082-471b-b563-5c82441db0c3
  spec:
    containers:
    - command:
      - "true"
      image: localhost/busybox:test
      imagePullPolicy: IfNotPresent
      name: test
      resources: {}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
      volumeMounts:
      - mountPath: /data
        name: data
      - mountPath: /var/run/secrets/kubernetes.io/serviceaccount
        name: kube-api-access-4trg6
        readOnly: true
    dnsPolicy: ClusterFirst
    enableServiceLinks: true
    nodeName: node
    preemptionPolicy: PreemptLowerPriority
    priority: 0
    restartPolicy: Never
    schedulerName: default-scheduler
    securityContext: {}
    serviceAccount: default
    serviceAccountName: default
    terminationGracePeriodSeconds: 30
    tolerations:
    - effect: NoExecute
      key: node.kubernetes.io/not-ready
      operator: Exists
      tolerationSeconds: 300
    - effect: NoExecute
      key: node.kubernetes.io/unreachable
      operator: Exists
      tolerationSeconds: 300
    volumes:
    - name: data
      persistentVolumeClaim:
        claimName: data
    - name: kube-api-access-4trg6
      projected:
        defaultMode: 420
        sources:
        - serviceAccountToken:
            expirationSeconds: 3607
            path: token
        - configMap:
            items:
            - key: ca.crt
              path: ca.crt
            name: kube-root-ca.crt
        - downwardAPI:
            items:
            - fieldRef:
                apiVersion: v1
                fieldPath: metadata.namespace
              path: namespace
  status:
    conditions:
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T07:03:27Z"
      observedGeneration: 1
      status: "False"
      type: PodReadyToStartContainers
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T07:03:26Z"
      observedGeneration: 1
      reason: PodCompleted
      status: "True"
      type: Initialized
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T07:03:26Z"
      observedGeneration: 1
      reason: PodCompleted
      status: "False"
      type: Ready
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T07:03:26Z"
      observedGeneration: 1
      reason: PodCompleted
      status: "False"
      type: ContainersReady
    - lastProbeTime: null
      lastTransitionTime: "2026-12-25T07:03:26Z"
      observedGeneration: 1
      status: "True"
      type: PodScheduled
    containerStatuses:
    - containerID: containerd://ca8f4dcd3125a9f6887c65a2285a014ea40f63f6fc203ca98c77855fc21607f7
      image: localhost/busybox:test
      imageID: sha256:adf3b669e7686b1b50d32d5d6d221b65a789937ff738295e3bcc475cdc731ac8
      lastState: {}
      name: test
      ready: false
      resources: {}
      restartCount: 0
      started: false
      state:
        terminated:
          containerID: containerd://ca8f4dcd3125a9f6887c65a2285a014ea40f63f6fc203ca98c77855fc21607f7
          exitCode: 0
          finishedAt: "2026-12-25T07:03:26Z"
          reason: Completed
          startedAt: "2026-12-25T07:03:26Z"
      volumeMounts:
      - mountPath: /data
        name: data
      - mountPath: /var/run/secrets/kubernetes.io/serviceaccount
        name: kube-api-access-4trg6
        readOnly: true
        recursiveReadOnly: Disabled
    hostIP: 10.250.0.1
    hostIPs:
    - ip: 10.250.0.1
    observedGeneration: 1
    phase: Succeeded
    podIP: 10.252.0.2
    podIPs:
    - ip: 10.252.0.2
    qosClass: BestEffort
    startTime: "2026-12-25T07:03:26Z"
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"PersistentVolume","metadata":{"annotations":{},"name":"data"},"spec":{"accessModes":["ReadWriteOnce"],"capacity":{"storage":"1Gi"},"hostPath":{"path":"/run/data","type":"DirectoryOrCreate"}}}
      pv.kubernetes.io/bound-by-controller: "yes"
    creationTimestamp: "2026-12-25T07:03:12Z"
    finalizers:
    - kubernetes.io/pv-protection
    name: data
    resourceVersion: "244"
    uid: 185bace7-0053-4830-9937-3d53c4b25e27
  spec:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 1Gi
    claimRef:
      apiVersion: v1
      kind: PersistentVolumeClaim
      name: data
      namespace: default
      resourceVersion: "240"
      uid: cd25380f-be5f-4801-a0a9-5797fc621cd0
    hostPath:
      path: /run/data
      type: DirectoryOrCreate
    persistentVolumeReclaimPolicy: Retain
    volumeMode: Filesystem
  status:
    lastPhaseTransitionTime: "2026-12-25T07:03:12Z"
    phase: Bound
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"PersistentVolumeClaim","metadata":{"annotations":{},"name":"data","namespace":"default"},"spec":{"accessModes":["ReadWriteOnce"],"resources":{"requests":{"storage":"1Gi"}},"volumeName":"data"}}
      pv.kubernetes.io/bind-completed: "yes"
    creationTimestamp: "2026-12-25T07:03:12Z"
    finalizers:
    - kubernetes.io/pvc-protection
    name: data
    namespace: default
    resourceVersion: "253"
    uid: cd25380f-be5f-4801-a0a9-5797fc621cd0
  spec:
    accessModes:
    - ReadWriteOnce
    resources:
      requests:
        storage: 1Gi
    volumeMode: Filesystem
    volumeName: data
  status:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 1Gi
    phase: Bound
kind: List
metadata:
  resourceVersion: ""
