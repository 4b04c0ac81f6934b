// Package storetest has what every pin store must do, and a stand-in for the process around one.
package storetest

import (
	"cmp"
	"strconv"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// Two members.
var A, B = pin.Named("a:1"), pin.Named("b:1")

// Digest stands for a numbered key.
func Digest(n int) pin.Digest { return pin.DigestOf("", strconv.Itoa(n)) }

// Opener opens one and the same store for another table.
type Opener func(*pin.Table) pin.Store

// Process is a table with a store, which a test takes through its rounds by hand.
type Process struct {
	*pin.Table
	Store  pin.Store
	Own    pin.Local
	Drains *fleet.Drains
	t      *testing.T
}

// Start opens a store for a new table, and does no round yet.
func Start(t *testing.T, open Opener, idle time.Duration) *Process {
	p := &Process{Table: pin.NewTable(pin.Limits{Idle: idle, Max: 1_000_000, Saved: true}), Own: pin.Local{Running: true}, Drains: fleet.NewDrains(), t: t}
	p.Own.Pools = map[string]fleet.Listing{"": {Usable: []string{A.String(), B.String()}}}
	p.Store = open(p.Table)
	return p
}

func (p *Process) local() (own pin.Local, lastEdit int) {
	own = p.Own
	own.Drains, own.Undrained = p.Drains.Active(), p.Drains.Undrained()
	own.Edited, lastEdit = p.Drains.Edits()
	return own, lastEdit
}

// Round does one exchange.
func (p *Process) Round() (pin.News, error) {
	own, lastEdit := p.local()
	news, err := p.Store.Sync(own)
	if news.Drains != nil {
		cleared, _ := p.Drains.Mirror(news.Drains, lastEdit)
		p.EndAll(cleared)
	}
	return news, err
}

// Sync is a Round that must succeed.
func (p *Process) Sync() *Process {
	p.t.Helper()
	if _, err := p.Round(); err != nil {
		p.t.Fatal(err)
	}
	return p
}

// Stop closes the store.
func (p *Process) Stop() {
	p.t.Helper()
	own, _ := p.local()
	if err := p.Store.Close(own); err != nil {
		p.t.Fatal(err)
	}
}

// Put sets or moves a pin in the table alone.
func (p *Process) Put(n int, from, to pin.Member, flags pin.Flags) {
	use, _ := p.Swap(pin.Record{Digest: Digest(n), Member: to, From: from, Flags: flags})
	use.Release()
}

// Find returns a pin as a request would find it.
func (p *Process) Find(n int) pin.Record {
	known, _ := p.Peek(Digest(n))
	if shared, is := p.Store.(pin.Shared); is && known.Member == (pin.Member{}) {
		known, _, _ = shared.Swap(p.t.Context(), pin.Record{Digest: Digest(n)})
	}
	return known
}

// Want checks the members of keys 0, 1 and so on.
func (p *Process) Want(members ...pin.Member) {
	p.t.Helper()
	for n, want := range members {
		if got := p.Find(n).Member; got != want {
			p.t.Errorf("key %d is on %q, want %q", n, got, cmp.Or(want.String(), "none"))
		}
	}
}

// Drained reports whether an address is.
func (p *Process) Drained(address string) bool {
	_, drained := p.Drains.Of(address)
	return drained
}

// Contract tests a kind of store. fresh makes an empty one.
func Contract(t *testing.T, fresh func(*testing.T) Opener) {
	for name, test := range map[string]func(*testing.T, Opener){
		"pins, moves and ends outlast the process": outlastsTheProcess, "drains outlast the process": keepsDrains, "a pin in use is renewed": renews,
		"nothing is written before the config runs": waitsForTheConfig, "what is live outranks what is stored": yieldsToWhatIsLive,
		"a pin's own life outlasts the idle time": keepsLives,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, fresh(t))
		})
	}
}

var none pin.Member

