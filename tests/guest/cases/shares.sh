# shellcheck shell=bash
# Real NFS and SMB, which the guest has no utility for.
mkdir -p /srv/nfs/{docs,inline} /srv/smb/docs
chown files: /srv/smb/docs
ln -sfn /etc /srv/nfs/escape
work='mkdir /data/d; echo one >/data/d/new; echo two >>/data/d/new; mv /data/d/new /data/d/file
  grep " /data " /proc/mounts | cut -d " " -f 3'

systemctl start mountlet
{
  shares
  cat /usr/share/mountlet/examples/mount-pod.yaml && echo ---
  once inline "$work" '{nfs: {server: "192.0.2.1", path: "/srv/nfs/inline"}}'
  once nfs "$work" "$(of_mounter nfs 'path: "docs"')"
  once smb "$work" "$(of_mounter smb 'share: "files", path: "docs"' login)"
  once escape true "$(of_mounter nfs 'path: "escape"')"
  echo '{apiVersion: v1, kind: Secret, metadata: {name: wrong}, stringData: {username: files, password: guess}}'
  echo ---
  once refused true "$(of_mounter smb 'share: "files"' wrong)"
} | mountlet apply -f - >/dev/null
eventually says 'escape leads through a symlink' mountlet describe pod escape
eventually says 'Permission denied' mountlet describe pod refused
mountlet delete pod escape refused >/dev/null
mountlet wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=150s pod/{inline,nfs,smb} >/dev/null
is nfs4 mountlet logs inline
is nfs4 mountlet logs nfs
is cifs mountlet logs smb
for folder in nfs/inline nfs/docs smb/docs; do is $'one\ntwo' cat "/srv/$folder/d/file"; done
mountlet delete pod inline nfs smb >/dev/null
is '' findmnt --types nfs4,cifs
