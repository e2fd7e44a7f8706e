# shellcheck shell=bash
# This kernel cannot mount beneath another mount, and yet remounts pile nothing up.
systemctl start mountlet
follow_log
mounts='{volumeMounts: [
  {name: "data", mountPath: "/data"},
  {name: "data", mountPath: "/data/sub/again", readOnly: true},
  {name: "data", mountPath: "/part", subPath: "sub"},
  {name: "data", mountPath: "/slave", mountPropagation: "HostToContainer"}]}'
{
  bindfs remounted Remount
  pod reader 'exec sleep 1004' "$(of_mounter remounted)" "$mounts" '{terminationGracePeriodSeconds: 0}'
} >reader.yaml
install -d -m 777 /srv/remounted/sub
echo here >/srv/remounted/sub/file
mountlet apply -f reader.yaml >/dev/null
eventually pgrep -xf 'sleep 1004'
reader=$(pgrep -xf 'sleep 1004')
layout() { findmnt --task "$reader" --raw --output TARGET,FSROOT,VFS-OPTIONS | sort; }
before=$(layout)
for count in {1..18}; do
  pkill -KILL -x bindfs
  eventually has_logged "$count" 'healed after'
  is $'here\nhere\nhere\nhere' cat "/proc/$reader/root"/{data/sub,data/sub/again/sub,part,slave/sub}/file
done
is "$before" layout
mountlet doctor >doctor.txt || { cat doctor.txt && false; }
mountlet delete pod reader >/dev/null
