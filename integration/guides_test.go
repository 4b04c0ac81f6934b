package integration

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

// The backends get the README's addresses as their identities, so that they have the keys that they would have there.
func TestTheREADMEsUsersMoveAsItsTableSays(t *testing.T) {
	t.Parallel()
	const page = "../README.md"
	backends := startPool(t, 3)
	a := backends.addresses
	var identities string
	for i, address := range a {
		identities += fmt.Sprintf("identity %s app%d:8080\n", address, i+1)
	}
	p := startProxy(t, withOptions(recipe(t, page, "For your own site", "caddyfile", a), identities))

	text, err := os.ReadFile(page)
	must(t, err)
	plain := strings.ReplaceAll(string(text), "**", "")
	rows := regexp.MustCompile(`(?m)^\| (\w+) \| (app\d) \| (app\d) \| (app\d) \|$`).FindAllStringSubmatch(plain, -1)
	if len(rows) != 4 {
		t.Fatalf("the table has %d users", len(rows))
	}
	addressOf := map[string]string{"app1": a[0], "app2": a[1], "app3": a[2]}
	wantColumn := func(column int) {
		t.Helper()
		for _, row := range rows {
			user, want := row[1], row[2+column]
			if got := p.where("/", "X-User", user); got != addressOf[want] {
				t.Errorf("column %d: %s went to %s, and not to %s", column, user, got, want)
			}
		}
	}

	wantColumn(0)
	backends.backends[1].Kill()
	wantColumn(1)

	command, output, _ := strings.Cut(recipe(t, page, "You can ask Caddy", "console", a), "\n")
	if got := p.mustScript(strings.TrimPrefix(command, "$ ")); got != output {
		t.Errorf("%s printed:\n%s\nand the README has:\n%s", command, got, output)
	}

	must(t, backends.backends[1].Start())
	eventually(t, "app2 is back", func() bool { return memberOf(p.status(), a[1]).State == "up" })
	wantColumn(2)
}

func TestTheWebAppsConfigForProductionHoldsLongerAndKeepsLogins(t *testing.T) {
	t.Parallel()
	site := recipe(t, webAppsPage, "Before you go to production", "caddyfile", startSessionApps(t, 3).addresses)
	p := startProxy(t, replaced(t, site, "/healthz", "/health"))
	p.wantLoggedIn(p.logIn(30))
	wantIn(t, p.ring("status"), "hold 30s", "No trouble")
}

func TestASessionHeaderOfOnesOwnIsLearned(t *testing.T) {
	t.Parallel()
	p := startProxy(t, recipe(t, apisPage, "Your own session header", "caddyfile", startPool(t, 3).addresses))
	for i := range 30 {
		id := keyName(i)
		issuer := p.where("/", "X-Answer", "X-Session-Id: "+id)
		if got := p.where("/", "X-Session-Id", id); got != issuer {
			t.Errorf("%s was issued by %s, and went to %s", id, issuer, got)
		}
	}
}

func TestALoginThroughOneCaddyHoldsThroughAnother(t *testing.T) {
	t.Parallel()
	site := recipe(t, fleetPage, "Several Caddys", "caddyfile", startSessionApps(t, 3).addresses)
	first, second := startProxy(t, site), startProxy(t, site)
	second.wantLoggedIn(first.logIn(30))
}
