package affinity

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Stay is one attempt's dealings with pins. It is not safe for several goroutines.
type Stay struct {
	// FailedAt is when the attempt before this one failed.
	FailedAt time.Time
	// Fresh is set if no Caddy had a pin for the key, and Issued if its pin was learned.
	Fresh, Issued bool

	pool    *Pool
	backend *Backend
	// to is where the attempt goes, and home where the key was.
	to, home pin.Member
	moves    bool
	cause    pin.Cause
	// cleared is the member that the key had until "drain --now" ended its pin, if this attempt has made the next one.
	cleared pin.Member
	// byCookie is set if a browser's cookie decides, and the table only counts.
	byCookie, fetched bool
	digest            pin.Digest
	use               pin.Use
	begun             time.Time
	// releases ends what the answer has added: learned pins and open streams.
	releases []func()
}

// Decide routes a key by its pin, or pins it. After a wait it is called again, perhaps with a later pool.
func (s *Stay) Decide(p *Pool, r *balance.Request) Decision {
	s.digest = pin.DigestOf(p.ID, r.Key.Text())
	if !s.reopen(p) {
		if d, decided := s.claim(p, r); decided {
			return s.take(p, d)
		}
	}
	s.home, s.Issued = s.use.Member, s.use.Has(pin.Learned)
	d := p.decide(session{s.home, s.use.Has(pin.Unanswered), s.FailedAt}, r)
	// The key's other requests show that the member still has it, whatever became of this one. But a stream must join them or take them along.
	if home, listed := p.ByName[s.home]; d.Moves && d.Outcome == balance.Retry && !r.Stream && listed && r.Upstreams[home].Healthy() && !s.use.Alone() {
		d.Moves = false
	}
	return s.take(p, s.followHeir(p, d, r))
}

// reopen keeps the pin in use from one decision to the next, so that it cannot lapse during a wait.
func (s *Stay) reopen(p *Pool) (found bool) {
	earlier := s.use
	defer earlier.Release()
	s.use, found = p.Pins.Open(s.digest)
	return found
}

func (s *Stay) start() time.Time {
	if s.begun.IsZero() {
		s.begun = time.Now()
	}
	return s.begun
}

// claim pins a key that this process does not know. It is not decided if it turns out to have a pin.
func (s *Stay) claim(p *Pool, r *balance.Request) (d Decision, decided bool) {
	for {
		if w := p.Pins.awaitStore(p.Hold, s.start()); !w.Until.IsZero() {
			return waiting(w), true
		}
		d = Decision{Choice: p.Place(r)}
		guess := pin.Record{Digest: s.digest, Flags: pin.Unanswered}
		if d.Member != ring.None {
			guess.Member = p.Names[d.Member]
		}
		stored, changed, err := p.Pins.ask(guess, p.Hold)
		switch {
		case err != nil && !p.Pins.awaitStore(p.Hold, s.start()).Until.IsZero():
			continue
		case err == nil && stored.Member != nobody:
			s.use, s.Fresh, s.fetched = p.Pins.Accept(stored), changed, !changed
		case guess.Member == nobody:
			return d, true
		default:
			s.use, s.Fresh = p.Pins.Swap(guess)
		}
		if s.home = s.use.Member; s.Fresh {
			p.Pins.Made.Add(1)
			if earlier := p.Pins.Earlier(s.digest); earlier.Cause == pin.Cleared && earlier.From != s.home {
				s.cleared = earlier.From
			}
		}
		return d, s.Fresh
	}
}

// followHeir sends the requests of a key that is moving to one member, whatever the load would say.
func (s *Stay) followHeir(p *Pool, d Decision, r *balance.Request) Decision {
	if !d.Moves {
		return d
	}
	heir := s.use.Member
	if heir == s.home || heir == nobody {
		heir = s.use.Heir(p.Names[d.Member], nobody)
	}
	if member, listed := p.ByName[heir]; listed && p.Balancer.PinObstacle(member, &r.Attempt) == balance.NoObstacle {
		d.Member = member
	} else {
		s.use.Heir(p.Names[d.Member], heir)
	}
	return d
}

// Go notes where a request goes that no pin decides.
func (s *Stay) Go(p *Pool, choice balance.Choice) { s.take(p, Decision{Choice: choice}) }

func (s *Stay) take(p *Pool, d Decision) Decision {
	s.pool, s.moves, s.cause, s.backend, s.to = p, d.Moves, d.cause, nil, nobody
	switch {
	case d.Departed != nil:
		s.backend, s.to = d.Departed.Backend, s.home
	case d.Member != ring.None:
		s.backend, s.to = p.Backends[d.Member], p.Names[d.Member]
	}
	return d
}

