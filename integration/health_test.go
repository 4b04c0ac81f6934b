package integration

import (
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const activeChecks = "health_uri /health\nhealth_interval 100ms\n"

func TestActiveCheckMovesOnlyTheSickMembersKeys(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 5)
	sick := backends.backends[2]
	p := newProxy(t)
	p.global = "events {\non ring_upstream_left log\non ring_upstream_joined log\n}"
	p.start(ringOf(backends.addresses, "identity "+sick.Address+" cache-c", activeChecks))
	before := p.place(500)

	sick.sick.Store(true)
	e := p.awaitLog(left, "unhealthy")
	inherited := 0.0
	for _, share := range e.Heirs {
		inherited += share
	}
	if e.Ring != "default" || e.Upstream != sick.Address || e.Identity != "cache-c" || math.Abs(e.Share-0.2) > 0.03 || len(e.Heirs) != 4 || math.Abs(inherited-e.Share) > 1e-9 {
		t.Errorf("logged %+v", e)
	}
	during := p.place(500)
	wantOnlyMoved(t, before, during, sick.Address)
	var heirs placement
	for i := range before {
		if before[i] == sick.Address {
			heirs = append(heirs, during[i])
		}
	}
	if len(heirs.counts()) != 4 {
		t.Errorf("its keys went to %v, want all four others", heirs.counts())
	}

	sick.sick.Store(false)
	if back := p.awaitLog(joined, "recovered"); back.Share != e.Share {
		t.Errorf("left with %v and joined with %v", e.Share, back.Share)
	}
	wantSame(t, before, p.place(500))
	if transitions := p.logged(left, joined); len(transitions) != 2 {
		t.Errorf("logged %+v, want each transition once", transitions)
	}
	for reason, name := range map[string]string{"unhealthy": "ring_upstream_left", "recovered": "ring_upstream_joined"} {
		if event := p.awaitLog("event seen", reason); event.Event != name || event.Upstream != sick.Address || event.Ring != "default" {
			t.Errorf("event %+v", event)
		}
	}
}

func TestPassiveCheckTakesAMemberOffAndBack(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	dead := backends.backends[0]
	p := startProxy(t, ringOf(backends.addresses, "", "fail_duration 1500ms\nlb_retries 1"))
	before := p.place(100)
	dead.Kill()
	wantOnlyMoved(t, before, p.place(100), dead.Address)
	p.awaitLog(left, "unhealthy")
	must(t, dead.Start())
	p.awaitLog(joined, "recovered")
	wantSame(t, before, p.place(100))
}

func TestOpenCircuitBreakerGives503(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 3).addresses, "", ""))
	config := p.ask(http.MethodGet, "/config/", "", "").Body
	p.load("application/json", strings.Replace(config, `"load_balancing"`, `"circuit_breaker":{"type":"file"},"load_balancing"`, 1))
	before := p.place(50)
	p.file("tripped", "")
	for _, key := range []string{"some", ""} {
		if status := p.get("/", "X-Key", key).Status; status != http.StatusServiceUnavailable {
			t.Errorf("key %q: status %d with no member available", key, status)
		}
	}
	eventually(t, "all members have left", func() bool { return len(p.logged(left)) == 3 })
	must(t, os.Remove(filepath.Join(p.Dir, "tripped")))
	wantSame(t, before, p.place(50))
}

func TestFullMemberIsSkippedWithoutATransition(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, ringOf(backends.addresses, "", "unhealthy_request_count 1"))
	owner := p.where("/", "X-Key", "k")
	eventually(t, "the owner is idle", func() bool { return memberOf(p.status(), owner).InFlight == 0 })
	p.hold(backends, "k")
	other := p.where("/", "X-Key", "k")
	if e := p.awaitLog(reassigned, "full"); other == owner || e.From != owner || e.To != other || len(p.logged(left)) > 0 {
		t.Errorf("owner %s, served by %s, logged %+v and %+v", owner, other, e, p.logged(left))
	}
}

func TestRetryGoesToTheKeysNextMember(t *testing.T) {
	t.Parallel()
	for name, site := range map[string]func(upstreams []string, auth string) string{
		"plain": func(upstreams []string, _ string) string { return ringOf(upstreams, "", "lb_retries 1") },
		"header_up": func(upstreams []string, _ string) string {
			return ringOf(upstreams, "", "lb_retries 1\nheader_up X-Key rewritten")
		},
		"forward_auth": func(upstreams []string, auth string) string {
			return "forward_auth " + auth + " {\nuri /auth\nlb_policy consistent_ring header X-Key\n}\n" + ringOf(upstreams, "", "lb_retries 1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 5)
			// The auth server is a member too, so that mistaking it for a failed attempt would move keys.
			p := startProxy(t, site(backends.addresses, backends.addresses[1]))
			keys := make([]string, 400)
			for i := range keys {
				keys[i] = keyName(i)
			}
			wantSame(t, expected(t, backends.addresses, keys...), p.place(400))
			backends.backends[0].Kill()
			wantSame(t, expected(t, backends.addresses[1:], keys...), p.place(400))
			for range 50 {
				p.where("/")
			}
			if e := p.awaitLog(reassigned, "retry"); e.From != backends.addresses[0] {
				t.Errorf("logged %+v", e)
			}
		})
	}
}

func TestRetriesStartOverOnceAllHaveFailed(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	p := startProxy(t, ringOf(backends.addresses, "", "lb_try_duration 30s\nlb_try_interval 20ms"))
	backends.backends[0].Kill()
	backends.backends[1].Kill()
	restarted := make(chan error, 1)
	time.AfterFunc(300*time.Millisecond, func() { restarted <- backends.backends[0].Start() })
	served := p.where("/", "X-Key", "k")
	if must(t, <-restarted); served != backends.addresses[0] {
		t.Errorf("served by %s", served)
	}
}

func TestOutageLogsFewLinesAndNoKey(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	backends.backends[0].sick.Store(true)
	p := startProxy(t, ringOf(backends.addresses, "", activeChecks))
	p.awaitLog(left, "unhealthy")
	keys := make([]string, 2000)
	for i := range keys {
		keys[i] = keyName(i)
	}
	owned := expected(t, backends.addresses, keys...).counts()[backends.addresses[0]]
	start := time.Now()
	p.place(len(keys))
	moved := int(p.status().Requests.Outcomes["unhealthy"])
	p.Stop()
	entries, accounted := p.logged(reassigned), 0
	for _, e := range entries {
		accounted += 1 + e.Suppressed
	}
	if moved != owned {
		t.Errorf("%d requests were reassigned, but the sick backend owns %d of the keys", moved, owned)
	}
	if most := 7 + int(time.Since(start).Seconds()); len(entries) > most {
		t.Errorf("%d lines, and at most %d are allowed", len(entries), most)
	}
	if accounted != moved {
		t.Errorf("the lines account for %d of %d reassignments", accounted, moved)
	}
	if strings.Contains(p.Output(), "user-") || slices.ContainsFunc(entries, func(e entry) bool { return len(e.KeyHash) != 16 }) {
		t.Errorf("want key hashes and no keys in %+v", entries)
	}
}

func TestLogKeysShowsTheKey(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	p := startProxy(t, ringOf(backends.addresses, "log_keys", "lb_retries 1"))
	key := p.place(50).keyOf(backends.addresses[0])
	backends.backends[0].Kill()
	p.where("/", "X-Key", key)
	if e := p.awaitLog(reassigned, "retry"); e.Key != key {
		t.Errorf("logged %+v, want key %s", e, key)
	}
}
