# Serves the ext2, ext3 and ext4 images in the node's /srv/mountlet/ext4.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: ext4
spec:
  image: localhost/mountlet-ext4:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Fsync
  command:
  - sh
  - -ec
  - |
    image=$1 access=$2
    # A writer has the image to itself. fuse2fs inherits the lock.
    exec 9<"$image"
    if [ "$access" = rw ]; then lock=-x; else lock=-s; fi
    flock -n $lock 9 || { echo "$image is in use by another volume"; exit 1; }
    # fuse2fs writes no journal, so a crash needs a check. Code 1 means repaired. e2fsck would
    # take a name with `=` for a label.
    [ "$access" = ro ] || e2fsck -p /proc/self/fd/9 || [ $? = 1 ]
    # The kernel checks permissions. `fakeroot` ends fuse2fs's own checks, which know only one group.
    exec fuse2fs "$image" "$MOUNT_POINT" -f -o "$access,default_permissions,fakeroot"
  - ext4
  - /images/$(image)
  - $(access)
  parameters:
  - name: image
    pattern: '\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*'
  - {name: access, pattern: ro|rw, default: rw}
  volumeMounts:
  - {name: images, mountPath: /images}
  volumes:
  - {name: images, hostPath: {path: /srv/mountlet/ext4, type: Directory}}
