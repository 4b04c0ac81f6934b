package route

import (
	"weak"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

// DigestOf returns where the table has a key's pin.
//
// Rings that share a table also share a key's pin, as long as it is to a backend that they have. Two apps
// with different backends may use the same key, though. The second then pins it in a scope of its own.
func (p *Pool) DigestOf(key string) pin.Digest {
	common := pin.DigestOf(p.ID, key)
	if p.Pins.AnyRingHas == nil {
		return common
	}
	scoped := common.Within(p.Pins.Scope)
	if own, _ := p.Pins.Peek(scoped); own.Member != nobody {
		return scoped
	}
	known, _ := p.Pins.Peek(common)
	if known.Member == nobody || p.Has(known.Member) || !p.Pins.AnyRingHas(known.Member) {
		return common
	}
	return scoped
}

// Has reports whether a pin's name is that of a backend in the pool, or of one that has left it and may linger.
func (p *Pool) Has(name pin.Member) bool {
	_, listed := p.ByName[name]
	return listed || p.Pin != nil && p.departed(name) != nil
}

// allUncounted has one record for each stand-in pin, whichever rings share that.
var allUncounted intern.Table[standInKey, backend.Uncounted]

type standInKey struct {
	// pins is weak, since the keeper leads back to the record, which would then never be collected.
	pins   weak.Pointer[keeper.Keeper]
	pool   string
	member pin.Member
}

// shareUncounted returns the record of each member's uncounted browsers, or nil without the browser source.
func (p *Pool) shareUncounted() (records []*backend.Uncounted) {
	if p.Browser == nil {
		return nil
	}
	for _, name := range p.Names {
		records = append(records, allUncounted.Share(standInKey{weak.Make(p.Pins.Keeper), p.ID, name}, new(backend.Uncounted)))
	}
	return records
}
