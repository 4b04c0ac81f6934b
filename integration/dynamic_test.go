package integration

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestFleetAgreesThroughDNSChanges(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 6).addresses, startResolver(t)
	names.set("app.test", a[:5]...)
	var fleet []*proxy
	for range 3 {
		fleet = append(fleet, startProxy(t, names.ringOf(names.srv("app.test"), "", "")))
	}
	agreed := func(members ...string) (placed placement, fingerprint string) {
		names.set("app.test", members...)
		for i, p := range fleet {
			if p.awaitMembers(members...); i == 0 {
				placed, fingerprint = p.place(300), p.status().Fingerprint
			} else if wantSame(t, placed, p.place(300)); p.status().Fingerprint != fingerprint {
				t.Errorf("fingerprints %s and %s", fingerprint, p.status().Fingerprint)
			}
		}
		return placed, fingerprint
	}
	// The log has only the pools that the watcher has seen, so each stays until it is there.
	p := fleet[0]
	five, first := agreed(a[:5]...)
	p.awaitLog("ring ready", "")
	six, second := agreed(a...)
	added := p.awaitLog(joined, "added")
	wantOnlyMoved(t, five, six, a[5])
	rest, third := agreed(a[1:]...)
	wantOnlyMoved(t, six, rest, a[0])

	removed := p.awaitLog(left, "removed")
	if added.Upstream != target(a[5]) || removed.Upstream != target(a[0]) || math.Abs(added.Share-1.0/6) > 0.03 || len(removed.Heirs) != 5 {
		t.Errorf("logged %+v and %+v", added, removed)
	}
	eventually(t, "both changes are logged", func() bool { return len(p.logged("ring changed")) >= 2 })
	changes := p.logged("ring changed")
	if len(p.logged(left, joined)) != 2 || len(changes) != 2 || first == second ||
		changes[0].Previous != first || changes[1].Previous != second || changes[1].Fingerprint != third {
		t.Errorf("logged %+v for the fingerprints %s, %s and %s", p.logged(left, joined, "ring changed"), first, second, third)
	}
}

func TestAddressRecords(t *testing.T) {
	t.Parallel()
	_, port, _ := net.SplitHostPort(rig.FreeAddress())
	backends, err := startPoolAt(t, []string{"127.0.0.1:" + port, "127.0.0.2:" + port, "127.0.0.3:" + port})
	if err != nil {
		t.Skipf("this machine has only one loopback address: %v", err)
	}
	names := startResolver(t)
	names.set("app.test", backends.addresses...)
	dynamic := startProxy(t, names.ringOf(fmt.Sprintf("a app.test. %s {\nrefresh 1ms\nresolvers %s\n}", port, names.address), "", ""))
	static := startProxy(t, ringOf(backends.addresses, "", ""))
	if wantSame(t, static.place(200), dynamic.place(200)); static.status().Fingerprint != dynamic.status().Fingerprint {
		t.Error("the same members have two fingerprints")
	}
}

func TestOverlappingSourcesAndEmptyPool(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 4).addresses, startResolver(t)
	names.set("all.test", a...)
	names.set("one.test", a[:3]...)
	names.set("two.test", a[1:]...)
	sources := strings.ReplaceAll(names.srv("one.test")+names.srv("two.test"), "{", "{\ngrace_period 1s")
	p := startProxy(t, names.ringOf("multi {\n"+sources+"}", "", ""))
	before := p.place(200)
	wantSame(t, startProxy(t, names.ringOf(names.srv("all.test"), "", "")).place(200), before)

	names.set("one.test")
	names.set("two.test")
	eventually(t, "the empty pool gives 503", func() bool { return p.get("/", "X-Key", "k").Status == http.StatusServiceUnavailable })
	if status := p.get("/").Status; status != http.StatusServiceUnavailable {
		t.Errorf("a keyless request got %d", status)
	}
	wantIn(t, p.ring("status", "--html", "empty.html"), "the pool is empty")
	names.set("one.test", a...)
	p.awaitMembers(a...)
	wantSame(t, before, p.place(200))
}

func TestOptionsApplyToMembersThatAppearLater(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 4).addresses, startResolver(t)
	names.set("app.test", a[:2]...)
	options := fmt.Sprintf("weight %s 0\nidentity %s shard\nidentity %s late\n", target(a[2]), target(a[1]), target(a[3]))
	p := startProxy(t, names.ringOf(names.srv("app.test"), options, ""))
	before := p.place(200)
	names.set("app.test", a[:3]...)
	p.awaitMembers(a[:3]...)
	wantSame(t, before, p.place(200))
	names.set("app.test", a...)
	if p.awaitMembers(a...); memberOf(p.status(), target(a[3])).Identity != "late" {
		t.Errorf("members %+v", p.status().Members)
	}
}

