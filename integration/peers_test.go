package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// need returns the path of a program. Without it the test is skipped, or under CI fails.
func need(t *testing.T, program string) string {
	t.Helper()
	path, err := rig.Find(program)
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	must(t, err)
	return path
}

func startPeer(t *testing.T, peer rig.Peer, config string) (address string) {
	t.Helper()
	need(t, string(peer))
	process, err := peer.Start(t.TempDir(), config)
	must(t, err)
	t.Cleanup(process.Stop)
	return process.Address
}

// wantAgreement sends keys of several kinds to both proxies, in every place that a source may read.
func wantAgreement(t *testing.T, peer, ours string, random *rand.Rand) {
	t.Helper()
	client, served := rig.NewClient(), map[string]bool{}
	defer client.CloseIdleConnections()
	for i := range 600 {
		key := fmt.Sprintf([]string{"user-%d", "%016x", "/a/%d?b=c d", "użytkownik-%d"}[i%4], random.Uint32())
		path, ip := fmt.Sprintf("/%x?id=a%%20%d&id=b", random.Uint32(), i), fmt.Sprintf("198.18.%d.%d", i/250, i%250)
		if i%2 == 0 {
			ip = fmt.Sprintf("2001:db8::%x", i+1)
		}
		var replies [2]rig.Reply
		for side, address := range []string{peer, ours} {
			var err error
			replies[side], err = rig.Get(client, "http://"+address+path, "X-Key", key, "X-User", key, "X-Forwarded-For", ip)
			must(t, err)
		}
		if served[replies[0].Body] = true; replies[0].Body != replies[1].Body {
			t.Fatalf("key %q: the peer chose %.80q, we chose %q", key, replies[0].Body, replies[1].Body)
		}
	}
	if len(served) < 3 {
		t.Errorf("only %v served", served)
	}
}

// server is a member of a random pool.
type server struct {
	address  string
	id       int
	weight   float64
	disabled bool
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// Each function returns a peer's config and our options for the same pool.
var peerConfigs = map[rig.Peer]func([]server) (theirs, ours string){
	rig.Nginx: func(servers []server) (theirs, ours string) {
		for _, s := range servers {
			theirs += fmt.Sprintf("server %s weight=%d %s;\n", s.address, int(s.weight), when(s.disabled, "down"))
			ours += fmt.Sprintf("weight %s %d\n", s.address, int(s.weight))
		}
		return "upstream app {\nhash $http_x_key consistent;\n" + theirs + "keepalive 16;\n}", ours + "layout nginx"
	},
	rig.HAProxy: func(servers []server) (theirs, ours string) {
		for i, s := range servers {
			numbered := i%3 == 1
			theirs += fmt.Sprintf("server s%d %s weight %d %s %s\n", i, s.address, int(s.weight), when(numbered, fmt.Sprint("id ", s.id)), when(s.disabled, "disabled"))
			ours += fmt.Sprintf("weight %s %d\n", s.address, int(s.weight)) + when(numbered, fmt.Sprintf("identity %s %d\n", s.address, s.id))
		}
		return "backend app\nbalance hdr(X-Key)\nhash-type consistent\n" + theirs, ours + "layout haproxy"
	},
	rig.Varnish: func(servers []server) (theirs, ours string) {
		additions := ""
		for _, s := range servers {
			theirs += fmt.Sprintf("backend cache_%d_x { .host = %q; %s }\n", s.id, s.address, when(s.disabled, `.probe = { .url = "/health"; .initial = 0; }`))
			additions += fmt.Sprintf("app.add_backend(cache_%d_x, weight=%.2f);\n", s.id, s.weight)
			ours += fmt.Sprintf("identity %s cache_%d_x\nweight %[1]s %.2[3]f\n", s.address, s.id, s.weight)
		}
		return "vcl 4.1;\nimport directors;\n" + theirs + "sub vcl_init {\nnew app = directors.shard();\n" + additions + "app.reconfigure();\n}\n" +
			"sub vcl_recv {\nset req.backend_hint = app.backend(by=KEY, key=app.key(req.http.X-Key));\nreturn (pass);\n}\n", ours + "layout varnish"
	},
}

func TestLayoutsAgreeWithTheLivePeers(t *testing.T) {
	t.Parallel()
	for peer, configs := range peerConfigs {
		for seed := range uint64(3) {
			t.Run(fmt.Sprint(peer, "/", seed), func(t *testing.T) {
				t.Parallel()
				random := rand.New(rand.NewPCG(seed, 5))
				backends := startPool(t, 5+random.IntN(8))
				servers, ids := make([]server, len(backends.addresses)), random.Perm(20)
				for i, address := range backends.addresses {
					servers[i] = server{address: address, id: 1 + ids[i], weight: 1 + 3*random.Float64()}
				}
				if down := random.IntN(len(servers)); seed > 0 {
					servers[down].disabled = true
					backends.backends[down].sick.Store(true)
				}
				theirs, ours := configs(servers)
				address, p := startPeer(t, peer, theirs), startProxy(t, ringOf(backends.addresses, ours, activeChecks))
				if seed > 0 {
					p.awaitLog(left, "unhealthy")
				}
				wantAgreement(t, address, p.Site, random)
			})
		}
	}
}

func TestCaddyLayoutAgreesWithCaddysPolicies(t *testing.T) {
	t.Parallel()
	for policy, source := range map[string]string{"header X-Key": "header X-Key", "uri_hash": "uri", "query id": "query id", "client_ip_hash": "client_ip"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 7)
			backends.backends[3].sick.Store(true)
			start := func(policy string) string {
				p := newProxy(t)
				config := p.Caddyfile("", fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\n%s}", strings.Join(backends.addresses, " "), policy, activeChecks))
				must(t, p.Start(strings.Replace(config, "servers {", "servers {\ntrusted_proxies static 127.0.0.1/32", 1)))
				// The second failed probe comes after the verdict on the first.
				eventually(t, "the sick backend is found", func() bool { return len(p.logged("status code out of tolerances")) > 1 })
				return p.Site
			}
			wantAgreement(t, start(policy), start("consistent_ring "+source+" {\nlayout caddy\n}"), rand.New(rand.NewPCG(1, 5)))
		})
	}
}

