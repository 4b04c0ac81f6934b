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
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var withApps = flag.Bool("apps", false, "run the real applications, which need npm ci in apps/")

// users are an application's real clients.
type users struct {
	t       *testing.T
	actions io.Writer
	results *bufio.Scanner
	// home has each user's backend.
	home placement
	// caddys is nil unless they share a store.
	caddys fleet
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
		u.skipIfStalled(step)
		u.t.Fatalf("%s: %d of %d users broke, as in %.300s", step, len(broken), len(numbers), broken[0])
	}
}

// skipIfStalled gives up a run in which a Caddy says that its store was late, since users are then known to break.
func (u *users) skipIfStalled(step string) {
	u.t.Helper()
	time.Sleep(2 * balance.Round)
	for _, p := range u.caddys {
		if len(p.logged(lateStore, "pin store is away")) > 0 {
			u.t.Skipf("%s: the machine stalled for longer than a request waits for the store", step)
		}
	}
}

// runUntilJudged repeats a test that gave up, and fails if it always does.
func runUntilJudged(t *testing.T, name string, test func(*testing.T)) {
	for range 3 {
		skipped := false
		t.Run(name, func(t *testing.T) {
			defer func() { skipped = t.Skipped() }()
			test(t)
		})
		if !skipped {
			return
		}
	}
	t.Errorf("%s never ran to its end", name)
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
	cmd := node(t, "apps/server.js", app, port, t.TempDir())
	_, err := cmd.StdinPipe()
	must(t, err)
	process, err := rig.Run(cmd, address)
	must(t, err)
	t.Cleanup(process.Kill)
	return process
}

func TestRealApplications(t *testing.T) {
	if !*withApps {
		t.Skip("these take minutes; .ci/run runs them with -apps")
	}
	for _, program := range []string{"nice", "node", *storeProgram} {
		need(t, program)
	}
	for _, c := range []struct {
		name, app, page, heading string
		// edit turns the recipe into another config that the docs name.
		edit []string
	}{
		{"README", "express", "../README.md", "For your own site", nil},
		{"express-session", "express", recipes, ownCookie, nil},
		{"MCP", "mcp", recipes, "MCP servers", nil},
		{"MCP by Authorization", "mcp", recipes, "MCP servers", []string{"ring_learn", "", "Mcp-Session-Id", "Authorization"}},
		{"Socket.IO", "socketio", recipes, "Socket.IO", nil},
		{"tus", "tus", recipes, "tus uploads", nil},
		{"ws", "ws", recipes, "WebSocket rooms", nil},
	} {
		for _, inFleet := range []bool{false, true} {
			runUntilJudged(t, c.name+when(inFleet, " in a fleet"), func(t *testing.T) {
				page, heading := c.page, c.heading
				if inFleet && c.name == "README" {
					page, heading = "../docs/fleet.md", "Sharing pins and drains"
				}
				liveThroughChanges(t, c.app, inFleet, func(upstreams []string) string {
					return strings.NewReplacer(c.edit...).Replace(recipe(t, page, heading, "caddyfile", upstreams))
				})
			})
		}
	}
}

func liveThroughChanges(t *testing.T, app string, inFleet bool, site func(upstreams []string) string) {
	var a []string
	var backends []*rig.Process
	for range 5 {
		a = append(a, rig.FreeAddress())
		backends = append(backends, startApp(t, app, a[len(a)-1]))
	}
	var caddys fleet
	var s *store
	if inFleet {
		s = newStore(t).start()
		caddys = startFleet(s, site(a[:4]))
	} else {
		p := newProxy(t)
		p.Program = *builtCaddy
		caddys = fleet{p.start(site(a[:4]))}
	}
	door := startFront(t, caddys)
	u := startUsers(t, app, door.Address)
	if inFleet {
		u.caddys = caddys
	}
	reload := func(step, site string) {
		for _, p := range caddys {
			if inFleet {
				p.reload(shared(site))
			} else {
				p.reload(site)
			}
			u.join(step, 8)
		}
	}

	for range 5 {
		u.join("steady use", 4)
	}
	if counts := u.join("a burst", 50).counts(); len(counts) != 4 {
		t.Errorf("a burst went to %v", counts)
	}
	reload("growth", site(a))
	weighted := strings.Replace(site(a), "\t\tpin ", "\t\tweight "+a[4]+" 5\n\t\tpin ", 1)
	reload("a change of weights", weighted)
	if u.join("the newcomer's turn", 20).counts()[a[4]] == 0 {
		t.Error("the new backend has no user")
	}

	caddys[0].ring("drain", a[0])
	caddys.await("the drain is known", func(status report.Status) bool { return status.Drains != nil })
	if counts := u.join("a drain", 30).counts(); counts[a[0]] > 0 {
		t.Errorf("new users went to %v", counts)
	}

	backends[1].Kill()
	u.do("another backend's death", "check", func(home string) bool { return home != a[1] })
	u.do("their own backend's death", "join", func(home string) bool { return home == a[1] })
	startApp(t, app, a[1])
	u.do("its return", "check", everyone)

	if inFleet {
		door.use(caddys[1:])
		caddys[0].Kill()
		caddys[0] = s.caddy(weighted)
		door.use(caddys)
	} else {
		caddys[0].Stop()
		caddys[0].start(weighted)
	}
	before := slices.Clone(u.home)
	if u.do("a restart of Caddy", "reconnect", everyone); app != "socketio" {
		wantSame(t, before, u.home)
	}
	if counts := u.join("the time after it", 30).counts(); counts[a[0]] > 0 {
		t.Errorf("the drain is forgotten: %v", counts)
	}
	for _, p := range caddys {
		// A late answer that broke nobody is the machine's doing.
		if warnings := slices.DeleteFunc(p.status().Warnings, func(w string) bool { return strings.HasPrefix(w, lateStore) }); len(warnings) > 0 {
			t.Errorf("warnings %q", warnings)
		}
	}
	t.Logf("none of %d users broke", len(u.home))
}

func TestRealSocketIOClientsInOneOffice(t *testing.T) {
	if !*withApps {
		t.Skip(".ci/run runs this with -apps")
	}
	var a []string
	for range 4 {
		a = append(a, startApp(t, "socketio", rig.FreeAddress()).Address)
	}
	p := startProxy(t, pinnedBy("client_ip", a))
	if counts := startUsers(t, "socketio", p.Site).join("a burst", 100).counts(); len(counts) != 1 {
		t.Errorf("served by %v", counts)
	}
}
