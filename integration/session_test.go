package integration

import (
	"crypto/rand"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// sessionApp keeps sessions in memory, and issues a new id at login.
type sessionApp struct {
	rig.Server
	// mu covers a whole request, so that a deploy loses no session that came after it.
	mu       sync.Mutex
	sessions map[string]bool
	// If the file that deployed names appears, the app loses its sessions.
	deployed atomic.Pointer[string]
}

func (s *sessionApp) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if file := s.deployed.Load(); file != nil && os.Remove(*file) == nil {
		clear(s.sessions)
	}
	_, id, _ := strings.Cut(r.Header.Get("Cookie"), "=")
	switch known := s.sessions[id]; {
	case id == "" || known && r.URL.Path == "/login":
		id = "s%3A" + rand.Text()
		s.sessions[id] = true
		w.Header().Set("Set-Cookie", "connect.sid="+id+"; Path=/; HttpOnly")
	case !known:
		w.WriteHeader(http.StatusUnauthorized)
	}
	_, _ = io.WriteString(w, s.Address)
}

type sessionApps struct {
	all       []*sessionApp
	addresses []string
}

func startSessionApps(t *testing.T, n int) (apps sessionApps) {
	for range n {
		app := &sessionApp{sessions: map[string]bool{}}
		app.Address, app.Handler = rig.FreeAddress(), app
		must(t, app.Start())
		t.Cleanup(app.Kill)
		apps.all, apps.addresses = append(apps.all, app), append(apps.addresses, app.Address)
	}
	return apps
}

type visitor struct{ cookie, backend string }

// logIn has users visit and log in, all at once.
func (p *proxy) logIn(n int) []visitor {
	visitors := make([]visitor, n)
	atOnce(n, func(i int) {
		for _, path := range []string{"/", "/login"} {
			reply, err := rig.Get(p.client, "http://"+p.Site+path, "Cookie", visitors[i].cookie)
			if err != nil || reply.Status != http.StatusOK {
				p.t.Errorf("%s: status %d, %v", path, reply.Status, err)
			}
			visitors[i].cookie, _, _ = strings.Cut(reply.Header.Get("Set-Cookie"), ";")
			visitors[i].backend = reply.Body
		}
	})
	return visitors
}

func (p *proxy) wantLoggedIn(visitors []visitor) {
	p.t.Helper()
	for _, v := range visitors {
		if reply := p.get("/me", "Cookie", v.cookie); reply.Status != http.StatusOK {
			p.t.Fatalf("a user of %s got status %d from %s", v.backend, reply.Status, reply.Body)
		}
	}
}
