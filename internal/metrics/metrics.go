// Package metrics shows the running config's rings on Caddy's Prometheus registry.
package metrics

import (
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
)

var (
	selections  = describe("selections_total", "Selections by outcome. A retry is a further selection.", "outcome")
	transitions = describe("transitions_total", "Members that left or joined the ring, by reason.", "reason")
	fingerprint = describe("fingerprint_info", "Always 1. Rings with one fingerprint place every key alike.", "fingerprint")
	memberState = describe("member_state", "1 for the state that the member is in, 0 for the others.", "upstream", "state")
	share       = describe("member_share", "The member's part of the keyspace, from 0 to 1.", "upstream")
	inFlight    = describe("member_in_flight", "The member's requests in flight from this process.", "upstream")
	loadCap     = describe("member_cap", "The requests in flight at which the member turns every key away.", "upstream")
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_consistent_ring_"+name, help, append([]string{"ring"}, labels...), nil)
}

// Register may be called any number of times with one registry.
func Register(registry *prometheus.Registry) error {
	if registry == nil {
		return nil
	}
	err := registry.Register(collector{})
	if _, repeated := errors.AsType[prometheus.AlreadyRegisteredError](err); err != nil && !repeated {
		return fmt.Errorf("registering metrics: %w", err)
	}
	return nil
}

// collector keeps no series of its own, so those of a departed member go with it.
type collector struct{}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{selections, transitions, fingerprint, memberState, share, inFlight, loadCap} {
		out <- desc
	}
}

func (collector) Collect(out chan<- prometheus.Metric) {
	for _, r := range state.Live() {
		s, readings := series{out, r.Name}, r.Readings()
		for outcome, count := range readings.Selections {
			s.send(selections, prometheus.CounterValue, float64(count), balance.Outcome(outcome).String())
		}
		for _, reason := range state.TransitionReasons {
			s.send(transitions, prometheus.CounterValue, float64(readings.Transitions[reason]), reason)
		}
		s.sendPools(readings.Pools)
	}
}

type series struct {
	out  chan<- prometheus.Metric
	ring string
}

func (s series) send(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
	metric, err := prometheus.NewConstMetric(desc, kind, value, append([]string{s.ring}, labels...)...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	s.out <- metric
}

// sendPools has no label for the pool, since clients choose those names. What
// holds for one pool alone is left out when there can be several.
func (s series) sendPools(pools []state.PoolStatus) {
	sent := map[string]bool{}
	for _, pool := range pools {
		only := pool.Pool == ""
		if only && pool.Fingerprint != "" {
			s.send(fingerprint, prometheus.GaugeValue, 1, pool.Fingerprint)
		}
		for _, m := range pool.Members {
			if sent[m.Upstream] {
				continue
			}
			sent[m.Upstream] = true
			for _, name := range state.MemberStates {
				value := 0.0
				if name == m.State {
					value = 1
				}
				s.send(memberState, prometheus.GaugeValue, value, m.Upstream, name)
			}
			s.send(inFlight, prometheus.GaugeValue, float64(m.InFlight), m.Upstream)
			if only {
				s.send(share, prometheus.GaugeValue, m.Share, m.Upstream)
			}
			if only && m.Cap > 0 {
				s.send(loadCap, prometheus.GaugeValue, float64(m.Cap), m.Upstream)
			}
		}
	}
}
