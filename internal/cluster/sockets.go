package cluster

import (
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// sockets has the open streams, which "drain --now" ends, and which a reload may leave without their backend.
type sockets struct {
	mu   sync.Mutex
	open map[*socket]struct{}
}

type socket struct {
	revision *Revision
	address  string
	backend  *backend.Backend
	// kept is set if the ring keeps it through a reload, where Caddy would have closed it.
	kept  bool
	close func()
}

// WatchSocket has a stream closed when its backend's users are to move now. With outlivesConfig
// it is also closed once its config is over and the ring no longer has its backend. forget is called at its end.
func (r *Revision) WatchSocket(a *route.Attempt, outlivesConfig bool, closeSocket func()) (forget func()) {
	all := &r.cluster.sockets
	kept := &socket{r, placement.Canonical(a.Upstream.String()), a.Backend(), outlivesConfig, closeSocket}
	if kept.backend != nil && kept.backend.Has(backend.Cleared) {
		// It has come here for want of another backend.
		kept.backend = nil
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.open == nil {
		all.open = map[*socket]struct{}{}
	}
	all.open[kept] = struct{}{}
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.open, kept)
	}
}

func (s *sockets) closeIf(over func(*socket) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for kept := range s.open {
		if over(kept) {
			delete(s.open, kept)
			go kept.close()
		}
	}
}

// socketInterval is how often the sockets are looked through, besides at a reload.
const socketInterval = time.Second

// closeOrphanedSockets needs the registry's turn.
func (c *Cluster) closeOrphanedSockets(now time.Time) {
	c.socketsChecked = now
	current := c.current.Load()
	listed := sync.OnceValue(func() map[string]bool {
		addresses := map[string]bool{}
		for _, p := range c.lockedPickers() {
			for _, address := range p.Table.Canonicals {
				addresses[address] = true
			}
			for _, d := range p.Lingering(now) {
				addresses[placement.Canonical(d.Upstream.String())] = true
			}
		}
		return addresses
	})
	c.sockets.closeIf(func(s *socket) bool {
		return s.backend != nil && s.backend.Has(backend.Cleared) || s.kept && s.revision.stage.closed.Load() && (current.Pin == nil || !listed()[s.address])
	})
}
