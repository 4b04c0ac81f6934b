package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Registry knows which config is running, and watches its clusters.
type Registry struct {
	live atomic.Pointer[Stage]

	// orders lets one drain at a time be checked and made, so that two cannot take all backends between them.
	orders sync.Mutex
	// watchMu lets one goroutine at a time commit, watch or report, so that the log tells things in order.
	// It is held during log writes, and neither a request nor a read ever takes it.
	watchMu   sync.Mutex
	successor *Stage
	// saving has the waits for the last saves of stores that were closed while watchMu was held.
	saving []func()
}

// unlockWatch waits for last saves only once it has let go, so that a slow store holds up no other ring.
func (g *Registry) unlockWatch() {
	saving := g.saving
	g.saving = nil
	g.watchMu.Unlock()
	for _, saved := range saving {
		saved()
	}
}

// Process is the registry of Caddy's configs.
var Process Registry

// Live returns the running config's rings.
func (g *Registry) Live() (clusters []*Cluster) {
	if s := g.live.Load(); s != nil {
		for _, r := range s.Revisions {
			clusters = append(clusters, r.cluster)
		}
	}
	return clusters
}

// Stage holds the revisions of one config.
//
// Caddy may send a config requests before it has started, and may still refuse it
// after that. So a stage is bound to its clusters by its first request or its start,
// and is committed only when the config before it is cleaned up.
type Stage struct {
	registry  *Registry
	Revisions []*Revision
	byID      map[string]*Revision
	// Labels has those of the rings that are named by their sites.
	Labels map[string]bool
	// Groups is set when the stage is bound, and so is inherited, which has the drains for the rings that it adds.
	Groups    []*Group
	inherited map[string]commonDrain
	// alone is set for a policy outside any config, which nothing but its first request can start.
	alone  bool
	bound  sync.Once
	closed atomic.Bool
	stop   chan struct{}
}

// NewStage begins a config.
func (g *Registry) NewStage() *Stage {
	return &Stage{registry: g, byID: map[string]*Revision{}, stop: make(chan struct{})}
}

// NewLoneStage is for a policy that is provisioned outside any config.
func NewLoneStage() *Stage {
	s := new(Registry).NewStage()
	s.alone = true
	return s
}

// fixedName returns the ring's name if that does not depend on the other rings, or else "".
func (d *Definition) fixedName() string {
	if d.NamedBySite {
		return d.Name
	}
	return cmp.Or(d.Name, d.DefaultName)
}

// Add returns the revision for a definition. Handlers that define the same ring, as a site on two ports does, share it.
func (s *Stage) Add(d Definition) (*Revision, error) {
	name := d.fixedName()
	id := cmp.Or(name, "\x00"+d.Signature+d.HiddenOptions)
	switch r := s.byID[id]; {
	case r == nil:
	case r.Signature == d.Signature && r.HiddenOptions == d.HiddenOptions:
		r.addTransport(&d)
		if d.Server >= r.Server {
			r.Sites = append(r.Sites, d.Sites...)
			return r, nil
		}
		// It takes its place among the rings of the first server, whichever Caddy provisions first.
		r.Server, r.InNamedRoute = d.Server, d.InNamedRoute
		r.Sites = slices.Concat(d.Sites, r.Sites)
		s.Revisions = append(slices.DeleteFunc(s.Revisions, func(other *Revision) bool { return other == r }), r)
		return r, nil
	case d.Name == "" || r.Definition.Name == "":
		return nil, errors.New(`an unnamed ring with pins is called "sessions", and a different ring has that name already; if both lead to the same backends, ` +
			`use one reverse_proxy and list each source on a "key" line of its ring; if not, give one of them a name`)
	default:
		return nil, fmt.Errorf("%q also names a ring with other options, upstreams or health checks; give each its own", name)
	}
	r := &Revision{Definition: d, Name: name, Stage: s}
	s.byID[id], s.Revisions = r, append(s.Revisions, r)
	return r, nil
}

// Named orders the revisions and names those without a name: "default" for a lone one,
// else "ring-1", "ring-2" and so on. Call it once, when all have been added.
func (s *Stage) Named() []*Revision {
	// Caddy provisions servers and named routes in map order, and does not say which named route it is at.
	place := func(r *Revision) string {
		if r.InNamedRoute {
			return r.Signature + r.Name
		}
		return ""
	}
	slices.SortStableFunc(s.Revisions, func(a, b *Revision) int {
		return cmp.Or(cmp.Compare(a.Server, b.Server), cmp.Compare(place(a), place(b)))
	})
	for _, r := range s.Revisions {
		r.Sites = withoutRepeats(r.Sites)
	}
	s.nameBySites()
	unnamed, number := slices.DeleteFunc(slices.Clone(s.Revisions), func(r *Revision) bool { return r.Name != "" }), 0
	for _, r := range unnamed {
		if len(unnamed) == 1 {
			r.Name = "default"
		}
		for r.Name == "" || s.byID[r.Name] != nil {
			number++
			r.Name = "ring-" + strconv.Itoa(number)
		}
	}
	return s.Revisions
}

