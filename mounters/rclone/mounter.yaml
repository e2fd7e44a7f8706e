# Serves folders of the remote `share` in the Secret mountlet-system/rclone.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: rclone
spec:
  image: localhost/mountlet-rclone:1
  namespaces: [default]
  # There is no `writesStoredBy`, as with a cache neither `fsync` nor `close` stores a file.
  healing: Transparent
  command:
  - sh
  - -ec
  - |
    uid=$1 gid=$2 cache=$3 seconds=$4 given=/settings/rclone.conf
    [ -s $given ] || { echo "the Secret rclone has no key rclone.conf"; exit 1; }
    # rclone saves new tokens in its config. They are kept until the Secret changes.
    if [ ! -s "$RCLONE_CONFIG" ] || ! cmp -s $given /private/given; then
      cat $given >"$RCLONE_CONFIG"
      cat $given >/private/given
    fi
    # A mount succeeds with any login. Code 3 is a missing folder, which the first write makes.
    list() { rclone lsf --retries=1 --low-level-retries=3 "$1" >/dev/null; }
    list "$FOLDER" || { [ $? = 3 ] && list share:; } || {
      rclone listremotes | grep -qx share: || echo "rclone.conf defines no remote [share]"
      exit 1
    }
    # rclone would take up its predecessor's cache by itself, and garble the files that were open.
    [ ! -s /tmp/cache-root ] || sh -ec "$UPLOAD_CACHE"
    rm -rf /tmp/cache-root /tmp/cache /private/notes
    # A note is empty while it is being rewritten. In memory, a kill rarely finds it so.
    mkdir /tmp/cache /private/notes
    ln -s /private/notes /tmp/cache/vfsMeta
    # Serving nobody makes an empty cache, which shows where in it the folder's files will be.
    rclone serve sftp --stdio "$FOLDER" --vfs-cache-mode=writes </dev/null 2>/dev/null || true
    (cd /tmp/cache/vfs && find . -type d -empty) >/tmp/cache-root
    [ "$FS_GROUP" = 0 ] || gid=${gid:-$FS_GROUP}
    # With a write-back time of 0, a file that is renamed during its upload is lost.
    exec rclone mount "$FOLDER" "$MOUNT_POINT" --umask=000 --uid="$uid" ${gid:+--gid="$gid"} \
      --dir-cache-time="${seconds}s" --vfs-cache-mode="$cache" --vfs-write-back=1s \
      --vfs-cache-max-age=1m
  - rclone
  - $(uid)
  - $(gid)
  - $(cache)
  - $(cacheSeconds)
  preUnmount:
    timeoutSeconds: 600
    exec:
      command:
      - sh
      - -ec
      - |
        if [ -n "$OTHERS_REMAIN" ]; then
          # Waits for the changed files, but for those that another pod has open.
          cd /private/notes
          grep -rLs '"Dirty": false' . | while IFS= read -r note; do
            while [ -e "$note" ] && ! grep -qs '"Dirty": false' "$note" &&
              ! ls -l /proc/[0-9]*/fd 2>&1 | sed -n 's|^lrw.* -> /tmp/cache/vfs|.|p' | grep -qxF "$note"; do
              sleep 0.2
            done
          done
          exit
        fi
        # Waits for rclone's uploads. After 3 s without one it is backing off, so this takes over.
        idle=0
        while grep -rLs '"Dirty": false' /private/notes | grep -q .; do
          if ls -l /proc/[0-9]*/fd 2>&1 | grep -q /tmp/cache/vfs/; then idle=0; fi
          if [ $((idle += 1)) -gt 15 ]; then sh -ec "$UPLOAD_CACHE"; break; fi
          sleep 0.2
        done
        [ ! -s /tmp/doubtful ] || { cat /tmp/doubtful; exit 1; }
  parameters:
  - name: path
    pattern: '(\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*/?)*'
    default: ""
  - {name: uid, pattern: "0|[1-9][0-9]{0,9}", default: "65534"}
  - {name: gid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: cache, pattern: writes|off, default: writes}
  - {name: cacheSeconds, pattern: "[1-9][0-9]{0,5}", default: "1"}
  env:
  - {name: FOLDER, value: "share:$(path)"}
  - {name: RCLONE_CONFIG, value: /private/rclone.conf}
  - {name: RCLONE_CACHE_DIR, value: /tmp/cache}
  - {name: RCLONE_ASK_PASSWORD, value: "false"}
  # Uploads the changed files in the cache, and lists in /tmp/doubtful those that may have gaps.
  # rclone keeps a note on each file, which it updates at the first change and at the last close.
  - name: UPLOAD_CACHE
    value: |
      root=$(cat /tmp/cache-root)
      doubt() { sed 's|^\./\(.*\)|rclone ended while \1 was being changed, so changes may be lost|'; }
      rm -rf /tmp/upload; mkdir -p /tmp/upload/whole /tmp/upload/if-new
      cd "/tmp/cache/vfs/$root"
      find . -type f | while IFS= read -r name; do
        note=/private/notes/$root/$name kind=if-new
        if [ -s "$note" ]; then
          ! grep -q '"Dirty": false' "$note" || continue
          # The file's size, and the start and length of the first part of it that is in the cache.
          set -- $(sed -n 's/^\s*"\(Size\|Pos\)": \([0-9]*\).*/\2/p' "$note")
          [ "${2:-0}" = 0 ] && [ "${3:-0}" -ge "$1" ] && kind=whole || { echo "$name" | doubt; continue; }
        fi
        mkdir -p "/tmp/upload/$kind/${name%/*}"
        ln "$name" "/tmp/upload/$kind/$name"
      done >>/tmp/doubtful
      cd /tmp/upload
      upload() { rclone move -q --retries=1 --low-level-retries=3 --no-traverse "$@" "$FOLDER"; }
      upload --ignore-times whole && upload --ignore-existing if-new ||
        { find . -type f | sed 's|^\./[^/]*/|not uploaded: |'; exit 1; }
      # Without its note, a file is known to be whole only if the store does not have it.
      (cd if-new && find . -type f | doubt) >>/tmp/doubtful
  hostNetwork: true
  volumeMounts:
  - {name: settings, mountPath: /settings}
  - {name: private, mountPath: /private}
  volumes:
  - {name: settings, secret: {secretName: rclone}}
  - {name: private, emptyDir: {medium: Memory}}
