package redisstore

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// A Caddy that sends no heartbeat for peerLife no longer counts.
	peerLife = 3 * time.Second
	// Drains outlast the last Caddy by the pins' idle time, and at least by leastKeep.
	leastKeep = 10 * time.Minute
	// A store at its limit has room now and then, and counts as full for so long after it has refused a pin.
	fullFor = 10 * time.Second
	// A Sync writes for writeTime at most, so that heartbeats go on beside a large backlog.
	writeTime = 150 * time.Millisecond
)

// follower is how far one process has followed the store. Only Sync and Close use it.
type follower struct {
	link
	writer
	evictions
	// version counts changes of peers and drains, and last is the last move that was applied.
	version, last int64
	peers         map[string]fleet.Peer
	sortedPeers   []fleet.Peer

	// A recovery begins when the store has lost data, or some Caddy is back from an outage. recovery names
	// the latest, and recovered the latest for which this Caddy has written all that it had.
	recovery, recovered string
	// awaited has the peers from before the recovery, which count until awaitedUntil even if the store has forgotten them.
	awaited      []string
	awaitedUntil time.Time

	failed bool
}

type heartbeat struct {
	Peer string `json:"peer"`
	Life int64  `json:"life"`
	Keep int64  `json:"keep"`
	// Fresh becomes the epoch of a store that has lost data.
	Fresh   string `json:"fresh"`
	Version int64  `json:"version"`
	Last    int64  `json:"last"`
	// Returned is set by a Caddy that is back from an outage.
	Returned  bool `json:"returned"`
	Inherited bool `json:"inherited"`
	// Drains is applied to a store of another epoch unless that has later ones, and Edits always. In both, "" undrains.
	Drains map[string]string `json:"drains"`
	Edits  map[string]string `json:"edits"`
	// Times has when each was last changed, as far as that is known.
	Times map[string]int64 `json:"times"`
}

type heartbeatReply struct {
	Epoch                         string
	Calls, Version, Outages, Last int64
	Full                          bool
	// Peers and Drains hold JSON, and are nil if Version is the one that was sent.
	Peers, Drains map[string]string
	Moves         []struct {
		Number               int64
		Digest, Member, Mark string
	}
}

// Sync implements pin.Store.
func (s *Store) Sync(own pin.Local) (news pin.News, err error) {
	if s.client == nil {
		s.client, err = s.server.connect()
	}
	if err == nil {
		news, err = s.beat(own, peerLife)
	}
	if err == nil {
		s.complete.Store(s.isComplete())
		// After an outage the backlog goes first, so that a pin from before outranks one that a request would guess now.
		if !s.failed {
			s.usable.Store(new(s.link))
		}
		err = s.checkMemory()
	}
	if err == nil && own.Running {
		s.mendEvictions()
		err = s.write(own, time.Now().Add(writeTime))
		s.mendEvictions()
	}
	news.Evicted, news.Warning = s.evicted, s.warning
	s.failed = err != nil
	if s.failed {
		// The address may lead to another server by now, so the next round connects afresh.
		s.disconnect()
		return news, s.server.explain(err)
	}
	s.complete.Store(s.isComplete())
	s.usable.Store(new(s.link))
	return news, nil
}

// Close implements pin.Store.
func (s *Store) Close(own pin.Local) (err error) {
	if s.client != nil {
		if own.Running {
			err = s.write(own, time.Now().Add(2*time.Second))
		}
		// A life of 0 takes this Caddy off the list at once.
		_, leaving := s.beat(own, 0)
		err = errors.Join(err, leaving)
	}
	s.disconnect()
	return s.server.explain(err)
}

func (s *Store) disconnect() {
	s.usable.Store(nil)
	s.countIsKnown = false
	if s.client != nil {
		// Closing waits for a server that may be frozen.
		go s.client.Close()
		s.client = nil
	}
}

func encode[T fleet.Peer | fleet.Drain | heartbeat](value T) string {
	// These types hold nothing that JSON cannot.
	text, _ := json.Marshal(value)
	return string(text)
}

