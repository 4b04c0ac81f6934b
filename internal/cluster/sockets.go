package cluster

import (
	"sync"
	"sync/atomic"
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
	// holder is the set that has it. A reload can hand it on to another.
	holder atomic.Pointer[sockets]
}

// WatchSocket has a stream closed when its backend's users are to move now. With outlivesConfig
// it is also closed once its config is over and the ring no longer has its backend. forget is called at its end.
func (r *Revision) WatchSocket(t *route.Try, outlivesConfig bool, closeSocket func()) (forget func()) {
	kept := &socket{revision: r, address: placement.Canonical(t.Upstream.String()), backend: t.Backend, kept: outlivesConfig, close: closeSocket}
	if kept.backend != nil && kept.backend.Has(backend.Cleared) {
		// It has come here for want of another backend.
		kept.backend = nil
	}
	r.cluster.sockets.add(kept)
	return kept.forget
}

func (s *sockets) add(open *socket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*socket]struct{}{}
	}
	s.open[open] = struct{}{}
	open.holder.Store(s)
}

// forget takes a socket that has ended out of its set, also if it is being handed on just now.
func (open *socket) forget() {
	for done := false; !done; {
		s := open.holder.Load()
		s.mu.Lock()
		delete(s.open, open)
		done = open.holder.Load() == s
		s.mu.Unlock()
	}
}

// handOn moves each socket to the pool that heirOf returns for its backend, if there is one. It needs the registry's watchMu.
func (s *sockets) handOn(heirOf func(address string) *Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for open := range s.open {
		heir := heirOf(open.address)
		if heir == nil {
			continue
		}
		if member, listed := heir.Table.Find(open.address); listed && open.backend != nil {
			open.backend = heir.Backends[member]
		}
		delete(s.open, open)
		heir.Revision.cluster.sockets.add(open)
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

// closeOrphanedSockets needs the registry's watchMu.
func (c *Cluster) closeOrphanedSockets(now time.Time) {
	c.socketsChecked = now
	current := c.current.Load()
	listed := sync.OnceValue(func() map[string]bool {
		addresses := map[string]bool{}
		for _, p := range c.lockedSnapshots() {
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
		return s.backend != nil && s.backend.Has(backend.Cleared) || s.kept && s.revision.Stage.closed.Load() && (!current.KeepsKeys || !listed()[s.address])
	})
}
