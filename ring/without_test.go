package ring_test

import (
	"math/rand/v2"
	"reflect"
	"strconv"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func TestDiffWithoutEqualsTheDiffOfBothRings(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 9))
	for _, layout := range []ring.Layout{ring.Native(1), ring.Native(50), ring.Nginx(), ring.HAProxy(), ring.Varnish(5)} {
		for range 60 {
			members := []ring.Member{{Identity: "99", Weight: 1}}
			for i := range random.IntN(6) {
				members = append(members, ring.Member{Identity: strconv.Itoa(i + 1), Weight: float64(random.IntN(3))})
			}
			r, err := ring.New(layout, members)
			if err != nil {
				t.Fatal(err)
			}
			some := func() []int { return random.Perm(len(members))[:random.IntN(len(members)+1)] }
			before, after := some(), some()
			if got, want := r.DiffWithout(before, after), ring.Diff(r.Without(before...), r.Without(after...)); !reflect.DeepEqual(got, want) {
				t.Fatalf("%s, %v, without %v and then %v: got %+v, want %+v", layout, members, before, after, got, want)
			}
		}
	}
}
