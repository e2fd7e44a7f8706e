# shellcheck shell=bash
# After the reboot, the last writes of `writers.sh` are in the stores, and everything has come back.
is $'started\nlast' cat /srv/session/session
for file in nfs/inline/inline nfs/docs/{nfs,share} smb/docs/smb relayed/fuse pool/{unit,fstab,host}; do
  eventually is $'started\nlast\nstarted' cat "/srv/$file"
done
ready pod --all
is $'started\nlast\nstarted' mountlet exec scratch -- cat /data/scratch
is NodeShutdown mountlet get pod fuse --output 'jsonpath={.status.containerStatuses[0].lastState.terminated.reason}'
is '' systemctl --failed --no-legend

systemctl stop share-writer mnt-share.mount
is serve ls /var/lib/mountlet/nodes
is '' grep /mnt/share /run/mount/utab
is '' find /run/systemd/system -name 'var-lib-mountlet-*'
