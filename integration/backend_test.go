package integration

import (
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// backend answers with its own address.
type backend struct {
	rig.Server
	// A sick backend fails its health check and still serves.
	sick     atomic.Bool
	held     atomic.Int32
	released chan struct{}
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.URL.Path == "/health" && b.sick.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/hold":
		b.held.Add(1)
		<-b.released
		b.held.Add(-1)
	case r.Header.Get("Upgrade") == "websocket":
		conn, _, err := http.NewResponseController(w).Hijack()
		if err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"+b.Address)
			_ = conn.Close()
		}
		return
	}
	w.Header().Set("Seen-Uri", r.RequestURI)
	w.Header().Set("Seen-Owner", r.Header.Get("X-Owner"))
	_, _ = io.WriteString(w, b.Address)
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
