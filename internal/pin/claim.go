package pin

import (
	"context"
	"errors"
	"time"

	"github.com/gomodule/redigo/redis"
)

// requestWait is the longest that a request waits for the store.
const requestWait = 100 * time.Millisecond

var errNoAnswer = errors.New("the store gave no answer")

// claim is a swap that a request waits for.
type claim struct {
	args     redis.Args
	deadline time.Time
	// answer has room for the result, and is closed if there is none.
	answer chan swapped
}

// swap is the one round trip that a request may make. It fails at once if there is no store, or if that is away.
func (s *redisStore) swap(d Digest, from string, to Member) (swapped, error) {
	if s.usableEpoch() == nil {
		return swapped{}, errNoAnswer
	}
	c := claim{swapArguments(nil, d, from, to, from != "", s.table.idle.Load()+s.table.lease()), time.Now().Add(requestWait), make(chan swapped, 1)}
	timeout := time.After(requestWait)
	select {
	case s.claims <- c:
	case <-s.closed:
		return swapped{}, errNoAnswer
	case <-timeout:
		return swapped{}, errNoAnswer
	}
	select {
	case stored, answered := <-c.answer:
		if answered {
			return stored, nil
		}
	case <-timeout:
		// On a busy machine the answer may have come as well.
		if len(c.answer) > 0 {
			return <-c.answer, nil
		}
	}
	return swapped{}, errNoAnswer
}

// serveClaims sends all claims that wait in one call, on a connection that is open already.
// A request that had to connect would spend its whole wait on that in a burst, or with a distant store.
func (s *redisStore) serveClaims() {
	for {
		select {
		case first := <-s.claims:
			s.settle(s.gather(first))
		case <-s.closed:
			return
		}
	}
}

func (s *redisStore) gather(first claim) []claim {
	claims := []claim{first}
	for len(claims) < pinsPerWrite {
		select {
		case next := <-s.claims:
			claims = append(claims, next)
		default:
			return claims
		}
	}
	return claims
}

func (s *redisStore) settle(claims []claim) {
	var args redis.Args
	for _, c := range claims {
		args = append(args, c.args...)
		defer close(c.answer)
	}
	epoch := s.usableEpoch()
	if epoch == nil {
		return
	}
	stored, err := s.runSwaps(s.requests, *epoch, args)
	if s.claimed.Store(err == nil); err != nil {
		// Nobody waits again until a heartbeat has been answered.
		s.epoch.CompareAndSwap(epoch, nil)
		return
	}
	for i, c := range claims {
		if c.answer <- stored[i]; time.Now().After(c.deadline) {
			s.table.Late.Add(1)
		}
	}
}

// keepClaimsReady opens the claims' connection, and tries it whenever no claim has just done so.
func (s *redisStore) keepClaimsReady() error {
	if s.claimed.Swap(false) && s.failure == nil {
		return nil
	}
	_, err := call(s, s.requests, func(ctx context.Context, conn redis.Conn) (string, error) {
		return redis.String(redis.DoContext(conn, ctx, "PING"))
	})
	return err
}
