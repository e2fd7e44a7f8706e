# A value that is null keeps what `mountlet driver manifests` prints. Any other replaces that whole.

# The image of the driver and the controller.
image:
  repository: localhost/mountlet
  # By default the chart's appVersion.
  tag: null
  # Such as sha256:..., to pin the tag.
  digest: null
  pullPolicy: null

# Secrets in mountlet-system, as in a pod: [{name: registry}]. The shipped Mounters get them too.
imagePullSecrets: null

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# The DaemonSet. It has to run on every node on which a pod uses a Mounter.
driver:
  nodeSelector: null
  tolerations: null
  affinity: null
  resources: null
  podAnnotations: null
  # More variables, as in a container: [{name: MOUNTLET_LOG, value: debug}].
  env: []

# The Deployment that provisions claims.
controller:
  replicas: null
  nodeSelector: null
  tolerations: null
  affinity: null
  resources: null
  podAnnotations: null
  env: []

# The shipped Mounters. Beside `enabled`, each takes these fields of a Mounter's spec: image,
# imagePullPolicy, namespaces, updateStrategy, resources, podLabels and podAnnotations.
mounters:
  ext4: {enabled: false}
  gocryptfs: {enabled: false}
  nfs: {enabled: false}
  rclone: {enabled: false}
  restic: {enabled: false}
  s3: {enabled: false}
  smb: {enabled: false}
  squashfs: {enabled: false}
  sshfs: {enabled: false}

# A PodMonitor for the drivers, and a PrometheusRule with the alerts. They need the Prometheus Operator.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects both, such as {release: kube-prometheus-stack}.
  labels: {}

# Lets the driver and the controller use OpenShift's security context constraints.
openshift: false
