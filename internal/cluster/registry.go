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
	// turn lets one goroutine at a time commit, watch or report, so that the log tells things in order.
	// It is held during log writes, and neither a request nor a read ever takes it.
	turn      sync.Mutex
	successor *Stage
	// saving has the waits for the last saves of pins that were stopped in this turn.
	saving []func()
}

// endTurn waits for last saves only once it has let go, so that a slow store holds up no other ring.
func (g *Registry) endTurn() {
	saving := g.saving
	g.saving = nil
	g.turn.Unlock()
	for _, saved := range saving {
		saved()
	}
}

// Process is the registry of Caddy's configs.
var Process Registry

// Live returns the running config's rings.
func (g *Registry) Live() (clusters []*Cluster) {
	if s := g.live.Load(); s != nil {
		for _, r := range s.revisions {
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
	revisions []*Revision
	byID      map[string]*Revision
	// labels has those of the unnamed browser rings.
	labels map[string]bool
	// groups is set when the stage is bound, and so is inherited, which has the drains for the rings that it adds.
	groups    []*group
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

// PinnedName is the name of an unnamed ring with pins, which belong to a name and must not depend on other rings.
const PinnedName = "sessions"

func (d *Definition) fixedName() string {
	if d.Name == "" && d.Pin != nil && d.Pin.Cookie == "" {
		return PinnedName
	}
	return d.Name
}

// Add returns the revision for a definition. Handlers that define the same ring, as a site on two ports does, share it.
func (s *Stage) Add(d Definition) (*Revision, error) {
	name := d.fixedName()
	id := cmp.Or(name, "\x00"+d.Signature)
	if name == "" && d.Pin != nil {
		// The signature is shown, and so leaves the secret out.
		id += d.Pin.Secret
	}
	switch r := s.byID[id]; {
	case r == nil:
	case r.Signature == d.Signature && (d.Pin == nil || *r.Pin == *d.Pin):
		r.addTransport(&d)
		if d.Server >= r.Server {
			r.Sites = append(r.Sites, d.Sites...)
			return r, nil
		}
		// It takes its place among the rings of the first server, whichever Caddy provisions first.
		r.Server, r.InNamedRoute = d.Server, d.InNamedRoute
		r.Sites = slices.Concat(d.Sites, r.Sites)
		s.revisions = append(slices.DeleteFunc(s.revisions, func(other *Revision) bool { return other == r }), r)
		return r, nil
	case d.Name == "" || r.Definition.Name == "":
		return nil, errors.New(`an unnamed ring with pins is called "sessions", and a different ring has that name already; if both lead to the same backends, ` +
			`use one reverse_proxy and list each source on a "key" line of its ring; if not, give one of them a name`)
	default:
		return nil, fmt.Errorf("%q also names a ring with other options, upstreams or health checks; give each its own", name)
	}
	r := &Revision{Definition: d, Name: name, stage: s}
	s.byID[id], s.revisions = r, append(s.revisions, r)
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
	slices.SortStableFunc(s.revisions, func(a, b *Revision) int {
		return cmp.Or(cmp.Compare(a.Server, b.Server), cmp.Compare(place(a), place(b)))
	})
	for _, r := range s.revisions {
		r.Sites = withoutRepeats(r.Sites)
	}
	s.nameBrowserRings()
	s.nameCookies()
	unnamed, number := slices.DeleteFunc(slices.Clone(s.revisions), func(r *Revision) bool { return r.Name != "" }), 0
	for _, r := range unnamed {
		if len(unnamed) == 1 {
			r.Name = "default"
		}
		for r.Name == "" || s.byID[r.Name] != nil {
			number++
			r.Name = "ring-" + strconv.Itoa(number)
		}
	}
	return s.revisions
}

// bind ties each revision to the cluster that it revises, or to a new one. Further calls cost one atomic load.
func (s *Stage) bind() {
	s.bound.Do(func() {
		running := new(Stage)
		if live := s.registry.live.Load(); live != nil && !s.closed.Load() {
			running = live
		}
		s.attach(running.revisions)
		s.formGroups()
		s.describeFolders(running.groups)
		s.takeOverLedgers(running.groups)
		for _, g := range s.groups {
			g.bind()
		}
		s.inherited = commonDrains(s.revisions)
		for _, r := range s.revisions {
			if r.group.isNew {
				r.inheritDrains()
				r.bringPins()
			}
			r.cluster.stage(r)
		}
		for _, g := range s.groups {
			if g.isNew && g.ledger.pins != nil && !s.closed.Load() {
				g.ledger.pins.Run()
			}
		}
		if s.alone {
			go s.Start()
		}
	})
}

// attach gives each revision the cluster of the old one that it matches, or a new one.
func (s *Stage) attach(olds []*Revision) {
	news := s.Named()
	for n, o := range Match(traitsOf(olds), traitsOf(news)) {
		if o < 0 {
			newCluster(s.registry).attach(news[n])
			continue
		}
		news[n].predecessor = olds[o]
		olds[o].cluster.attach(news[n])
	}
}

// Start is called when Caddy has started the config.
func (s *Stage) Start() {
	s.bind()
	g := s.registry
	g.turn.Lock()
	defer g.endTurn()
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
	g.turn.Lock()
	defer g.endTurn()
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
	}
	for _, r := range s.revisions {
		r.cluster.drop(r)
	}
	for _, group := range s.groups {
		g.saving = append(g.saving, group.leave(wasLive && successor != nil))
	}
	if live := g.live.Load(); live != nil {
		// No drain ends while two configs have its ledger.
		live.expireDrains()
	}
}

func (s *Stage) commit() {
	for _, r := range s.revisions {
		if !r.group.isNew {
			r.inheritDrains()
		}
		r.bringDrains()
		r.bringPins()
	}
	for _, g := range s.groups {
		g.commit()
	}
	for _, r := range s.revisions {
		r.cluster.commit(r)
		r.predecessor = nil
	}
	if before := s.registry.live.Load(); before != nil {
		s.adoptOrphans(before)
	}
	s.inherited = nil
	s.registry.live.Store(s)
	go s.watch()
}

func (s *Stage) expireDrains() {
	for _, g := range s.groups {
		if !g.isShared() {
			g.ledger.expireDrains(time.Now())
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
		for _, r := range s.revisions {
			s.registry.turn.Lock()
			if !s.closed.Load() && r.cluster.needsRound(now) {
				r.cluster.round(time.Now())
			}
			s.registry.turn.Unlock()
		}
		if now.Sub(expiredAt) >= time.Second {
			expiredAt = now
			s.registry.turn.Lock()
			if !s.closed.Load() {
				expireSharedDrains(shared, now)
			}
			s.registry.turn.Unlock()
		}
	}
}
