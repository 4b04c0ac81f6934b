package session

import (
	"cmp"
	"net/http"
	"sync"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Visit is what one try knows of its user's session. It is the try's route.Lease on the user's pin.
type Visit struct {
	*route.Try
	request *Request

	// Home is the backend that has the session, or Nobody.
	Home pin.Member
	// Digest is where the table has the pin. It counts only if HasPin is set.
	Digest pin.Digest
	HasPin bool
	// Moves is set if the pin follows the request once that is answered.
	Moves bool
	// IsDetour is set if the try goes to the version that it asks for, and the pin stays on another.
	IsDetour bool

	flags pin.Flags
	// opening is what the visit waits for if its user needs a backend, and can have none yet.
	opening Wait
	// awaited is the backend on which the visit counts as waiting, or nil.
	awaited *backend.Backend
	// cause is why the pin moves.
	cause pin.Cause
	// cleared is the backend that the key had until "drain --now" ended its pin, if this try has made the next one.
	cleared pin.Member
	// left is the backend that the try leaves for its trouble.
	left *backend.Backend
	// isFresh is set if no Caddy had a pin for the key, and fetched if the pin came from a shared store.
	isFresh, fetched bool

	// mu guards Pin once the response is on its way, since the try may then end on any goroutine.
	mu sync.Mutex
	// Pin keeps the pin from lapsing while it is held. It has no member otherwise.
	Pin pin.Use
}

// To returns the name of the backend that the try goes to, or Nobody if the ring does not know that one.
func (v *Visit) To() pin.Member {
	switch {
	case v.Backend == nil:
		return Nobody
	case v.Member == ring.None:
		return v.Home
	}
	return Of(v.Pool).Names[v.Member]
}

// IsOn reports whether a name is one of those of the try's backend.
func (v *Visit) IsOn(name pin.Member) bool { return Of(v.Pool).IsNameOf(name, v.Backend) }

// OpenPin takes hold of the key's pin, if it has one.
func (v *Visit) OpenPin() {
	if v.HasPin && v.Pin.Member == Nobody {
		v.Pin, _ = Of(v.Pool).Sessions.Pins.Open(v.Digest)
	}
}

// UsePin lets go of the pin that the visit holds, and holds another.
func (v *Visit) UsePin(use pin.Use) {
	v.Pin.Release()
	v.Pin = use
}

// Begin implements route.Lease.
func (v *Visit) Begin() {
	if !v.HasPin {
		return
	}
	v.OpenPin()
	v.request.Homes.Begin(v)
	if v.Moves && v.Pin.Member != Nobody {
		v.Pin.Heir(v.To(), Nobody)
	}
}

// Report implements route.Lease. It runs the user's own clock, which an outage does not need: that has the backend's.
func (v *Visit) Report(result backend.Result) {
	switch {
	case result == backend.Answered, result == backend.ServerError, v.IsOutage():
	case v.left != nil:
		// The fault may be the request's own, or one that all backends share.
		v.left.ResetClock(v.Key.Hash())
	case (v.HasPin || v.Outcome == balance.Pinned) && !v.request.ranClock:
		v.request.ranClock = true
		v.Backend.RunClock(v.Key.Hash())
	}
}

// Accept implements route.Lease. It moves the pin if the try has left the user's backend, and the new one has answered.
func (v *Visit) Accept(status int) {
	// A backend that does not know an id has not taken it over, and the one that gave it out may be back.
	isUnknown := status == http.StatusNotFound && v.Moves && v.flags.Has(pin.Learned)
	if v.Result != backend.Answered || isUnknown {
		v.Moves = false
		return
	}
	if v.To() == Nobody {
		return
	}
	if v.left != nil {
		v.left.ResetClock(v.Key.Hash())
	}
	if v.Moves {
		v.move()
		return
	}
	if v.IsOn(v.Pin.Member) {
		v.Pin.Answered()
	}
	if v.cleared != Nobody {
		v.LogMove(Of(v.Pool).addressOrUnknown(v.cleared), string(pin.Cleared))
	}
}

func (v *Visit) move() {
	// A cookie cannot name a backend that has gone, but the table may have counted its user there.
	from := cmp.Or(v.Home, v.Pin.Member)
	if !v.request.Homes.Move(v) {
		return
	}
	p := Of(v.Pool)
	p.Sessions.Pins.Moved.Add(1)
	p.Sessions.Pins.ExplainMove(v.Digest, from, v.cause)
	v.LogMove(p.addressOrUnknown(from), string(v.cause))
}

// End implements route.Lease.
func (v *Visit) End(bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.UsePin(pin.Use{})
}

// fate is what a request does to its key's pin.
type fate string

const (
	noPin fate = ""
	kept  fate = "kept"
	made  fate = "made"
	moved fate = "moved"
	// unconfirmed is for a pin that this Caddy has guessed, and that its shared store has not answered for.
	unconfirmed fate = "unconfirmed"
)

// fate takes it that a try which has yet to be sent will be answered.
func (v *Visit) fate() fate {
	_, isInTable := v.request.Homes.(pinTable)
	hasFailed := v.Progress == route.Sending && v.Result != backend.Answered
	isMove := v.Moves && !hasFailed || v.cleared != Nobody
	switch {
	case v.To() == Nobody || v.Keyless || v.KeyIsShared:
		return noPin
	case isInTable && !isMove && !v.flags.Has(pin.Firm) && Of(v.Pool).Sessions.Pins.Shared() != nil:
		return unconfirmed
	case v.request.MadePin && v.cleared == Nobody:
		return made
	case isMove:
		return moved
	case v.HasPin || v.IsOn(v.Home):
		return kept
	}
	return made
}
