package integration

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// startGoApps builds the program in apps/go, and runs three backends of one of its applications.
func startGoApps(t *testing.T, app string) (program string, addresses []string) {
	program = filepath.Join(t.TempDir(), "apps")
	output, err := exec.CommandContext(t.Context(), need(t, "go"), "build", "-C", "apps/go", "-buildvcs=false", "-o", program).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for range 3 {
		address := rig.FreeAddress()
		runApp(t, exec.CommandContext(t.Context(), program, "serve", app, address, t.TempDir()), address)
		addresses = append(addresses, address)
	}
	return program, addresses
}

func TestRealMCPGoSDK(t *testing.T) {
	needApps(t)
	for _, app := range []string{"mcp", "mcpsse"} {
		program, a := startGoApps(t, app)
		p := startProxy(t, recipe(t, apisPage, "MCP servers", "caddyfile", a))
		var homes placement
		for range 30 {
			output, err := exec.CommandContext(t.Context(), program, "call", app, "http://"+p.Site+"/mcp").CombinedOutput()
			calls := placement(strings.Fields(string(output)))
			if err != nil || len(calls.counts()) != 1 {
				t.Fatalf("%s: %v: %s", app, err, output)
			}
			homes = append(homes, calls[0])
		}
		if len(homes.counts()) < 2 {
			t.Errorf("%s: all sessions went to %v", app, homes.counts())
		}
	}
}

func TestRealTusd(t *testing.T) {
	needApps(t)
	_, a := startGoApps(t, "tusd")
	site := recipe(t, apisPage, "tus uploads", "caddyfile", a)
	underAPI := strings.Replace(site, "lb_policy", "header_down Location /files/ /api/files/\nlb_policy", 1)
	upload := func(t *testing.T, address string) {
		homes := startUsers(t, "tusd", address).join("uploads", 40)
		if len(homes.counts()) < 2 {
			t.Errorf("all uploads went to %v", homes.counts())
		}
	}
	t.Run("the recipe", func(t *testing.T) { upload(t, startProxy(t, site).Site) })
	t.Run("mounted deeper", func(t *testing.T) { upload(t, startProxy(t, "handle_path /api/* {\n"+underAPI+"\n}").Site+"/api") })
	t.Run("with the prefix stripped", func(t *testing.T) {
		upload(t, startProxy(t, "handle_path /files/* {\n"+strings.Replace(site, "tus /files/", "tus /", 1)+"\n}").Site)
	})
	t.Run(inAFleet, func(t *testing.T) {
		store := newStore(t).start()
		f := fleet{store.caddy(shared(site)), store.caddy(shared(site))}
		f.await("the Caddys know each other", func(status report.Status) bool { return len(status.Pins.Store.Peers) == 1 })
		upload(t, startFront(t, f).Address)
	})
}
