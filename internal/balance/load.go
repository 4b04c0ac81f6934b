package balance

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Round is how often Judge is to be called.
const Round = 200 * time.Millisecond

// Load is what one request adds to a backend's state until it ends.
type Load struct {
	// Timer is nil unless the request is among the sampled ones.
	Timer   *backend.Timer
	streams *backend.Streams
	busy    *busyKey
}

// Begin notes that a request goes to the chosen member.
func (b *Balancer) Begin(r *Request, choice Choice) (v Load) {
	m := b.Members[choice.Member]
	if r.Stream {
		m.Streams.Add(1)
		return Load{streams: m.Streams}
	}
	if choice.Outcome != Keyless {
		if len(r.Tried) == 0 {
			b.Hot.Count(r.Key, r.Random)
		}
		v.busy = b.Hot.find(r.Key.Hash())
	}
	if v.busy != nil {
		v.busy.inFlight.Add(1)
	}
	v.Timer = m.Time(r.Key.Hash(), len(b.Members), choice.crowded, b.Clock)
	return v
}

// End is called once for each Load.
func (v Load) End(clock func() time.Time, failed bool) {
	if v.streams != nil {
		v.streams.Add(-1)
	}
	if v.busy != nil {
		v.busy.inFlight.Add(-1)
	}
	v.Timer.Stop(clock, failed)
}

// Judge decides which members are slow and which keys are hot. usual is what it returned
// in the round before: the median of the members' delays, or 0 if that is not known.
func (b *Balancer) Judge(upstreams []backend.Upstream, usual time.Duration) time.Duration {
	b.Hot.judge()
	onRing := func(member int) bool { return b.Standing(member, upstreams) == NoObstacle }
	return backend.JudgeSpeed(b.Members, onRing, b.Factor != 0, usual, b.Clock())
}
