# Serves folders of the NFS export that the ConfigMap mountlet-system/nfs names.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: nfs
spec:
  image: localhost/mountlet-nfs:1
  namespaces: [default]
  mode: Privileged
  command:
  - sh
  - -ec
  - |
    path=${1%/}
    case $SERVER in \[*) ;; *:*) SERVER="[$SERVER]" ;; esac
    # Without `retry`, a server that is away would be waited for in silence.
    mount -t nfs -o "retry=0,${OPTIONS:+$OPTIONS,}nosuid,nodev" "$SERVER:$EXPORT" /mnt
    trap 'cd /; umount --lazy --internal-only /mnt' EXIT
    # Pods can make symlinks, so the folder is entered first, and then checked.
    cd -P "/mnt/$path" 2>/dev/null || { echo "$EXPORT has no folder $path that root may enter"; exit 1; }
    [ "$(pwd -P)" = "/mnt${path:+/$path}" ] || { echo "$path leads through a symlink"; exit 1; }
    mount --no-canonicalize --bind /proc/self/cwd "$MOUNT_POINT"
  - nfs
  - $(path)
  parameters:
  - name: path
    pattern: '(\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*/?)*'
    default: ""
  env:
  - {name: SERVER, valueFrom: {configMapKeyRef: {name: nfs, key: server}}}
  - {name: EXPORT, valueFrom: {configMapKeyRef: {name: nfs, key: export}}}
  - {name: OPTIONS, valueFrom: {configMapKeyRef: {name: nfs, key: options, optional: true}}}
  hostNetwork: true
