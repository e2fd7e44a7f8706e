# The file systems and files that every container gets.
apiVersion: v1
kind: Pod
metadata:
  name: test
spec:
  restartPolicy: Never
  containers:
  - name: test
    image: localhost/busybox:test
    command:
    - sh
    - -c
    - |
      awk '$2 ~ "^/(proc|dev|dev/(pts|mqueue|shm)|sys)$" {print $2, $3, $4}' /proc/mounts | sed 's/,inode64//' | sort
      # /dev/core is there if the kernel has /proc/kcore.
      ls /dev | grep -vx core | xargs
      stat -c '%n %a %u:%g' / /etc/hosts /etc/hostname /etc/resolv.conf /dev/termination-log /dev/shm
      for p in /proc/sys/kernel/hostname /etc/hosts /etc/hostname; do (: >>$p) 2>/dev/null && echo "$p: writable" || echo "$p: read-only"; done
      wc -c </proc/keys; ls /sys/firmware | wc -l; umask; pwd; echo $HOME $HOSTNAME; cat /etc/hostname
