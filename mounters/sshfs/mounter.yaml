# Serves folders of the SFTP server that the ConfigMap mountlet-system/sshfs names.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: sshfs
spec:
  image: localhost/mountlet-sshfs:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Fsync
  command:
  - sh
  - -ec
  - |
    folder=$1@$HOST:$ROOT/$2 uid=$3 gid=$4 seconds=$5 key=/private/key
    # Prints a key of the Secret without a BOM, empty lines, and blanks or a CR around its lines.
    secret() {
      [ ! -e "$SECRETS_DIR/$1" ] ||
        sed "s/^$(printf '\357\273\277')//; s/^\s*//; s/\s*$//; /^$/d" "$SECRETS_DIR/$1"
    }
    refuse() { echo "ssh-privatekey in the volume's Secret $1"; exit 1; }
    [ -n "$(secret ssh-privatekey)" ] || refuse "is missing"
    (umask 077; { secret ssh-privatekey; echo; } >$key)
    ! grep -qE '^(ssh-|ecdsa-|sk-)|BEGIN.*PUBLIC' $key || refuse "is a public key; give the private one"
    grep -q '^-----BEGIN.*PRIVATE' $key || refuse "is not a private key in OpenSSH's or PEM format"
    grep -q '^-----END' $key || refuse "has lost its line breaks or its end"
    # An OpenSSH key begins with the name of its cipher, which has to be "none".
    if grep -q ENCRYPTED $key || grep '^b3BlbnNzaC1rZXktdjEA' $key | grep -qv AAAABG5vbmU; then
      refuse "has a passphrase; remove it with ssh-keygen -p"
    fi
    ln -sf "$SECRETS_DIR/ssh-privatekey-cert.pub" $key-cert.pub
    [ "$FS_GROUP" = 0 ] || gid=${gid:-$FS_GROUP}
    # Without `reconnect`, sshfs ends with its connection, and mountlet heals the volume.
    exec sshfs -f "$folder" "$MOUNT_POINT" \
      "-oPort=$PORT,BatchMode=yes,ConnectTimeout=15,ServerAliveInterval=15" \
      -oIdentityFile=$key,IdentitiesOnly=yes \
      -oUserKnownHostsFile=/settings/known_hosts,StrictHostKeyChecking=yes \
      "-odcache_timeout=$seconds" ${uid:+"-ouid=$uid"} ${gid:+"-ogid=$gid"}
  - sshfs
  - $(user)
  - $(path)
  - $(uid)
  - $(gid)
  - $(cacheSeconds)
  parameters:
  - {name: user, pattern: '\w[\w.+@-]*'}
  - name: path
    pattern: '(\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*/?)*'
    default: ""
  - {name: uid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: gid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: cacheSeconds, pattern: "[1-9][0-9]{0,5}", default: "1"}
  env:
  - {name: HOST, valueFrom: {configMapKeyRef: {name: sshfs, key: host}}}
  - {name: PORT, valueFrom: {configMapKeyRef: {name: sshfs, key: port}}}
  - {name: ROOT, valueFrom: {configMapKeyRef: {name: sshfs, key: root}}}
  hostNetwork: true
  volumeMounts:
  - {name: settings, mountPath: /settings}
  - {name: private, mountPath: /private}
  volumes:
  - {name: settings, configMap: {name: sshfs}}
  - {name: private, emptyDir: {medium: Memory}}