// bind ties each revision to the cluster that it revises, or to a new one. Further calls cost one atomic load.
func (s *Stage) bind() {
	s.bound.Do(func() {
		running := new(Stage)
		if live := s.registry.live.Load(); live != nil && !s.closed.Load() {
			running = live
		}
		s.attach(running.Revisions)
		s.formGroups()
		s.takeOverLedgers(running.Groups)
		for _, g := range s.Groups {
			g.bind()
		}
		for _, steward := range s.stewards() {
			steward.Bind(s, running)
		}
		s.inherited = commonDrains(s.Revisions)
		for _, r := range s.Revisions {
			if r.Group.IsNew {
				r.inheritDrains()
			}
			r.cluster.stage(r)
		}
		for _, g := range s.Groups {
			if g.IsNew && g.Ledger.Store != nil && !s.closed.Load() {
				g.Ledger.Store.Start()
			}
		}
		if s.alone {
			go s.Start()
		}
	})
}

// stewards returns those of the stage's rings, each once.
func (s *Stage) stewards() (all []Steward) {
	for _, r := range s.Revisions {
		for _, steward := range r.Stewards {
			if !slices.Contains(all, steward) {
				all = append(all, steward)
			}
		}
	}
	return all
}

// attach gives each revision the cluster of the old one that it matches, or a new one.
func (s *Stage) attach(olds []*Revision) {
	news := s.Named()
	for n, o := range Match(traitsOf(olds), traitsOf(news)) {
		if o < 0 {
			newCluster(s.registry).attach(news[n])
			continue
		}
		news[n].Predecessor = olds[o]
		olds[o].cluster.attach(news[n])
	}
}

// Start is called when Caddy has started the config.
func (s *Stage) Start() {
	s.bind()
	g := s.registry
	g.watchMu.Lock()
	defer g.unlockWatch()
	switch {
	case s.closed.Load():
	case g.live.Load() == nil:
		s.commit()
	default:
		g.successor = s
	}
}

// Close ends a config, whether it ran or not.
func (s *Stage) Close() {
	if s.closed.Swap(true) {
		return
	}
	s.bind()
	g := s.registry
	g.watchMu.Lock()
	defer g.unlockWatch()
	close(s.stop)
	successor, wasLive := g.successor, g.live.Load() == s
	g.successor = nil
	switch {
	case g.live.Load() != s && successor != s:
		g.successor = successor
	case g.live.Load() != s:
	case successor != nil:
		successor.commit()
	default:
		g.live.Store(nil)
		// The watcher may not have got to the drains of a site that has gone, which would come back with it.
		expireSharedDrains(s.sharedGroups(), time.Now())
	}
	for _, r := range s.Revisions {
		r.cluster.drop(r)
	}
	for _, group := range s.Groups {
		g.saving = append(g.saving, group.leave(wasLive && successor != nil))
	}
	if live := g.live.Load(); live != nil {
		// No drain ends while two configs have its ledger.
		live.expireDrains()
	}
}

func (s *Stage) commit() {
	for _, r := range s.Revisions {
		if !r.Group.IsNew {
			r.inheritDrains()
		}
		r.bringDrains()
		r.extendDrains()
	}
	for _, steward := range s.stewards() {
		steward.Prepare(s)
	}
	for _, g := range s.Groups {
		g.commit()
	}
	for _, r := range s.Revisions {
		r.cluster.commit(r)
		r.Predecessor = nil
	}
	if before := s.registry.live.Load(); before != nil {
		for _, steward := range s.stewards() {
			steward.Committed(s, before)
		}
		s.adoptSockets(before)
	}
	s.inherited = nil
	s.registry.live.Store(s)
	go s.watch()
}

func (s *Stage) expireDrains() {
	for _, g := range s.Groups {
		if !g.IsShared() {
			g.Ledger.expireDrains(time.Now())
		}
	}
	expireSharedDrains(s.sharedGroups(), time.Now())
}

func (s *Stage) watch() {
	ticker := time.NewTicker(balance.Round)
	defer ticker.Stop()
	shared := s.sharedGroups()
	var expiredAt time.Time
	for {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
		}
		now := time.Now()
		for _, r := range s.Revisions {
			s.registry.watchMu.Lock()
			if !s.closed.Load() {
				r.cluster.tendNames(now)
			}
			if !s.closed.Load() && r.cluster.needsRound(now) {
				r.cluster.round(time.Now())
			}
			s.registry.watchMu.Unlock()
		}
		if now.Sub(expiredAt) >= time.Second {
			expiredAt = now
			s.registry.watchMu.Lock()
			if !s.closed.Load() {
				expireSharedDrains(shared, now)
			}
			s.registry.watchMu.Unlock()
		}
	}
}