// isOn reports whether a name is one of those of the attempt's member.
func (s *Stay) isOn(name pin.Member) bool {
	if member, listed := s.pool.ByName[name]; listed {
		return s.pool.Backends[member] == s.backend
	}
	d := s.pool.departed[name]
	return d != nil && d.Backend == s.backend
}

// Failed notes that the attempt got no answer. dial is called only if the ring has use for a probe.
func (s *Stay) Failed(refused bool, dial func() Dialer) {
	if s.pool.watchesOutages() {
		s.backend.failed(Failure{refused, dial()}, s.pool.Hold)
	}
}

// Answered moves the pin if the attempt has left its member.
func (s *Stay) Answered() (_ Move, moved bool) {
	p := s.pool
	if s.backend.answered() {
		p.Pins.Hasty.Add(1)
	}
	if !s.moves {
		if s.isOn(s.use.Member) {
			s.use.Answered()
		}
		return Move{s.cleared, pin.Cleared}, s.cleared != nobody
	}
	earlier, move := s.use, pin.Record{Digest: s.digest, Member: s.to, From: s.home, Flags: pin.Firm | pin.Moved | s.use.Flags&pin.Learned}
	defer earlier.Release()
	switch present, _ := p.Pins.Peek(s.digest); {
	case s.byCookie:
		moved = s.count(s.to)
	case present.Member == s.to:
		s.use, _ = p.Pins.Swap(move)
	default:
		s.use, moved = p.Pins.swapEverywhere(move, p.Hold)
	}
	if s.moves = false; !moved {
		return Move{}, false
	}
	p.Pins.Moved.Add(1)
	// A cookie cannot name a member that has gone, but the table may have counted its user there.
	from := cmp.Or(s.home, earlier.Member)
	p.Pins.ExplainMove(s.digest, from, s.cause)
	if home, listed := p.ByName[s.home]; listed && p.Hold == 0 && !earlier.Has(pin.Unanswered) && !p.Backends[home].Member.Has(balance.Cleared) {
		p.Backends[home].lostPin()
	}
	return Move{from, s.cause}, true
}

// Stream has an open stream closed when its key's pin leaves the attempt's member.
func (s *Stay) Stream(closeStream func()) { s.closeOnMove(s.use, closeStream) }

func (s *Stay) closeOnMove(use pin.Use, closeStream func()) {
	if use.Member == nobody || closeStream == nil {
		return
	}
	on := s.to
	if s.isOn(use.Member) {
		on = use.Member
	}
	s.releases = append(s.releases, use.Stream(on, closeStream))
}

// Learn pins an id to the attempt's member, and keeps the pin until the attempt ends. It reports whether the id is new.
// Without overrule, an id that was learned on another member stays there. closeStream is nil unless the attempt is a stream.
func (s *Stay) Learn(id string, overrule bool, closeStream func()) (isNew bool) {
	pins, r := s.pool.Pins, pin.Record{Digest: pin.DigestOf(s.pool.ID, id), Member: s.to, From: pin.AnyMember, Flags: pin.Learned | pin.Firm}
	var use pin.Use
	switch known, _ := pins.Peek(r.Digest); {
	case known.Has(pin.Learned) && s.isOn(known.Member):
		r.Member, r.From = known.Member, known.Member
		use, _ = pins.Swap(r)
	case known.Has(pin.Learned) && !overrule:
		return false
	default:
		use, _ = pins.swapEverywhere(r, s.pool.Hold)
		isNew = true
		pins.Learned.Add(1)
	}
	s.releases = append(s.releases, use.Release)
	s.closeOnMove(use, closeStream)
	return isNew
}

// Retire marks an id as replaced or deleted.
func (s *Stay) Retire(id string) { s.pool.Pins.Retire(pin.DigestOf(s.pool.ID, id)) }

// Renew counts the request as a use of another key that it carries, if that is pinned to the same member.
func (s *Stay) Renew(id string) {
	pins, d := s.pool.Pins, pin.DigestOf(s.pool.ID, id)
	known, _ := pins.Peek(d)
	if known.Member == nobody && s.fetched {
		// The user is new to this Caddy, and the one that knew this key may be gone.
		if stored, _, err := pins.ask(pin.Record{Digest: d}, 0); err == nil && s.isOn(stored.Member) {
			pins.Accept(stored).Release()
			pins.Resend(d)
			known = stored
		}
	}
	if s.isOn(known.Member) {
		use, _ := pins.Open(d)
		use.Release()
	}
}

// End is called once the attempt has failed or its request has ended.
func (s *Stay) End() {
	for _, release := range slices.Backward(s.releases) {
		release()
	}
	s.use.Release()
	s.use, s.releases = pin.Use{}, nil
}
