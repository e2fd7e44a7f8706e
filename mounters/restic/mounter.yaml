# Serves the snapshots of restic repositories, read-only. The ConfigMap mountlet-system/restic says
# where those are.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: restic
spec:
  image: localhost/mountlet-restic:1
  namespaces: [default]
  healing: Transparent
  command:
  - sh
  - -ec
  - |
    repository=${REPOSITORY%/}${1:+/${1%/}}
    # Prints a key of the Secret without a BOM, empty lines, and blanks or a CR around its lines.
    secret() {
      [ ! -e "$SECRETS_DIR/$1" ] ||
        sed "s/^$(printf '\357\273\277')//; s/^\s*//; s/\s*$//; /^$/d" "$SECRETS_DIR/$1"
    }
    keys=RESTIC_PASSWORD
    # Without keys, restic would log in as the node.
    case $repository in s3:*) keys="$keys AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY" ;; esac
    for key in $keys; do
      [ -n "$(secret $key)" ] || { echo "the volume's Secret has no key $key"; exit 1; }
      export "$key=$(secret $key)"
    done
    export AWS_SESSION_TOKEN="$(secret AWS_SESSION_TOKEN)" RESTIC_REPOSITORY="$repository"
    # A lock needs the right to write, and one that a crash leaves behind blocks `restic prune`.
    exec restic mount --no-lock --allow-other "$MOUNT_POINT"
  - restic
  - $(path)
  parameters:
  # The path becomes a part of a URL, so it has no % or #.
  - name: path
    pattern: '(\.?[\w(\[@+!][\w .=+@&()\[\]''’~!–-]*/?)*'
    default: ""
  env:
  - {name: REPOSITORY, valueFrom: {configMapKeyRef: {name: restic, key: repository}}}
  hostNetwork: true
