package ring

import (
	"slices"
	"testing"

	"github.com/cespare/xxhash/v2"
)

func TestEqualPointsAreOrderedByIdentity(t *testing.T) {
	members := []Member{{"c", 1}, {"a", 1}, {"b", 1}, {"d", 1}}
	o := newNativeOrder([]point{newPoint(100, 0), newPoint(100, 1), newPoint(100, 2), newPoint(200, 3)}, members)
	for position, want := range map[uint64][]int{
		0: {1, 2, 0, 3}, 100: {1, 2, 0, 3}, 101: {3, 1, 2, 0}, 200: {3, 1, 2, 0}, 201: {1, 2, 0, 3}, fullCircle - 1: {1, 2, 0, 3},
	} {
		if got := o.preferred(nil, Key{hash: position << memberBits}, 4, nil); !slices.Equal(got, want) {
			t.Errorf("position %d: got %v, want %v", position, got, want)
		}
	}
	if got := o.keeping([]int{1, 0, 1, 1}).owner(Key{}); got != 2 {
		t.Errorf("without a, the tie goes to member %d", got)
	}
}

func TestScoreIsTheHashOfIdentityAndKeyAtAnyLength(t *testing.T) {
	var s scorer
	for key := ""; len(key) < 2*len(s.joined); key += string(rune('a' + len(key)%26)) {
		s.reset(key)
		for _, identity := range []string{"backend.internal:8080", "a:1"} {
			if s.score(identity) != xxhash.Sum64String(identity+key) {
				t.Fatalf("wrong score for %s and a key of %d bytes", identity, len(key))
			}
		}
	}
}

func TestSplitNginxAddress(t *testing.T) {
	for address, want := range map[string][2]string{
		"a:80": {"a", "80"}, "cache1": {"cache1", ""}, "[::1]:80": {"[::1]", "80"}, "[::1]": {"[::1]", ""}, "UNIX:/run/a:1": {"/run/a:1", ""},
	} {
		if host, port := splitNginxAddress(address); [2]string{host, port} != want {
			t.Errorf("%s: got %q and %q", address, host, port)
		}
	}
}

func TestASmallRingKeepsItsPointsOnlyOnceItPlacesAKey(t *testing.T) {
	r, err := New(Native(2048), []Member{{"a", 1}, {"b", 1}, {"c", 1}})
	if err != nil {
		t.Fatal(err)
	}
	r.Shares()
	r.Fingerprint()
	if r.arranged.Load() != nil {
		t.Error("a report has made the ring keep its points")
	}
	r.Owner(NewKey("key"))
	if r.arranged.Load() == nil {
		t.Error("the ring arranges its points for every key")
	}
}
