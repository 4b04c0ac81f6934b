package integration

import (
	"bufio"
	"encoding/json"
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var withApps = flag.Bool("apps", false, "run the real applications, which need what .ci/run installs")

// users are an application's real clients.
type users struct {
	t       *testing.T
	actions io.Writer
	results *bufio.Scanner
	// home has each user's backend.
	home placement
}

// node runs behind Caddy and the store in the queue for the cores, which they would not share in production.
func node(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), need(t, "nice"), append([]string{"-n", "15", need(t, "node")}, args...)...)
}

func startUsers(t *testing.T, app, address string) *users {
	cmd := node(t, "apps/users.js", app, "http://"+address)
	cmd.Stderr = os.Stderr
	actions, err := cmd.StdinPipe()
	must(t, err)
	results, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return &users{t: t, actions: actions, results: bufio.NewScanner(results)}
}

// do has the users of some backends act at once. Only "check" demands the backend that they had.
func (u *users) do(step, action string, chosen func(home string) bool) {
	u.t.Helper()
	numbers := []int{}
	for user, home := range u.home {
		if chosen(home) {
			numbers = append(numbers, user)
		}
	}
	must(u.t, json.NewEncoder(u.actions).Encode(map[string]any{"action": action, "users": numbers}))
	if !u.results.Scan() {
		u.t.Fatalf("%s: the clients have ended", step)
	}
	var broken []string
	for i, result := range decode[[]string](u.t, u.results.Text()) {
		if home := &u.home[numbers[i]]; strings.HasPrefix(result, "broken") || action == "check" && result != *home {
			broken = append(broken, *home+" -> "+result)
		} else {
			*home = result
		}
	}
	if len(broken) > 0 {
		u.t.Fatalf("%s: %d of %d users broke, as in %.300s", step, len(broken), len(numbers), broken[0])
	}
}

func everyone(string) bool { return true }

// join adds users at once, and returns their backends.
func (u *users) join(step string, n int) placement {
	u.t.Helper()
	u.home = append(u.home, make(placement, n)...)
	u.do(step, "join", func(home string) bool { return home == "" })
	u.do(step, "check", everyone)
	return u.home[len(u.home)-n:]
}

func startApp(t *testing.T, app, address string) *rig.Process {
	_, port, _ := net.SplitHostPort(address)
	return runApp(t, node(t, "apps/server.js", app, port, t.TempDir()), address)
}

// runApp keeps the program's input open, since it ends with that.
func runApp(t *testing.T, cmd *exec.Cmd, address string) *rig.Process {
	_, err := cmd.StdinPipe()
	must(t, err)
	process, err := rig.Run(cmd, address)
	must(t, err)
	t.Cleanup(process.Kill)
	return process
}

func needApps(t *testing.T) {
	if !*withApps {
		t.Skip("real applications take minutes; .ci/run runs them with -apps")
	}
}

// The ways in which an application is run.
const onOneCaddy, onADynamicPool, inAFleet = "one Caddy", "a dynamic pool", "a fleet"

func TestRealApplications(t *testing.T) {
	needApps(t)
	for _, c := range []struct{ name, app, page, heading string }{
		{"browser", "express", webAppsPage, webAppWithLogins},
		{"express-session", "express", webAppsPage, ownCookie},
		{"MCP", "mcp", apisPage, "MCP servers"},
		{"MCP over SSE", "mcpsse", apisPage, "MCP servers"},
		{"MCP tasks", "mcptasks", apisPage, "MCP servers"},
		{"Socket.IO", "socketio", apisPage, socketIO},
		{"tus", "tus", apisPage, "tus uploads"},
		{"Responses", "responses", apisPage, "The Responses API"},
		{"ws", "ws", apisPage, "WebSocket rooms"},
		{"three on one site", "site", apisPage, "Several on one site"},
	} {
		for _, way := range []string{onOneCaddy, onADynamicPool, inAFleet} {
			t.Run(c.name+"/"+way, func(t *testing.T) {
				page, heading := c.page, c.heading
				if way == inAFleet && c.name == "express-session" {
					page, heading = fleetPage, "Sharing pins and drains"
				}
				liveThroughChanges(t, c.app, way, func(upstreams []string) string { return recipe(t, page, heading, "caddyfile", upstreams) })
			})
		}
	}
}

