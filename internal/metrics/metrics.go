// Package metrics shows the running config's rings on Caddy's Prometheus registry.
package metrics

import (
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

var (
	selections      = describe("selections_total", "Selections by outcome. A retry is a further selection.", "outcome")
	moves           = describe("moves_total", "Selections that took a user away from their backend. Placing a new user is none.")
	transitions     = describe("transitions_total", "Backends that left or joined the ring, by reason.", "reason")
	fingerprint     = describe("fingerprint_info", "Always 1. Rings with one fingerprint place every key alike.", "fingerprint")
	memberState     = describe("member_state", "1 for the state that the backend is in, 0 for the others.", "upstream", "state")
	share           = describe("member_share", "The backend's part of the keyspace, from 0 to 1.", "upstream")
	inFlight        = describe("member_in_flight", "The backend's requests in flight from this process.", "upstream")
	loadCap         = describe("member_cap", "The requests in flight, streams aside, at which the backend turns every key away.", "upstream")
	streams         = describe("member_streams", "The backend's open WebSockets and event streams, which are among its requests in flight.", "upstream")
	delay           = describe("member_delay_seconds", "The mean time of the backend's last timed requests.", "upstream")
	slow            = describe("member_slow", "1 while the backend is held slow, else 0.", "upstream")
	requests        = describe("member_requests_total", "The tries that were sent to the backend, apart from those that their client ended.", "upstream")
	failures        = describe("member_errors_total", "The tries that the backend failed: erred (5xx or rejected), cut or refused.", "upstream", "kind")
	memberPins      = describe("member_pins", "The pins to the backend that this process holds.", "upstream")
	waiting         = describe("member_waiting", "The requests that wait for the backend under hold.", "upstream")
	waitedFor       = describe("member_waited_for", "1 while the backend is away and hold has not run out, else 0.", "upstream")
	lingering       = describe("member_lingering", "1 for a backend that keeps its pins under linger. Others have no series.", "upstream")
	queued          = describe("member_queued_bytes", "The prompt bytes that the backend has yet to read.", "upstream")
	promptBytes     = describe("member_prompt_bytes_total", "The prompt bytes that were sent to the backend.", "upstream")
	cachedBytes     = describe("member_cached_bytes_total", "The prompt bytes that the backend was expected to have cached.", "upstream")
	versionShare    = describe("version_share", "The version's part of the keyspace, from 0 to 1.", "version")
	versionUsers    = describe("version_users", "The pins to the version's backends that this process holds.", "version")
	versionRequests = describe("version_requests_total", "The tries that were sent to the version's backends.", "version")
	versionErrors   = describe("version_errors_total", "The tries that the version's backends failed.", "version")
	copies          = describe("copies_total", "The requests that broadcast and replicate have sent to backends.")
	failedCopies    = describe("failed_copies_total", "The copies that have failed.")
	slots           = describe("member_slots", "How many prompts the backend runs at once, if that is known.", "upstream")
	models          = describe("member_model_info", "1 for each model that the backend lists.", "upstream", "model")
	queueLength     = describe("queue_waiting", "The prompts that wait for a slot.")
	queueWaits      = describe("queue_waits_total", "The prompts that have waited for a slot.")
	queueWaited     = describe("queue_wait_seconds_total", "The time that they have waited.")
	pinEvents       = describe("pins_total", "Pins that were made, learned, moved, expired or dropped.", "event")
	unreadable      = describe("unreadable_answers_total", "Answers that ring_learn could not search, because the backend compressed them.")
	unreadBodies    = describe("unread_bodies_total", "Request bodies that were not searched for a key, for want of memory or for their depth.")
	storeUp         = describe("store_up", "1 while the pin store works, else 0.", "store")
	storeEvicted    = describe("store_evicted_keys_total", "Keys that the pin store has evicted for want of memory.", "store")
	storeLatency    = describe("store_latency_seconds", "The time of the last exchange with the pin store.", "store")
)

// described has every description that describe has made.
var described []*prometheus.Desc

func describe(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc("caddy_consistent_ring_"+name, help, append([]string{"ring"}, labels...), nil)
	described = append(described, desc)
	return desc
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
	for _, desc := range described {
		out <- desc
	}
}

func (collector) Collect(out chan<- prometheus.Metric) {
	for _, c := range cluster.Process.Live() {
		readings := c.Readings()
		s := series{out, readings.Ring}
		for outcome, count := range readings.Selections {
			s.send(selections, prometheus.CounterValue, float64(count), outcome)
		}
		for _, reason := range report.TransitionReasons {
			s.send(transitions, prometheus.CounterValue, float64(readings.Transitions[reason]), reason)
		}
		s.send(moves, prometheus.CounterValue, float64(readings.Moves))
		s.send(unreadBodies, prometheus.CounterValue, float64(readings.UnreadBodies))
		s.send(copies, prometheus.CounterValue, float64(readings.Copies))
		s.send(failedCopies, prometheus.CounterValue, float64(readings.FailedCopies))
		s.sendPools(readings.Pools, readings.Pins != nil)
		if readings.Pins != nil {
			s.sendPins(readings.Pins)
		}
	}
}

func (s series) sendPins(p *report.Pins) {
	for event, count := range map[string]uint64{"made": p.Made, "learned": p.Learned, "moved": p.Moved, "expired": p.Expired, "dropped": p.Dropped} {
		s.send(pinEvents, prometheus.CounterValue, float64(count), event)
	}
	s.send(unreadable, prometheus.CounterValue, float64(p.Unreadable))
	s.send(storeUp, prometheus.GaugeValue, oneIf(p.Store.Error == ""), p.Store.Kind)
	s.send(storeEvicted, prometheus.CounterValue, float64(p.Store.Evicted), p.Store.Kind)
	s.send(storeLatency, prometheus.GaugeValue, p.Store.Latency, p.Store.Kind)
}

func (s series) sendVersions(versions []report.Version, pinned bool) {
	for _, v := range versions {
		name := report.VersionName(v)
		s.send(versionShare, prometheus.GaugeValue, v.Share, name)
		s.send(versionRequests, prometheus.CounterValue, float64(v.Requests), name)
		s.send(versionErrors, prometheus.CounterValue, float64(v.Errors.Total()), name)
		if pinned {
			s.send(versionUsers, prometheus.GaugeValue, float64(v.Users), name)
		}
	}
}

func (s series) sendPrompts(p *report.Prompts, upstream string) {
	s.send(queued, prometheus.GaugeValue, float64(p.Queued), upstream)
	s.send(promptBytes, prometheus.CounterValue, float64(p.Sent), upstream)
	s.send(cachedBytes, prometheus.CounterValue, float64(p.Cached), upstream)
	if p.Slots > 0 {
		s.send(slots, prometheus.GaugeValue, float64(p.Slots), upstream)
	}
	for _, model := range p.Models {
		s.send(models, prometheus.GaugeValue, 1, upstream, model)
	}
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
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
func (s series) sendPools(pools []report.Pool, pinned bool) {
	sent, lingers := map[string]bool{}, map[string]bool{}
	for _, pool := range pools {
		for _, l := range pool.Lingering {
			if !lingers[l.Upstream] {
				lingers[l.Upstream] = true
				s.send(lingering, prometheus.GaugeValue, 1, l.Upstream)
			}
		}
		only := pool.ID == ""
		if only && pool.Fingerprint != "" {
			s.send(fingerprint, prometheus.GaugeValue, 1, pool.Fingerprint)
		}
		if q := pool.Queue; only && q != nil {
			s.send(queueLength, prometheus.GaugeValue, float64(q.Waiting))
			s.send(queueWaits, prometheus.CounterValue, float64(q.Waits))
			s.send(queueWaited, prometheus.CounterValue, q.Waited)
		}
		if only {
			s.sendVersions(pool.Versions, pinned)
		}
		for _, m := range pool.Members {
			if sent[m.Upstream] {
				continue
			}
			sent[m.Upstream] = true
			for _, name := range report.MemberStates {
				s.send(memberState, prometheus.GaugeValue, oneIf(name == m.State), m.Upstream, name)
			}
			s.send(inFlight, prometheus.GaugeValue, float64(m.InFlight), m.Upstream)
			s.send(streams, prometheus.GaugeValue, float64(m.Streams), m.Upstream)
			s.send(slow, prometheus.GaugeValue, oneIf(m.Slow), m.Upstream)
			s.send(requests, prometheus.CounterValue, float64(m.Requests), m.Upstream)
			s.send(failures, prometheus.CounterValue, float64(m.Errors.Erred), m.Upstream, "erred")
			s.send(failures, prometheus.CounterValue, float64(m.Errors.Cut), m.Upstream, "cut")
			s.send(failures, prometheus.CounterValue, float64(m.Errors.Refused), m.Upstream, "refused")
			if m.Delay > 0 {
				s.send(delay, prometheus.GaugeValue, m.Delay, m.Upstream)
			}
			if pinned {
				s.send(memberPins, prometheus.GaugeValue, float64(m.Pins), m.Upstream)
				s.send(waiting, prometheus.GaugeValue, float64(m.Waiting), m.Upstream)
				s.send(waitedFor, prometheus.GaugeValue, oneIf(m.WaitedFor), m.Upstream)
			}
			if m.Prompts != nil {
				s.sendPrompts(m.Prompts, m.Upstream)
			}
			if only {
				s.send(share, prometheus.GaugeValue, m.Share, m.Upstream)
			}
			if only && m.Cap > 0 {
				s.send(loadCap, prometheus.GaugeValue, float64(m.Cap), m.Upstream)
			}
		}
	}
}
