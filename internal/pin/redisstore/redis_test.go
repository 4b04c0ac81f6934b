package redisstore_test

import (
	"flag"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/redisstore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/storetest"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var a, b, none = storetest.A, storetest.B, pin.Member{}

type server struct {
	rig.Redis
	t *testing.T
}

var storeProgram = flag.String("store", "redis-server", "the server to test with, such as valkey-server")

func TestMain(m *testing.M) {
	// Each test has its own server, and mostly waits for it. The command line can still say otherwise.
	_ = flag.Set("test.parallel", strconv.Itoa(4*runtime.GOMAXPROCS(0)))
	os.Exit(m.Run())
}

func startServer(t *testing.T, settings ...string) *server {
	program, err := rig.Find(*storeProgram)
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	s := &server{rig.Redis{Program: program, Address: rig.FreeAddress(), Dir: t.TempDir()}, t}
	s.start(settings...)
	return s
}

func (s *server) start(settings ...string) {
	if err := s.Start(settings...); err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(s.Kill)
	for s.Do("GET", "loaded").Error() != nil && strings.Contains(s.Do("GET", "loaded").Error().Error(), "LOADING") {
		time.Sleep(10 * time.Millisecond)
	}
}

func (s *server) do(command ...string) {
	s.t.Helper()
	if err := s.Do(command...).Error(); err != nil {
		s.t.Fatal(err)
	}
}

func (s *server) open(table *pin.Table) pin.Store {
	return redisstore.Open(table, "sessions", redisstore.Server{URL: s.URL()})
}

type caddy struct {
	*storetest.Process
	t *testing.T
}

func (s *server) caddy() caddy { return caddy{storetest.Start(s.t, s.open, time.Hour).Sync(), s.t} }

func (c caddy) shared() pin.Shared { return c.Store.(pin.Shared) }

// claim does what a request does with a key.
func (c caddy) claim(n int, from, to pin.Member, flags pin.Flags) pin.Member {
	stored, _, err := c.shared().Swap(c.t.Context(), pin.Record{Digest: storetest.Digest(n), Member: to, From: from, Flags: flags})
	if err != nil {
		return none
	}
	stored.Flags |= pin.Firm
	c.Accept(stored).Release()
	return stored.Member
}

func (c caddy) count(member pin.Member) int {
	pins, _, err := c.shared().Count([]string{member.String()})
	if err != nil {
		c.t.Fatal(err)
	}
	return pins[member.String()]
}

// settle passes over the rounds in which a Caddy finds its connection gone.
func settle(caddys ...caddy) (lost int) {
	for range 5 {
		for _, c := range caddys {
			if news, _ := c.Round(); news.Lost {
				lost++
			}
		}
	}
	return lost
}

func TestContract(t *testing.T) {
	t.Parallel()
	storetest.Contract(t, func(t *testing.T) storetest.Opener { return startServer(t).open })
}

func TestTheFirstClaimStandsUnlessTheIDIsLearned(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	first, second := s.caddy(), s.caddy()
	if first.claim(0, none, a, 0) != a || second.claim(0, none, b, 0) != a || second.claim(0, pin.Named("c:1"), b, 0) != a {
		t.Error("a later claim has won")
	}
	if second.claim(0, pin.AnyMember, b, pin.Learned) != b {
		t.Error("a learned id has lost")
	}
	first.Sync().Want(b)
}

func TestMovesRetirementsAndDrainsReachTheOthers(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	first, second := s.caddy(), s.caddy()
	for n := range 3 {
		first.claim(n, none, a, pin.Learned)
		second.claim(n, none, b, 0)
	}
	first.claim(0, a, b, pin.Learned)
	first.Retire(storetest.Digest(1))
	settle(first, second)
	if second.Want(b, a, a); second.ByMember()["a:1"] != 1 || first.count(a) != 1 {
		t.Errorf("%v pins, and %d in the store", second.ByMember(), first.count(a))
	}
	second.Table.Find(storetest.Digest(1))
	use, _ := second.Open(storetest.Digest(1))
	use.Release()
	if settle(second, first); first.ByMember()["a:1"] != 2 || first.count(a) != 2 {
		t.Errorf("after a revival: %v pins, and %d in the store", first.ByMember(), first.count(a))
	}
	first.Retire(storetest.Digest(1))
	first.Drains.Add("a:1", []string{"a:1"}, nil)
	first.Drains.Clear("a:1", time.Now())
	if settle(first, second); !second.Drained("a:1") {
		t.Error("the drain is not known")
	}
	second.Want(b, none, none)
}

func TestAStoreThatHasGoneBackInTimeIsNoticedAndRefilled(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	first, second := s.caddy(), s.caddy()
	first.claim(0, none, a, pin.Learned)
	first.Drains.Add("old:1", nil, nil)
	settle(first, second)
	s.do("SAVE")
	first.claim(0, a, b, pin.Learned)
	second.claim(1, none, b, pin.Learned)
	first.Drains.Remove("old:1")
	first.Drains.Add("new:1", nil, nil)
	settle(first, second)
	s.Kill()
	s.start()

	if settle(first); first.shared().Complete() {
		t.Error("the store counts as complete before the other Caddy has refilled it")
	}
	if lost := settle(second, first); lost != 1 || !first.shared().Complete() {
		t.Errorf("the other Caddy noticed %d times, and the store is complete: %v", lost, first.shared().Complete())
	}
	for _, c := range []caddy{first, second, s.caddy()} {
		if c.Want(b, b); c.Drained("old:1") || !c.Drained("new:1") {
			t.Errorf("the drains are %v", c.Drains.Active())
		}
	}
}

func TestARefillDoesNotUndoAMoveFromTheOutage(t *testing.T) {
	t.Parallel()
	for _, moverFirst := range []bool{true, false} {
		s := startServer(t, `save ""`)
		mover, other := s.caddy(), s.caddy()
		mover.claim(0, none, a, pin.Learned)
		other.claim(0, none, a, 0)
		s.Kill()
		mover.Put(0, a, b, 0)
		s.start(`save ""`)
		if moverFirst {
			settle(mover)
		}
		settle(other)
		settle(mover, other)
		mover.Want(b)
		other.Want(b)
	}
}

func TestARefillDoesNotUndoARollbackFromTheOutage(t *testing.T) {
	t.Parallel()
	for _, operatorFirst := range []bool{true, false} {
		s := startServer(t, `save ""`)
		operator, other := s.caddy(), s.caddy()
		operator.Drains.Add("a:1", []string{"a:1"}, nil)
		operator.Drains.Clear("a:1", time.Now())
		operator.Drains.Add("b:1", []string{"b:1"}, nil)
		settle(operator, other)
		s.Kill()
		operator.Drains.Remove("a:1")
		operator.Drains.Clear("b:1", time.Now())
		operator.Put(0, none, a, pin.Learned)
		s.start(`save ""`)
		if operatorFirst {
			settle(operator)
		}
		settle(other)
		settle(operator, other)
		for _, c := range []caddy{operator, other} {
			if drains := c.Drains.Active(); len(drains) != 1 || drains["b:1"].Cleared == 0 || c.count(a) != 1 {
				t.Errorf("with the operator's Caddy first (%v), the drains are %v, beside %d pins", operatorFirst, drains, c.count(a))
			}
		}
	}
}

func TestARefillRevivesNoDrainThatACaddyKnowsToBeOver(t *testing.T) {
	t.Parallel()
	for _, fromSnapshot := range []bool{true, false} {
		s := startServer(t, `save ""`)
		operator, behind := s.caddy(), s.caddy()
		operator.Drains.Add("a:1", []string{"a:1"}, nil)
		settle(operator, behind)
		if fromSnapshot {
			s.do("SAVE")
		}
		operator.Drains.Remove("a:1")
		settle(operator)
		s.Kill()
		s.start(`save ""`)
		if fromSnapshot {
			behind = s.caddy()
		}
		settle(operator)
		if settle(behind, operator); operator.Drained("a:1") || behind.Drained("a:1") {
			t.Errorf("the drain is back, from a snapshot: %v", fromSnapshot)
		}
	}
}

func TestNoCountIsTrustedUntilAnEmptyStoreIsRefilled(t *testing.T) {
	t.Parallel()
	s := startServer(t, `save ""`)
	first, second := s.caddy(), s.caddy()
	second.claim(0, none, a, 0)
	settle(first, second)
	s.do("FLUSHALL")
	if _, _, err := first.shared().Count([]string{"a:1"}); err == nil {
		t.Error("a store that has lost its data was counted")
	}
	settle(first)
	for _, c := range []caddy{first, s.caddy()} {
		if pins, partial, _ := c.shared().Count([]string{"a:1"}); !partial {
			t.Errorf("%v counts as all", pins)
		}
	}
	if settle(second, first); first.count(a) != 1 {
		t.Errorf("%d pins", first.count(a))
	}
}

func TestAFullStoreAnswersAndMakesRoomForLogins(t *testing.T) {
	t.Parallel()
	// Many applications answer a made-up cookie with a new id, which never comes back.
	for _, junk := range []pin.Flags{0, pin.Learned} {
		s := startServer(t, "maxmemory 3mb")
		c := s.caddy()
		c.claim(0, none, a, pin.Learned)
		c.claim(0, none, b, 0)
		for n := range 10_000 {
			c.Put(1000+n, none, b, junk)
		}
		for range 10 {
			settle(c)
		}
		if news, err := c.Round(); err != nil || !news.Full && junk == 0 || c.count(b) == 10_000 {
			t.Fatalf("%+v, %v, with %d made-up keys", news, err, c.count(b))
		}
		for n := 1; n <= 300; n++ {
			c.claim(n, pin.AnyMember, a, pin.Learned)
		}
		if other := s.caddy(); other.claim(0, none, b, 0) != a || other.count(a) != 301 {
			t.Errorf("%d of 301 logins are stored", other.count(a))
		}
	}
}

func TestALowerIdleTimeCountsOnceEveryCaddyHasIt(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	first, second := s.caddy(), s.caddy()
	for n := range 600 {
		first.Put(n, none, a, 0)
	}
	settle(first, second)
	for _, c := range []caddy{first, second} {
		c.Configure(pin.Limits{Idle: time.Minute, Max: 1000, Saved: true})
		settle(first, second)
		if _, left, _ := c.shared().Lookup(storetest.Digest(599)); (left < 2*time.Minute) != (c == second) {
			t.Errorf("a pin has %v left", left)
		}
	}
}

func TestARefusedCommandIsNamed(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.do("ACL", "SETUSER", "default", "-zadd")
	if _, err := storetest.Start(t, s.open, time.Hour).Round(); err == nil || !strings.Contains(err.Error(), "ZADD") || !strings.Contains(err.Error(), "allow the user") {
		t.Error(err)
	}
}

func TestARestingPinHoldsUpNoDrainAndIsRefilledMovedAndCleared(t *testing.T) {
	t.Parallel()
	const idle = 500 * time.Millisecond
	s := startServer(t, `save ""`)
	start := func() caddy { return caddy{storetest.Start(t, s.open, idle).Sync(), t} }
	first := start()
	first.Learn(0, a, time.Hour)
	first.Learn(1, a, time.Hour)
	settle(first)
	// This Caddy has not seen the cookie, and its move must keep the life.
	start().claim(1, a, b, pin.Learned)
	settle(first)
	for _, lose := range []bool{false, true} {
		if lose {
			s.do("FLUSHALL")
			settle(first)
		}
		time.Sleep(2 * idle)
		first.Sweep()
		start().Want(a, b)
		if pins := first.count(a) + first.count(b); pins > 0 {
			t.Errorf("%d resting pins count", pins)
		}
	}
	other := start()
	other.Drains.Add("a:1", []string{"a:1"}, nil)
	other.Drains.Clear("a:1", time.Now())
	settle(other)
	other.Want(none, b)
}

func TestEvictedPinsAreNoticedAndWrittenAgain(t *testing.T) {
	t.Parallel()
	const users = 100
	s := startServer(t, "maxmemory 4mb", "maxmemory-policy volatile-lru", `rename-command CONFIG ""`)
	c := s.caddy()
	if news, _ := c.Round(); !strings.Contains(news.Warning, "volatile-lru") || news.Evicted > 0 {
		t.Errorf("before any loss: %+v", news)
	}
	for n := range users {
		c.claim(n, none, a, pin.Learned)
	}
	stored := func() int {
		keys, _ := s.Do("KEYS", "*:pin:*").AsStrSlice()
		return len(keys)
	}
	// Losing any other key would set off a refill, which is not what is to mend this loss.
	keys, _ := s.Do("KEYS", "*").AsStrSlice()
	for _, key := range keys {
		if !strings.Contains(key, ":pin:") {
			s.do("PERSIST", key)
		}
	}
	var cached []string
	for n := 0; stored() == users && n < 1000; n++ {
		cached = append(cached, "cache:"+strconv.Itoa(n))
		s.do("SET", cached[n], strings.Repeat("x", 20_000), "EX", "3600")
	}
	if stored() == users {
		t.Fatal("the server has evicted no pin")
	}
	s.do(append([]string{"DEL"}, cached...)...)
	var news pin.News
	for deadline := time.Now().Add(30 * time.Second); stored() < users || news.Evicted == 0; time.Sleep(50 * time.Millisecond) {
		news, _ = c.Round()
		if time.Now().After(deadline) || news.Lost {
			t.Fatalf("%d pins are stored, with %+v", stored(), news)
		}
	}
}

func TestAUserWhoMayNotAskForINFOStillHasAStore(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.do("ACL", "SETUSER", "default", "-info")
	if s.caddy().claim(0, none, a, 0) != a {
		t.Error("the pin was not stored")
	}
}
