package balance

import "time"

// Load is what one request adds to a member's state until it ends.
type Load struct {
	streams *Streams
	busy    *busyKey
	timed   *sample
}

// Begin notes that a request goes to the chosen member.
func (b *Balancer) Begin(r *Request, choice Choice) (v Load) {
	m := b.Members[choice.Member]
	if r.Stream {
		m.Streams.open.Add(1)
		return Load{streams: m.Streams}
	}
	if choice.Outcome != Keyless {
		if len(r.Tried) == 0 {
			b.Hot.Count(r.Key, r.Dice)
		}
		if v.busy = b.Hot.find(r.Key.Hash()); v.busy != nil {
			v.busy.inFlight.Add(1)
		}
	}
	room := int32(min(max(samplesPerPool/len(b.Members), 1), delayWindow))
	if choice.crowded {
		// A backend that stops answering reaches its cap within one round, and must be timed on the way.
		room += delayWindow
	}
	if m.delays.timing.Load() < room {
		v.timed = m.delays.start(r.Key.Hash(), b.Clock())
	}
	return v
}

// End is called once for each Load. The time that a failed attempt took says nothing about the member's speed.
func (v Load) End(clock func() time.Time, failed bool) {
	if v.streams != nil {
		v.streams.open.Add(-1)
	}
	if v.busy != nil {
		v.busy.inFlight.Add(-1)
	}
	switch {
	case v.timed == nil:
	case failed:
		v.timed.took.Store(discarded)
	default:
		v.timed.took.Store(int64(max(clock().Sub(v.timed.start), 1)))
	}
}
