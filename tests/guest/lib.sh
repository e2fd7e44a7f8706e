# shellcheck shell=bash
# What the cases share. They run in the guest, as root.
trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO: failed: $BASH_COMMAND" >&2' ERR
set -o errtrace
mkdir -p /root/work
cd /root/work || exit

# Usage: is EXPECTED COMMAND...
is() {
  local got
  got=$("${@:2}") || true
  [[ $got == "$1" ]] || { printf '%s\nshould print:\n%s\nbut printed:\n%s\n' "${*:2}" "$1" "$got" >&2 && false; }
}

# Usage: says PATTERN COMMAND...
says() {
  local got
  got=$("${@:2}" 2>&1) || true
  grep -qE -- "$1" <<<"$got" || { printf '%s\nshould say: %s\nbut said:\n%s\n' "${*:2}" "$1" "$got" >&2 && false; }
}

# Repeats a command until it succeeds. The limit is there to end a hang, not to measure speed.
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || { "$@" && return; } || return
    sleep 0.3
  done
}

# Usage: pod NAME SCRIPT [VOLUME [CONTAINER [SPEC]]]
# Prints a pod that has VOLUME at /data. The last three are JSON, with keys that need no quotes.
pod() {
  jq -n --arg name "$1" --arg script "$2" "{apiVersion: \"v1\", kind: \"Pod\", metadata: {\$name}, spec: ({
    hostNetwork: true,
    volumes: [{name: \"data\"} + ${3:-null}],
    containers: [{name: \"app\", image: \"localhost/busybox:test\", command: [\"sh\", \"-ec\", \$script],
      volumeMounts: [{name: \"data\", mountPath: \"/data\"}]} + ${4:-null}]} + ${5:-null})}"
  echo ---
}

# Usage: once NAME SCRIPT [VOLUME [CONTAINER]]
once() {
  pod "$1" "$2" "${3:-null}" "${4:-null}" '{restartPolicy: "Never"}'
}

# Usage: of_mounter NAME [ATTRIBUTES [SECRET]]
of_mounter() {
  echo "{csi: {driver: \"csi.mountlet.dev\", volumeAttributes: {mounter: \"$1\", ${2:-}},
    ${3:+nodePublishSecretRef: {name: \"$3\"\}}}}"
}

# Usage: bindfs NAME HEALING
# Prints a Mounter that serves /srv/NAME.
bindfs() {
  install -d -m 777 "/srv/$1"
  cat <<END
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata: {name: $1}
spec:
  image: localhost/bindfs:test
  command: [bindfs, -f, --no-allow-other, --create-as-mounter, -p, a+rwX, /store, "\$(MOUNT_POINT)"]
  namespaces: [default]
  healing: $2
  hostNetwork: true
  resources: {limits: {memory: 64Mi}}
  volumeMounts: [{name: store, mountPath: /store}]
  volumes: [{name: store, hostPath: {path: /srv/$1}}]
---
END
}

# Prints the shipped nfs and smb Mounters, with the guest's servers and the Secret `login`. SMB is
# reached through a Service.
shares() {
  local name
  for name in nfs smb; do cat "/usr/share/mountlet/mounters/$name/mounter.yaml" && echo ---; done
  servers
  cat <<'END'
{apiVersion: v1, kind: ConfigMap, metadata: {name: smb, namespace: mountlet-system}, data: {server: smb.default}}
---
{apiVersion: v1, kind: Service, metadata: {name: smb}, spec: {ports: [{port: 445}]}}
---
{apiVersion: v1, kind: Endpoints, metadata: {name: smb}, subsets: [{addresses: [{ip: 192.0.2.1}], ports: [{port: 445}]}]}
---
END
}

servers() {
  cat <<'END'
{apiVersion: v1, kind: ConfigMap, metadata: {name: nfs, namespace: mountlet-system},
  data: {server: 192.0.2.1, export: /srv/nfs}}
---
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {username: files, password: "pass,word\r\n"}}
---
END
}

# Copies the service's further log to node.log, until the case ends.
follow_log() {
  journalctl --unit mountlet --lines 0 --follow --output cat >node.log &
  # shellcheck disable=SC2064
  trap "kill $!" EXIT
}

# Usage: has_logged COUNT PATTERN
has_logged() {
  (($(grep -cE "$2" node.log || :) >= $1)) || { tail node.log && false; }
}

ready() {
  mountlet wait --for=condition=Ready --timeout=150s "$@" >/dev/null
}

# Prints the folder of a process's cgroup.
cgroup_of() {
  echo "/sys/fs/cgroup$(sed -n 's/^0:://p' "/proc/$1/cgroup")"
}

is_clean() {
  is '' systemctl list-units --no-legend 'mountlet-*' &&
    is '' find /sys/fs/cgroup -maxdepth 3 -name 'mountlet-*' &&
    is '' grep /mountlet/ /proc/self/mountinfo
}
