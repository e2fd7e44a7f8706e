# shellcheck shell=bash
# Open files go on under a relay, through kills and a lack of memory.
systemctl start mountlet
follow_log
# shellcheck disable=SC2016
writer='cd /data; echo first >read; exec 3>>log 4<read; n=0
  until [ -e stop ]; do n=$((n + 1)); echo $n >&3; usleep 200000; done
  cat <&4; wc -l <log | grep -qx $n; echo whole'
{
  bindfs relayed Transparent
  once writer "$writer" "$(of_mounter relayed)"
} | mountlet apply -f - >/dev/null

eventually test -s /srv/relayed/log
for count in {1..30}; do
  pkill -KILL -x bindfs
  eventually has_logged "$count" 'healed after'
done

# Fills the container's memory from a process that the kernel is to kill only after the utility.
exhaust() {
  local utility
  utility=$(pgrep -x bindfs)
  echo "$1" >"$(cgroup_of "$utility")/memory.oom.group"
  choom --pid "$utility" --adjust 1000 >/dev/null
  # shellcheck disable=SC2016
  choom --adjust -500 -- sh -c 'echo 0 >"$0/cgroup.procs"; dd if=/dev/zero of=/dev/null bs=80M count=1' \
    "$(cgroup_of "$utility")" || true
} 2>/dev/null
pods=$(mountlet get pods --namespace mountlet-system --output name)
exhaust 0
eventually has_logged 31 'healed after'
has_logged 1 memory
is "$pods" mountlet get pods --namespace mountlet-system --output name
# The kubelet has the kernel kill the whole container.
exhaust 1
eventually has_logged 32 'healed after'
[[ $(mountlet get pods --namespace mountlet-system --output name) != "$pods" ]]

touch /srv/relayed/stop
mountlet wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=150s pod/writer >/dev/null
is $'first\nwhole' mountlet logs writer
is "$(seq "$(wc -l </srv/relayed/log)")" cat /srv/relayed/log
mountlet delete pod writer >/dev/null
