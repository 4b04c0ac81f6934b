package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

var (
	// ErrNotReady refuses a switch for now. It begins the message, by which the command knows to ask again.
	ErrNotReady = errors.New("not ready")
	// ErrCannotSwitch refuses a switch that the config does not allow.
	ErrCannotSwitch = errors.New("cannot switch")
)

// Switch undrains the one version that an order names, and drains all others, if the backends of that version pass the probe now.
// It returns the progress of the others' drain.
func (g *Registry) Switch(o Order) (report.Drain, error) {
	g.orders.Lock()
	defer g.orders.Unlock()
	rings, err := g.ringsWithVersion(o)
	if err != nil {
		return report.Drain{}, err
	}
	incoming, err := g.resolve(o, 0)
	if err != nil {
		return report.Drain{}, err
	}
	var targets, outgoing []part
	for _, c := range rings {
		target, others := c.splitVersions(o.Names[0])
		targets = append(targets, target)
		outgoing = append(outgoing, others)
	}
	outgoing = widen(outgoing)
	err = firstError(targets, func(p part) error { return p.checkReady(o.Names[0], o.Now) })
	if err == nil {
		// A ring that shares the drains, and lacks the version, must keep a backend too.
		err = firstError(outgoing, func(p part) error {
			if slices.ContainsFunc(incoming, func(other part) bool { return other.Cluster == p.Cluster }) {
				return nil
			}
			return p.checkRemaining(p.subjects, false)
		})
	}
	if err != nil {
		return report.Drain{}, err
	}
	switchOver(incoming, outgoing, o)
	return progressOf(outgoing), nil
}

// switchOver edits all drains before any ring follows them, so that no request finds both versions drained, or neither.
func switchOver(incoming, outgoing []part, o Order) {
	now := time.Now()
	for _, p := range incoming {
		p.edit(p.subjects, func(s subject) (dropPins bool) {
			p.undrain(s)
			return false
		})
	}
	cleared := map[*Cluster][]string{}
	for _, p := range outgoing {
		ended := p.edit(p.subjects, func(s subject) (dropPins bool) { return p.drain(s, o, now) })
		cleared[p.Cluster] = append(cleared[p.Cluster], ended...)
	}
	for _, p := range slices.Concat(outgoing, incoming) {
		p.followEdits(cleared[p.Cluster])
		delete(cleared, p.Cluster)
	}
}

// ringsWithVersion returns the rings that a switch is for, or why one of them cannot have it.
func (g *Registry) ringsWithVersion(o Order) (rings []*Cluster, err error) {
	all, err := g.FindAll(o.Ring)
	if err != nil {
		return nil, err
	}
	name := strings.TrimSpace(o.Names[0])
	var versions []string
	for _, c := range all {
		r := c.current.Load()
		for _, v := range r.Placement.Versions {
			versions = append(versions, v.Name)
		}
		if r.Placement.VersionNamed(name) == nil {
			continue
		}
		if err := c.checkSwitchable(); err != nil {
			return nil, fmt.Errorf("%w in ring %q: %w", ErrCannotSwitch, r.Name, err)
		}
		rings = append(rings, c)
	}
	if rings == nil {
		slices.Sort(versions)
		return nil, fmt.Errorf("there is no version %q; the running config has %s", name, placement.Summary(slices.Compact(versions)))
	}
	return rings, nil
}

