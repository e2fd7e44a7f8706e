apiVersion: v1
kind: Namespace
metadata:
  name: mountlet-system
  labels:
    # The driver is privileged, and every mounter pod has a hostPath for its socket.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: mountlet-driver, namespace: mountlet-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: mountlet-driver}
rules:
- {apiGroups: [mountlet.dev], resources: [mounters], verbs: [get]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
# To learn that a pod has been deleted, while its volume keeps it from ending.
- {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: mountlet-driver}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountlet-driver}
subjects:
- {kind: ServiceAccount, name: mountlet-driver, namespace: mountlet-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: mountlet-driver, namespace: mountlet-system}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
# A mounter pod is Ready only while its volume is healthy.
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: mountlet-driver, namespace: mountlet-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mountlet-driver}
subjects:
- {kind: ServiceAccount, name: mountlet-driver, namespace: mountlet-system}
---
# Without this, one node's driver could start a privileged pod on any other.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: mountlet-own-node}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
    - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
  matchConditions:
  - name: driver
    expression: request.userInfo.username == "system:serviceaccount:mountlet-system:mountlet-driver"
  variables:
  - name: pod
    expression: 'request.operation == "CREATE" ? object : oldObject'
  - name: node
    expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
  validations:
  - expression: variables.node != "" && variables.pod.spec.?nodeName.orValue("") == variables.node
    message: a mountlet driver may create, change and delete pods only on its own node
  - expression: variables.pod.metadata.?labels[?"mountlet.dev/volume"].hasValue()
    message: a mountlet driver may create, change and delete only mounter pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: mountlet-own-node}
spec:
  policyName: mountlet-own-node
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: mountlet-system}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: mountlet-mounter}
value: 1000000000
description: Mounter pods have to outlast the pods that use their volumes.
---
# No mounter pod can be evicted. The driver deletes each once its volume is unmounted.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: mountlet-mounters, namespace: mountlet-system}
spec:
  minAvailable: 2147483647
  selector:
    matchExpressions:
    - {key: mountlet.dev/volume, operator: Exists}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mountlet-driver
  namespace: mountlet-system
  labels: {app.kubernetes.io/name: mountlet}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: mountlet}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mountlet}
    spec:
      serviceAccountName: mountlet-driver
      priorityClassName: system-node-critical
      # Healing enters the mount namespaces of the containers that use a volume.
      hostPID: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
      - operator: Exists
      containers:
      - name: driver
        image: ${IMAGE}
        command: [mountlet, driver]
        env:
        - name: MOUNTLET_KUBELET_DIR
          value: ${KUBELET_DIR}
        - name: MOUNTLET_NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: MOUNTLET_POD_UID
          valueFrom: {fieldRef: {fieldPath: metadata.uid}}
        ports:
        - {name: metrics, containerPort: 9808}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext:
          privileged: true
          runAsUser: 0
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: kubelet
          mountPath: ${KUBELET_DIR}
          mountPropagation: Bidirectional
      volumes:
      - name: kubelet
        hostPath:
          path: ${KUBELET_DIR}
          type: Directory
