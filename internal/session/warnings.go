package session

import (
	"fmt"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

var (
	unreadable = cluster.NewWarning("ring_learn cannot read a body that the backend has compressed; " +
		`add "header_up Accept-Encoding identity" to the proxy, and leave compression to Caddy's encode`).LoggedOnce()
	nothingToLearn = cluster.NewWarning("a bare ring_learn has nothing to learn, because the ring's key is in no cookie or header; " +
		`say where the backend gives the id, as in "ring_learn header Location <regexp>" or "ring_learn body <regexp>"`).LoggedOnce()
	neverLearned = cluster.NewWarning("ids keep arriving that were never learned, most likely because another Caddy has seen them issued; " +
		`share pins with "store redis", or use the source browser. On a single Caddy, check that ring_learn sees every answer that gives an id`)
	neverReturned = cluster.NewWarning("ids are learned and none ever returns, while clients come with others; " +
		"most likely ring_learn picks the wrong field, so compare its regexp " +
		`with what clients send. With several Caddys, share pins with "store redis"`)
	droppedPins = cluster.NewWarning("live pins are being dropped because the ring has its max of them; raise max, or shorten the idle time")
	lateStore   = cluster.NewWarning("the pin store has answered later than 100 ms, so requests may have missed their pins; " +
		`bring the store closer, or remove "hold off" so that requests wait for it`)

	fullStore     = cluster.NewCondition()
	evictingStore = cluster.NewCondition()
	pinsOnBackup  = cluster.NewCondition()
)

// warningsOfLearning turns what learning finds into what the ring warns of.
var warningsOfLearning = map[source.Finding]*cluster.Warning{
	source.Working:        cluster.KeysIssued,
	source.CompressedBody: unreadable,
	source.NothingToLearn: nothingToLearn,
	source.NeverLearned:   neverLearned,
	source.NeverReturned:  neverReturned,
}

// Counting pins takes every shard's lock, so it is not done at every round.
const backupsInterval = time.Second

// Round implements cluster.Feature.
func (f *Feature) Round(pools []*cluster.Snapshot, now time.Time) {
	r, store := f.revision, f.Pins.State()
	r.NoteTotal(droppedPins, f.Pins.Dropped.Load())
	r.NoteTotal(lateStore, f.Pins.Late.Load())
	r.Warn(evictingStore, store.Warning != "", store.Warning)
	r.Warn(fullStore, store.Full, "the pin store is full, so it takes only learned ids, in place of pins that were not learned or never came back; "+
		"raise its maxmemory, or shorten the idle time")
	if now.Sub(f.backupsChecked) >= backupsInterval {
		f.backupsChecked = now
		f.checkBackups(pools)
	}
}

// checkBackups warns of pins that an outage has left on a backup. Nothing moves them by itself, as that would end sessions.
func (f *Feature) checkBackups(pools []*cluster.Snapshot) {
	var backups []string
	for _, snapshot := range pools {
		if p := Of(snapshot.Pool); p != nil && backups == nil && p.Table.Backups != nil {
			backups = p.needlessBackups(p.pinsByMember(f.Pins.ByMember()))
		}
	}
	const text = "pins sit on the backup %s though other backends are usable; they stay until their users are idle. " +
		`To move them at the cost of their sessions, run "caddy ring drain ADDR --now" and then undrain it`
	f.revision.Warn(pinsOnBackup, backups != nil, fmt.Sprintf(text, placement.Summary(backups)))
}

// needlessBackups lists the backups that have pins, unless no other member takes new keys.
func (p *Pool) needlessBackups(pins []int) (backups []string) {
	anyUsable := false
	for member, weight := range p.Balancer.Weights {
		switch {
		case p.Table.Backup[member] && pins[member] > 0:
			backups = append(backups, p.Table.Addresses[member])
		case !p.Table.Backup[member] && weight > 0 && p.Balancer.Standing(member, p.Upstreams()) == balance.NoObstacle:
			anyUsable = true
		}
	}
	if !anyUsable {
		return nil
	}
	return backups
}
