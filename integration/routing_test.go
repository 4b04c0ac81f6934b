package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// expected is where the documented placement puts keys.
func expected(t *testing.T, addresses []string, keys ...string) (placed placement) {
	t.Helper()
	members := make([]ring.Member, len(addresses))
	for i, address := range addresses {
		members[i] = ring.Member{Identity: address, Weight: 1}
	}
	r, err := ring.New(ring.Native(2048), members)
	must(t, err)
	for _, key := range keys {
		placed = append(placed, addresses[r.Owner(ring.NewKey(key))])
	}
	return placed
}

func TestEachSourcePlacesItsKeyAsDocumented(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 5)
	// In path, header and key, # stands for a number.
	cases := []struct{ policy, path, header, value, key string }{
		{"", "/a/#?x=1", "", "", "/a/#?x=1"},
		{"header x-USER", "/", "X-User", "u#", "u#"},
		{"cookie sid", "/", "Cookie", "a=b; sid=s#", "s#"},
		{"query room", "/?x=1&room=r%20#", "", "", "r #"},
		{"path", "/p/#?ignored=1", "", "", "/p/#"},
		{"host", "/", "Host", "Tenant#.Example:8080", "tenant#.example"},
		{"client_ip", "/#", "", "", "127.0.0.1"},
		{"normalized_uri utm_*", "/%7en#?b=2&utm_source=x&a=1", "", "", "/~n#?a=1&b=2"},
		{"{header.X-Org}:{query.id}", "/?id=#", "X-Org", "acme", "acme:#"},
		{"{\nkey header X-Absent\nkey query q\nkey path\n}", "/?q=#", "", "", "#"},
	}
	site := ""
	for i, c := range cases {
		site += fmt.Sprintf("@case%d header X-Case %[1]d\nreverse_proxy @case%[1]d %s {\nlb_policy consistent_ring %s\n}\n", i, strings.Join(backends.addresses, " "), c.policy)
	}
	p := startProxy(t, site)
	for i, c := range cases {
		var got placement
		var keys []string
		for n := range 25 {
			fill := strings.NewReplacer("#", fmt.Sprint(n)).Replace
			headers := []string{"X-Case", fmt.Sprint(i)}
			if c.header != "" {
				headers = append(headers, c.header, fill(c.value))
			}
			reply := p.get(fill(c.path), headers...)
			if got, keys = append(got, reply.Body), append(keys, fill(c.key)); reply.Header.Get("Seen-Uri") != fill(c.path) {
				t.Errorf("%q changed the URI to %s", c.policy, reply.Header.Get("Seen-Uri"))
			}
		}
		if want := expected(t, backends.addresses, keys...); !slices.Equal(got, want) {
			t.Errorf("%q placed keys on %v, want %v", c.policy, got, want)
		}
	}
}

func TestKeysAreAlikeOverEveryProtocol(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 5).addresses, "", ""))
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	http2 := &http.Client{Transport: &http.Transport{Protocols: &h2c}}
	defer http2.CloseIdleConnections()
	for i, want := range p.place(50) {
		overHTTP2, err := rig.Get(http2, "http://"+p.Site, "X-Key", keyName(i))
		must(t, err)
		upgraded := p.get("/", "X-Key", keyName(i), "Connection", "Upgrade", "Upgrade", "websocket")
		if overHTTP2.Body != want || upgraded.Status != http.StatusSwitchingProtocols || upgraded.Body != want {
			t.Fatalf("%s: HTTP/1.1 %s, HTTP/2 %s, WebSocket %d %s", keyName(i), want, overHTTP2.Body, upgraded.Status, upgraded.Body)
		}
	}
}

func TestKeylessRequestsSpreadOrFollowTheFallback(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	p := startProxy(t, route("/first", ringOf(backends.addresses, "fallback first", ""))+route("/", ringOf(backends.addresses, "", "")))
	var spread, first placement
	for range 200 {
		spread, first = append(spread, p.where("/", "X-Key", "")), append(first, p.where("/first"))
	}
	if len(spread.counts()) != 4 || first.counts()[backends.addresses[0]] != 200 {
		t.Errorf("random: %v, first: %v", spread.counts(), first.counts())
	}
}

func TestPolicyAsAnothersFallback(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	p := startProxy(t, fmt.Sprintf(`reverse_proxy %s {
		lb_policy header X-Outer {
			fallback consistent_ring header X-Key {
				fallback cookie lb
			}
		}
	}`, strings.Join(backends.addresses, " ")))
	wantSame(t, expected(t, backends.addresses, keyName(0), keyName(1), keyName(2), keyName(3), keyName(4)), p.place(5))
	// Caddy's header policy passes on no response writer, and its cookie policy needs one.
	p.where("/")
}

func TestWeightsIdentitiesAndListOrder(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	options := fmt.Sprintf("weight http://%s 3\nweight %s 0\n", a[0], a[1])
	p := startProxy(t, ringOf(a[:3], options+"identity "+a[2]+" cache-c", ""))
	before := p.place(800)
	if counts := before.counts(); counts[a[1]] != 0 || counts[a[0]] < 540 || counts[a[0]] > 660 {
		t.Errorf("weights 3, 0 and 1 gave %v", counts)
	}
	p.reload(ringOf([]string{a[3], a[1], a[0]}, options+"identity "+a[3]+" cache-c", ""))
	after := p.place(800)
	for i := range after {
		after[i] = strings.Replace(after[i], a[3], a[2], 1)
	}
	wantSame(t, before, after)
}

