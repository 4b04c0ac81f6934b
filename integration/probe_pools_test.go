package integration

import (
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAContainerGetsKeysOnlyOnceItPassesTheHealthCheck(t *testing.T) {
	t.Parallel()
	for name, unready := range map[string]http.HandlerFunc{
		"503":  func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"hang": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var isReady atomic.Bool
			var requests atomic.Int32
			container := &rig.Server{Address: rig.FreeAddress()}
			container.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if !isProbe(r) {
					requests.Add(1)
				}
				if !isReady.Load() {
					unready(w, r)
				}
			})
			must(t, container.Start())
			t.Cleanup(container.Kill)

			var checks probeLog
			a, names := checks.startBackends(t, func(http.ResponseWriter, *http.Request) {}), startResolver(t)
			names.set("app.test", a...)
			p := startProxy(t, names.ringOf(names.srv("app.test"), "", "health_uri /health\nhealth_interval 1s"))
			p.awaitMembers(a...)
			// A backend's second check begins only when its first has been judged.
			eventually(t, "the first backends have passed", func() bool { return len(checks.all()) > len(a) })

			a = append(a, container.Address)
			names.set("app.test", a...)
			p.awaitMembers(a...)
			p.place(30)
			if count := requests.Load(); count > 0 {
				t.Fatalf("it got %d requests before it was ready", count)
			}

			isReady.Store(true)
			eventually(t, "it gets keys", func() bool {
				p.place(30)
				return requests.Load() > 0
			})
		})
	}
}

func TestWithAResponseTimeoutAUserWithASocketLeavesAHungBackendAfterHold(t *testing.T) {
	t.Parallel()
	var hung atomic.Pointer[string]
	var a []string
	for range 3 {
		server := &rig.Server{Address: rig.FreeAddress()}
		server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Backend", server.Address)
			if address := hung.Load(); address != nil && *address == server.Address {
				<-r.Context().Done()
			} else if r.Header.Get("Upgrade") != "" {
				holdSocket(w)
			}
		})
		must(t, server.Start())
		t.Cleanup(server.Kill)
		a = append(a, server.Address)
	}
	p := startProxy(t, oneLine("browser {\npin {\nhold 2s\n}\n}", a, "transport http {\nresponse_header_timeout 2s\n}"))
	user := &rig.Visitor{Cookies: map[string]string{}}
	visit := func() string { return user.Get(p.client, p.Site, "/").Header.Get("Backend") }
	// On a busy machine, even a sound backend can miss the timeout.
	var home string
	eventually(t, "the user has a backend and a socket", func() bool {
		if home = visit(); home == "" {
			return false
		}
		socket, err := rig.OpenStream(p.Site, "Connection: Upgrade", "Upgrade: websocket", "Cookie: "+user.Header())
		must(t, err)
		t.Cleanup(socket.Close)
		if socket.Status != http.StatusSwitchingProtocols && socket.Status != http.StatusGatewayTimeout {
			t.Fatalf("the socket got %d", socket.Status)
		}
		return socket.Status == http.StatusSwitchingProtocols
	})

	hung.Store(&home)
	start := time.Now()
	// This gives up long before the minute that holds without the timeout.
	eventually(t, "another backend serves the user", func() bool {
		served := visit()
		return served != home && slices.Contains(a, served)
	})
	logTime(t, start, "served")
}

// holdSocket accepts an upgrade, and returns when the other side closes it or sends something.
func holdSocket(w http.ResponseWriter) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	_, _ = buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	_ = buffered.Flush()
	_, _ = buffered.ReadByte()
}