func (c *Cluster) checkSwitchable() error {
	r := c.current.Load()
	if r.Scope != "" {
		return errors.New("its dynamic name has placeholders, so its pools cannot all be checked; use undrain and drain")
	}
	if len(r.Placement.Versions) < 2 {
		return errors.New("it has only one version; give each backend a version, or use drain")
	}
	var unversioned []string
	for _, p := range c.lockedSnapshots() {
		for member, address := range p.Table.Addresses {
			isStandby := p.directory != nil && p.Table.SourcesOf(member) == nil
			if p.Table.VersionName(member) == "" && !p.Table.Backup[member] && !isStandby {
				unversioned = append(unversioned, address)
			}
		}
		if p.directory == nil {
			continue
		}
		for _, source := range r.DNS.Sources {
			if p.membersAmong([]string{source.Key}) == nil && !r.Placement.HasVersionOrBackup(source.Key) {
				unversioned = append(unversioned, source.Name)
			}
		}
	}
	if unversioned != nil {
		return fmt.Errorf("%s is in no version, and would go on getting new users; give it a version, or make it a backup", placement.Summary(unversioned))
	}
	return nil
}

// splitVersions returns the upstreams of one of the ring's versions, and those of all others.
func (c *Cluster) splitVersions(name string) (target, others part) {
	target.Cluster = c
	others.Cluster = c
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, v := range c.current.Load().Placement.Versions {
		if strings.EqualFold(v.Name, strings.TrimSpace(name)) {
			target.add(c.find(v.Name))
		} else {
			others.add(c.find(v.Name))
		}
	}
	return target, others
}

// checkReady requires that all the backends of a version pass the probe. With oneIsEnough, one of them has to.
func (p part) checkReady(version string, oneIsEnough bool) error {
	obstacles := []string{"it has no backend yet"}
	if snapshots := p.lockedSnapshots(); snapshots != nil {
		obstacles = snapshots[0].obstaclesOfVersion(p.subjects, oneIsEnough)
	}
	if obstacles == nil {
		return nil
	}
	return fmt.Errorf("%w: version %s of ring %q: %s", ErrNotReady, strings.ToLower(strings.TrimSpace(version)), p.Name(), placement.Summary(obstacles))
}

func (p *Snapshot) obstaclesOfVersion(upstreams []subject, oneIsEnough bool) (obstacles []string) {
	var members []int
	for _, s := range upstreams {
		listed := p.membersAmong([]string{s.address})
		// The kept answer of a name may be that of an earlier deploy.
		listed = slices.DeleteFunc(listed, func(member int) bool { return p.Backends[member].Has(backend.Kept) && !oneIsEnough })
		if len(listed) == 0 {
			obstacles = append(obstacles, s.dial+" is not in DNS")
		}
		members = append(members, listed...)
	}
	members = slices.DeleteFunc(members, func(member int) bool { return p.Table.Members[member].Weight == 0 || p.Table.Backup[member] })
	if len(members) == 0 && obstacles == nil {
		return []string{"all its backends are backups or have weight 0"}
	}
	findings := p.poll()
	passed, listening := 0, 0
	for member, found := range p.checkEach(members) {
		switch {
		case findings[member] != backend.Healthy && found.Obstacle == "":
			obstacles = append(obstacles, p.Table.Addresses[member]+" fails its health checks")
			continue
		case found.Obstacle != "":
			obstacles = append(obstacles, p.Table.Addresses[member]+" "+found.Obstacle)
		case oneIsEnough:
			return nil
		default:
			passed++
		}
		if found.IsListening {
			listening++
		}
	}
	allListen := listening == len(members) && len(obstacles) == len(members)
	if passed == 0 && listening > 0 && (allListen || oneIsEnough) && p.othersFailAlike(members) {
		return nil
	}
	slices.Sort(obstacles)
	return obstacles
}

// othersFailAlike reports whether the backends that have the users now take connections, and fail the probe too. It then says nothing.
func (p *Snapshot) othersFailAlike(members []int) (isAnyListening bool) {
	var serving []int
	for member, b := range p.Backends {
		if !slices.Contains(members, member) && !b.Has(backend.Draining) && !p.Table.Backup[member] {
			serving = append(serving, member)
		}
	}
	for _, found := range p.checkEach(firstTried(serving)) {
		if found.Obstacle == "" {
			return false
		}
		isAnyListening = isAnyListening || found.IsListening
	}
	return isAnyListening
}