func outlastsTheProcess(t *testing.T, open Opener) {
	p, gone := Start(t, open, time.Hour).Sync(), pin.Named("c:1")
	p.Put(0, none, A, 0)
	p.Put(1, none, A, pin.Learned)
	p.Put(2, none, gone, 0)
	p.Put(3, none, B, pin.Learned)
	p.Sync()
	p.Put(1, A, B, 0)
	p.EndAll([]string{gone.String()})
	p.Retire(Digest(3))
	p.Stop()

	p = Start(t, open, time.Hour).Sync()
	defer p.Stop()
	p.Want(A, B, none, B)
	if p.Find(0).Has(pin.Learned|pin.Retired) || !p.Find(1).Has(pin.Learned) || !p.Find(3).Has(pin.Retired) {
		t.Errorf("the flags are %b, %b and %b", p.Find(0).Flags, p.Find(1).Flags, p.Find(3).Flags)
	}
}

func keepsDrains(t *testing.T, open Opener) {
	p := Start(t, open, time.Hour).Sync()
	p.Drains.Add("a:1", []string{"a:1"}, nil)
	p.Drains.Add("b:1", []string{"b:1"}, nil)
	p.Sync().Drains.Remove("b:1")
	p.Stop()
	p = Start(t, open, time.Hour).Sync()
	defer p.Stop()
	if !p.Drained("a:1") || p.Drained("b:1") {
		t.Errorf("the drains are %v", p.Drains.Active())
	}
}

func renews(t *testing.T, open Opener) {
	const idle = 3 * time.Second
	p := Start(t, open, idle).Sync()
	socket, _ := p.Swap(pin.Record{Digest: Digest(0), Member: A})
	defer socket.Release()
	p.Put(1, none, A, 0)
	for start := time.Now(); time.Since(start) < idle+idle/2; time.Sleep(100 * time.Millisecond) {
		p.Sweep()
		p.Sync()
	}
	p.Stop()
	p = Start(t, open, idle).Sync()
	defer p.Stop()
	p.Want(A, none)
}

// Learn pins an id with a life of its own in the table alone.
func (p *Process) Learn(n int, to pin.Member, life time.Duration) {
	use, _ := p.Swap(pin.Record{Digest: Digest(n), Member: to, From: pin.AnyMember, Flags: pin.Learned | pin.Firm, Life: life})
	use.Release()
}

func keepsLives(t *testing.T, open Opener) {
	const idle, life = time.Second, 14 * 24 * time.Hour
	p := Start(t, open, idle).Sync()
	p.Learn(0, A, life)
	p.Learn(1, A, 0)
	p.Learn(2, A, 0)
	p.Learn(3, A, life)
	p.Learn(4, A, life)
	p.Sync()
	p.Learn(2, A, life)
	p.Put(3, A, B, 0)
	p.Retire(Digest(4))
	p.Stop()
	time.Sleep(idle + idle/2)

	p = Start(t, open, idle).Sync()
	defer p.Stop()
	p.Sweep()
	p.Want(A, none, A, B, none)
	if counts := p.ByMember(); len(counts) > 0 {
		t.Errorf("resting pins count: %v", counts)
	}
	p.Accept(p.Find(3))
	if _, left := p.Peek(Digest(3)); left < life-time.Minute || left > life+time.Minute {
		t.Errorf("a pin has %v left", left)
	}
}

func waitsForTheConfig(t *testing.T, open Opener) {
	p := Start(t, open, time.Hour)
	p.Own.Running = false
	p.Put(0, none, A, 0)
	p.Sync().Stop()
	p = Start(t, open, time.Hour).Sync()
	defer p.Stop()
	p.Want(none)
}

// The ring goes to another store and comes back.
func yieldsToWhatIsLive(t *testing.T, open Opener) {
	p := Start(t, open, time.Hour).Sync()
	p.Put(0, none, A, pin.Learned)
	p.Put(1, none, A, pin.Learned)
	p.Drains.Add("a:1", []string{"a:1"}, nil)
	p.Stop()
	p = Start(t, open, time.Hour).Sync()
	p.Put(0, none, A, pin.Learned)
	p.Stop()

	p.Put(0, A, B, 0)
	p.Drains.Remove("a:1")
	_, heard := p.Drains.Edits()
	p.Drains.Mirror(map[string]fleet.Drain{}, heard)
	for shard := range pin.Shards {
		p.Changes(shard, false)
	}
	p.Store, p.Own.Inherited = open(p.Table), true
	p.Sync().Want(B, A)
	p.Stop()

	later := Start(t, open, time.Hour).Sync()
	defer later.Stop()
	later.Want(B, A)
	if p.Drained("a:1") || later.Drained("a:1") {
		t.Error("an ended drain is back")
	}
}
