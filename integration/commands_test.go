package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func (p *proxy) read(name string) string {
	p.t.Helper()
	content, err := os.ReadFile(filepath.Join(p.Dir, name))
	must(p.t, err)
	return string(content)
}

func TestStatusShowsWhyRequestsMoved(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	p := startProxy(t, ringOf(a, "weight "+a[1]+" 2.5", "lb_retries 1"))
	placed := p.place(100)
	for range 299 {
		p.where("/", "X-Key", placed.keyOf(a[1]))
	}
	p.where("/")
	backends.backends[2].Kill()
	p.where("/", "X-Key", placed.keyOf(a[2]))
	p.ring("drain", a[0])

	s := decode[admin.Statuses](t, p.ring("status", "--json")).Rings[0]
	if r := s.Requests; r.Total != 401 || r.Keyless != 1 || r.OwnerShare != 399.0/400 || r.Outcomes["retry"] != 1 || len(s.HotKeys) == 0 {
		t.Fatalf("requests %+v, hot keys %+v", r, s.HotKeys)
	}
	text := p.ring("status", "--html", "status.html")
	for _, output := range []string{text, p.read("status.html")} {
		wantIn(t, output, s.Fingerprint, "99.75%", "retry 1 (0.25%)", a[1], "2.5", "left: drained", s.HotKeys[0].KeyHash)
		if strings.Contains(output, "user-") || strings.Contains(output, "ZgotmplZ") {
			t.Errorf("a key or a value that the template refused in:\n%s", output)
		}
	}
	if reply := p.get("/consistent_ring/status", "X-Key", placed.keyOf(a[1])); reply.Body != a[1] {
		t.Errorf("the site's port answered %q", reply.Body)
	}
}

func TestLookupAgreesWithRoutingAndIsNoTraffic(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 5)
	p := startProxy(t, ringOf(backends.addresses, "", activeChecks))
	owners := p.place(1000)
	backends.backends[0].sick.Store(true)
	p.awaitLog(left, "unhealthy")
	for i, served := range p.place(1000) {
		found := decode[report.Lookup](t, p.ask(http.MethodPost, "/consistent_ring/lookup", "application/json", fmt.Sprintf(`{"key":%q}`, keyName(i))).Body)
		moved := served != owners[i]
		if found.Owner != owners[i] || found.Upstream != served || moved != (found.Reason == "unhealthy") || moved && found.Next[0] != served {
			t.Fatalf("%s belongs to %s and went to %s, but lookup says %+v", keyName(i), owners[i], served, found)
		}
	}
	key := owners.keyOf(backends.addresses[0])
	found := decode[report.Lookup](t, p.ring("lookup", "--json", " "+key+"\r"))
	wantIn(t, p.ring("lookup", key), found.Owner, found.Upstream, "unhealthy", found.KeyHash)
	if logged := p.awaitLog(reassigned, "unhealthy"); logged.KeyHash != found.KeyHash || p.status().Requests.Total != 2000 {
		t.Errorf("logged %+v, looked up %+v, counted %+v", logged, found, p.status().Requests)
	}
	if strings.Contains(p.Output(), "user-") {
		t.Error("a key reached the log")
	}
}

func TestDrainUnderLoad(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	leaving, site := backends.addresses[0], ringOf(backends.addresses, "", "")
	p := startProxy(t, site)
	before := p.place(200)
	running := p.hold(backends, before.keyOf(leaving))
	stop := p.traffic(200, func(key int, backend string) {
		if before[key] != leaving && backend != before[key] {
			t.Errorf("%s of another member moved", keyName(key))
		}
	})

	_, stderr, err := p.try("", "ring", "drain", "HTTP://"+leaving, "--wait", "--timeout", "300ms")
	// A request of the traffic may outlast the timeout too, so only the later count is exact.
	if wantIn(t, stderr, "waiting for "+leaving, "still has ", " in flight after", "stays drained"); err == nil {
		t.Error("the timeout is no failure")
	}
	eventually(t, "only the held request is left", func() bool { return decode[report.Drain](t, p.steer("drain", leaving).Body).InFlight == 1 })
	p.reload(site)
	wantOnlyMoved(t, before, p.place(200), leaving)
	for range 60 {
		if p.where("/") == leaving {
			t.Fatal("a keyless request went to the drained member")
		}
	}
	backends.release()
	if drain := decode[report.Drain](t, p.ring("drain", leaving, "--wait", "--json")); !drain.Drained || drain.InFlight != 0 || !<-running {
		t.Errorf("%+v, or the running request failed", drain)
	}
	wantIn(t, p.ring("undrain", leaving), "undrained")
	stop()
	wantSame(t, before, p.place(200))
	p.awaitLog(left, "drained")
	p.awaitLog(joined, "undrained")

	p.ring("drain", leaving)
	p.Stop()
	wantSame(t, before, p.start(site).place(200))
}

func TestLastUsableMemberCannotBeDrained(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	a := backends.addresses
	backends.backends[0].sick.Store(true)
	p := startProxy(t, ringOf(a, "weight "+a[1]+" 0", activeChecks))
	p.awaitLog(left, "unhealthy")
	p.ring("drain", a[2])
	wantIn(t, p.refusal("drain", a[3]), "no other usable backend", "has weight 0", "is drained", "fails its health checks")
	if served := p.where("/", "X-Key", "k"); served != a[3] {
		t.Errorf("served by %s", served)
	}
}

