package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

// metrics returns the module's own series.
func (p *proxy) metrics() (series string) {
	p.t.Helper()
	reply := p.ask(http.MethodGet, "/metrics", "", "")
	if reply.Status != http.StatusOK {
		p.t.Fatalf("/metrics: %s", reply.Body)
	}
	for line := range strings.Lines(reply.Body) {
		if rest, ours := strings.CutPrefix(line, "caddy_consistent_ring_"); ours {
			series += rest
		}
	}
	return series
}

func TestMetricsFollowRingsAcrossReloads(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	rooms := route("/rooms", ringOf(a[:1], "name rooms", ""))
	p := startProxy(t, rooms+ringOf(a, "name users", ""))
	held := p.place(40).keyOf(a[1])
	p.where("/rooms")
	p.ring("drain", "--ring", "users", a[0])
	p.hold(backends, held)
	old := fingerprints(p)
	wantIn(t, p.metrics(),
		`selections_total{outcome="owner",ring="users"} 41`+"\n", `selections_total{outcome="keyless",ring="rooms"} 1`+"\n",
		`transitions_total{reason="drained",ring="users"} 1`+"\n",
		fmt.Sprintf(`member_state{ring="users",state="drained",upstream=%q} 1`, a[0]),
		fmt.Sprintf(`member_state{ring="rooms",state="up",upstream=%q} 1`, a[0]),
		fmt.Sprintf(`member_share{ring="users",upstream=%q} 0`+"\n", a[0]),
		fmt.Sprintf(`member_in_flight{ring="users",upstream=%q} 1`, a[1]),
		fmt.Sprintf(`member_cap{ring="users",upstream=%q} 24`, a[1]),
		fmt.Sprintf(`fingerprint_info{fingerprint=%q,ring="users"} 1`, old["users"]))

	p.reload(ringOf(a[:2], "name users", ""))
	after := p.metrics()
	wantIn(t, after, `selections_total{outcome="owner",ring="users"} 41`+"\n", `transitions_total{reason="removed",ring="users"} 1`+"\n")
	for _, gone := range []string{a[2], "rooms", old["users"], "user-"} {
		if strings.Contains(after, gone) {
			t.Errorf("%s is still in:\n%s", gone, after)
		}
	}
}

func fingerprints(p *proxy) map[string]string {
	byName := map[string]string{}
	for _, status := range p.statuses() {
		byName[status.Name] = status.Fingerprint
	}
	return byName
}
