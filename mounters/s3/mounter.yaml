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
  - sh
  - -ec
  - |
    folder=$1:/${2%/} uid=$3 gid=${4:-$FS_GROUP} seconds=$5 cache=${6#off}
    # Prints a key of the Secret without a BOM, empty lines, and blanks or a CR around its lines.
    secret() {
      [ ! -e "$SECRETS_DIR/$1" ] ||
        sed "s/^$(printf '\357\273\277')//; s/^\s*//; s/\s*$//; /^$/d" "$SECRETS_DIR/$1"
    }
    for key in AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; do
      [ -n "$(secret $key)" ] || { echo "the volume's Secret has no key $key"; exit 1; }
      export "$key=$(secret $key)"
    done
    token=$(secret AWS_SESSION_TOKEN)
    [ -z "$token" ] || export AWS_SESSION_TOKEN="$token"
    # s3fs takes the id 0 only from root.
    uid=${uid#0} gid=${gid#0}
    # s3fs checks modes by itself, and objects from other clients have none.
    exec s3fs "$folder" "$MOUNT_POINT" -f -oallow_other,umask=0000 \
      "-ourl=$URL,endpoint=$REGION,use_path_request_style,stat_cache_expire=$seconds" \
      ${uid:+"-ouid=$uid"} ${gid:+"-ogid=$gid"} ${token:+-ouse_session_token} ${cache:+-oauto_cache}
  - s3
  - $(bucket)
  - $(path)
  - $(uid)
  - $(gid)
  - $(cacheSeconds)
  - $(cache)
  parameters:
  - {name: bucket, pattern: "[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"}
  - name: path
    pattern: '(\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*/?)*'
    default: ""
  - {name: uid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: gid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: cacheSeconds, pattern: "[1-9][0-9]{0,5}", default: "1"}
  - {name: cache, pattern: reads|off, default: "off"}
  env:
  - {name: URL, valueFrom: {configMapKeyRef: {name: s3, key: url}}}
  - {name: REGION, valueFrom: {configMapKeyRef: {name: s3, key: region}}}
  hostNetwork: true
