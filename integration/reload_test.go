package integration

import (
	"math"
	"net/http"
	"strings"
	"testing"
)

// slowVerdict has checks that take three rounds. After a reload, a sick backend stays off for those and one timeout.
func slowVerdict(timeout string) string {
	return "health_uri /health\nhealth_interval 300ms\nhealth_fails 3\nhealth_timeout " + timeout + "\n"
}

func TestSickMemberStaysOffThroughReloads(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	sick, site := backends.backends[0], ringOf(backends.addresses, "", slowVerdict("30s"))
	p := startProxy(t, site)
	before := p.place(200)
	sick.sick.Store(true)
	p.awaitLog(left, "unhealthy")

	stop := p.traffic(200, func(key int, backend string) {
		if backend == sick.Address {
			t.Errorf("%s went to the sick backend", keyName(key))
		}
	})
	for _, next := range []string{site, site + "header X-Edit 1", ringOf(backends.addresses, "headroom 9", slowVerdict("30s"))} {
		p.reload(next)
		if p.where("/") == sick.Address {
			t.Error("a keyless request went to the sick backend")
		}
	}
	wantOnlyMoved(t, before, p.place(200), sick.Address)
	if stop(); len(p.logged(left, joined)) != 1 {
		t.Errorf("logged %+v", p.logged(left, joined))
	}

	sick.sick.Store(false)
	// The short timeout ends the wait soon. On a busy machine, it may also fail a sound backend for a moment.
	p.reload(ringOf(backends.addresses, "", slowVerdict("1s")))
	p.awaitLog(joined, "recovered")
	p.awaitPlacement(before)
}

func TestPassiveFailureOutlastsAReload(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	site := ringOf(backends.addresses, "", "fail_duration 1m\nlb_retries 1")
	p := startProxy(t, site)
	before := p.place(100)
	backends.backends[0].Kill()
	p.place(100)
	p.awaitLog(left, "unhealthy")
	must(t, backends.backends[0].Start())
	p.reload(site)
	wantOnlyMoved(t, before, p.place(100), backends.addresses[0])
}

func TestMemoryOfHealthNeverEmptiesARing(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	for _, b := range backends.backends {
		b.sick.Store(true)
	}
	p := startProxy(t, ringOf(backends.addresses, "", activeChecks))
	eventually(t, "both have left", func() bool { return len(p.logged(left)) == 2 })
	p.reload(ringOf(backends.addresses, "", "health_uri /health\nhealth_interval 1h\nhealth_fails 3"))
	wantSame(t, expected(t, backends.addresses, keyName(0), keyName(1), keyName(2)), p.place(3))
	p.where("/")
}

func TestReloadLogsOnlyRealChanges(t *testing.T) {
	t.Parallel()
	a := startPool(t, 5).addresses
	p := startProxy(t, ringOf(a[:4], "", ""))
	before := p.place(300)
	p.reload(ringOf([]string{a[3], a[1], a[0], a[2]}, "", ""))
	wantSame(t, before, p.place(300))
	if requests := p.status().Requests.Total; requests != 600 {
		t.Errorf("%d requests counted across the reload", requests)
	}
	p.reload(ringOf(a, "", ""))
	wantOnlyMoved(t, before, p.place(300), a[4])
	added := p.awaitLog(joined, "added")
	if all := p.logged(left, joined, "ring changed"); len(all) != 2 || added.Upstream != a[4] || math.Abs(all[1].Moved-added.Share) > 1e-9 {
		t.Errorf("logged %+v", all)
	}
}

