package main

import (
	"container/list"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"
)

func TestSchemesThatLiveOnlyHereMoveWhatTheoryGives(t *testing.T) {
	random, keys := rand.New(rand.NewPCG(1, 1)), make([]string, 20_000)
	for i := range keys {
		keys[i] = fmt.Sprintf("%016x", random.Uint64())
	}
	for _, c := range []struct {
		scheme
		join, leave float64
	}{
		{scheme{"modulo", modulo}, 10.0 / 11, 0.9},
		{scheme{"slots", slots}, 1.0 / 11, 0.1},
		{scheme{"ranges", ranges}, 0.05, 0.1},
	} {
		if q := c.measure(10, keys); q.busiest > 1.08 || math.Abs(q.join-c.join) > 0.01 || math.Abs(q.leave-c.leave) > 0.01 {
			t.Errorf("%s: %+v", c.name, q)
		}
	}
}

func TestCacheEvictsTheLeastRecentlyUsed(t *testing.T) {
	c := lru{entries: map[string]*list.Element{}}
	for i := range cacheEntries {
		c.use(strconv.Itoa(i))
	}
	if !c.use("0") || c.use("new") || !c.use("0") || c.use("1") {
		t.Error("want the refreshed key kept and the oldest gone")
	}
}

func TestAGPUReadsInOrderAndSkipsWhatItHasCached(t *testing.T) {
	g := newGPUs()[0]
	first, last, _ := g.admit(&llmRequest{Input: 1024, Output: 4, Blocks: []int{1, 2}}, time.Second)
	second, _, cached := g.admit(&llmRequest{Input: 1000, Blocks: []int{1, 3}}, time.Second)
	if first != time.Second+1024*readToken || last != first+4*generateToken || second != first+488*readToken || cached != 512 {
		t.Errorf("%v and %v, then %v with %d cached", first, last, second, cached)
	}
}

// The trace is made up, so this also shows that the rule is not fitted to the public ones.
func TestPromptBeatsHashingInVirtualTime(t *testing.T) {
	chats, err := loadTrace("", true)
	if err != nil {
		t.Fatal(err)
	}
	ours, hashed := chats.score(byPrompt, 0.7, 1), chats.score(byConversation, 0.7, 1)
	if ours.mean() > hashed.mean()*3/4 || ours.cachedShare() < chats.ceiling-0.02 {
		t.Errorf("%v beside %v, under a ceiling of %s", ours, hashed, percent(chats.ceiling))
	}
}

func TestOnlyKeysThatLeaveASoundBackendMoveNeedlessly(t *testing.T) {
	end := time.Now()
	loads := []pageLoad{
		{key: "stays", owner: 1, servedBy: 1},
		{key: "fails", owner: victim, servedBy: noBackend},
		{key: "flees", owner: victim, servedBy: 1, began: end.Add(time.Second)},
		{key: "strays", owner: 1, servedBy: 2},
		{key: "strays", owner: 1, servedBy: 2},
	}
	for breaksVictim, want := range map[bool]harm{
		true:  {failed: 1, needlessMoves: 1, returnTime: time.Second},
		false: {failed: 1, needlessMoves: 2},
	} {
		if got := harmOf(loads, fault{breaksVictim: breaksVictim}, end); got != want {
			t.Errorf("with breaksVictim %t: got %+v, want %+v", breaksVictim, got, want)
		}
	}
}
