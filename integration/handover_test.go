package integration

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func TestUnnamedRingsInNamedRoutesKeepTheirNames(t *testing.T) {
	t.Parallel()
	p, routes, site := newProxy(t), "", ringOf([]string{"z:1"}, "", "")
	for _, name := range []string{"a", "b", "c", "d"} {
		routes += fmt.Sprintf("&(%s) {\n%s}\n", name, ringOf([]string{name + ":1"}, "", ""))
		site += route("/"+name, "invoke "+name+"\n")
	}
	config := strings.Replace(p.Caddyfile("", site), "http://", routes+"http://", 1)
	must(t, p.Start(config))
	first := fingerprints(p)
	for range 15 {
		if p.load("text/caddyfile", config); !maps.Equal(first, fingerprints(p)) {
			t.Fatalf("%v became %v", first, fingerprints(p))
		}
	}
	for _, made := range p.plan("--config", p.file("same.caddyfile", config)).Rings {
		if made.From.Fingerprint != first[made.Ring] || made.To.Fingerprint != first[made.Ring] {
			t.Errorf("plan has %+v, and Caddy %v", made, first)
		}
	}
}

func TestReloadHonoursHealthPasses(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	site := ringOf(backends.addresses, "", "health_uri /health\nhealth_interval 200ms\nhealth_timeout 200ms\nhealth_passes 10")
	backends.backends[0].sick.Store(true)
	p := startProxy(t, site)
	// On a busy machine a check may run out of time, so the other backend may leave and join too.
	await := func(message, reason string) {
		p.awaitEntry(message, "for the sick backend", func(e entry) bool { return e.Upstream == backends.addresses[0] && e.Reason == reason })
	}
	await(left, "unhealthy")
	backends.backends[0].sick.Store(false)
	start := time.Now()
	p.reload(site)
	await(joined, "recovered")
	// A busy machine can only make this longer.
	if time.Since(start) < 9*200*time.Millisecond {
		t.Errorf("readmitted after %v, which is no time for ten probes", time.Since(start))
	}
}

func TestWaitCoversAMemberThatHasLeftThePool(t *testing.T) {
	t.Parallel()
	for _, dynamic := range []bool{true, false} {
		backends, names := startPool(t, 3), startResolver(t)
		a, leaving, site := backends.addresses, backends.addresses[0], ringOf(backends.addresses, "", "")
		if names.set("app.test", a...); dynamic {
			site, leaving = names.ringOf(names.srv("app.test"), "", ""), target(a[0])
		}
		p := startProxy(t, site)
		p.hold(backends, p.place(50).keyOf(a[0]))
		p.ring("drain", leaving)
		if names.set("app.test", a[1:]...); dynamic {
			p.awaitMembers(a[1:]...)
		} else {
			p.reload(ringOf(a[1:], "", ""))
		}
		_, stderr, err := p.try("", "ring", "drain", leaving, "--wait", "--timeout", "300ms")
		if wantIn(t, stderr, "still has 1 in flight"); err == nil {
			t.Error("--wait ended while a request ran")
		}
		backends.release()
		p.ring("drain", leaving, "--wait")
	}
}

func TestADrainedMemberIsTheLastResort(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]string{"B dies": "", "B is removed": "fallback round_robin"} {
		backends := startPool(t, 2)
		a := backends.addresses
		p := startProxy(t, ringOf(a, options, "lb_retries 1"))
		if p.ring("drain", a[0]); name == "B dies" {
			backends.backends[1].Kill()
		} else {
			p.reload(ringOf(a[:1], options, ""))
		}
		if counts := append(p.place(50), p.where("/")).counts(); counts[a[0]] != 51 {
			t.Errorf("%s: served by %v", name, counts)
		}
		p.awaitWarning("a drained backend is taking requests")
	}
}

func TestPlanSaysWhichDrainsAReloadEnds(t *testing.T) {
	t.Parallel()
	a := startPool(t, 6).addresses
	two := func(first []string, options string) string {
		return route("/", ringOf(first, options, "")) + route("/other", ringOf(a[4:], "", ""))
	}
	for _, c := range []struct {
		old, next string
		ends      bool
	}{
		{two(a[:3], ""), two(a[:4], "vnodes 99"), false},
		{two(a[:3], ""), two(a[1:4], ""), true},
		{ringOf(a[:3], "name one", ""), ringOf(a[:3], "name two", ""), true},
	} {
		p := startProxy(t, c.old)
		drained := slices.IndexFunc(p.statuses(), func(s report.Status) bool { return memberOf(s, a[0]).Upstream != "" })
		name := p.statuses()[drained].Name
		p.ring("drain", "--ring", name, a[0])
		before, file := p.place(200), p.configFile("next", c.next)
		output := p.plan("--config", file)
		made := output.Rings[slices.IndexFunc(output.Rings, func(r plan.Plan) bool { return r.Members[0].Upstream == a[0] })]
		wantPlanned := p.plan("--config", file, "--ring", made.Ring, "--keys", p.file("keys.txt", keyLines(200)))
		if text := p.ring("plan", "--config", file); strings.Contains(text, "ends the drain of "+a[0]) != c.ends || (made.EndedDrains != nil) != c.ends {
			t.Errorf("planned:\n%s", text)
		}
		p.reload(c.next)
		wantPredicted(t, wantPlanned, before, p.place(200), asListed)
		if kept := slices.ContainsFunc(p.statuses(), func(s report.Status) bool { return s.Drains != nil }); kept == c.ends {
			t.Errorf("after %s the drain is kept: %v", c.next, kept)
		}
	}
}

