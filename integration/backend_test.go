package integration

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// backend answers with its own address, after the time in X-Work, with the header lines in X-Answer, and after the text in X-Say.
type backend struct {
	rig.Server
	// A sick backend fails its health check and still serves.
	sick     atomic.Bool
	held     atomic.Int32
	released chan struct{}
	// While pause is set, requests wait for it to be closed.
	pause atomic.Pointer[chan struct{}]
}

// stream holds a WebSocket or an event stream open, and names the backend in a header.
func (b *backend) stream(w http.ResponseWriter, r *http.Request) {
	if w.Header().Set("Backend", b.Address); r.Header.Get("Upgrade") == "" {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		return
	}
	if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nBackend: "+b.Address+"\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	}
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.URL.Path == "/health" && (b.sick.Load() || r.Header.Get("X-Sick") == b.Address):
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/hold":
		b.held.Add(1)
		<-b.released
		b.held.Add(-1)
	case r.URL.Path == "/stream":
		b.stream(w, r)
		return
	case r.Header.Get("Upgrade") == "websocket":
		conn, _, err := http.NewResponseController(w).Hijack()
		if err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"+b.Address)
			_ = conn.Close()
		}
		return
	}
	if pause := b.pause.Load(); pause != nil && r.URL.Path != "/health" {
		select {
		case <-*pause:
		case <-r.Context().Done():
		}
	}
	work, _ := time.ParseDuration(r.Header.Get("X-Work"))
	time.Sleep(work)
	body := sha256.New()
	_, _ = io.Copy(body, r.Body)
	for _, line := range r.Header["X-Answer"] {
		field, value, _ := strings.Cut(line, ": ")
		w.Header().Add(field, value)
	}
	w.Header().Set("Seen-Body", fmt.Sprintf("%x", body.Sum(nil)))
	w.Header().Set("Seen-Uri", r.RequestURI)
	w.Header().Set("Seen-Owner", r.Header.Get("X-Owner"))
	_, _ = io.WriteString(w, r.Header.Get("X-Say")+b.Address)
}

type pool struct {
	backends []*backend
	// addresses is in the order of backends.
	addresses []string
	// release ends all held requests.
	release func()
}

func startPool(t *testing.T, size int) pool {
	t.Helper()
	addresses := make([]string, size)
	for i := range addresses {
		addresses[i] = rig.FreeAddress()
	}
	p, err := startPoolAt(t, addresses)
	must(t, err)
	return p
}

func startPoolAt(t *testing.T, addresses []string) (pool, error) {
	released := make(chan struct{})
	p := pool{addresses: addresses, release: sync.OnceFunc(func() { close(released) })}
	t.Cleanup(p.release)
	for _, address := range addresses {
		b := &backend{released: released}
		b.Address, b.Handler = address, b
		if err := b.Start(); err != nil {
			return p, err
		}
		t.Cleanup(b.Kill)
		p.backends = append(p.backends, b)
	}
	return p, nil
}

func (p pool) held() (total int) {
	for _, b := range p.backends {
		total += int(b.held.Load())
	}
	return total
}

// hold starts a request and returns once a backend has it. The channel tells whether it then succeeds.
func (p *proxy) hold(backends pool, key string) <-chan bool {
	p.t.Helper()
	before, succeeded := backends.held(), make(chan bool, 1)
	p.t.Cleanup(backends.release)
	go func() {
		reply, err := rig.Get(p.client, "http://"+p.Site+"/hold", "X-Key", key)
		succeeded <- err == nil && reply.Status == http.StatusOK
	}()
	eventually(p.t, "a backend holds the request", func() bool { return backends.held() > before })
	return succeeded
}

// socket opens an idle WebSocket, which lasts until the test ends.
func (p *proxy) socket(key string, headerLines ...string) *rig.Stream {
	p.t.Helper()
	stream, err := rig.OpenStream(p.Site, append(headerLines, "X-Key: "+key, "Connection: Upgrade", "Upgrade: websocket")...)
	must(p.t, err)
	if p.t.Cleanup(stream.Close); stream.Status != http.StatusSwitchingProtocols {
		p.t.Fatalf("the socket got status %d", stream.Status)
	}
	return stream
}

// atOnce runs n calls together.
func atOnce(n int, call func(i int)) {
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { call(i) })
	}
	calls.Wait()
}

// served is for other goroutines than the test's own. It returns the backend, or what went wrong.
func (p *proxy) served(headers ...string) string {
	reply, err := rig.Get(p.client, "http://"+p.Site, headers...)
	if err != nil || reply.Status != http.StatusOK {
		return fmt.Sprint("status ", reply.Status, " ", err)
	}
	return reply.Body
}

// traffic sends GETs from several clients until the returned function is called, which reports any failure.
func (p *proxy) traffic(keys int, check func(key int, backend string)) (stop func()) {
	const clients, mostEach = 4, 200_000
	var stopped atomic.Bool
	var running sync.WaitGroup
	for client := range clients {
		running.Go(func() {
			for i := 0; i < mostEach && (i == 0 || !stopped.Load()); i++ {
				key := (i*clients + client) % keys
				reply, err := rig.Get(p.client, "http://"+p.Site, "X-Key", keyName(key))
				if err != nil {
					// A connection that waits on the old listener at a reload can be reset, whatever the policy.
					reply, err = rig.Get(p.client, "http://"+p.Site, "X-Key", keyName(key))
				}
				if err != nil || reply.Status != http.StatusOK {
					p.t.Errorf("%s failed: status %d, %v", keyName(key), reply.Status, err)
					return
				}
				if check != nil {
					check(key, reply.Body)
				}
			}
		})
	}
	stop = func() {
		stopped.Store(true)
		running.Wait()
	}
	p.t.Cleanup(stop)
	return stop
}
