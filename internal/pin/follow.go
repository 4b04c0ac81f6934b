package pin

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"
)

const (
	// A Caddy that sends no heartbeat for peerLife no longer counts.
	peerLife = 3 * time.Second
	// Drains outlast the last Caddy by the pins' idle time, and at least by leastKeep.
	leastKeep = 10 * time.Minute

	// A Sync writes for writeTime at most, so that heartbeats go on beside a large backlog.
	writeTime     = 150 * time.Millisecond
	pinsPerWrite  = 250
	retryAfterGap = 500 * time.Millisecond
)

// follower is how far one process has followed the store. Only Sync and Close use it.
type follower struct {
	id string
	// seen is the epoch, version counts changes of peers and drains, and last is the last move that was applied.
	seen          string
	version, last int64
	peers         []Peer

	backlog []record
	// turn is the next shard to take changes from, and unchecked counts the shards whose every pin is still to be offered.
	turn, unchecked int
	// clearing lists the members whose pins are being dropped from the store.
	clearing []string

	failure error
	retryAt time.Time
}

type heartbeat struct {
	ID   string `json:"id"`
	Peer string `json:"peer"`
	Life int64  `json:"life"`
	Keep int64  `json:"keep"`
	// Fresh becomes the epoch of an empty store.
	Fresh   string `json:"fresh"`
	Epoch   string `json:"epoch"`
	Version int64  `json:"version"`
	Last    int64  `json:"last"`
	// Drains is applied to a store of another epoch, and Edits always. An edit of "" undrains.
	Drains map[string]string `json:"drains"`
	Edits  map[string]string `json:"edits"`
}

type heartbeatReply struct {
	Epoch         string
	Version, Last int64
	// Peers and Drains hold JSON, and are nil if Version is the one that was sent.
	Peers, Drains map[string]string
	Moves         []struct {
		Number         int64
		Digest, Member string
	}
}

func (s *redisStore) Sync(own Local) (news News, err error) {
	if time.Now().Before(s.retryAt) {
		return news, s.failure
	}
	if news, err = s.beat(own, peerLife); err == nil {
		err = s.keepClaimsReady()
	}
	if err == nil && own.Running {
		if s.failure == nil {
			// Requests need not wait for the backlog of a store that has not failed.
			s.epoch.Store(new(s.seen))
		}
		err = s.write(time.Now().Add(writeTime))
	}
	if s.failure = err; err != nil {
		s.epoch.Store(nil)
		s.retryAt = time.Now().Add(retryAfterGap)
		return news, err
	}
	s.epoch.Store(new(s.seen))
	return news, nil
}

func (s *redisStore) Close(own Local) (err error) {
	s.table.shared.CompareAndSwap(s, nil)
	close(s.closed)
	if s.failure == nil && s.seen != "" {
		if own.Running {
			err = s.write(time.Now().Add(2 * time.Second))
		}
		// A life of 0 takes this Caddy off the list at once.
		_, leaving := s.beat(own, 0)
		err = errors.Join(err, leaving)
	}
	return errors.Join(err, s.requests.Close(), s.upkeep.Close())
}

func encode[T Peer | Drain | heartbeat](value T) string {
	// These types hold nothing that JSON cannot.
	text, _ := json.Marshal(value)
	return string(text)
}

