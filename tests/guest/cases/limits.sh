# shellcheck shell=bash
# Limits hold through a reload of systemd and a restart of the service, on each runtime.
limits='{resources: {limits: {cpu: "200m", memory: "64Mi"}}}'
quick='{terminationGracePeriodSeconds: 0}'

has_limits() {
  local group
  group=$(cgroup_of "$(pgrep -xf "sleep $1")")
  says '/system.slice/mountlet-pods-\w+.scope/' echo "$group"
  is $'20000 100000\n67108864\n1' cat "$group"/{cpu.max,memory.max,memory.oom.group}
}

for runtime in crun runc; do
  options=$(findmnt --noheadings --output FS-OPTIONS /sys/fs/cgroup)
  says nsdelegate echo "$options"
  pod limited 'exec sleep 1001' null "$limits + {securityContext: {privileged: true}}" "$quick" >run.json
  mountlet run --runtime "$runtime" run.json 2>run.log &
  echo "MOUNTLET_OPTIONS=--runtime $runtime" >/etc/default/mountlet
  systemctl start mountlet
  pod limited 'exec sleep 1002' null "$limits" "$quick" | mountlet apply -f - >/dev/null
  eventually pgrep -xf 'sleep 1001'
  eventually pgrep -xf 'sleep 1002'
  is "$options" findmnt --noheadings --output FS-OPTIONS /sys/fs/cgroup

  served=$(pgrep -xf 'sleep 1002')
  systemctl stop mountlet
  systemctl daemon-reload
  has_limits 1001
  has_limits 1002
  systemctl restart mountlet
  pod later 'exec sleep 1003' null "$limits" "$quick" | mountlet apply -f - >/dev/null
  eventually pgrep -xf 'sleep 1003'
  has_limits 1003
  has_limits 1002
  is "$served" pgrep -xf 'sleep 1002'

  kill $!
  wait $! || (($? == 143))
  mountlet delete pods --all >/dev/null
  systemctl stop mountlet
  eventually is_clean
done
rm /etc/default/mountlet
says '^\S+ \S+ \S+ guest mountlet\[[0-9]+\]: ready' journalctl --unit mountlet

once confined true null '{securityContext: {appArmorProfile: {type: "Localhost", localhostProfile: "absent"}}}' >pod.json
says 'the AppArmor profile absent is not loaded' mountlet run pod.json

# As inside Docker: there is no systemd, and the top cgroup is a container's, with its processes.
cat >init <<'END'
mkdir "$group/container"
echo 0 >"$group/container/cgroup.procs"
exec unshare --cgroup sh -ec 'mount -t tmpfs run /run; umount /sys/fs/cgroup
  mount -t cgroup2 none /sys/fs/cgroup; mountlet run --runtime "$0" pod.json; exit' "$1"
END
once limited 'cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max' null "$limits" >pod.json
for runtime in crun runc; do
  # shellcheck disable=SC2016
  is $'20000 100000\n67108864' systemd-run --quiet --scope --unit "engine-$runtime" --property Delegate=yes bash -ec '
    export group=/sys/fs/cgroup/system.slice/engine-$0.scope
    mkdir "$group/engine"; echo 0 >"$group/engine/cgroup.procs"
    echo +cpu +memory +pids >"$group/cgroup.subtree_control"
    unshare --mount --pid --fork --mount-proc sh -e init "$0"' "$runtime"
done
