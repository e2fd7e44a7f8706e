# shellcheck shell=bash
# The package installs, and its examples run.
dpkg --install /share/mountlet.deb >/dev/null
is '' find /usr/sbin /sbin/ -name 'mount.nfs*' -o -name mount.cifs
mountlet doctor >doctor.txt || { cat doctor.txt && false; }
says 'crun ran a container' cat doctor.txt
says 'runc ran a container' cat doctor.txt

cd /usr/share/mountlet || exit
demo() {
  local example
  for example in propagation mounter; do
    echo "\$ mountlet run examples/$example.yaml"
    mountlet run "examples/$example.yaml"
  done
  echo '$ examples/crash'
  examples/crash 2>/dev/null
}
is "$(<examples/demo.expected)" demo
is "$(</share/conformance/runs/system-mounts.expected)" \
  mountlet run --network none --runtime runc /share/conformance/runs/system-mounts.yaml
eventually is_clean
