package ring_test

import (
	"fmt"
	"log"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func Example() {
	members := []ring.Member{{Identity: "a", Weight: 1}, {Identity: "b", Weight: 1}, {Identity: "c", Weight: 2}}
	r, err := ring.New(ring.Native(2048), members)
	if err != nil {
		log.Fatal(err)
	}
	key := ring.NewKey("user-42")
	fmt.Println("owner:", members[r.Owner(key)].Identity)
	for _, member := range r.Preferred(nil, key, 3, nil)[1:] {
		fmt.Println("then:", members[member].Identity)
	}
	fmt.Printf("shares: %.2f\n", r.Shares())
	// Output:
	// owner: c
	// then: b
	// then: a
	// shares: [0.25 0.25 0.50]
}

func ExampleDiff() {
	members := []ring.Member{{Identity: "a", Weight: 1}, {Identity: "b", Weight: 1}, {Identity: "c", Weight: 1}}
	r, err := ring.New(ring.Native(2048), members)
	if err != nil {
		log.Fatal(err)
	}
	for _, flow := range ring.Diff(r, r.Without(2)).Flows {
		fmt.Printf("%s -> %s %.0f%%\n", members[flow.From].Identity, members[flow.To].Identity, 100*flow.Share)
	}
	// Output:
	// a -> a 34%
	// b -> b 33%
	// c -> a 17%
	// c -> b 17%
}
