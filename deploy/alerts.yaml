# Prometheus rules for the driver's metrics. Scrape them as the job `mountlet`, with a label `node`.
groups:
- name: mountlet
  rules:
  # A counter first appears with the value 1, which increase() does not see. So one that is new
  # counts with its whole value.
  - record: mountlet:failures:increase15m
    expr: |
      sum by (node, mounter, reason) (
        (mountlet_failures_total unless last_over_time(mountlet_failures_total[1h] offset 15m))
        or increase(mountlet_failures_total[15m])
      )

  - alert: MountletWritesMayBeLost
    expr: mountlet:failures:increase15m{reason=~"FlushCutShort|FileLost"} > 0
    labels: {severity: critical}
    annotations:
      summary: Writes to a volume of {{ $labels.mounter }} on {{ $labels.node }} may be lost.
      description: "To see which: kubectl get events -A --field-selector reason={{ $labels.reason }}"

  - alert: MountletVolumeNotServed
    expr: sum by (node, mounter) (mountlet_volumes{served="false"}) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: A volume of {{ $labels.mounter }} on {{ $labels.node }} has not been served for 5 minutes.
      description: The mounter pod that is not Ready has the cause in its condition mountlet.dev/Serving.

  - alert: MountletDriverDown
    expr: max by (node) (up{job="mountlet"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The driver on {{ $labels.node }} has not answered for 5 minutes.
      description: Mounted volumes go on, but none can be mounted, unmounted or healed on that node.

  - alert: MountletMetricsAbsent
    expr: absent(up{job="mountlet"})
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Prometheus knows no mountlet driver.
      description: No other alert can fire. The drivers have to be scraped as the job mountlet.

  - alert: MountletHealingFailed
    expr: mountlet:failures:increase15m{reason=~"HealingFailed|MounterCrashLoop"} > 0
    labels: {severity: warning}
    annotations:
      summary: A volume of {{ $labels.mounter }} on {{ $labels.node }} did not heal, or keeps failing.
      description: "To see why: kubectl get events -A --field-selector reason={{ $labels.reason }}"

  - alert: MountletFrequentInterruptions
    expr: mountlet:failures:increase15m{reason=~"VolumeInterrupted|VolumeUnresponsive|MounterEvicted"} > 3
    labels: {severity: warning}
    annotations:
      summary: Volumes of {{ $labels.mounter }} on {{ $labels.node }} stopped over 3 times in 15 minutes.
      description: "To see why: kubectl get events -A --field-selector reason={{ $labels.reason }}"

  # A single failure has left the window before the time is up.
  - alert: MountletMountsFailing
    expr: mountlet:failures:increase15m{reason=~"MounterFailed|VolumeRefused"} > 0
    for: 20m
    labels: {severity: warning}
    annotations:
      summary: Mounts of {{ $labels.mounter }} on {{ $labels.node }} keep failing.
      description: "To see why: kubectl get events -A --field-selector reason=FailedMount"

  - alert: MountletUpdateRolledBack
    expr: mountlet:failures:increase15m{reason="UpdateRolledBack"} > 0
    labels: {severity: warning}
    annotations:
      summary: A change to {{ $labels.mounter }} or to a Secret did not mount on {{ $labels.node }}.
      description: "To see why: kubectl get events -A --field-selector reason={{ $labels.reason }}"