func TestValidationAndRefusedReloadsLeaveStateAlone(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	a := backends.addresses
	p := startProxy(t, ringOf(a, "", ""))
	p.ring("drain", a[0])
	before, fingerprint := p.place(100), p.status().Fingerprint
	p.hold(backends, before.keyOf(a[1]))

	if _, stderr, err := p.try("", "validate", "--config", p.configFile("other", ringOf(a[:2], "", ""))); err != nil {
		t.Fatal(stderr)
	}
	for _, site := range []string{
		ringOf(a, "balance_factor 125", ""),
		ringOf(a, "weight 127.0.0.1:1 2", ""),
		// The ring is fine here, and a later handler is not.
		"route {\n" + ringOf(a[2:], "", "") + "reverse_proxy 127.0.0.1:1 {\ntrusted_proxies nonsense\n}\n}",
	} {
		wantIn(t, p.load("text/caddyfile", p.Caddyfile("", site)).Body, `"error"`)
		wantSame(t, before, p.place(100))
		status := p.status()
		if status.Fingerprint != fingerprint || memberOf(status, a[0]).State != "drained" || memberOf(status, a[1]).InFlight < 1 {
			t.Errorf("after %s: %+v", site, status.Members)
		}
		wantIn(t, p.metrics(), fingerprint)
	}
	if transitions := p.logged(left, joined); len(transitions) != 1 {
		t.Errorf("logged %+v", transitions)
	}
}

func TestRingsKeepTheirOwnState(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	named, unnamed := route("/named", ringOf(a[:3], "name users", "")), route("/unnamed", ringOf(a[:3], "vnodes 100", ""))
	p := startProxy(t, named+unnamed)
	p.ring("drain", "--ring", "users", a[0])
	p.ring("drain", "--ring", "default", a[1])
	wantAbsent := func(path string, absent ...string) {
		t.Helper()
		counts := p.placeAt(path, 150).counts()
		for _, address := range a[:3] {
			if (counts[address] == 0) != strings.Contains(strings.Join(absent, " "), address) {
				t.Errorf("%s is served by %v, want only %v absent", path, counts, absent)
			}
		}
	}
	p.reload(route("/fresh-and-first", ringOf(a[:3], "", "")) + unnamed + route("/moved", ringOf(a, "name users\nvnodes 64", "lb_retries 2")))
	wantAbsent("/moved", a[0])
	wantAbsent("/unnamed", a[1])
	wantAbsent("/fresh-and-first")

	p.reload(route("/other", ringOf(a, "name other", "")))
	wantAbsent("/other")
	p.reload("respond none")
	if reply := p.ask(http.MethodGet, "/consistent_ring/status", "", ""); reply.Body != "{\"rings\":[]}\n" {
		t.Errorf("with no ring: %s", reply.Body)
	}
}

func TestSlowStartMovesEachKeyOnce(t *testing.T) {
	t.Parallel()
	for name, recovers := range map[string]bool{"added": false, "recovered": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 3)
			a, late := backends.addresses, backends.backends[2]
			site := func(upstreams []string, duration string) string {
				return ringOf(upstreams, "slow_start "+duration, activeChecks)
			}
			p := startProxy(t, site(a, "1h"))
			full := p.place(120)
			if p.reload(site(a, "1h")); full.counts()[late.Address] < 20 {
				t.Fatalf("a ramp at the start: %v", full.counts())
			}
			wantSame(t, full, p.place(120))

			if recovers {
				late.sick.Store(true)
				p.awaitLog(left, "unhealthy")
				late.sick.Store(false)
			} else {
				p.reload(site(a[:2], "1h"))
				p.reload(site(a, "1h"))
			}
			p.awaitLog(joined, name)
			last := p.place(120)
			if state := memberOf(p.status(), late.Address).State; state != "slow_start" || last.counts()[late.Address] > 3 {
				t.Fatalf("the member is %s with %v", state, last.counts())
			}
			p.awaitLog(reassigned, "slow_start")

			// The ramp goes on through a reload, now with an end in sight.
			p.reload(site(a, "4s"))
			eventually(t, "the member has all its keys", func() bool {
				now := p.place(120)
				for i := range now {
					if now[i] != last[i] && now[i] != late.Address {
						t.Fatalf("%s went from %s to %s", keyName(i), last[i], now[i])
					}
				}
				last = now
				return now.counts()[late.Address] == full.counts()[late.Address]
			})
			wantSame(t, full, last)
		})
	}
}
