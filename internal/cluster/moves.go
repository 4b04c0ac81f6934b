package cluster

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

const (
	// Each reason gets a log entry every logInterval, after a burst of logBurst.
	logInterval = time.Second
	logBurst    = 5
	// A pin that moves may be a user who is logged out, so each gets an entry: a thousand a second, after a backlog of route.MaxMoves.
	movedPinsPerRound = int(1000 * balance.Round / time.Second)
)

// moveLog limits the log's entries for each reason.
type moveLog struct {
	logged    [balance.Outcomes]uint64
	busyUntil [balance.Outcomes]time.Time
}

// reportReassignments holds nothing back if it is the last.
func (c *Cluster) reportReassignments(r *Revision, now time.Time, last bool) {
	t, limit := &c.moveLog, movedPinsPerRound
	if last {
		limit = route.MaxMoves
	}
	entries, leftOut := c.counters.Moves.Take(limit)
	for _, entry := range entries {
		c.logMove(r, entry, leftOut)
		t.logged[entry.Reason]++
		leftOut = 0
	}
	for reason := range balance.Outcomes {
		backlog := max(t.busyUntil[reason].Sub(now), 0)
		if c.counters.Pending[reason].Load() == nil || backlog > (logBurst-1)*logInterval && !last {
			continue
		}
		entry, total := c.counters.Pending[reason].Swap(nil), c.counters.Selections(reason)
		c.logMove(r, entry, max(total, t.logged[reason]+1)-t.logged[reason]-1)
		t.logged[reason], t.busyUntil[reason] = total, now.Add(backlog+logInterval)
	}
}

// A ring remembers keptMoves for lookups, and shows the last shownMoves in status.
const keptMoves, shownMoves = 8000, 20

func (c *Cluster) lastMoveOf(keyHash string) (report.Move, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, move := range slices.Backward(c.moves) {
		if move.KeyHash == keyHash {
			return move, true
		}
	}
	return report.Move{}, false
}

func (c *Cluster) logMove(r *Revision, entry *route.Reassignment, suppressed uint64) {
	// With pins, the other entries are about newcomers, who had nothing to lose.
	if entry.Cause != "" || !r.KeepsKeys {
		c.mu.Lock()
		c.moves = append(c.moves[max(len(c.moves)+1-keptMoves, 0):], report.Move{
			Time: entry.Time, From: entry.From, To: entry.To, Reason: entry.Reason.String(), Cause: entry.Cause,
			KeyHash: report.FormatHash(entry.KeyHash), Host: entry.Host, Client: entry.Client,
		})
		c.mu.Unlock()
	}
	fields := []zap.Field{
		zap.String("from", entry.From), optional("from_identity", entry.FromIdentity), zap.String("to", entry.To), optional("to_identity", entry.ToIdentity),
		zap.Stringer("reason", entry.Reason), zap.String("key_hash", report.FormatHash(entry.KeyHash)), zap.Uint64("suppressed", suppressed),
		optional("host", entry.Host), optional("client_ip", entry.Client),
	}
	// The entry may come from the config before this one.
	if r.LogKeys {
		fields = append(fields, optional("key", entry.Key))
	}
	if entry.Cause != "" {
		fields = append(fields, zap.Bool("pin_moved", true), zap.String("cause", entry.Cause))
	}
	r.log.Info("request reassigned", fields...)
}
