rule_files: [alerts.yml]
tests:
  - name: a failing backend, beside a busy job that is well
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="owner"}
        values: 0+80x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="unhealthy"}
        values: 0+20x30
      - series: caddy_consistent_ring_selections_total{job="blog", ring="r", outcome="owner"}
        values: 0+9000x30
    alert_rule_test:
      - {eval_time: 5m, alertname: RingStickinessFalling, exp_alerts: []}
      - eval_time: 20m
        alertname: RingStickinessFalling
        exp_alerts:
          - exp_labels: {job: shop, ring: r}
            exp_annotations:
              summary: Over a tenth of the requests of ring r leave their backend. "caddy ring status" says why.

  - name: a drain, a slow start, pins and keyless requests
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="owner"}
        values: 0+1x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="pinned"}
        values: 0+90x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="drained"}
        values: 0+50x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="slow_start"}
        values: 0+50x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="keyless"}
        values: 0+50x30
      - series: caddy_consistent_ring_selections_total{job="shop", ring="r", outcome="retry"}
        values: 0+1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: RingStickinessFalling, exp_alerts: []}

  - name: one job with two fingerprints
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_fingerprint_info{job="shop", instance="a", ring="r", fingerprint="1"}
        values: 1x30
      - series: caddy_consistent_ring_fingerprint_info{job="shop", instance="b", ring="r", fingerprint="2"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 2m, alertname: RingFleetDisagrees, exp_alerts: []}
      - eval_time: 10m
        alertname: RingFleetDisagrees
        exp_alerts:
          - exp_labels: {job: shop, ring: r}
            exp_annotations:
              summary: The Caddys of ring r have different backends or options.

  - name: two jobs with a ring of one name
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_fingerprint_info{job="shop", instance="a", ring="r", fingerprint="1"}
        values: 1x30
      - series: caddy_consistent_ring_fingerprint_info{job="shop", instance="b", ring="r", fingerprint="1"}
        values: 1x30
      - series: caddy_consistent_ring_fingerprint_info{job="blog", instance="c", ring="r", fingerprint="2"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 10m, alertname: RingFleetDisagrees, exp_alerts: []}

  - name: a blip of the store, and then an outage
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_store_up{job="shop", ring="r", store="redis"}
        values: 1 0 1 1 0 0 0
    alert_rule_test:
      - {eval_time: 1m, alertname: RingStoreAway, exp_alerts: []}
      - eval_time: 6m
        alertname: RingStoreAway
        exp_alerts:
          - exp_labels: {job: shop, ring: r, store: redis}
            exp_annotations:
              summary: The pins of ring r are neither saved nor shared.

  - name: pins that expire, and later some that are dropped
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_pins_total{job="shop", ring="r", event="expired"}
        values: 0+9x10
      - series: caddy_consistent_ring_pins_total{job="shop", ring="r", event="dropped"}
        values: 0 0 0 0 3 3
    alert_rule_test:
      - {eval_time: 3m, alertname: RingPinsDropped, exp_alerts: []}
      - eval_time: 5m
        alertname: RingPinsDropped
        exp_alerts:
          - exp_labels: {job: shop, ring: r}
            exp_annotations:
              summary: Ring r drops live pins. Raise max, or shorten the idle time.

  - name: pins that are made, and later some that move
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_pins_total{job="shop", ring="r", event="made"}
        values: 0+9x20
      - series: caddy_consistent_ring_pins_total{job="shop", ring="r", event="moved"}
        values: 0 0 0 0 2x16
    alert_rule_test:
      - {eval_time: 3m, alertname: RingSessionsMoved, exp_alerts: []}
      - eval_time: 5m
        alertname: RingSessionsMoved
        exp_alerts:
          - exp_labels: {job: shop, ring: r}
            exp_annotations:
              summary: Ring r has moved sessions to other backends. Log entries with pin_moved give the cause.
      - {eval_time: 20m, alertname: RingSessionsMoved, exp_alerts: []}

  - name: a backend that restarts, one that is drained, and a dead one that passive checks let back until it is removed
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_member_state{job="shop", ring="r", upstream="a:1", state="unhealthy"}
        values: 0 0 0 0 0 0 0 0 0 1 1 0x9
      - series: caddy_consistent_ring_member_state{job="shop", ring="r", upstream="b:1", state="drained"}
        values: 1x20
      - series: caddy_consistent_ring_member_state{job="shop", ring="r", upstream="c:1", state="unhealthy"}
        values: 0 0 1 1 1 1 0 1 1 1 1 0 1 stale
    alert_rule_test:
      - {eval_time: 6m, alertname: RingMemberUnhealthy, exp_alerts: []}
      - eval_time: 12m
        alertname: RingMemberUnhealthy
        exp_alerts:
          - exp_labels: {job: shop, ring: r, upstream: "c:1"}
            exp_annotations:
              summary: Backend c:1 of ring r stays unhealthy. Repair it, or remove it.
      - {eval_time: 14m, alertname: RingMemberUnhealthy, exp_alerts: []}

  - name: one backend errs, beside a ring in which all do, and a store that evicts
    interval: 1m
    input_series:
      - series: caddy_consistent_ring_member_requests_total{job="shop", ring="r", upstream="a:1"}
        values: 0+60x30
      - series: caddy_consistent_ring_member_errors_total{job="shop", ring="r", upstream="a:1", kind="erred"}
        values: 0+50x30
      - series: caddy_consistent_ring_member_requests_total{job="shop", ring="r", upstream="b:1"}
        values: 0+600x30
      - series: caddy_consistent_ring_member_errors_total{job="shop", ring="r", upstream="b:1", kind="erred"}
        values: 0+1x30
      - series: caddy_consistent_ring_member_requests_total{job="shop", ring="all", upstream="a:1"}
        values: 0+60x30
      - series: caddy_consistent_ring_member_errors_total{job="shop", ring="all", upstream="a:1", kind="erred"}
        values: 0+50x30
      - series: caddy_consistent_ring_member_requests_total{job="shop", ring="all", upstream="b:1"}
        values: 0+60x30
      - series: caddy_consistent_ring_member_errors_total{job="shop", ring="all", upstream="b:1", kind="erred"}
        values: 0+50x30
      - series: caddy_consistent_ring_store_evicted_keys_total{job="shop", ring="r", store="redis"}
        values: 0x15 40x15
    alert_rule_test:
      - eval_time: 20m
        alertname: RingMemberErring
        exp_alerts:
          - exp_labels: {job: shop, ring: r, upstream: "a:1"}
            exp_annotations:
              summary: Backend a:1 of ring r fails over a quarter of its requests while another answers.
      - {eval_time: 10m, alertname: RingStoreEvicts, exp_alerts: []}
      - eval_time: 20m
        alertname: RingStoreEvicts
        exp_alerts:
          - exp_labels: {job: shop, ring: r}
            exp_annotations:
              summary: The store of ring r evicts keys. Set its maxmemory-policy to noeviction, or give it more memory.
