package route

import (
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// A page may send several requests before any has brought its cookie back, and whichever begins the session must have the
// backend of the cookie that the browser keeps. So the requests that come together from one address and User-Agent form a group.
const (
	// A group takes requests while one of its own is open, and for groupGap after that, but not beyond groupLife.
	groupGap, groupLife = 2 * time.Second, 10 * time.Second
	// Many users may share an address. So a group ends at the first pause after groupSize requests, and at twice that with no pause.
	groupSize = 12
)

type group struct {
	mu      sync.Mutex
	mark    uint64
	backend pin.Member
	// size leaves out the requests that have ended without a cookie, as for an image that caches may share.
	size, open  int
	began, last time.Time
	// returned is set once one of its cookies has come back, after which a page load is another browser's.
	returned bool
	// owed has how many requests each backend would have got from this address without groups, less those that it has got.
	// The next group goes where most are owed, so that a crowd behind one address follows weights and shares.
	owed map[pin.Member]int
}

// groups is for all rings. A group whose place is taken is forgotten.
var groups [4096]group

func (g *group) takes(pageLoad bool, now time.Time) bool {
	if now.Sub(g.began) > groupLife || g.size >= 2*groupSize || pageLoad && g.returned {
		return false
	}
	return g.open > 0 || g.size < groupSize && now.Sub(g.last) < groupGap
}

func (g *group) owe(name pin.Member, change int) {
	g.owed[name] = min(max(g.owed[name]+change, -4*groupSize), 4*groupSize)
	if g.owed[name] == 0 || len(g.owed) > 4*groupSize {
		delete(g.owed, name)
	}
}

func (a *Attempt) placeNewcomer() {
	a.madePin = true
	if a.HasFallback {
		a.fallBack(balance.Keyless)
	} else {
		a.take(a.place())
	}
	if mark, pageLoad := a.Caller.Browser(); mark != 0 && a.to != nobody {
		a.joinGroup(mark, pageLoad)
	}
}

// joinGroup may overrule the backend that the request has got by itself.
func (a *Attempt) joinGroup(mark uint64, pageLoad bool) {
	p, g, now := a.Pool, &groups[mark%uint64(len(groups))], time.Now()
	r := a.Request.Request
	r.InVersion = a.AskedVersion != "" && r.InVersion
	_, ownRank := p.Balancer.Obstacle(a.Member, &r)
	willDo := func(name pin.Member) bool {
		member, listed := p.ByName[name]
		if !listed {
			return false
		}
		_, rank := p.Balancer.Obstacle(member, &r)
		// A reload may have taken its share away.
		return rank <= ownRank && (p.Table.TakesNewKeys(member) || !p.Table.TakesNewKeys(a.Member) && p.Balancer.Weights[member] > 0)
	}

	g.mu.Lock()
	if g.mark != mark || now.Sub(g.last).Abs() > groupLife {
		g.mark, g.backend, g.owed = mark, nobody, map[pin.Member]int{}
	}
	g.owe(a.to, 1)
	if !g.takes(pageLoad, now) || !willDo(g.backend) {
		g.backend, g.size, g.open, g.began, g.returned = a.to, 0, 0, now, false
		for name, owed := range g.owed {
			if owed > g.owed[g.backend] && a.Trial == nil && willDo(name) {
				g.backend = name
			}
		}
	}
	g.owe(g.backend, -1)
	g.size, g.open, g.last = g.size+1, g.open+1, now
	member, began := p.ByName[g.backend], g.began
	g.mu.Unlock()

	a.releases = append(a.releases, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.mark != mark || g.began != began {
			return
		}
		g.open, g.last = max(g.open-1, 0), time.Now()
		if !a.gaveCookie {
			g.size--
		}
	})
	if member != a.Member {
		a.take(balance.Choice{Member: member, Owner: member, Outcome: balance.Owner})
		a.matchVersion()
	}
}

// matchVersion gives a newcomer an id of its backend's version, or "move page_load" would take it away from there.
func (a *Attempt) matchVersion() {
	const mostDraws = 1000
	table := a.Pool.Table
	for draws := 0; table.Versions != nil && a.AskedVersion == "" && draws < mostDraws && !table.HasShare(a.Member, table.ShareOf(a.Key)); draws++ {
		a.Visitor.ID = cookie.NewID()
		a.Key = ring.NewKey(a.Visitor.ID)
	}
}

func (a *Attempt) noteGroupsReturn() {
	mark, _ := a.Caller.Browser()
	if mark == 0 {
		return
	}
	g := &groups[mark%uint64(len(groups))]
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.mark == mark && g.began.UnixMilli() <= a.Visitor.Date.UnixMilli() {
		g.returned = true
	}
}