func (s *redisStore) beat(own Local, life time.Duration) (news News, err error) {
	beat := heartbeat{
		ID: s.id, Peer: encode(own.Peer), Life: life.Milliseconds(), Keep: max(s.table.idle.Load()+s.table.lease(), leastKeep.Milliseconds()),
		Fresh: rand.Text(), Epoch: s.seen, Version: s.version, Last: s.last, Drains: map[string]string{}, Edits: map[string]string{},
	}
	for address, drain := range own.Drains {
		beat.Drains[address] = encode(drain)
	}
	for _, address := range own.Edited {
		beat.Edits[address] = beat.Drains[address]
	}
	start := time.Now()
	reply, err := call(s, s.upkeep, func(ctx context.Context, conn redis.Conn) (reply heartbeatReply, err error) {
		text, err := redis.Bytes(heartbeatScript.DoContext(ctx, conn, s.key, encode(beat)))
		if err != nil {
			return reply, err
		}
		return reply, json.Unmarshal(text, &reply)
	})
	if s.latency.Store(int64(time.Since(start))); err != nil {
		return news, err
	}
	for _, address := range own.Edited {
		if drain := own.Drains[address]; drain.Cleared != 0 {
			s.clearing = append(s.clearing, drain.Names...)
		}
	}
	s.applyMoves(reply)
	if s.seen, s.version = reply.Epoch, reply.Version; reply.Drains != nil {
		delete(reply.Peers, s.id)
		peers := decodeAll[Peer](reply.Peers)
		s.peers = slices.SortedFunc(maps.Values(peers), func(a, b Peer) int { return strings.Compare(a.Name, b.Name) })
		news.Drains = decodeAll[Drain](reply.Drains)
	}
	news.Peers = s.peers
	return news, nil
}

// decodeAll leaves out what it cannot read, so that one bad entry does not stop a fleet.
func decodeAll[T Peer | Drain](texts map[string]string) map[string]T {
	values := make(map[string]T, len(texts))
	for name, text := range texts {
		var value T
		if json.Unmarshal([]byte(text), &value) == nil {
			values[name] = value
		}
	}
	return values
}

func parseDigest(text string) (d Digest, valid bool) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(d) {
		return d, false
	}
	return Digest(raw), true
}

func (s *redisStore) applyMoves(reply heartbeatReply) {
	if missed := reply.Last != s.last && (len(reply.Moves) == 0 || reply.Moves[0].Number != s.last+1); missed || reply.Epoch != s.seen {
		// Offering every pin both fills a store that has lost them and brings back the moves that were missed.
		s.last, s.unchecked = reply.Last, len(s.table.shards)
		return
	}
	for _, move := range reply.Moves {
		if d, valid := parseDigest(move.Digest); valid {
			s.table.adopt(d, Named(move.Member))
		}
		s.last = move.Number
	}
}

// write goes once round the shards, or on until the deadline.
func (s *redisStore) write(deadline time.Time) error {
	for shards := len(s.table.shards); time.Now().Before(deadline); {
		for ; shards > 0 && len(s.backlog) < pinsPerWrite; shards-- {
			s.backlog = append(s.backlog, s.table.changes(&s.table.shards[s.turn], s.unchecked > 0)...)
			s.turn, s.unchecked = (s.turn+1)%len(s.table.shards), max(s.unchecked-1, 0)
		}
		if len(s.backlog) == 0 {
			if err := s.findPinsToClear(); err != nil || len(s.backlog) == 0 {
				return err
			}
		}
		records := s.backlog[:min(len(s.backlog), pinsPerWrite)]
		var args redis.Args
		for _, r := range records {
			args = swapArguments(args, r.digest, r.from.String(), r.member, r.firm && r.member != Member{}, r.used+s.table.idle.Load()-s.table.now())
		}
		stored, err := s.runSwaps(s.upkeep, s.seen, args)
		if err != nil {
			return err
		}
		for i, r := range records {
			if known, _ := s.table.Peek(r.digest); known == r.member {
				s.table.adopt(r.digest, stored[i].member)
			}
		}
		if s.backlog = s.backlog[len(records):]; len(s.backlog) == 0 {
			s.backlog = nil
		}
	}
	return nil
}

// findPinsToClear queues the end of some pins that the store holds for a member, whichever Caddy made them.
func (s *redisStore) findPinsToClear() error {
	for ; len(s.clearing) > 0; s.clearing = s.clearing[1:] {
		digests, err := call(s, s.upkeep, func(ctx context.Context, conn redis.Conn) ([]string, error) {
			return redis.Strings(redis.DoContext(conn, ctx, "ZPOPMIN", s.key+":member:"+s.clearing[0], pinsPerWrite))
		})
		for digestAndScore := range slices.Chunk(digests, 2) {
			if d, valid := parseDigest(digestAndScore[0]); valid {
				s.backlog = append(s.backlog, record{digest: d, from: Named(s.clearing[0])})
			}
		}
		if err != nil || len(digests) > 0 {
			return err
		}
	}
	return nil
}