func TestReplicasShareAKey(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"native", "caddy", "nginx", "haproxy", "varnish"} {
		p := startProxy(t, ringOf(startPool(t, 5).addresses, "replicas 2\nlayout "+layout, "header_down Replicas {rp.ring.replicas}"))
		var served placement
		for range 60 {
			served = append(served, p.where("/", "X-Key", "popular"))
		}
		replicas := strings.Split(p.get("/", "X-Key", "popular").Header.Get("Replicas"), ",")
		if counts := served.counts(); len(replicas) != 2 || len(counts) != 2 || counts[replicas[0]] == 0 || counts[replicas[1]] == 0 {
			t.Errorf("layout %s: replicas %v, served by %v", layout, replicas, counts)
		}
	}
}

func TestOddKeysAreRouted(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, ringOf(backends.addresses, "log_keys", ""))
	for _, key := range []string{strings.Repeat("k", 12_000), "\xff\xfe", "{env.HOME}", "%zz", "日本語", `"<b>`} {
		if got, want := p.where("/", "X-Key", key), expected(t, backends.addresses, key)[0]; got != want {
			t.Errorf("%.20q went to %s, want %s", key, got, want)
		}
	}
}

func TestPlaceholdersExplainARequest(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, "log\nlog_append ring_reason {rp.ring.reason}\n"+ringOf(backends.addresses, "", `lb_retries 1
		header_up X-Owner {http.reverse_proxy.ring.owner}
		header_down Why "{rp.ring.reason} {rp.ring.key_hash} {rp.ring.replicas}"`))
	owner := backends.addresses[0]
	key := p.place(50).keyOf(owner)
	hash := fmt.Sprintf("%016x", ring.NewKey(key).Hash())
	check := func(key, wantOwner, wantWhy string) {
		t.Helper()
		if header := p.get("/", "X-Key", key).Header; header.Get("Seen-Owner") != wantOwner || header.Get("Why") != wantWhy {
			t.Errorf("owner %q and %q, want %q and %q", header.Get("Seen-Owner"), header.Get("Why"), wantOwner, wantWhy)
		}
	}
	check(key, owner, "owner "+hash+" "+owner)
	check("", "", "keyless")
	backends.backends[0].Kill()
	check(key, owner, "retry "+hash+" "+owner)
	eventually(t, "the access log has the reason", func() bool { return strings.Contains(p.Output(), `"ring_reason":"retry"`) })
}

func TestPlaceholdersAreThoseOfTheLatestProxy(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	const report = "header_down Why {rp.ring.reason}:{rp.ring.owner}"
	p := startProxy(t, "forward_auth "+a[0]+" {\nuri /auth\nlb_policy consistent_ring header X-Absent\n}\n"+ringOf(a[1:], "", report))
	if why := p.get("/", "X-Key", "k").Header.Get("Why"); why != "owner:"+a[1] {
		t.Errorf("behind forward_auth: %q", why)
	}

	// One handler twice: first with a key and an answer that counts as an error, then without a key.
	twice := "&(app) {\n" + ringOf(a[1:], "", report+"\n@first header Seen-Uri /first\nhandle_response @first {\nerror 500\n}") + "}\n" +
		"http://" + strings.TrimPrefix(p.Site, "127.0.0.1")
	config := p.Caddyfile("", "invoke app\nhandle_errors {\nrewrite * /second\nrequest_header -X-Key\ninvoke app\n}")
	p.load("text/caddyfile", strings.Replace(config, "http://"+strings.TrimPrefix(p.Site, "127.0.0.1"), twice, 1))
	if why := p.get("/first", "X-Key", "k").Header.Get("Why"); why != "keyless:" {
		t.Errorf("in a named route's second run: %q", why)
	}
}

func TestEveryLayoutHasTheRingsFeatures(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"caddy", "nginx", "haproxy", "varnish"} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 4)
			a, site := backends.addresses, ringOf(backends.addresses, "headroom 1\nslow_start 1h\nlayout "+layout, "lb_retries 1")
			p := startProxy(t, site)
			before := p.place(200)
			key := before.keyOf(a[0])
			found := decode[report.Lookup](t, p.ring("lookup", "--json", key))
			wantIn(t, p.ring("status", "--html", "status.html"), "layout "+layout)

			backends.backends[0].Kill()
			retried := p.place(200)
			if wantOnlyMoved(t, before, retried, a[0]); found.Owner != a[0] || found.Next[0] != p.where("/", "X-Key", key) {
				t.Errorf("lookup says %+v", found)
			}
			must(t, backends.backends[0].Start())
			p.ring("drain", a[0])
			wantSame(t, retried, p.place(200))
			p.ring("undrain", a[0])
			if counts := p.place(200).counts(); counts[a[0]] > 3 {
				t.Errorf("at the start of a slow start: %v", counts)
			}

			for range 9 {
				p.hold(backends, before.keyOf(a[1]))
			}
			if held := backends.backends[1].held.Load(); held > 5 {
				t.Errorf("the owner holds %d of 9", held)
			}
		})
	}
}
