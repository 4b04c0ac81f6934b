package redisstore

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const pinsPerWrite = 250

// As a record's From, these overrule a stored pin while the store is refilled. The first yields to a pin that some Caddy has lately moved, and the second is such a move.
var anyUnlessMoved, anyAsMove = pin.Named("\x01"), pin.Named("\x02")

// writer is what this process has yet to write in the background.
type writer struct {
	backlog []pin.Record
	// turn is the next shard to take changes from. unoffered counts the shards whose every pin is
	// still to be offered, and owed those whose changes are still to be taken for the present recovery.
	turn, unoffered, owed int
	// While all pins are offered, those with any of these flags are newer than what the store has.
	newer pin.Flags
	// clearing lists the members whose pins are being dropped from the store.
	clearing []string
	// life is what this Caddy's pins were last written with.
	life      int64
	shortened shortening
}

// shortening is what a pass that cut stored pins down to a life has covered.
type shortening struct {
	life          int64
	pools, drains int
}

func (w *writer) offerAll(newer pin.Flags) { w.unoffered, w.newer = pin.Shards, w.newer|newer }

// write goes once round the shards, or on until the deadline.
func (s *Store) write(own pin.Local, deadline time.Time) error {
	if s.table.Life() > s.life {
		s.offerAll(0)
	}
	s.life = s.table.Life()
	for shards := pin.Shards; time.Now().Before(deadline); {
		if len(s.backlog)+s.unoffered == 0 {
			s.newer = 0
		}
		if len(s.backlog)+s.owed == 0 {
			s.recovered = s.recovery
		}
		if len(s.backlog)+shards == 0 {
			if err := s.findPinsToClear(); err != nil {
				return err
			}
			if len(s.backlog) == 0 {
				return s.shorten(own, deadline)
			}
		}
		if len(s.backlog) == 0 {
			for ; shards > 0 && len(s.backlog) < pinsPerWrite; shards-- {
				s.backlog = append(s.backlog, s.takeShard()...)
			}
		}
		if err := s.writeSome(); err != nil {
			return err
		}
	}
	return nil
}

// takeShard returns what is to be written of the next shard.
func (s *Store) takeShard() []pin.Record {
	records := s.table.Changes(s.turn, s.unoffered > 0)
	if s.unoffered == 0 && s.unmendedShards > 0 {
		records = append(records, s.table.PinsWith(s.turn, missed)...)
	}
	s.turn = (s.turn + 1) % pin.Shards
	s.unoffered = max(s.unoffered-1, 0)
	s.owed = max(s.owed-1, 0)
	s.unmendedShards = max(s.unmendedShards-1, 0)
	return records
}

func (s *Store) writeSome() error {
	var records []pin.Record
	taken := min(len(s.backlog), pinsPerWrite)
	for _, r := range s.backlog[:taken] {
		// An offer of a pin that has moved since it was queued must not undo the move.
		if present, _ := s.table.Peek(r.Digest); r.From == r.Member && present.Member != r.Member {
			continue
		}
		if r.Has(s.newer) && r.From == r.Member {
			r.From = anyUnlessMoved
		} else if r.Has(s.newer) && r.Has(pin.Moved) {
			r.From = anyAsMove
		}
		records = append(records, r)
	}
	if len(records) > 0 {
		stored, err := s.swapAll(context.Background(), &s.link, records)
		if err != nil {
			return err
		}
		for i, r := range records {
			present, _ := s.table.Peek(r.Digest)
			if stored[i].refused {
				s.table.Resend(r.Digest)
			} else if present.Member == r.Member {
				s.table.Adopt(stored[i].Record)
			}
		}
	}
	s.backlog = s.backlog[taken:]
	if len(s.backlog) == 0 {
		s.backlog = nil
	}
	return nil
}

// findPinsToClear queues the end of some pins that the store holds for a member, whichever Caddy made them.
func (s *Store) findPinsToClear() error {
	ctx, cancel := context.WithTimeout(context.Background(), CallLimit)
	defer cancel()
	for ; len(s.clearing) > 0; s.clearing = s.clearing[1:] {
		// A resting pin is only in the second set.
		for _, set := range [...]string{":member:", ":lasting:"} {
			pop := s.client.B().Zpopmin().Key(s.key + set + s.clearing[0]).Count(pinsPerWrite).Build()
			listed, err := s.client.Do(ctx, pop).AsZScores()
			for _, entry := range listed {
				if d, valid := parseDigest(entry.Member); valid {
					s.backlog = append(s.backlog, pin.Record{Digest: d, From: pin.Named(s.clearing[0])})
				}
			}
			if err != nil || len(listed) > 0 {
				return err
			}
		}
	}
	return nil
}

// shorten lets stored pins lapse by a lowered idle time, once every Caddy of the fleet has that.
func (s *Store) shorten(own pin.Local, deadline time.Time) error {
	due := shortening{s.table.Life(), len(own.Pools), len(own.Drains)}
	for _, peer := range s.peers {
		due.life = max(due.life, peer.PinLife)
	}
	if due == s.shortened {
		return nil
	}
	args := []string{strconv.FormatInt(due.life, 10)}
	for _, listing := range own.Pools {
		args = slices.Concat(args, listing.Usable, listing.Unhealthy)
	}
	for _, drain := range own.Drains {
		args = append(args, drain.Names...)
	}
	for time.Now().Before(deadline) {
		more, err := s.run(context.Background(), &s.link, shortenScript, args...).AsInt64()
		if err != nil {
			return err
		}
		if more == 0 {
			s.shortened = due
			break
		}
	}
	return nil
}
