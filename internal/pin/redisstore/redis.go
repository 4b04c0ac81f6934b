// Package redisstore shares a ring's pins and drains through Redis or Valkey: one server, a primary behind Sentinels, or a Cluster.
package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// CallLimit is how long a store may take before it counts as away.
const CallLimit = 500 * time.Millisecond

var (
	//go:embed common.lua
	commonSource string
	//go:embed swap.lua
	swapSource string
	//go:embed heartbeat.lua
	heartbeatSource string
	//go:embed count.lua
	countSource string
	//go:embed shorten.lua
	shortenSource string
	//go:embed memory.lua
	memorySource string

	swapScript      = valkey.NewLuaScript(commonSource + swapSource)
	heartbeatScript = valkey.NewLuaScript(commonSource + heartbeatSource)
	countScript     = valkey.NewLuaScript(commonSource + countSource)
	shortenScript   = valkey.NewLuaScript(commonSource + shortenSource)
	memoryScript    = valkey.NewLuaScript(commonSource + memorySource)

	errAway = errors.New("the store is away")
	errFull = errors.New("the store has no room for the pin")
)

// Store is one process's side of a shared store.
type Store struct {
	table  *pin.Table
	server Server
	// key begins the names of all the ring's keys. Its "1" is the format's version.
	key, id string

	// usable is what requests call. It is nil while the store is away.
	usable   atomic.Pointer[link]
	complete atomic.Bool
	// refusedAt is when the store last had no room for a pin, by the table's clock.
	refusedAt atomic.Int64

	follower
}

// link is a connection to the content of a store.
type link struct {
	client valkey.Client
	// epoch names the content, and changes when any of that is lost.
	epoch string
	// calls is the store's count of this Caddy's calls in the epoch. A store that has a lower one has gone back in time.
	calls *atomic.Int64
}

func (l *link) confirm(calls int64) {
	for known := l.calls.Load(); calls > known && !l.calls.CompareAndSwap(known, calls); {
		known = l.calls.Load()
	}
}

// Open does no I/O.
func Open(t *pin.Table, ring string, server Server) *Store {
	s := &Store{table: t, server: server, key: "consistent_ring:1:{" + url.QueryEscape(ring) + "}", id: rand.Text()}
	s.calls = new(atomic.Int64)
	return s
}

func (s *Store) run(ctx context.Context, l *link, script *valkey.Lua, args ...string) valkey.ValkeyResult {
	ctx, cancel := context.WithTimeout(ctx, CallLimit)
	defer cancel()
	return script.Exec(ctx, l.client, []string{s.key, s.key + ":absent"}, append([]string{s.id, l.epoch, strconv.FormatInt(l.calls.Load(), 10)}, args...))
}

// A mark comes before the member in a stored pin.
const (
	guessedMark = "?"
	firmMark    = "="
	learnedMark = "!"
	retiredMark = "-"
	// justLearnedMark is never stored. It tells the script that the id has not come back yet.
	justLearnedMark = "+"
)

func markOf(r pin.Record) string {
	switch {
	case r.Has(pin.Retired):
		return retiredMark
	case r.Has(pin.Learned) && !r.Has(pin.Returning|pin.Moved):
		return justLearnedMark
	case r.Has(pin.Learned):
		return learnedMark
	case r.Has(pin.Firm):
		return firmMark
	}
	return guessedMark
}

func recordOf(d pin.Digest, mark, member string) pin.Record {
	r := pin.Record{Digest: d, Member: pin.Named(member)}
	switch mark {
	case retiredMark:
		r.Flags = pin.Retired
	case learnedMark:
		r.Flags = pin.Learned
	}
	return r
}

// swapped is a pin as the store has it after a swap. With refused, the store is full and does not have it.
type swapped struct {
	pin.Record
	changed, refused bool
}

