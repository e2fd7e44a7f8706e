# Serves the gocryptfs folders in the node's /srv/mountlet/gocryptfs, decrypted.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: gocryptfs
spec:
  image: localhost/mountlet-gocryptfs:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Write
  command:
  - sh
  - -ec
  - |
    folder=$1 uid=$2 gid=$3
    # Prints a key of the Secret without a BOM, empty lines, and blanks or a CR around its lines.
    secret() {
      [ ! -e "$SECRETS_DIR/$1" ] ||
        sed "s/^$(printf '\357\273\277')//; s/^\s*//; s/\s*$//; /^$/d" "$SECRETS_DIR/$1"
    }
    secret password >/private/password
    [ -s /private/password ] || { echo "the volume's Secret has no key password"; exit 1; }
    [ -n "$uid" ] || [ -z "$gid" ] || { echo "the parameter gid needs uid"; exit 1; }
    # `-sharedstorage` turns caches off, as another pod may have the folder too.
    exec gocryptfs -fg -nosyslog -q -sharedstorage -passfile /private/password \
      ${uid:+"-force_owner=$uid:${gid:-$FS_GROUP}"} "$folder" "$MOUNT_POINT"
  - gocryptfs
  - /folders/$(folder)
  - $(uid)
  - $(gid)
  parameters:
  - name: folder
    pattern: '\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*'
  - {name: uid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: gid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  volumeMounts:
  - {name: folders, mountPath: /folders}
  - {name: private, mountPath: /private}
  volumes:
  - {name: folders, hostPath: {path: /srv/mountlet/gocryptfs, type: Directory}}
  - {name: private, emptyDir: {medium: Memory}}
