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
- {apiGroups: [mountlet.dev], resources: [mounters], verbs: [get, list, watch]}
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
# GKE admits the driver's priority class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata: {name: mountlet-driver, namespace: mountlet-system}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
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
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: mountlet-controller, namespace: mountlet-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: mountlet-controller}
rules:
- {apiGroups: [mountlet.dev], resources: [mounters], verbs: [get, list, watch]}
- {apiGroups: [mountlet.dev], resources: [mounters/status], verbs: [patch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch]}
# To keep tokenRequests equal to the audiences that Mounters ask for.
- apiGroups: [storage.k8s.io]
  resources: [csidrivers]
  resourceNames: [csi.mountlet.dev]
  verbs: [list, watch, patch]
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: mountlet-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mountlet-controller}
subjects:
- {kind: ServiceAccount, name: mountlet-controller, namespace: mountlet-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: mountlet-controller, namespace: mountlet-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [mountlet-controller]
  verbs: [get, list, watch, update]
# A volume is deleted by a helper pod that mounts it. That pod's events tell why it fails.
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, delete]}
- {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: mountlet-controller, namespace: mountlet-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mountlet-controller}
subjects:
- {kind: ServiceAccount, name: mountlet-controller, namespace: mountlet-system}
---
# Without this, the controller could reach Secrets and nodes through a pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: mountlet-helper-pods}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
  matchConditions:
  - name: controller
    expression: request.userInfo.username == "system:serviceaccount:mountlet-system:mountlet-controller"
  variables:
  - name: pod
    expression: 'request.operation == "CREATE" ? object : oldObject'
  - name: spec
    expression: variables.pod.spec
  validations:
  - expression: request.operation == "DELETE" || variables.spec.containers.all(c, c.image == ${IMAGE})
    message: a helper pod has to have the image that mountlet was installed with; to change that, install again
  - expression: >-
      variables.pod.metadata.name.startsWith("mountlet-delete-") &&
      variables.pod.metadata.?labels[?"mountlet.dev/deletes"].hasValue() &&
      !variables.pod.metadata.?labels[?"mountlet.dev/volume"].hasValue()
    message: the mountlet controller may create and delete only helper pods
  - expression: >-
      size(variables.spec.containers) == 1 && !has(variables.spec.initContainers) &&
      variables.spec.containers.all(c, c.?command.orValue([]) == ["mountlet", "--version"] &&
      !has(c.args) && !has(c.env) && !has(c.envFrom) && !has(c.ports) && !has(c.lifecycle) &&
      !has(c.startupProbe) && !has(c.livenessProbe) && !has(c.readinessProbe))
    message: a helper pod may run only mountlet --version, with no environment
  - expression: >-
      variables.spec.?volumes.orValue([]).all(v,
      v.?persistentVolumeClaim.claimName.orValue("") == variables.pod.metadata.name) &&
      variables.spec.containers.all(c, c.?volumeMounts.orValue([]).all(m, m.mountPath == "/volume"))
    message: a helper pod may have no volume but its own claim, at /volume
  - expression: >-
      variables.spec.?serviceAccountName.orValue("default") == "default" &&
      !variables.spec.?automountServiceAccountToken.orValue(true)
    message: a helper pod may have no service account token
  - expression: >-
      !variables.spec.?hostNetwork.orValue(false) && !variables.spec.?hostPID.orValue(false) &&
      !variables.spec.?hostIPC.orValue(false) && !has(variables.spec.resourceClaims) &&
      variables.spec.containers.all(c, !c.?securityContext.?privileged.orValue(false) &&
      !c.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
      c.?securityContext.?runAsNonRoot.orValue(false) &&
      !c.?securityContext.?capabilities.?add.hasValue())
    message: a helper pod may have no privilege
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: mountlet-helper-pods}
spec:
  policyName: mountlet-helper-pods
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: mountlet-system}
---
# Without this, the controller could give a helper pod a node's folder, or a volume's data.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: mountlet-own-volumes}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [persistentvolumes, persistentvolumeclaims]
      operations: [CREATE, UPDATE, DELETE]
  matchConditions:
  - name: controller
    expression: request.userInfo.username == "system:serviceaccount:mountlet-system:mountlet-controller"
  variables:
  - name: it
    expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'
  - name: isClaim
    expression: request.kind.kind == "PersistentVolumeClaim"
  - name: isHelper
    expression: variables.it.metadata.name.startsWith("mountlet-delete-")
  validations:
  - expression: variables.isClaim || variables.it.spec.?csi.?driver.orValue("") == "csi.mountlet.dev"
    message: the mountlet controller may create, change and delete only volumes of csi.mountlet.dev
  - expression: >-
      variables.isClaim || !variables.isHelper ||
      variables.it.spec.?csi.?volumeAttributes[?"mountlet.dev/delete"].hasValue()
    message: a helper volume has to have the attribute mountlet.dev/delete
  - expression: >-
      !variables.isClaim || variables.isHelper &&
      variables.it.spec.?volumeName.orValue("") == variables.it.metadata.name
    message: the mountlet controller may create and delete only claims for helper volumes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: mountlet-own-volumes}
spec:
  policyName: mountlet-own-volumes
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mountlet-controller
  namespace: mountlet-system
  labels: {app.kubernetes.io/name: mountlet-controller}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: mountlet-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mountlet-controller}
    spec:
      serviceAccountName: mountlet-controller
      # Helper pods get this pod's image, pull secrets, node selector and tolerations.
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: mountlet-controller}
      containers:
      - name: controller
        image: ${IMAGE}
        command: [mountlet, driver, controller]
        env:
        - name: MOUNTLET_POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        ports:
        - {name: health, containerPort: 9808}
        readinessProbe:
          httpGet: {path: /readyz, port: health}
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        terminationMessagePolicy: FallbackToLogsOnError
