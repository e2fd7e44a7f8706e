# Serves the squashfs images in the node's /srv/mountlet/squashfs, read-only.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: squashfs
spec:
  image: localhost/mountlet-squashfs:1
  namespaces: [default]
  healing: Transparent
  command: [squashfuse, -f, -o, "ro,default_permissions", "/images/$(image)", "$(MOUNT_POINT)"]
  parameters:
  - name: image
    pattern: '\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*'
  volumeMounts:
  - {name: images, mountPath: /images, readOnly: true}
  volumes:
  - {name: images, hostPath: {path: /srv/mountlet/squashfs, type: Directory}}
