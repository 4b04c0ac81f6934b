package main

import (
	"container/list"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"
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
