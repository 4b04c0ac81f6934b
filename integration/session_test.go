package integration

import (
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

type sessionApps struct {
	all       []*rig.SessionApp
	addresses []string
}

func startSessionApps(t *testing.T, n int) (apps sessionApps) {
	for range n {
		app := rig.NewSessionApp()
		must(t, app.Start())
		t.Cleanup(app.Kill)
		apps.all, apps.addresses = append(apps.all, app), append(apps.addresses, app.Address)
	}
	return apps
}

type visitor = *rig.Visitor

// entrance is where visitors come in: a Caddy, or a front before several.
type entrance struct {
	t       *testing.T
	client  *http.Client
	address string
}

func (p *proxy) entrance() entrance { return entrance{p.t, p.client, p.Site} }

func (f *front) entrance(t *testing.T) entrance { return entrance{t, rig.NewClient(), f.Address} }

// logIn has users visit and log in, all at once.
func (e entrance) logIn(n int) []visitor {
	visitors := make([]visitor, n)
	atOnce(n, func(i int) {
		var err error
		if visitors[i], err = rig.LogIn(e.client, e.address); err != nil {
			e.t.Error(err)
		}
	})
	return visitors
}

// visit has all users fetch a page at once, and counts the statuses. 401 is a user who is logged out, and 0 no response.
func (e entrance) visit(visitors []visitor, path string) map[int]int {
	statuses, counts := make([]int, len(visitors)), map[int]int{}
	atOnce(len(visitors), func(i int) { statuses[i] = visitors[i].Get(e.client, e.address, path).Status })
	for _, status := range statuses {
		counts[status]++
	}
	return counts
}

// browse has new users log in and look around, one after another and whatever the answers.
func (e entrance) browse(users int) {
	for range users {
		v := []visitor{{Cookies: map[string]string{}}}
		for _, path := range []string{"/", "/login", "/me"} {
			e.visit(v, path)
		}
	}
}

func (e entrance) want(status int, visitors []visitor, path string) {
	e.t.Helper()
	if counts := e.visit(visitors, path); counts[status] != len(visitors) || len(visitors) == 0 {
		e.t.Fatalf("GET %s gave the statuses %v, want %d for all %d users", path, counts, status, len(visitors))
	}
}

func (e entrance) wantLoggedIn(visitors []visitor) {
	e.t.Helper()
	e.want(http.StatusOK, visitors, "/me")
}

func (p *proxy) logIn(n int) []visitor { return p.entrance().logIn(n) }

func (p *proxy) wantLoggedIn(visitors []visitor) {
	p.t.Helper()
	p.entrance().wantLoggedIn(visitors)
}

// usersOf splits visitors by whether they have logged in at a backend.
func usersOf(backend string, visitors []visitor) (its, others []visitor) {
	for _, v := range visitors {
		if v.Backend == backend {
			its = append(its, v)
		} else {
			others = append(others, v)
		}
	}
	return its, others
}