func (s *Store) beat(own pin.Local, life time.Duration) (news pin.News, err error) {
	own.PinLife, own.Recovered = s.table.Life(), s.recovered
	beat := heartbeat{
		Peer:      encode(own.Peer),
		Life:      life.Milliseconds(),
		Keep:      max(s.table.Life(), leastKeep.Milliseconds()),
		Fresh:     rand.Text(),
		Version:   s.version,
		Last:      s.last,
		Returned:  s.failed || s.epoch != "" && s.usable.Load() == nil,
		Inherited: own.Inherited,
		Drains:    map[string]string{},
		Edits:     map[string]string{},
		Times:     map[string]int64{},
	}
	for address, when := range own.Undrained {
		beat.Drains[address], beat.Times[address] = "", when
	}
	for address, drain := range own.Drains {
		beat.Drains[address] = encode(drain)
		if drain.Changed != 0 {
			beat.Times[address] = drain.Changed
		}
	}
	for _, address := range own.Edited {
		beat.Edits[address] = beat.Drains[address]
	}
	var reply heartbeatReply
	start := time.Now()
	err = s.run(context.Background(), &s.link, heartbeatScript, encode(beat)).DecodeJSON(&reply)
	news.Latency = time.Since(start)
	if err != nil {
		return news, err
	}
	news.Lost = s.epoch != "" && reply.Epoch != s.epoch
	news.Full = reply.Full || s.table.Now()-s.refusedAt.Load() < fullFor.Milliseconds()
	s.noteRecovery(reply)
	s.applyMoves(reply)
	if reply.Epoch != s.epoch {
		s.complete.Store(false)
		s.epoch, s.calls = reply.Epoch, new(atomic.Int64)
	}
	s.confirm(reply.Calls)
	s.version = reply.Version
	if reply.Drains != nil {
		delete(reply.Peers, s.id)
		s.peers = decodeAll[fleet.Peer](reply.Peers)
		s.sortedPeers = slices.SortedFunc(maps.Values(s.peers), func(a, b fleet.Peer) int { return strings.Compare(a.Name, b.Name) })
		news.Drains = decodeAll[fleet.Drain](reply.Drains)
	}
	// This goes by the store's drains, since another Caddy may have undone one of these meanwhile.
	for address, drain := range news.Drains {
		if drain.Cleared != 0 && (news.Lost || slices.Contains(own.Edited, address)) {
			s.clearing = append(s.clearing, drain.Names...)
		}
	}
	news.Peers = s.sortedPeers
	return news, nil
}

// decodeAll leaves out what it cannot read, so that one bad entry does not stop a fleet.
func decodeAll[T fleet.Peer | fleet.Drain](texts map[string]string) map[string]T {
	values := make(map[string]T, len(texts))
	for name, text := range texts {
		var value T
		if json.Unmarshal([]byte(text), &value) == nil {
			values[name] = value
		}
	}
	return values
}

func (s *Store) noteRecovery(reply heartbeatReply) {
	recovery := fmt.Sprint(reply.Epoch, " ", reply.Outages)
	if recovery == s.recovery {
		return
	}
	if time.Now().After(s.awaitedUntil) {
		s.awaited = nil
	}
	s.awaited = slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(s.awaited, maps.Keys(s.peers)))))
	s.recovery, s.awaitedUntil, s.owed = recovery, time.Now().Add(peerLife), pin.Shards
}

// isComplete does not wait for a peer that names no recovery. That one has just started, and has no pins from before.
func (s *Store) isComplete() bool {
	for _, peer := range s.peers {
		if peer.Recovered != "" && peer.Recovered != s.recovery {
			return false
		}
	}
	s.awaited = slices.DeleteFunc(s.awaited, func(id string) bool {
		_, present := s.peers[id]
		return present || time.Now().After(s.awaitedUntil)
	})
	return s.recovered == s.recovery && len(s.awaited) == 0
}

func parseDigest(text string) (d pin.Digest, valid bool) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(d) {
		return d, false
	}
	return pin.Digest(raw), true
}

func (s *Store) applyMoves(reply heartbeatReply) {
	missed := reply.Last != s.last && (len(reply.Moves) == 0 || reply.Moves[0].Number != s.last+1)
	switch {
	case s.epoch == "":
		s.offerAll(pin.Moved)
	case reply.Epoch != s.epoch:
		s.offerAll(pin.Firm)
	case missed:
		// The answers to the offers bring back the moves that were missed.
		s.offerAll(0)
	default:
		for _, move := range reply.Moves {
			if d, valid := parseDigest(move.Digest); valid {
				s.table.Adopt(recordOf(d, move.Mark, move.Member))
			}
			s.last = move.Number
		}
		return
	}
	s.last = reply.Last
}