func (s *Store) swapAll(ctx context.Context, l *link, records []pin.Record) ([]swapped, error) {
	args, now := make([]string, 0, 6*len(records)), s.table.Now()
	for _, r := range records {
		life := s.table.Life()
		if r.Used != 0 {
			life = min(life, r.Used+s.table.Idle()-now)
		}
		args = append(args, hex.EncodeToString(r.Digest[:]), r.From.String(), r.Member.String(), markOf(r))
		ownLife := max(s.table.Until(r)-now, 0)
		args = append(args, strconv.FormatInt(life, 10), strconv.FormatInt(ownLife, 10))
	}
	answers, err := s.run(ctx, l, swapScript, args...).AsStrSlice()
	if err != nil {
		return nil, err
	}
	if len(answers) != 1+2*len(records) {
		return nil, fmt.Errorf("the store gave %d answers for %d pins", len(answers)/2, len(records))
	}
	calls, _ := strconv.ParseInt(answers[0], 10, 64)
	l.confirm(calls)
	pins := make([]swapped, len(records))
	for i, r := range records {
		answer := answers[1+2*i]
		if len(answer) < 2 {
			return nil, fmt.Errorf("the store gave the answer %q for a pin", answer)
		}
		pins[i] = swapped{recordOf(r.Digest, answer[1:2], answer[2:]), answer[0] == '1', answer[0] == '2'}
		ownLife, _ := strconv.ParseInt(answers[2+2*i], 10, 64)
		if ownLife > 0 {
			pins[i].Until = now + ownLife
		}
		if pins[i].refused {
			s.refusedAt.Store(now)
		}
	}
	return pins, nil
}

// Swap implements pin.Shared.
func (s *Store) Swap(ctx context.Context, r pin.Record) (stored pin.Record, changed bool, err error) {
	l := s.usable.Load()
	if l == nil {
		return stored, false, errAway
	}
	pins, err := s.swapAll(ctx, l, []pin.Record{r})
	switch {
	case err != nil && ctx.Err() == nil:
		// Nobody calls again until a heartbeat has been answered.
		s.usable.CompareAndSwap(l, nil)
		return stored, false, err
	case err != nil:
		return stored, false, ctx.Err()
	case pins[0].refused:
		return stored, false, errFull
	}
	return pins[0].Record, pins[0].changed, nil
}

// Complete implements pin.Shared.
func (s *Store) Complete() bool { return s.usable.Load() != nil && s.complete.Load() }

// Count implements pin.Shared.
func (s *Store) Count(names []string) (pins map[string]int, partial bool, err error) {
	l := s.usable.Load()
	if l == nil {
		return nil, true, errAway
	}
	partial = !s.complete.Load()
	counts, err := s.run(context.Background(), l, countScript, names...).AsIntSlice()
	if err != nil || len(counts) != 1+len(names) {
		return nil, true, errAway
	}
	pins = make(map[string]int, len(names))
	for i, name := range names {
		pins[name] = int(counts[1+i])
	}
	// A Caddy that has just started cannot know of others that have yet to notice an empty store.
	return pins, partial || counts[0] < peerLife.Milliseconds(), nil
}

// Lookup implements pin.Shared.
func (s *Store) Lookup(d pin.Digest) (pin.Member, time.Duration, error) {
	l := s.usable.Load()
	if l == nil {
		return pin.Member{}, 0, errAway
	}
	ctx, cancel := context.WithTimeout(context.Background(), CallLimit)
	defer cancel()
	key := s.key + ":pin:" + hex.EncodeToString(d[:])
	replies := l.client.DoMulti(ctx, l.client.B().Get().Key(key).Build(), l.client.B().Pttl().Key(key).Build())
	value, err := replies[0].ToString()
	if valkey.IsValkeyNil(err) {
		err = nil
	}
	if value == "" {
		return pin.Member{}, 0, err
	}
	milliseconds, err := replies[1].AsInt64()
	return pin.Named(value[1:]), time.Duration(max(milliseconds, 0)) * time.Millisecond, err
}
