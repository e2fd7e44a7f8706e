# Serves folders of the remote `share` in the Secret mountlet-system/rclone.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: rclone
spec:
  image: localhost/mountlet-rclone:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Close
  # With a cache, `close` would succeed before the upload. Without one, files are written only
  # from start to end.
  command:
  - rclone
  - mount
  - share:$(path)
  - $(MOUNT_POINT)
  - --config=/settings/rclone.conf
  - --vfs-cache-mode=off
  - --umask=000
  parameters:
  - name: path
    pattern: "([A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*)?"
    default: ""
  hostNetwork: true
  volumeMounts:
  - {name: settings, mountPath: /settings}
  volumes:
  - {name: settings, secret: {secretName: rclone}}