func TestCommandsRefuseBadInputInOneLine(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	p := startProxy(t, route("/rooms", ringOf(a, "name rooms", ""))+ringOf(a, "name users", ""))
	nobody := rig.FreeAddress()
	broken, stray := p.configFile("broken", ringOf(a, "headroom -1", "")), p.configFile("stray", ringOf(a, "weight c:1 2", ""))
	users := "--ring=users"
	for _, c := range []struct{ args, want string }{
		{"status --ring nope", "rooms, users"},
		{"lookup k", "choose one of rooms, users"},
		{"lookup", "lookup KEY"},
		{"stats", "unknown command"},
		{"drain 127.0.0.1:1 " + users, a[0] + ", " + a[1]},
		{"undrain nope " + users, a[0]},
		{"drain " + a[0] + " --timeout 0s " + users, "--timeout"},
		{"status --address " + nobody, "cannot reach the admin API at " + nobody},
		{"status --address " + a[0], a[0]},
		{"status --config missing.json", "missing.json"},
		{"status --html missing/page.html", "--html"},
		{"plan", "--config, --add or --remove"},
		{"plan --config missing.json", "missing.json"},
		{"plan --config " + broken, "headroom"},
		{"plan --config " + stray, "stray.caddyfile:"},
		{"plan --config " + p.file("empty.json", "{}"), "no lb_policy consistent_ring"},
		{"plan --add c:1", "choose one of rooms, users"},
		{"plan --add c:1 --ring nope", "rooms, users"},
		{"plan --add ftp://c:1 " + users, "scheme"},
		{"plan --add " + a[0] + " " + users, "already has"},
		{"plan --add c:1-9000 " + users, "limit of 4096"},
		{"plan --remove c:1 " + users, a[1]},
		{"plan --remove " + a[0] + "," + a[1] + " " + users, "no backend left"},
		{"plan --add c:1 --keys missing.txt " + users, "missing.txt"},
		{"plan --add c:1 " + users + " --keys " + p.file("long.txt", strings.Repeat("k", 2<<20)), "line 1 is past the limit"},
		{"plan --add c:1 " + users + " --keys " + p.file("blank.txt", "\n\n"), "no key"},
	} {
		wantIn(t, p.refusal(strings.Fields(c.args)...), c.want)
	}
	for _, c := range []struct {
		method, route, body string
		status              int
	}{
		{http.MethodPost, "lookup", `{"ring":"users","key":"` + strings.Repeat("k", 1<<20) + `"}`, http.StatusRequestEntityTooLarge},
		{http.MethodPost, "lookup", `{"ring":"users","key":""}`, http.StatusBadRequest},
		{http.MethodPost, "drain", `{"ring":"users","address":"x"}`, http.StatusBadRequest},
		{http.MethodPost, "drain", `nonsense`, http.StatusBadRequest},
		{http.MethodPost, "drain", `{"ring":"users"}`, http.StatusNotFound},
		{http.MethodGet, "lookup", ``, http.StatusMethodNotAllowed},
		{http.MethodGet, "nope", ``, http.StatusNotFound},
	} {
		if reply := p.ask(c.method, "/consistent_ring/"+c.route, "application/json", c.body); reply.Status != c.status {
			t.Errorf("%s %s %.40s: %d %s", c.method, c.route, c.body, reply.Status, reply.Body)
		}
	}
	if transitions := p.logged(left, joined); len(transitions) > 0 {
		t.Errorf("something changed: %+v", transitions)
	}
}

func TestAdminAddressComesFromTheConfig(t *testing.T) {
	t.Parallel()
	site := ringOf(startPool(t, 2).addresses, "", "")
	p, elsewhere := startProxy(t, site), newProxy(t)
	config, want := p.Caddyfile("", site), p.status().Fingerprint
	wantIn(t, elsewhere.ring("status", "--address", p.Admin), want)
	wantIn(t, elsewhere.ring("status", "--config", elsewhere.file("named.caddyfile", config)), want)
	elsewhere.file("Caddyfile", config)
	wantIn(t, elsewhere.ring("status"), want)
}

func TestMarkupAndControlCharactersStayText(t *testing.T) {
	t.Parallel()
	const markup, controls = `<script>alert(1)</script>`, "\x1b[2J\u009b\u202e"
	a := startPool(t, 2).addresses
	p := startProxy(t, ringOf(a, fmt.Sprintf("log_keys\nkey query k\nname `n%s`\nidentity %s `i%[1]s`", markup+controls, a[0]), ""))
	for range 200 {
		p.where("/?k=%3Cscript%3Ealert(1)%3C/script%3E%1b[2J%c2%9b%0a")
	}
	keys := p.file("keys.txt", markup+controls+"\n")
	leaving := decode[report.Lookup](t, p.ring("lookup", "--json", markup+controls)).Owner
	for _, output := range []string{
		p.ring("status", "--html", "status.html"), p.ring("status", "--json"), p.ring("lookup", "k"), p.refusal("status", "--ring", "x"),
		p.ring("plan", "--remove", leaving, "--keys", keys, "--html", "plan.html"), p.ring("plan", "--remove", leaving, "--keys", keys, "--json"),
	} {
		if wantIn(t, output, "alert(1)"); strings.ContainsAny(output, "\x1b\u009b\u202e") {
			t.Errorf("a control character in %q", output)
		}
	}
	for _, page := range []string{p.read("status.html"), p.read("plan.html")} {
		if wantIn(t, page, "&lt;script&gt;alert(1)"); strings.Contains(page, "<script") || strings.ContainsAny(page, "\x1b\u009b\u202e") {
			t.Error("markup or a control character reached a page")
		}
	}
}
