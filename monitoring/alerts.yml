groups:
  - name: consistent_ring
    rules:
      # Requests that a drain, a slow start or a shorter queue moves were meant to move, and count on neither side.
      - alert: RingStickinessFalling
        expr: |
          sum by (job, ring) (rate(caddy_consistent_ring_selections_total{outcome!~"owner|replica|pinned|cached|fewest|keyless|drained|slow_start|shorter_queue"}[5m]))
            / sum by (job, ring) (rate(caddy_consistent_ring_selections_total{outcome!~"keyless|drained|slow_start|shorter_queue"}[5m])) > 0.1
        for: 10m
        annotations:
          summary: Over a tenth of the requests of ring {{ $labels.ring }} leave their backend. "caddy ring status" says why.

      # One job is taken to be one fleet.
      - alert: RingFleetDisagrees
        expr: count by (job, ring) (count by (job, ring, fingerprint) (caddy_consistent_ring_fingerprint_info)) > 1
        for: 5m
        annotations:
          summary: The Caddys of ring {{ $labels.ring }} have different backends or options.

      - alert: RingStoreAway
        expr: caddy_consistent_ring_store_up == 0
        for: 1m
        annotations:
          summary: The pins of ring {{ $labels.ring }} are neither saved nor shared.

      - alert: RingPinsDropped
        expr: sum by (job, ring) (increase(caddy_consistent_ring_pins_total{event="dropped"}[10m])) > 0
        annotations:
          summary: Ring {{ $labels.ring }} drops live pins. Raise max, or shorten the idle time.

      - alert: RingSessionsMoved
        expr: sum by (job, ring) (increase(caddy_consistent_ring_pins_total{event="moved"}[10m])) > 0
        annotations:
          summary: Ring {{ $labels.ring }} has moved sessions to other backends. Log entries with pin_moved give the cause.

      # A backend that refuses, fails a health check or fails the ring's probe has this state.
      # Passive checks let a dead backend back for a moment after each fail_duration, so this asks for most of the time and not all of it.
      - alert: RingMemberUnhealthy
        expr: |
          max by (job, ring, upstream) (avg_over_time(caddy_consistent_ring_member_state{state="unhealthy"}[5m]) and caddy_consistent_ring_member_state) > 0.5
        for: 5m
        annotations:
          summary: Backend {{ $labels.upstream }} of ring {{ $labels.ring }} stays unhealthy. Repair it, or remove it.

      # An error that all backends share is the app's or a client's, and no reason to look at one of them.
      - alert: RingMemberErring
        expr: |
          (sum by (job, ring, upstream) (rate(caddy_consistent_ring_member_errors_total{kind!="refused"}[5m]))
            / sum by (job, ring, upstream) (rate(caddy_consistent_ring_member_requests_total[5m])) > 0.25)
          and on (job, ring) min by (job, ring) (
            sum by (job, ring, upstream) (rate(caddy_consistent_ring_member_errors_total[5m]))
              / sum by (job, ring, upstream) (rate(caddy_consistent_ring_member_requests_total[5m]) > 0)) < 0.1
        for: 5m
        annotations:
          summary: Backend {{ $labels.upstream }} of ring {{ $labels.ring }} fails over a quarter of its requests while another answers.

      - alert: RingStoreEvicts
        expr: sum by (job, ring) (increase(caddy_consistent_ring_store_evicted_keys_total[10m])) > 0
        annotations:
          summary: The store of ring {{ $labels.ring }} evicts keys. Set its maxmemory-policy to noeviction, or give it more memory.
