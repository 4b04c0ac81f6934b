package session

import (
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// pinTable is the plain Homes: a key's pin says where its session is.
type pinTable struct{}

// Route routes a key by its pin, or pins it.
func (pinTable) Route(v *Visit) Wait {
	p := Of(v.Pool)
	v.Digest = p.DigestOf(v.Key.Text())
	v.HasPin = true
	v.Home, v.flags = p.Sessions.Pins.Find(v.Digest)
	if v.TryOut() {
		return Wait{}
	}
	if v.Home == Nobody {
		wait := v.claim()
		if v.isFresh || v.Home == Nobody {
			return wait
		}
	}
	wait := v.GoHome()
	if v.Moves {
		v.FollowHeir()
		v.Moves = !v.isServedAtHome()
	}
	return wait
}

// isServedAtHome reports whether the key's other requests show that its backend still has it, whatever
// became of this one. That does not count for a stream, which must join those requests or take them along.
func (v *Visit) isServedAtHome() bool {
	home, listed := Of(v.Pool).ByName[v.Home]
	if v.cause != FailedAttempt || v.Stream || !listed || !v.Upstreams[home].Healthy() {
		return false
	}
	return v.Pin.Member != Nobody && !v.Pin.Alone()
}

func (pinTable) Begin(*Visit) {}

func (pinTable) Move(v *Visit) (isFirst bool) {
	f := Of(v.Pool).Sessions
	move := pin.Record{Digest: v.Digest, Member: v.To(), From: v.Home, Flags: pin.Firm | pin.Moved | v.flags&pin.Learned}
	var use pin.Use
	if present, _ := f.Pins.Peek(v.Digest); present.Member == move.Member {
		use, _ = f.Pins.Swap(move)
	} else {
		use, isFirst = f.Pins.SwapEverywhere(move, f.Hold)
	}
	v.UsePin(use)
	return isFirst
}

// claim pins a key that this process does not know, unless a shared store turns out to have a pin for it.
func (v *Visit) claim() Wait {
	f := Of(v.Pool).Sessions
	if wait := v.waitForStore(); !wait.Until.IsZero() {
		return wait
	}
	v.Take(v.PlaceNewcomer())
	guess := pin.Record{Digest: v.Digest, Member: v.To(), Flags: pin.Unanswered}
	stored, changed, err := f.Pins.Ask(guess, f.Hold)
	if err != nil {
		if wait := v.waitForStore(); !wait.Until.IsZero() {
			v.Take(balance.NoChoice)
			return wait
		}
	}
	switch {
	case err == nil && stored.Member != Nobody:
		v.UsePin(f.Pins.Accept(stored))
		v.isFresh = changed
		v.fetched = !changed
	case guess.Member == Nobody:
		return Wait{}
	default:
		use, changed := f.Pins.Swap(guess)
		v.UsePin(use)
		v.isFresh = changed
	}
	v.Home = v.Pin.Member
	v.flags = v.Pin.Flags
	if v.isFresh {
		v.noteNewPin()
	}
	return Wait{}
}

// waitForStore returns no wait unless a shared store, which may have the key, has just gone away.
func (v *Visit) waitForStore() Wait {
	f := Of(v.Pool).Sessions
	until, back := f.Pins.AwaitStore(f.Hold, v.request.Arrival())
	return Wait{Until: until, changed: back}
}

func (v *Visit) noteNewPin() {
	pins := Of(v.Pool).Sessions.Pins
	v.request.MadePin = true
	pins.Made.Add(1)
	if earlier := pins.Earlier(v.Digest); earlier.Cause == pin.Cleared && earlier.From != v.Home {
		v.cleared = earlier.From
	}
}
