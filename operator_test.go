package consistentring_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// role is what the operator has made of an app.
type role struct {
	listed  bool
	drained bool
	// evicted is when a drain moves the app's users, or zero.
	evicted time.Time
	// version is empty for an app that is in none.
	version string
	// percent is the share of its version.
	percent int
}

func (r role) String() string {
	switch {
	case !r.listed:
		return "removed"
	case !r.evicted.IsZero():
		return "drained until " + clock(r.evicted)
	case r.drained:
		return "drained"
	case r.version != "":
		return fmt.Sprintf("%s %d%%", r.version, r.percent)
	}
	return "listed"
}

func isListed(r role) bool  { return r.listed }
func isRemoved(r role) bool { return !r.listed }
func isDrained(r role) bool { return r.drained }
func isOpen(r role) bool    { return r.listed && !r.drained }

// setup has the role of each app from some time on.
type setup struct {
	at    time.Time
	roles [3]role
}

func (s setup) String() string { return fmt.Sprintf("\n%s %q", clock(s.at), s.roles) }

// operator reloads and drains, and records what it has done. It never reads the ring's state.
type operator struct {
	*world
	// lines is the proxy's block, where OPTIONS stands for the ring's versions.
	lines string
	// hasVersions is set if it makes canaries too.
	hasVersions bool

	mu     sync.Mutex
	setups []setup
}

func newOperator(w *world, lines string) *operator {
	listed := role{listed: true}
	return &operator{world: w, lines: lines, setups: []setup{{roles: [3]role{listed, listed, listed}}}}
}

// act does one thing that is drawn at random.
func (o *operator) act(random *rand.Rand) {
	roles := o.setups[len(o.setups)-1].roles
	i := random.IntN(len(roles))
	switch {
	case !roles[i].listed:
		roles[i] = role{listed: true}
		o.load(roles)
	case roles[i].drained && random.IntN(3) > 0:
		o.undrain(roles, i)
	default:
		actions := []func([3]role, int, *rand.Rand){o.remove, o.drainOne}
		if o.hasVersions {
			actions = append(actions, o.setCanary)
		}
		actions[random.IntN(len(actions))](roles, i, random)
	}
}

// remove prefers an app that is in trouble, for which users may be waiting. It leaves one app that is not drained.
func (o *operator) remove(roles [3]role, i int, _ *rand.Rand) {
	if troubled := slices.IndexFunc(o.apps, func(a *app) bool { return a.faultAt(time.Now()) != none }); troubled >= 0 {
		i = troubled
	}
	roles[i] = role{}
	if slices.ContainsFunc(roles[:], isOpen) {
		o.load(roles)
	}
}

// setCanary makes one app a version of its own, in place of any other.
func (o *operator) setCanary(roles [3]role, i int, random *rand.Rand) {
	for other := range roles {
		roles[other].version = ""
	}
	roles[i].version = fmt.Sprint("v", len(o.setups))
	roles[i].percent = []int{0, 10, 50, 100}[random.IntN(4)]
	o.load(roles)
}

func (o *operator) drainOne(roles [3]role, i int, random *rand.Rand) {
	order := cluster.Order{Names: []string{o.apps[i].address}}
	if roles[i].version != "" {
		order.Names[0] = roles[i].version
	}
	switch random.IntN(3) {
	case 0:
		order.Now = true
	case 1:
		order.Within = between(random, time.Second, 2*hold)
	}
	if _, err := cluster.Process.Drain(order); err != nil {
		// A drain is refused while no other app takes a connection.
		return
	}
	roles[i].drained = true
	deadline := time.Now().Add(order.Within)
	if (order.Now || order.Within > 0) && (roles[i].evicted.IsZero() || deadline.Before(roles[i].evicted)) {
		roles[i].evicted = deadline
	}
	o.record(roles)
}

func (o *operator) undrain(roles [3]role, i int) {
	if _, err := cluster.Process.Undrain(cluster.Order{Names: []string{o.apps[i].address}}); err != nil {
		o.t.Error(err)
	}
	roles[i].drained = false
	roles[i].evicted = time.Time{}
	o.record(roles)
}

// restore lists all apps again, with no version and no drain.
func (o *operator) restore() {
	for i := range o.apps {
		if roles := o.setups[len(o.setups)-1].roles; roles[i].drained {
			o.undrain(roles, i)
		}
	}
	o.load(o.setups[0].roles)
}

func (o *operator) load(roles [3]role) {
	var upstreams, options string
	for i := range roles {
		if roles[i].listed {
			upstreams += fmt.Sprint(" APP", i)
		}
	}
	for i, r := range roles {
		if strings.Count(upstreams, "APP") == 1 {
			// A version with a share needs other apps to take the rest.
			roles[i].version = ""
		} else if r.version != "" {
			options = fmt.Sprintf("version %s %d%% APP%d", r.version, r.percent, i)
		}
	}
	o.config = "reverse_proxy" + upstreams + " {\n" + strings.Replace(o.lines, "OPTIONS", options, 1) + "\n}"
	o.record(roles)
	o.reload()
}

func (o *operator) record(roles [3]role) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.setups = append(o.setups, setup{time.Now(), roles})
}

// rolesSince returns the roles that an app has had from a time until now.
func (o *operator) rolesSince(a *app, from time.Time) (roles []role) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range slices.Backward(o.setups) {
		roles = append(roles, s.roles[slices.Index(o.apps, a)])
		if s.at.Before(from) {
			break
		}
	}
	return roles
}

// was reports whether something has held for an app's role at any moment since a time.
func (o *operator) was(a *app, from time.Time, holds func(role) bool) bool {
	return slices.ContainsFunc(o.rolesSince(a, from), holds)
}

// stayed reports whether something has held for an app's role ever since a time.
func (o *operator) stayed(a *app, from time.Time, holds func(role) bool) bool {
	return !o.was(a, from, func(r role) bool { return !holds(r) })
}
