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
        image: "mountlet"
        command: [mountlet, driver]
        env:
        - name: MOUNTLET_KUBELET_DIR
          value: "/var/lib/kubelet"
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
          mountPath: "/var/lib/kubelet"
          mountPropagation: Bidirectional
      volumes:
      - name: kubelet
        hostPath:
          path: "/var/lib/kubelet"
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
  - expression: request.operation == "DELETE" || variables.spec.containers.all(c, c.image == "mountlet")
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
        image: "mountlet"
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
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  labels:
    security.openshift.io/csi-ephemeral-volume-profile: restricted
  name: csi.mountlet.dev
spec:
  attachRequired: false
  fsGroupPolicy: None
  podInfoOnMount: true
  requiresRepublish: true
  volumeLifecycleModes:
  - Persistent
  - Ephemeral
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mounters.mountlet.dev
spec:
  group: mountlet.dev
  names:
    kind: Mounter
    plural: mounters
    singular: mounter
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .spec.image
      name: Image
      type: string
    - jsonPath: .spec.namespaces
      name: Namespaces
      type: string
    - jsonPath: .status.valid
      name: Valid
      type: boolean
    - jsonPath: .status.volumes
      name: Volumes
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: >-
              A mount utility in an image. Pods use it through the CSI driver
              csi.mountlet.dev.
            properties:
              command:
                description: >-
                  The utility and its arguments. $(MOUNT_POINT), $(SECRETS_DIR), $(FS_GROUP) and
                  parameters are expanded.
                items:
                  type: string
                minItems: 1
                type: array
              env:
                description: As in a container. Values are expanded like the command.
                items:
                  properties:
                    name:
                      type: string
                    value:
                      type: string
                    valueFrom:
                      properties:
                        configMapKeyRef:
                          properties:
                            key:
                              type: string
                            name:
                              type: string
                            optional:
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                        fieldRef:
                          properties:
                            apiVersion:
                              type: string
                            fieldPath:
                              type: string
                          required:
                          - fieldPath
                          type: object
                        fileKeyRef:
                          properties:
                            key:
                              type: string
                            optional:
                              type: boolean
                            path:
                              type: string
                            volumeName:
                              type: string
                          required:
                          - key
                          - path
                          - volumeName
                          type: object
                        resourceFieldRef:
                          properties:
                            containerName:
                              type: string
                            divisor:
                              x-kubernetes-int-or-string: true
                            resource:
                              type: string
                          required:
                          - resource
                          type: object
                        secretKeyRef:
                          properties:
                            key:
                              type: string
                            name:
                              type: string
                            optional:
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                      type: object
                  required:
                  - name
                  type: object
                type: array
              healing:
                description: >-
                  Transparent keeps open files working when the utility ends. Remount, the
                  default, heals only paths.
                enum:
                - Remount
                - Transparent
                type: string
              hostNetwork:
                description: As in a pod.
                type: boolean
              image:
                description: The image that holds the utility.
                minLength: 1
                type: string
              imagePullPolicy:
                description: As in a container.
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                description: As in a pod. The Secrets are in the driver's namespace.
                items:
                  properties:
                    name:
                      type: string
                  required:
                  - name
                  type: object
                type: array
              mode:
                default: FUSE
                description: FUSE runs the utility without privileges. Privileged lets it mount by itself.
                enum:
                - FUSE
                - Privileged
                type: string
              namespaces:
                description: The namespaces whose pods may use this Mounter. "*" stands for all.
                items:
                  type: string
                minItems: 1
                type: array
              parameters:
                description: The volume attributes that a pod may set.
                items:
                  properties:
                    default:
                      type: string
                    name:
                      description: The volume attribute, and the name in $(name).
                      not:
                        enum:
                        - mounter
                        - MOUNT_POINT
                        - SECRETS_DIR
                      pattern: ^[A-Za-z_][A-Za-z0-9_.-]*$
                      type: string
                    pattern:
                      description: A regular expression that has to match the whole value.
                      minLength: 1
                      type: string
                  required:
                  - name
                  - pattern
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              podAnnotations:
                additionalProperties:
                  type: string
                description: Annotations for the mounter pods.
                type: object
              podLabels:
                additionalProperties:
                  type: string
                description: Labels for the mounter pods.
                type: object
              preUnmount:
                description: >-
                  Runs before the unmount and before the utility's pod is stopped. It has to
                  store what the utility has cached.
                properties:
                  exec:
                    properties:
                      command:
                        items:
                          type: string
                        minItems: 1
                        type: array
                    required:
                    - command
                    type: object
                  timeoutSeconds:
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                required:
                - exec
                type: object
              readinessProbe:
                description: >-
                  Runs after each start of the utility. Applications get the mount once this has
                  succeeded.
                properties:
                  exec:
                    properties:
                      command:
                        items:
                          type: string
                        minItems: 1
                        type: array
                    required:
                    - command
                    type: object
                  failureThreshold:
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                  periodSeconds:
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                  timeoutSeconds:
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                required:
                - exec
                type: object
              resources:
                description: As in a container.
                properties:
                  claims:
                    items:
                      properties:
                        name:
                          type: string
                        request:
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    type: object
                type: object
              restartUnresponsiveAfterSeconds:
                description: >-
                  How long the utility may leave calls unanswered before it is killed and
                  replaced. By default it never is.
                format: int64
                maximum: 2147483647
                minimum: 1
                type: integer
              runAsUser:
                description: >-
                  The utility's user and group. The default is 65534 for FUSE, and 0 for
                  Privileged.
                format: int64
                maximum: 2147483647
                minimum: 0
                type: integer
              secretEnv:
                description: The keys of the volume's Secret that become environment variables.
                items:
                  pattern: ^[A-Za-z_][A-Za-z0-9_.-]*$
                  type: string
                type: array
              serviceAccountName:
                description: >-
                  A service account in the driver's namespace. Without one, the utility gets no
                  token.
                type: string
              serviceAccountToken:
                description: >-
                  Gives the utility a token of the application's service account, in the file
                  $(TOKEN_FILE).
                properties:
                  audience:
                    description: Who is to accept the token, such as sts.amazonaws.com.
                    minLength: 1
                    type: string
                required:
                - audience
                type: object
              shareInlineVolumes:
                description: >-
                  Lets equal inline volumes of one namespace share a utility on a node, as the
                  pods of a PersistentVolume do.
                type: boolean
              updateStrategy:
                description: "When running volumes take a changed Mounter or Secret: at once, or when their mounter pod is deleted. By default they keep their Mounter."
                enum:
                - RollingUpdate
                - OnDelete
                type: string
              volumeMounts:
                description: As in a container.
                items:
                  properties:
                    mountPath:
                      type: string
                    mountPropagation:
                      type: string
                    name:
                      type: string
                    readOnly:
                      type: boolean
                    recursiveReadOnly:
                      type: string
                    subPath:
                      type: string
                    subPathExpr:
                      type: string
                  required:
                  - mountPath
                  - name
                  type: object
                type: array
              volumes:
                description: As in a pod.
                items:
                  properties:
                    awsElasticBlockStore:
                      properties:
                        fsType:
                          type: string
                        partition:
                          format: int32
                          type: integer
                        readOnly:
                          type: boolean
                        volumeID:
                          type: string
                      required:
                      - volumeID
                      type: object
                    azureDisk:
                      properties:
                        cachingMode:
                          type: string
                        diskName:
                          type: string
                        diskURI:
                          type: string
                        fsType:
                          type: string
                        kind:
                          type: string
                        readOnly:
                          type: boolean
                      required:
                      - diskName
                      - diskURI
                      type: object
                    azureFile:
                      properties:
                        readOnly:
                          type: boolean
                        secretName:
                          type: string
                        shareName:
                          type: string
                      required:
                      - secretName
                      - shareName
                      type: object
                    cephfs:
                      properties:
                        monitors:
                          items:
                            type: string
                          type: array
                        path:
                          type: string
                        readOnly:
                          type: boolean
                        secretFile:
                          type: string
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        user:
                          type: string
                      required:
                      - monitors
                      type: object
                    cinder:
                      properties:
                        fsType:
                          type: string
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        volumeID:
                          type: string
                      required:
                      - volumeID
                      type: object
                    configMap:
                      properties:
                        defaultMode:
                          format: int32
                          type: integer
                        items:
                          items:
                            properties:
                              key:
                                type: string
                              mode:
                                format: int32
                                type: integer
                              path:
                                type: string
                            required:
                            - key
                            - path
                            type: object
                          type: array
                        name:
                          type: string
                        optional:
                          type: boolean
                      required:
                      - name
                      type: object
                    csi:
                      properties:
                        driver:
                          type: string
                        fsType:
                          type: string
                        nodePublishSecretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        readOnly:
                          type: boolean
                        volumeAttributes:
                          additionalProperties:
                            type: string
                          type: object
                      required:
                      - driver
                      type: object
                    downwardAPI:
                      properties:
                        defaultMode:
                          format: int32
                          type: integer
                        items:
                          items:
                            properties:
                              fieldRef:
                                properties:
                                  apiVersion:
                                    type: string
                                  fieldPath:
                                    type: string
                                required:
                                - fieldPath
                                type: object
                              mode:
                                format: int32
                                type: integer
                              path:
                                type: string
                              resourceFieldRef:
                                properties:
                                  containerName:
                                    type: string
                                  divisor:
                                    x-kubernetes-int-or-string: true
                                  resource:
                                    type: string
                                required:
                                - resource
                                type: object
                            required:
                            - path
                            type: object
                          type: array
                      type: object
                    emptyDir:
                      properties:
                        medium:
                          type: string
                        sizeLimit:
                          x-kubernetes-int-or-string: true
                      type: object
                    ephemeral:
                      properties:
                        volumeClaimTemplate:
                          properties:
                            metadata:
                              properties:
                                annotations:
                                  additionalProperties:
                                    type: string
                                  type: object
                                creationTimestamp:
                                  format: date-time
                                  type: string
                                deletionGracePeriodSeconds:
                                  format: int64
                                  type: integer
                                deletionTimestamp:
                                  format: date-time
                                  type: string
                                finalizers:
                                  items:
                                    type: string
                                  type: array
                                generateName:
                                  type: string
                                generation:
                                  format: int64
                                  type: integer
                                labels:
                                  additionalProperties:
                                    type: string
                                  type: object
                                managedFields:
                                  items:
                                    properties:
                                      apiVersion:
                                        type: string
                                      fieldsType:
                                        type: string
                                      fieldsV1:
                                        type: object
                                      manager:
                                        type: string
                                      operation:
                                        type: string
                                      subresource:
                                        type: string
                                      time:
                                        format: date-time
                                        type: string
                                    type: object
                                  type: array
                                name:
                                  type: string
                                namespace:
                                  type: string
                                ownerReferences:
                                  items:
                                    properties:
                                      apiVersion:
                                        type: string
                                      blockOwnerDeletion:
                                        type: boolean
                                      controller:
                                        type: boolean
                                      kind:
                                        type: string
                                      name:
                                        type: string
                                      uid:
                                        type: string
                                    required:
                                    - apiVersion
                                    - kind
                                    - name
                                    - uid
                                    type: object
                                  type: array
                                resourceVersion:
                                  type: string
                                selfLink:
                                  type: string
                                uid:
                                  type: string
                              type: object
                            spec:
                              properties:
                                accessModes:
                                  items:
                                    type: string
                                  type: array
                                dataSource:
                                  properties:
                                    apiGroup:
                                      type: string
                                    kind:
                                      type: string
                                    name:
                                      type: string
                                  required:
                                  - kind
                                  - name
                                  type: object
                                dataSourceRef:
                                  properties:
                                    apiGroup:
                                      type: string
                                    kind:
                                      type: string
                                    name:
                                      type: string
                                    namespace:
                                      type: string
                                  required:
                                  - kind
                                  - name
                                  type: object
                                resources:
                                  properties:
                                    limits:
                                      additionalProperties:
                                        x-kubernetes-int-or-string: true
                                      type: object
                                    requests:
                                      additionalProperties:
                                        x-kubernetes-int-or-string: true
                                      type: object
                                  type: object
                                selector:
                                  properties:
                                    matchExpressions:
                                      items:
                                        properties:
                                          key:
                                            type: string
                                          operator:
                                            type: string
                                          values:
                                            items:
                                              type: string
                                            type: array
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                    matchLabels:
                                      additionalProperties:
                                        type: string
                                      type: object
                                  type: object
                                storageClassName:
                                  type: string
                                volumeAttributesClassName:
                                  type: string
                                volumeMode:
                                  type: string
                                volumeName:
                                  type: string
                              type: object
                          required:
                          - spec
                          type: object
                      type: object
                    fc:
                      properties:
                        fsType:
                          type: string
                        lun:
                          format: int32
                          type: integer
                        readOnly:
                          type: boolean
                        targetWWNs:
                          items:
                            type: string
                          type: array
                        wwids:
                          items:
                            type: string
                          type: array
                      type: object
                    flexVolume:
                      properties:
                        driver:
                          type: string
                        fsType:
                          type: string
                        options:
                          additionalProperties:
                            type: string
                          type: object
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                      required:
                      - driver
                      type: object
                    flocker:
                      properties:
                        datasetName:
                          type: string
                        datasetUUID:
                          type: string
                      type: object
                    gcePersistentDisk:
                      properties:
                        fsType:
                          type: string
                        partition:
                          format: int32
                          type: integer
                        pdName:
                          type: string
                        readOnly:
                          type: boolean
                      required:
                      - pdName
                      type: object
                    gitRepo:
                      properties:
                        directory:
                          type: string
                        repository:
                          type: string
                        revision:
                          type: string
                      required:
                      - repository
                      type: object
                    glusterfs:
                      properties:
                        endpoints:
                          type: string
                        path:
                          type: string
                        readOnly:
                          type: boolean
                      required:
                      - endpoints
                      - path
                      type: object
                    hostPath:
                      properties:
                        path:
                          type: string
                        type:
                          type: string
                      required:
                      - path
                      type: object
                    image:
                      properties:
                        pullPolicy:
                          type: string
                        reference:
                          type: string
                      type: object
                    iscsi:
                      properties:
                        chapAuthDiscovery:
                          type: boolean
                        chapAuthSession:
                          type: boolean
                        fsType:
                          type: string
                        initiatorName:
                          type: string
                        iqn:
                          type: string
                        iscsiInterface:
                          type: string
                        lun:
                          format: int32
                          type: integer
                        portals:
                          items:
                            type: string
                          type: array
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        targetPortal:
                          type: string
                      required:
                      - iqn
                      - lun
                      - targetPortal
                      type: object
                    name:
                      type: string
                    nfs:
                      properties:
                        path:
                          type: string
                        readOnly:
                          type: boolean
                        server:
                          type: string
                      required:
                      - path
                      - server
                      type: object
                    persistentVolumeClaim:
                      properties:
                        claimName:
                          type: string
                        readOnly:
                          type: boolean
                      required:
                      - claimName
                      type: object
                    photonPersistentDisk:
                      properties:
                        fsType:
                          type: string
                        pdID:
                          type: string
                      required:
                      - pdID
                      type: object
                    portworxVolume:
                      properties:
                        fsType:
                          type: string
                        readOnly:
                          type: boolean
                        volumeID:
                          type: string
                      required:
                      - volumeID
                      type: object
                    projected:
                      properties:
                        defaultMode:
                          format: int32
                          type: integer
                        sources:
                          items:
                            properties:
                              clusterTrustBundle:
                                properties:
                                  labelSelector:
                                    properties:
                                      matchExpressions:
                                        items:
                                          properties:
                                            key:
                                              type: string
                                            operator:
                                              type: string
                                            values:
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        type: object
                                    type: object
                                  name:
                                    type: string
                                  optional:
                                    type: boolean
                                  path:
                                    type: string
                                  signerName:
                                    type: string
                                required:
                                - path
                                type: object
                              configMap:
                                properties:
                                  items:
                                    items:
                                      properties:
                                        key:
                                          type: string
                                        mode:
                                          format: int32
                                          type: integer
                                        path:
                                          type: string
                                      required:
                                      - key
                                      - path
                                      type: object
                                    type: array
                                  name:
                                    type: string
                                  optional:
                                    type: boolean
                                required:
                                - name
                                type: object
                              downwardAPI:
                                properties:
                                  items:
                                    items:
                                      properties:
                                        fieldRef:
                                          properties:
                                            apiVersion:
                                              type: string
                                            fieldPath:
                                              type: string
                                          required:
                                          - fieldPath
                                          type: object
                                        mode:
                                          format: int32
                                          type: integer
                                        path:
                                          type: string
                                        resourceFieldRef:
                                          properties:
                                            containerName:
                                              type: string
                                            divisor:
                                              x-kubernetes-int-or-string: true
                                            resource:
                                              type: string
                                          required:
                                          - resource
                                          type: object
                                      required:
                                      - path
                                      type: object
                                    type: array
                                type: object
                              podCertificate:
                                properties:
                                  certificateChainPath:
                                    type: string
                                  credentialBundlePath:
                                    type: string
                                  keyPath:
                                    type: string
                                  keyType:
                                    type: string
                                  maxExpirationSeconds:
                                    format: int32
                                    type: integer
                                  signerName:
                                    type: string
                                required:
                                - keyType
                                - signerName
                                type: object
                              secret:
                                properties:
                                  items:
                                    items:
                                      properties:
                                        key:
                                          type: string
                                        mode:
                                          format: int32
                                          type: integer
                                        path:
                                          type: string
                                      required:
                                      - key
                                      - path
                                      type: object
                                    type: array
                                  name:
                                    type: string
                                  optional:
                                    type: boolean
                                required:
                                - name
                                type: object
                              serviceAccountToken:
                                properties:
                                  audience:
                                    type: string
                                  expirationSeconds:
                                    format: int64
                                    type: integer
                                  path:
                                    type: string
                                required:
                                - path
                                type: object
                            type: object
                          type: array
                      type: object
                    quobyte:
                      properties:
                        group:
                          type: string
                        readOnly:
                          type: boolean
                        registry:
                          type: string
                        tenant:
                          type: string
                        user:
                          type: string
                        volume:
                          type: string
                      required:
                      - registry
                      - volume
                      type: object
                    rbd:
                      properties:
                        fsType:
                          type: string
                        image:
                          type: string
                        keyring:
                          type: string
                        monitors:
                          items:
                            type: string
                          type: array
                        pool:
                          type: string
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        user:
                          type: string
                      required:
                      - image
                      - monitors
                      type: object
                    scaleIO:
                      properties:
                        fsType:
                          type: string
                        gateway:
                          type: string
                        protectionDomain:
                          type: string
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        sslEnabled:
                          type: boolean
                        storageMode:
                          type: string
                        storagePool:
                          type: string
                        system:
                          type: string
                        volumeName:
                          type: string
                      required:
                      - gateway
                      - secretRef
                      - system
                      type: object
                    secret:
                      properties:
                        defaultMode:
                          format: int32
                          type: integer
                        items:
                          items:
                            properties:
                              key:
                                type: string
                              mode:
                                format: int32
                                type: integer
                              path:
                                type: string
                            required:
                            - key
                            - path
                            type: object
                          type: array
                        optional:
                          type: boolean
                        secretName:
                          type: string
                      type: object
                    storageos:
                      properties:
                        fsType:
                          type: string
                        readOnly:
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              type: string
                          required:
                          - name
                          type: object
                        volumeName:
                          type: string
                        volumeNamespace:
                          type: string
                      type: object
                    vsphereVolume:
                      properties:
                        fsType:
                          type: string
                        storagePolicyID:
                          type: string
                        storagePolicyName:
                          type: string
                        volumePath:
                          type: string
                      required:
                      - volumePath
                      type: object
                  required:
                  - name
                  type: object
                type: array
              writesStoredBy:
                description: >-
                  The call after which a write outlasts the utility. The default needs both an
                  fsync and a close.
                enum:
                - Write
                - Fsync
                - Close
                type: string
            required:
            - image
            - command
            - namespaces
            type: object
            x-kubernetes-validations:
            - fieldPath: .runAsUser
              message: must not be 0 in mode FUSE
              rule: self.mode != 'FUSE' || !has(self.runAsUser) || self.runAsUser != 0
            - fieldPath: .healing
              message: "a privileged utility cannot have a relay; use mode: FUSE, or healing: Remount"
              rule: self.mode == 'FUSE' || !has(self.healing) || self.healing != 'Transparent'
            - fieldPath: .writesStoredBy
              message: "has no effect; set healing: Transparent, or remove it"
              rule: "!has(self.writesStoredBy) || has(self.healing) && self.healing == 'Transparent'"
          status:
            description: What the controller has found.
            properties:
              message:
                description: The first fault of a Mounter that is not valid.
                type: string
              observedGeneration:
                description: The generation of the Mounter that was checked.
                format: int64
                type: integer
              valid:
                type: boolean
              volumes:
                description: How many volumes it serves. Pods that share a utility count once.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
