package pin

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gomodule/redigo/redis"
)

const (
	// callLimit is how long a store may take before it counts as away.
	callLimit = 500 * time.Millisecond

	// anyMember, as a swap's from, overrules whatever the store holds.
	anyMember = "\x00"
)

var (
	//go:embed swap.lua
	swapSource string
	//go:embed heartbeat.lua
	heartbeatSource string

	swapScript, heartbeatScript = redis.NewScript(1, swapSource), redis.NewScript(1, heartbeatSource)
)

// redisStore shares a table's pins through Redis or Valkey.
type redisStore struct {
	table *Table
	// key begins the names of all the ring's keys. Its "1" is the format's version.
	key      string
	password string
	// Requests have a connection of their own, so that a backlog of writes cannot hold them up.
	requests, upkeep *redis.Pool
	claims           chan claim
	closed           chan struct{}
	// claimed is set if a claim was answered since the last heartbeat.
	claimed atomic.Bool

	// epoch names the store's content, and changes when that is lost. It is nil while the store is away.
	epoch   atomic.Pointer[string]
	latency atomic.Int64

	follower
}

var database = regexp.MustCompile(`^(/\d*)?$`)

// CheckURL never repeats any part of the URL, which may hold a password.
func CheckURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "redis" && u.Scheme != "rediss" || u.Hostname() == "" || !database.MatchString(u.Path) || strings.ContainsAny(text, "?#") {
		return errors.New("the URL is not of the form redis://[user:password@]host[:port][/database], or rediss:// for TLS; percent-encode any / ? # or % in the password")
	}
	return nil
}

func newRedisStore(t *Table, ring, address string) *redisStore {
	pool := func(size int) *redis.Pool {
		return &redis.Pool{
			MaxIdle: size, MaxActive: size, Wait: true, IdleTimeout: time.Minute,
			DialContext: func(ctx context.Context) (redis.Conn, error) {
				return redis.DialURLContext(ctx, address, redis.DialWriteTimeout(callLimit))
			},
		}
	}
	s := &redisStore{table: t, key: "consistent_ring:1:{" + url.QueryEscape(ring) + "}", requests: pool(1), upkeep: pool(4)}
	s.claims, s.closed = make(chan claim), make(chan struct{})
	if u, err := url.Parse(address); err == nil && u.User != nil {
		var given bool
		if s.password, given = u.User.Password(); !given {
			s.password = u.User.Username()
		}
	}
	s.id = rand.Text()
	go s.serveClaims()
	t.shared.Store(s)
	return s
}

func (s *redisStore) Latency() time.Duration { return time.Duration(s.latency.Load()) }

// call runs commands on one connection, within a time that includes the wait for it.
func call[T any](s *redisStore, pool *redis.Pool, run func(context.Context, redis.Conn) (T, error)) (result T, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), callLimit)
	defer cancel()
	conn, err := pool.GetContext(ctx)
	if err == nil {
		result, err = run(ctx, conn)
		_ = conn.Close()
	}
	if err != nil && s.password != "" && strings.Contains(err.Error(), s.password) {
		// A server may quote a command that it does not know.
		err = errors.New(strings.ReplaceAll(err.Error(), s.password, "[password]"))
	}
	return result, err
}

// swapped is a pin as the store has it after a swap.
type swapped struct {
	member  Member
	changed bool
}

func swapArguments(args redis.Args, d Digest, from string, to Member, firm bool, life int64) redis.Args {
	mark := "?"
	if firm {
		mark = "!"
	}
	return append(args, hex.EncodeToString(d[:]), from, to.String(), mark, life)
}

func (s *redisStore) runSwaps(pool *redis.Pool, epoch string, args redis.Args) ([]swapped, error) {
	answers, err := call(s, pool, func(ctx context.Context, conn redis.Conn) ([]string, error) {
		return redis.Strings(swapScript.DoContext(ctx, conn, append(redis.Args{s.key, epoch}, args...)...))
	})
	if err == nil && (len(answers) != len(args)/5 || slices.Contains(answers, "")) {
		err = fmt.Errorf("the store gave %d answers for %d pins", len(answers), len(args)/5)
	}
	if err != nil {
		return nil, err
	}
	pins := make([]swapped, len(answers))
	for i, answer := range answers {
		pins[i] = swapped{Named(answer[1:]), answer[0] == '1'}
	}
	return pins, nil
}

func (s *redisStore) usableEpoch() *string {
	if s == nil {
		return nil
	}
	return s.epoch.Load()
}

// Fleet asks a shared store how many pins go by each of the names. It returns nil if there is no such store, or no answer.
func (t *Table) Fleet(names []string) map[string]int {
	s := t.shared.Load()
	if s.usableEpoch() == nil {
		return nil
	}
	counts, _ := call(s, s.upkeep, func(ctx context.Context, conn redis.Conn) (map[string]int, error) {
		clock, err := redis.Int64s(redis.DoContext(conn, ctx, "TIME"))
		if err != nil || len(clock) != 2 {
			return nil, err
		}
		for _, name := range names {
			// A failure shows in the answer.
			_ = conn.Send("ZCOUNT", s.key+":member:"+name, clock[0]*1000+clock[1]/1000, "+inf")
		}
		answers, err := redis.Ints(redis.DoContext(conn, ctx, ""))
		if len(names) > 0 && (err != nil || len(answers) != len(names)) {
			return nil, err
		}
		counts := make(map[string]int, len(names))
		for i, name := range names {
			counts[name] = answers[i]
		}
		return counts, nil
	})
	return counts
}

// Lookup is Peek, but also asks a shared store about a pin that this process does not know.
func (t *Table) Lookup(d Digest) (member Member, left time.Duration) {
	s := t.shared.Load()
	if member, left = t.Peek(d); member != (Member{}) || s.usableEpoch() == nil {
		return member, left
	}
	member, _ = call(s, s.upkeep, func(ctx context.Context, conn redis.Conn) (Member, error) {
		key := s.key + ":pin:" + hex.EncodeToString(d[:])
		value, err := redis.String(redis.DoContext(conn, ctx, "GET", key))
		if err != nil || value == "" {
			return Member{}, err
		}
		milliseconds, err := redis.Int64(redis.DoContext(conn, ctx, "PTTL", key))
		left = time.Duration(max(milliseconds, 0)) * time.Millisecond
		return Named(value[1:]), err
	})
	return member, left
}
