# For `promtool test rules`.
rule_files: [../../deploy/alerts.yaml]
tests:
- name: a healthy driver with old failures is quiet
  interval: 1m
  input_series:
  - {series: 'up{job="mountlet",node="a"}', values: 1x60}
  - {series: 'mountlet_volumes{node="a",mounter="s3",served="true"}', values: 5x60}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="FlushCutShort"}', values: 2x60}
  promql_expr_test:
  - {expr: ALERTS, eval_time: 30m, exp_samples: []}

- name: the first failure, with which its counter appears, and a later one
  interval: 1m
  input_series:
  - {series: 'up{job="mountlet",node="a"}', values: 1x90}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="FlushCutShort"}', values: _x30 1x29 2x30}
  alert_rule_test:
  - alertname: MountletWritesMayBeLost
    eval_time: 31m
    exp_alerts: &lost
    - exp_labels: {severity: critical, node: a, mounter: s3, reason: FlushCutShort}
      exp_annotations:
        summary: Writes to a volume of s3 on a may be lost.
        description: "To see which: kubectl get events -A --field-selector reason=FlushCutShort"
  - {alertname: MountletWritesMayBeLost, eval_time: 50m, exp_alerts: []}
  - {alertname: MountletWritesMayBeLost, eval_time: 61m, exp_alerts: *lost}
  - {alertname: MountletWritesMayBeLost, eval_time: 80m, exp_alerts: []}

- name: a gap in the scrapes is no failure
  interval: 1m
  input_series:
  - {series: 'up{job="mountlet",node="a"}', values: 1x90}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="FileLost"}', values: 1x30 _x30 1x30}
  promql_expr_test:
  - {expr: ALERTS, eval_time: 65m, exp_samples: []}

- name: what passes is quiet, and what lasts is not
  interval: 1m
  input_series:
  - {series: 'up{job="mountlet",node="brief"}', values: 1x25 0 0 1x30}
  - {series: 'mountlet_volumes{node="brief",mounter="s3",served="false"}', values: _x25 1 1 stale}
  - {series: 'mountlet_failures_total{node="brief",mounter="s3",reason="MounterFailed"}', values: _x9 1x50}
  - {series: 'mountlet_failures_total{node="brief",mounter="s3",reason="VolumeInterrupted"}', values: _x25 1x30}
  - {series: 'up{job="mountlet",node="down"}', values: 1x20 0x40}
  - {series: 'mountlet_volumes{node="a",mounter="s3",served="false"}', values: _x20 1x40}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="MounterFailed"}', values: 1+1x60}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="VolumeInterrupted"}', values: 1+1x60}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="MounterCrashLoop"}', values: _x25 1x30}
  - {series: 'mountlet_failures_total{node="a",mounter="s3",reason="UpdateRolledBack"}', values: _x25 1x30}
  promql_expr_test:
  - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
    eval_time: 31m
    exp_samples:
    - {labels: '{alertname="MountletDriverDown",node="down"}', value: 1}
    - {labels: '{alertname="MountletVolumeNotServed",node="a"}', value: 1}
    - {labels: '{alertname="MountletMountsFailing",node="a"}', value: 1}
    - {labels: '{alertname="MountletFrequentInterruptions",node="a"}', value: 1}
    - {labels: '{alertname="MountletHealingFailed",node="a"}', value: 1}
    - {labels: '{alertname="MountletUpdateRolledBack",node="a"}', value: 1}

- name: no driver is scraped
  interval: 1m
  input_series:
  - {series: 'up{job="other"}', values: 1x30}
  promql_expr_test:
  - expr: count by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="MountletMetricsAbsent"}', value: 1}
