# shellcheck shell=bash
# Starts writers of every kind, and reboots. Each writes its last line some time after its SIGTERM.
# shellcheck disable=SC2016
script='exec 3>>/data/$NAME; echo started >&3
  trap "sleep 2; echo last >&3; exit 0" TERM; while :; do sleep 1 & wait; done'
# Usage: writer NAME VOLUME
writer() {
  pod "$1" "$script" "$2" "{env: [{name: \"NAME\", value: \"$1\"}]}" '{restartPolicy: "OnFailure"}'
}
mkdir -p /srv/{nfs/{docs,inline},smb/docs,pool} /mnt/{unit,fstab,share}
chown files: /srv/smb/docs
echo 'ARGUMENTS=-- mergerfs -o minfreespace=1M /srv/pool {}' >/etc/mountlet/mnt-unit.conf
systemctl enable --quiet --now mountlet mountlet-mount@mnt-unit
{
  shares
  bindfs relayed Transparent
  cat /usr/share/mountlet/examples/mount-pod.yaml && echo ---
  writer inline '{nfs: {server: "192.0.2.1", path: "/srv/nfs/inline"}}'
  writer nfs "$(of_mounter nfs 'path: "docs"')"
  writer smb "$(of_mounter smb 'share: "files", path: "docs"' login)"
  writer fuse "$(of_mounter relayed)"
  writer scratch '{emptyDir: {}}'
  writer host '{hostPath: {path: "/mnt/unit"}}'
  pod deaf 'exec sleep 1005' null null '{hostNetwork: false, terminationGracePeriodSeconds: 500}'
} | mountlet apply -f - >/dev/null

servers >/etc/mountlet/shares.yaml
cat >>/etc/fstab <<'END'
mergerfs\040-ominfreespace=1M\040/srv/pool\040{} /mnt/fstab mountlet defaults 0 0
nfs /mnt/share mountlet _netdev,filename=/etc/mountlet/shares.yaml,path=docs 0 0
END
for name in unit fstab share; do
  cat >"/etc/systemd/system/$name-writer.service" <<END
[Unit]
After=mountlet-mount@mnt-unit.service
RequiresMountsFor=/mnt/$name
[Service]
ExecStart=/bin/sh -c 'exec 3>>/mnt/$name/$name; echo started >&3; trap "sleep 2; echo last >&3; exit 0" TERM; sleep 1d & wait'
KillMode=mixed
[Install]
WantedBy=multi-user.target
END
done
systemctl enable --quiet --now {unit,fstab,share}-writer

# A run in a login session, all of whose processes are signalled together.
{ bindfs session Transparent && writer session "$(of_mounter session)"; } >session.yaml
systemd-run --quiet --scope --property SendSIGHUP=yes --property After=systemd-user-sessions.service \
  mountlet run session.yaml &>session.log &

for file in nfs/inline/inline nfs/docs/{nfs,share} smb/docs/smb relayed/fuse pool/{unit,fstab,host} session/session; do
  eventually is started cat "/srv/$file"
done
ready pod/deaf pod/scratch
# A shutdown must not depend on the service, nor on what systemd has only in memory.
systemctl stop mountlet
systemctl daemon-reload
says '/mountlet-pods-.*scope/' cgroup_of "$(pgrep --exact mountlet-dns)"