func liveThroughChanges(t *testing.T, app, way string, recipe func(upstreams []string) string) {
	var a []string
	var backends []*rig.Process
	for range 5 {
		a = append(a, rig.FreeAddress())
		backends = append(backends, startApp(t, app, a[len(a)-1]))
	}
	names, dial, site := startResolver(t), asListed, recipe
	start := func(site string) *proxy {
		p := newProxy(t)
		p.Program = *builtCaddy
		return p.start(site)
	}
	// Browsers' cookies need no store, and a drain then goes to each Caddy.
	withStore := way == inAFleet && !strings.Contains(recipe(a), "browser")
	switch {
	case way == onADynamicPool:
		dial, site = target, func(upstreams []string) string {
			names.set("app.test", upstreams...)
			return names.dynamic(recipe(upstreams), upstreams)
		}
	case withStore:
		start, site = newStore(t).start().caddy, func(upstreams []string) string { return shared(recipe(upstreams)) }
	}
	caddys := fleet{start(site(a[:4]))}
	if way == inAFleet {
		caddys = append(caddys, start(site(a[:4])), start(site(a[:4])))
	}
	if withStore {
		caddys.await("the Caddys know each other", func(status report.Status) bool { return len(status.Pins.Store.Peers) == 2 })
	}
	door := startFront(t, caddys)
	u := startUsers(t, app, door.Address)
	reload := func(step, site string) {
		for i, p := range caddys {
			if p.reload(site); withStore || i == len(caddys)-1 {
				u.join(step, 8)
			}
		}
	}
	drain := func(caddys fleet) {
		for _, p := range caddys {
			p.ring("drain", dial(a[0]))
			if withStore {
				return
			}
		}
	}

	for range 5 {
		u.join("steady use", 4)
	}
	if burst := u.join("a burst", 50); slices.ContainsFunc(a[:4], func(backend string) bool { return !burst.uses(backend) }) {
		t.Errorf("a burst went to %v", burst.counts())
	}
	reload("growth", site(a))
	weighted := withOptions(site(a), "weight "+dial(a[4])+" 5")
	reload("a change of weights", weighted)
	if !u.join("the newcomer's turn", 20).uses(a[4]) {
		t.Error("the new backend has no user")
	}

	drain(caddys)
	caddys.await("the drain is known", func(status report.Status) bool { return status.Drains != nil })
	if joined := u.join("a drain", 30); joined.uses(a[0]) {
		t.Errorf("new users went to %v", joined.counts())
	}

	backends[1].Kill()
	u.do("another backend's death", "check", func(home string) bool { return !placement{home}.uses(a[1]) })
	u.do("their own backend's death", "join", func(home string) bool { return placement{home}.uses(a[1]) })
	startApp(t, app, a[1])
	u.do("its return", "check", everyone)

	if way == inAFleet {
		door.use(caddys[1:])
		caddys[0].Kill()
		if caddys[0] = start(weighted); !withStore {
			drain(caddys[:1])
		}
		door.use(caddys)
	} else {
		caddys[0].Stop()
		caddys[0].start(weighted)
	}
	before := slices.Clone(u.home)
	if u.do("a restart of Caddy", "reconnect", everyone); !slices.Contains([]string{"socketio", "mcpsse", "site"}, app) {
		wantSame(t, before, u.home)
	}
	if joined := u.join("the time after it", 30); joined.uses(a[0]) {
		t.Errorf("the drain is forgotten: %v", joined.counts())
	}
	for _, p := range caddys {
		if warnings := p.status().Warnings; len(warnings) > 0 {
			t.Errorf("warnings %q", warnings)
		}
	}
	t.Logf("none of %d users broke", len(u.home))
}

// uses allows for a user with several sessions.
func (p placement) uses(backend string) bool {
	return slices.ContainsFunc(p, func(homes string) bool { return slices.Contains(strings.Fields(homes), backend) })
}

func TestRealSocketIOClientsInOneOffice(t *testing.T) {
	needApps(t)
	var a []string
	for range 4 {
		a = append(a, startApp(t, "socketio", rig.FreeAddress()).Address)
	}
	p := startProxy(t, pinnedBy("client_ip", a))
	if counts := startUsers(t, "socketio", p.Site).join("a burst", 100).counts(); len(counts) != 1 {
		t.Errorf("served by %v", counts)
	}
}

func TestRealLLMClients(t *testing.T) {
	needApps(t)
	var a []string
	for range 3 {
		a = append(a, startApp(t, "llm", rig.FreeAddress()).Address)
	}
	p := startProxy(t, recipe(t, llmPage, "LLM servers", "caddyfile", a))
	u := startUsers(t, "llm", p.Site)
	const clients = 8
	for range 12 * clients {
		u.home = append(u.home, "")
		u.do("a first turn", "join", func(home string) bool { return home == "" })
	}
	for client := range clients {
		var homes placement
		for user := client; user < len(u.home); user += clients {
			homes = append(homes, u.home[user])
		}
		if len(homes.counts()) < 2 {
			t.Errorf("all chats of client %d went to %v", client, homes.counts())
		}
	}
	// One at a time, since a busy server may rightly lose a turn.
	for turn := range 3 * len(u.home) {
		user := -1
		u.do("a later turn", "check", func(string) bool {
			user++
			return user == turn%len(u.home)
		})
	}
	if status := p.status(); status.Requests.Keyless > 0 || status.Requests.OwnerShare != 1 || status.Warnings != nil {
		t.Errorf("%+v, with %q", status.Requests, status.Warnings)
	}
}
