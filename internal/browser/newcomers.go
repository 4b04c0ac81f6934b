package browser

import (
	"hash/maphash"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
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
	mu sync.Mutex
	// mark is the hash of what its requests have in common.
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

func groupAt(mark uint64) *group { return &groups[mark%uint64(len(groups))] }

var markSeed = maphash.MakeSeed()

// mark returns a hash that is equal for the requests of one browser, or 0 for a client that is no browser.
func (r *request) mark() uint64 {
	agent := r.Header.Get("User-Agent")
	hasFetchHeaders := r.Header["Sec-Fetch-Mode"] != nil || r.Header["Sec-Fetch-Dest"] != nil || r.Header["Sec-Fetch-Site"] != nil
	if !hasFetchHeaders && !strings.HasPrefix(agent, "Mozilla/") {
		return 0
	}
	type browser struct {
		ring                                    *route.Counters
		host, address, agent, language, version string
	}
	b := browser{r.Pool.Counters, r.HostHeader, source.ClientIP(r.HTTP), agent, r.Header.Get("Accept-Language"), r.Plan.AskedVersion}
	return max(maphash.Comparable(markSeed, b), 1)
}

func (r *request) placeNewcomer(v *session.Visit) {
	r.session.MadePin = true
	if v.HasFallback && v.MayPlace() {
		v.FallBack(balance.Keyless)
	} else {
		v.Take(v.PlaceNewcomer())
	}
	if mark := r.mark(); mark != 0 && v.To() != session.Nobody {
		r.joinGroup(v, mark)
	}
}

// joinGroup sends the request to its group's backend, in place of the one that it has got by itself.
func (r *request) joinGroup(v *session.Visit, mark uint64) {
	g := groupAt(mark)
	backend, began := g.join(mark, newcomer{
		own:        v.To(),
		isPageLoad: source.IsPageLoad(r.Header),
		isTrial:    v.Trial != nil,
		willDo:     asGoodAsOwn(v),
	})
	v.OnEnd(func() { g.leave(mark, began, r.cookieLines != nil) })
	v.EndWithRequest()
	if member := session.Of(v.Pool).ByName[backend]; member != v.Member {
		v.Take(balance.Choice{Member: member, Owner: member, Outcome: balance.Owner})
		r.matchVersion(v)
	}
}

// asGoodAsOwn returns a test of whether a backend could take the request as well as the one that it has got.
func asGoodAsOwn(v *session.Visit) func(pin.Member) bool {
	p := session.Of(v.Pool)
	placing := *v.Placing()
	placing.InVersion = placing.InVersion && v.Plan.AskedVersion != ""
	_, ownRank := p.Balancer.Obstacle(v.Member, &placing)
	return func(name pin.Member) bool {
		member, listed := p.ByName[name]
		if !listed {
			return false
		}
		_, rank := p.Balancer.Obstacle(member, &placing)
		// A reload may have taken its share away.
		hasShare := p.Table.TakesNewKeys(member) || !p.Table.TakesNewKeys(v.Member) && p.Balancer.Weights[member] > 0
		return rank <= ownRank && hasShare
	}
}

// newcomer is a request that joins a group.
type newcomer struct {
	// own is the backend that it has got by itself. With isTrial, that is to find out whether that backend is well again.
	own                 pin.Member
	isPageLoad, isTrial bool
	willDo              func(pin.Member) bool
}

// join returns the backend for a newcomer, and the start of its group, by which leave knows that group.
func (g *group) join(mark uint64, n newcomer) (backend pin.Member, began time.Time) {
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.mark != mark || now.Sub(g.last).Abs() > groupLife {
		g.mark = mark
		g.backend = session.Nobody
		g.owed = map[pin.Member]int{}
	}
	g.owe(n.own, 1)
	if !g.takes(n.isPageLoad, now) || !n.willDo(g.backend) {
		g.restart(n, now)
	}
	g.owe(g.backend, -1)
	g.size++
	g.open++
	g.last = now
	return g.backend, g.began
}

// restart begins the next group at this place, on the backend that is owed most.
func (g *group) restart(first newcomer, now time.Time) {
	g.size = 0
	g.open = 0
	g.began = now
	g.returned = false
	g.backend = first.own
	for name, owed := range g.owed {
		if owed > g.owed[g.backend] && !first.isTrial && first.willDo(name) {
			g.backend = name
		}
	}
}

func (g *group) leave(mark uint64, began time.Time, gotCookie bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.mark != mark || g.began != began {
		return
	}
	g.open = max(g.open-1, 0)
	g.last = time.Now()
	if !gotCookie {
		g.size--
	}
}

func (g *group) takes(isPageLoad bool, now time.Time) bool {
	if now.Sub(g.began) > groupLife || g.size >= 2*groupSize || isPageLoad && g.returned {
		return false
	}
	return g.open > 0 || g.size < groupSize && now.Sub(g.last) < groupGap
}

func (g *group) owe(name pin.Member, change int) {
	const maxDebt = 4 * groupSize
	g.owed[name] = min(max(g.owed[name]+change, -maxDebt), maxDebt)
	if g.owed[name] == 0 || len(g.owed) > maxDebt {
		delete(g.owed, name)
	}
}

// matchVersion gives a newcomer an id of its backend's version, or "move page_load" would take it away from there.
func (r *request) matchVersion(v *session.Visit) {
	const maxDraws = 1000
	table := v.Pool.Table
	if table.Versions == nil || v.Plan.AskedVersion != "" {
		return
	}
	for draws := 0; draws < maxDraws && !table.HasShare(v.Member, table.ShareOf(v.Key)); draws++ {
		r.visitor.ID = cookie.NewID()
		v.Key = ring.NewKey(r.visitor.ID)
	}
}

// noteGroupsReturn tells the request's group that one of its cookies has come back.
func (r *request) noteGroupsReturn() {
	mark := r.mark()
	if mark == 0 {
		return
	}
	g := groupAt(mark)
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.mark == mark && g.began.UnixMilli() <= r.visitor.Date.UnixMilli() {
		g.returned = true
	}
}