func TestInterleavedPoolsAreNoChange(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 6).addresses, startResolver(t)
	names.set("red.test", a[:3]...)
	names.set("blue.test", a[2:5]...)
	p := startProxy(t, names.ringOf(names.srv("{header.X-Tenant}.test"), "", ""))
	red, blue := p.placeAt("/", 100, "X-Tenant", "red"), p.placeAt("/", 100, "X-Tenant", "blue")
	for i := range red {
		if p.where("/", "X-Tenant", "red", "X-Key", keyName(i)) != red[i] || p.where("/", "X-Tenant", "blue", "X-Key", keyName(i)) != blue[i] {
			t.Fatalf("%s moved", keyName(i))
		}
	}
	wantIn(t, p.ring("lookup", "--pool", "red", keyName(0)), target(red[0]))
	wantIn(t, p.refusal("status", "--pool", "green"), "red", "blue")
	// The pools share a member, which must not give one series twice.
	wantIn(t, p.metrics(), fmt.Sprintf(`member_in_flight{ring="default",upstream=%q}`, target(a[2])))

	names.set("blue.test", a[2:]...)
	eventually(t, "the real change is logged", func() bool {
		p.where("/", "X-Tenant", "blue", "X-Key", "k")
		return len(p.logged(joined)) > 0
	})
	if e := p.logged(left, joined); len(e) != 1 || e[0].Pool != "blue" || e[0].Upstream != target(a[5]) {
		t.Errorf("logged %+v", e)
	}
}

func TestPoolPastTheLimitsUsesTheFallback(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 3).addresses, startResolver(t)
	names.set("app.test", a...)
	// Without probes, nothing runs the active checks on a dynamic pool.
	site := names.ringOf(names.srv("app.test"), "vnodes 6000000\nprobe off", activeChecks)
	p := startProxy(t, site)
	if counts := p.place(300).counts(); len(counts) != 3 || p.status().Requests.Outcomes["bad_pool"] != 300 {
		t.Errorf("served by %v with %+v", counts, p.status().Requests)
	}
	p.reload(site)
	p.awaitLog("pool cannot form a ring", "")
	if errors := p.logged("pool cannot form a ring"); len(errors) > 2 || errors[0].Level != "error" {
		t.Errorf("logged %+v, want one error for each config at most", errors)
	}
	if warnings := p.logged("active health checks do not cover"); len(warnings) != 1 || warnings[0].Ring != "default" {
		t.Errorf("logged %+v, want one warning", warnings)
	}
}

func TestDynamicMembersKeepHealthAndDrainsThroughAReload(t *testing.T) {
	t.Parallel()
	backends, names := startPool(t, 4), startResolver(t)
	a := backends.addresses
	names.set("app.test", a...)
	site := names.ringOf(names.srv("app.test"), "slow_start 1h", "fail_duration 1m\nlb_retries 1")
	p := startProxy(t, site)
	p.place(1)
	p.ring("drain", target(a[0]))
	backends.backends[1].Kill()
	before := p.place(200)
	p.awaitLog(left, "unhealthy")
	must(t, backends.backends[1].Start())

	p.reload(site)
	if wantSame(t, before, p.place(200)); len(before.counts()) != 2 || len(p.logged(left, joined)) != 2 {
		t.Errorf("served by %v, with %+v", before.counts(), p.logged(left, joined))
	}
}

func TestAResolverWhoseTCPPortGivesNoAnswerStillServes(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 3).addresses, &resolver{address: rig.FreeAddress(), records: map[string][]string{}, random: rand.New(rand.NewPCG(1, 2))}
	names.set("app.test", a...)
	mute, err := net.Listen("tcp", names.address)
	must(t, err)
	t.Cleanup(func() { _ = mute.Close() })
	packets, err := net.ListenPacket("udp", names.address)
	must(t, err)
	t.Cleanup(func() { _ = packets.Close() })
	go func() { _ = dns.ActivateAndServe(nil, packets, names) }()
	if counts := startProxy(t, names.ringOf(names.srv("app.test"), "", "")).place(60).counts(); len(counts) != 3 {
		t.Errorf("served by %v", counts)
	}
}