func TestPlanReadsEnvFiles(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	old, next := p.configFile("old", ringOf([]string{"a:1-3"}, "", "")), p.configFile("new", ringOf([]string{"{$RING_POOL}"}, "", ""))
	made := p.plan("--from", old, "--config", next, "--envfile", p.file("pool.env", "# grown\r\nexport RING_POOL=\"a:1-4\"\r\n")).Rings[0]
	if len(made.Members) != 4 {
		t.Errorf("%+v", made)
	}
	wantIn(t, p.refusal("plan", "--from", old, "--config", next, "--envfile", "missing.env"), "missing.env")
}

func TestTwoMembersWithOneIdentity(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 3).addresses, startResolver(t)
	names.set("app.test", a...)
	source := strings.Replace(names.srv("app.test"), "50ms", "1ms", 1)
	p := startProxy(t, names.ringOf(source, fmt.Sprintf("identity %s %s", target(a[0]), target(a[1])), ""))
	before := p.place(300)
	wantSame(t, before, p.place(300))
	p.awaitWarning(target(a[1]), "give each its own")
	p.ring("drain", target(a[0]))
	if status := p.status(); before.counts()[a[0]] == 0 || memberOf(status, target(a[1])).State != "up" {
		t.Errorf("served by %v, with %+v", before.counts(), status.Members)
	}
}

func TestARingAsARingsFallbackSeesNoChangeInARetry(t *testing.T) {
	t.Parallel()
	backends, names := startPool(t, 4), startResolver(t)
	names.set("app.test", backends.addresses...)
	p := startProxy(t, names.ringOf(names.srv("app.test"), "name outer\nfallback consistent_ring header X-Inner {\nname inner\n}", "lb_retries 1"))
	place := func() (placed placement) {
		for i := range 100 {
			placed = append(placed, p.where("/", "X-Inner", keyName(i)))
		}
		return placed
	}
	before := place()
	backends.backends[0].Kill()
	wantOnlyMoved(t, before, place(), backends.addresses[0])
	p.where("/", "X-Inner", before.keyOf(backends.addresses[0]))
	p.awaitLog(reassigned, "retry")
	for _, status := range p.statuses() {
		if len(status.Members) != 4 || slices.ContainsFunc(status.Transitions, func(t report.Transition) bool { return t.Reason != "unhealthy" }) {
			t.Errorf("%s has %d members, and the log %+v", status.Name, len(status.Members), p.logged(left, joined))
		}
	}
}

func TestAClientThatHangsUpDuringALookupChangesNothing(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 1).addresses, startResolver(t)
	_, port, _ := net.SplitHostPort(a[0])
	p := startProxy(t, names.ringOf(fmt.Sprintf("a app.test. %s {\nrefresh 1ms\nresolvers %s\n}", port, names.address), "slow_start 1h", ""))
	p.place(1)
	p.awaitLog("ring ready", "")
	names.stalled.Store(true)
	// The look-up that waits may be the watcher's, so the request has to be sent by then.
	client := p.raw("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
	eventually(t, "the lookup waits", func() bool { return names.waiting.Load() > 0 })
	must(t, client.Close())
	eventually(t, "the request has been routed", func() bool { return p.status().Requests.Total == 2 })
	names.stalled.Store(false)
	if members := p.status().Members; len(members) != 1 || members[0].State != "up" {
		t.Errorf("members %+v", members)
	}
}

func TestAGracePeriodOutlastsAnyFailureOfDNSButNotAnEmptyAnswer(t *testing.T) {
	t.Parallel()
	backends, names := startPool(t, 3), startResolver(t)
	names.set("app.test", backends.addresses...)
	p := startProxy(t, names.ringOf(strings.Replace(names.srv("app.test"), "{", "{\ngrace_period 1s", 1), "", "lb_retries 2"))
	before := p.place(45)
	names.down.Store(true)
	backends.backends[0].Kill()
	time.Sleep(2 * time.Second)
	wantOnlyMoved(t, before, p.place(45), backends.addresses[0])
	wantIn(t, p.ring("status"), "app.test has no address", "keeps the 3 addresses", "no longer in DNS")
	if entries := p.logged("name does not resolve"); len(entries) != 1 {
		t.Errorf("the failure was logged %d times", len(entries))
	}

	names.set("app.test")
	names.down.Store(false)
	p.awaitMembers()
}

func TestOptionsAndDrainsFindMembersWithADialNetwork(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 4).addresses, startResolver(t)
	names.set("app.test", a[:3]...)
	p := startProxy(t, names.ringOf(names.srv("app.test"), "weight "+target(a[0])+" 0", ""))
	// Only JSON has this option.
	p.load("application/json", strings.Replace(p.ask(http.MethodGet, "/config/", "", "").Body, `"source":"srv"`, `"source":"srv","dial_network":"tcp4"`, 1))
	p.place(1)
	p.ring("drain", target(a[1]))
	if counts := p.place(50).counts(); counts[a[2]] != 50 {
		t.Errorf("served by %v", counts)
	}
	wantIn(t, p.ring("plan", "--remove", target(a[2]), "--add", target(a[3])), "tcp4/"+target(a[3]))
}

func TestTooManyPoolsInUseAreWarnedOf(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 6).addresses, startResolver(t)
	p := startProxy(t, names.ringOf(names.srv("{header.X-Tenant}.test"), "vnodes 3000000", ""))
	for i, address := range a {
		names.set(fmt.Sprintf("t%d.test", i), address)
		p.where("/", "X-Tenant", fmt.Sprint("t", i))
	}
	p.awaitWarning("pools in use are dropped", "lower vnodes")
}
