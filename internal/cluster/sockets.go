package cluster

import (
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// sockets has the upgraded connections that the ring keeps open through a reload, where Caddy would close them.
type sockets struct {
	mu   sync.Mutex
	open map[*socket]struct{}
}

type socket struct {
	revision *Revision
	address  string
	close    func()
}

// KeepSocket has a socket closed once its config is over and the ring no longer has its backend. forget is called at its end.
func (r *Revision) KeepSocket(dial string, closeSocket func()) (forget func()) {
	all, kept := &r.cluster.sockets, &socket{r, placement.Canonical(dial), closeSocket}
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
		return s.revision.stage.closed.Load() && (current.Pin == nil || !listed()[s.address])
	})
}
