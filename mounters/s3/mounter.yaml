# Serves buckets of the S3 server that the ConfigMap mountlet-system/s3 names.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: s3
spec:
  image: localhost/mountlet-s3:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Fsync
  command:
  - s3fs
  - $(bucket):/$(path)
  - $(MOUNT_POINT)
  - -f
  - -ourl=$(URL),endpoint=$(REGION),use_path_request_style
  # s3fs checks modes by itself, and objects from other clients have none.
  - -oallow_other,umask=0000
  parameters:
  - {name: bucket, pattern: "[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"}
  - name: path
    pattern: "([A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*)?"
    default: ""
  secretEnv: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
  env:
  - {name: URL, valueFrom: {configMapKeyRef: {name: s3, key: url}}}
  - {name: REGION, valueFrom: {configMapKeyRef: {name: s3, key: region}}}
  hostNetwork: true
