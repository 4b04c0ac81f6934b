package session

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// A backend's trouble counts only while another backend, a witness, is up. Otherwise the fault may be Caddy's own.

// checkedWitnesses is how many other backends are checked during an outage.
const checkedWitnesses = 2

// troubleKind says what has to be up in a witness.
type troubleKind bool

const (
	ofPort troubleKind = true
	ofApp  troubleKind = false
)

// clockStart returns the time from which a backend's trouble counts. witnessed is false if no other backend is up.
func (p *Pool) clockStart(b *backend.Backend, since time.Time, kind troubleKind, now time.Time) (start time.Time, witnessed bool) {
	start = now
	for member, other := range p.Backends {
		if other == b || p.Balancer.Weights[member] == 0 {
			continue
		}
		canCheckPort := kind == ofPort && p.DialerOf(member) != nil
		start = backend.Earlier(start, other.UpSince(kind == ofPort, canCheckPort, now))
		if !start.After(since) && start.Before(now) {
			break
		}
	}
	if !start.Before(now) {
		return since, false
	}
	return backend.Later(since, start), true
}

// hasLastedHold reports whether the trouble of a backend's app has lasted hold while another's was up.
func (p *Pool) hasLastedHold(b *backend.Backend, since, now time.Time) bool {
	start, witnessed := p.clockStart(b, since, ofApp, now)
	return witnessed && now.Sub(start) >= p.Sessions.Hold
}

// checkWitnesses finds out, during an outage of one backend, whether others are up.
func (p *Pool) checkWitnesses(now time.Time) {
	found := 0
	for member := 0; member < len(p.Backends) && found < checkedWitnesses; member++ {
		b := p.Backends[member]
		if p.Balancer.Weights[member] == 0 || !b.UpSince(true, false, now).Before(now) {
			continue
		}
		// One whose port check has lasted since an earlier round may be dropping connections, so a further one is tried beside it.
		if b.IsPortBeingChecked() {
			continue
		}
		found++
		if b.PortCheckIsDue(now) {
			b.CheckPort(p.DialerOf(member))
		}
	}
}