var codeBlock = regexp.MustCompile("(?s)```(\\w+)\n(.*?)```")

func TestMigrationGuide(t *testing.T) {
	t.Parallel()
	guide, err := os.ReadFile("../docs/migrating.md")
	must(t, err)
	pairs, _, _ := strings.Cut(string(guide), "## Keys that need care")
	blocks := codeBlock.FindAllStringSubmatch(pairs, -1)
	if len(blocks) != 8 {
		t.Fatalf("%d blocks, want a pair for each of four peers", len(blocks))
	}
	for i := 0; i < len(blocks); i += 2 {
		t.Run(blocks[i][1], func(t *testing.T) {
			t.Parallel()
			a := startPool(t, 3).addresses
			local := strings.NewReplacer("10.0.0.1:8080", a[0], "10.0.0.2:8080", a[1], "10.0.0.3:8080", a[2]).Replace
			var theirs string
			if peer, found := map[string]rig.Peer{"nginx": rig.Nginx, "haproxy": rig.HAProxy, "vcl": rig.Varnish}[blocks[i][1]]; found {
				theirs = startPeer(t, peer, local(blocks[i][2]))
			} else {
				theirs = startProxy(t, local(blocks[i][2])).Site
			}
			wantAgreement(t, theirs, startProxy(t, local(blocks[i+1][2])).Site, rand.New(rand.NewPCG(2, 5)))
		})
	}
}

func TestMigrationGuidesKeysAgreeWithTheLivePeers(t *testing.T) {
	t.Parallel()
	guide, err := os.ReadFile("../docs/migrating.md")
	must(t, err)
	rows := regexp.MustCompile("(?m)^\\| (nginx|HAProxy) `((?:hash|balance) [^`]+)` \\| `({[^`]+)` \\|").FindAllStringSubmatch(string(guide), -1)
	if len(rows) != 5 {
		t.Fatalf("%d keys found", len(rows))
	}
	for _, row := range rows {
		t.Run(row[2], func(t *testing.T) {
			t.Parallel()
			a, peer := startPool(t, 5).addresses, rig.Peer(strings.ToLower(row[1]))
			var servers []server
			for i, address := range a {
				servers = append(servers, server{address: address, id: 1 + i, weight: 1})
			}
			theirs, ours := peerConfigs[peer](servers)
			theirs = strings.NewReplacer("hash $http_x_key", row[2], "balance hdr(X-Key)", row[2]).Replace(theirs)
			site := recipe(t, "../docs/migrating.md", "Keys that need care", "caddyfile", nil) +
				"handle_path /app/* {\n" + strings.Replace(ringOf(a, ours, ""), "header X-Key", row[3], 1) + "}"
			proxies, served := [2]string{startPeer(t, peer, theirs), startProxy(t, site).Site}, map[string]bool{}
			for i := range 200 {
				target := fmt.Sprintf("%s/app/a%%20%d/%%7e?menu=1&%s=x%%2F+%d&u=2", when(i%3 == 0, "http://shop.example"), i, []string{"u", "U"}[i%2], i)
				var replies [2]rig.Reply
				for side, address := range proxies {
					request, err := http.NewRequest(http.MethodGet, "http://"+address, nil)
					must(t, err)
					request.URL.Opaque, request.Host, request.Close = strings.TrimPrefix(target, "http:"), "shop.example", true
					request.Header.Set("X-Forwarded-For", fmt.Sprintf("198.18.0.%d, 10.0.0.1", i))
					replies[side], err = rig.Fetch(rig.NewClient(), request)
					must(t, err)
				}
				if served[replies[0].Body] = true; replies[0].Body != replies[1].Body {
					t.Fatalf("%s: the peer chose %.80q, we chose %q", target, replies[0].Body, replies[1].Body)
				}
			}
			if len(served) < 3 {
				t.Errorf("only %v served", served)
			}
		})
	}
}
